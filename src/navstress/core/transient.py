"""Distinguishes an infrastructure error, which is retried, from an exception of the agent, which is a result."""

import contextlib
import re
import socket
import time
from http import HTTPStatus
from typing import Any
lazy from email.utils import parsedate_to_datetime

from navstress.core.errors import WorldError

_MAX_RETRY_AFTER_SECONDS = 86400
# HTTP clients do not derive these from the built-in ConnectionError or TimeoutError.
_TRANSIENT_CLASS_NAME = re.compile(
    r"\w*(Timeout|ConnectionError|ConnectError|RateLimit)\w*|URLError|NetworkError|ReadError|WriteError"
    r"|RemoteProtocolError|ChunkedEncodingError|IncompleteRead|ServerDisconnectedError|InternalServerError"
    r"|\w*MemoryError|ResourceExhaustedError"
)
# Expired credentials, an exhausted quota, an unloaded model, a timeout and a rate limit. Every 5xx is transient too.
_TRANSIENT_STATUSES = (
    HTTPStatus.UNAUTHORIZED,
    HTTPStatus.PAYMENT_REQUIRED,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_MANY_REQUESTS,
)
# PyTorch and JAX report some allocation failures as a plain RuntimeError.
_OUT_OF_MEMORY_MESSAGE = re.compile(
    r"(CUDA|HIP|MPS backend)( error:)? out of memory|CUDA error: CUBLAS_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED:"
    r"|\[enforce fail .*DefaultCPUAllocator: (can't allocate|not enough) memory"
)
# The messages of requests, urllib, httpx, the OpenAI and Anthropic clients, aiohttp and google-genai. The pattern is
# anchored, so that a model reply which an exception quotes cannot match.
_STATUS_IN_MESSAGE = re.compile(
    r"(?:HTTP(?: Error)? |Error code: |(?:Client|Server) error ')(\d{3})\b"
    r"|(\d{3})(?: (?:Client|Server) Error|, message=| [A-Z_]+\.)"
)


def _get_class_names(error: BaseException) -> list[str]:
    """An exception from across the bridge carries its original class names."""
    return getattr(error, "class_names", None) or [base.__name__ for base in type(error).__mro__]


def _get_message(error: BaseException) -> str:
    """The message of an exception from across the bridge begins with its class name."""
    return str(error).removeprefix(f"{_get_class_names(error)[0]}: ")


def get_http_status(error: BaseException) -> int | None:
    """Returns the 4xx or 5xx status of an HTTP client's `error`, or None."""
    for holder in (error, getattr(error, "response", None)):
        for attribute in ("status_code", "status", "code"):
            status = getattr(holder, attribute, None)
            if isinstance(status, int) and 400 <= status < 600:
                return status
    match = _STATUS_IN_MESSAGE.match(_get_message(error))
    return int(match[1] or match[2]) if match else None


def _is_transient_type(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError | socket.gaierror | WorldError):
        return True
    status = get_http_status(error)
    if status is not None:
        return status >= 500 or status in _TRANSIENT_STATUSES
    if _OUT_OF_MEMORY_MESSAGE.match(_get_message(error)):
        return True
    return any(map(_TRANSIENT_CLASS_NAME.fullmatch, _get_class_names(error)))


def _list_causes(error: BaseException) -> list[BaseException]:
    """Returns `error` and the exceptions that it was raised `from`."""
    chain = [error]
    while chain[-1].__cause__ is not None and chain[-1].__cause__ not in chain:
        chain.append(chain[-1].__cause__)
    return chain


def _parse_retry_after(headers: Any) -> float:
    """`Retry-After` is in seconds or an HTTP date. OpenAI's servers also send it in milliseconds."""
    with contextlib.suppress(TypeError, ValueError):
        return float(headers.get("retry-after-ms")) / 1000
    text = headers.get("Retry-After")
    with contextlib.suppress(TypeError, ValueError):
        return float(text)
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return parsedate_to_datetime(text).timestamp() - time.time()
    return 0.0


def get_retry_after(error: BaseException) -> float:
    """Returns the seconds to wait that the HTTP response behind `error` requests, up to a day, or else 0."""
    for cause in _list_causes(error):
        for holder in (cause, getattr(cause, "response", None)):
            headers = getattr(holder, "headers", None)
            seconds = _parse_retry_after(headers) if hasattr(headers, "get") else 0.0
            if seconds > 0:
                return min(seconds, _MAX_RETRY_AFTER_SECONDS)
    return 0.0


def is_transient(error: BaseException) -> bool:
    """Returns whether `error`, or an exception that it was raised `from`, is not the agent's fault.

    That is a timeout, a connection error, HTTP 401 to 404, 408, 429 or 5xx, an out-of-memory error, or a lost
    simulator or bridge process.
    """
    return any(map(_is_transient_type, _list_causes(error)))
