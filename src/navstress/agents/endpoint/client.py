"""Sends one chat request with the official OpenAI client, and converts its errors."""

from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from navstress.agents.endpoint.prompts import Messages
from navstress.core.errors import NavstressError, SetupError
from navstress.core.redaction import escape_surrogates, redact_text

_TOKEN_COUNTS = ("prompt_tokens", "completion_tokens")


class EndpointError(NavstressError):
    """A request failed. Its cause decides whether it is retried.

    Attributes:
        status_code: The HTTP status of the response, if there was one.
    """

    status_code: int | None = None


class Completion(NamedTuple):
    """A model's reply, whether the token limit ended it, and the token counts that the server reported."""

    text: str
    is_truncated: bool
    usage: dict[str, float]


class ChatClient:
    """A connection pool to one endpoint. It is thread-safe.

    It neither retries, so that navstress counts every request, nor follows a redirect to another address.

    Args:
        base_url: The URL that precedes `/chat/completions`. Its query, such as an API version, follows that path.
        api_key: The bearer token.
        timeout: The seconds that a request may take.

    Raises:
        SetupError: If the client library is not installed.
    """

    def __init__(self, base_url: str, api_key: str, timeout: float) -> None:
        try:
            import openai
        except ImportError as error:
            raise SetupError('--agent openai needs the `openai` extra: pip install ".[openai]"') from error
        self._base_url = base_url
        self._client_error = openai.OpenAIError
        http_client = openai.DefaultHttpxClient(follow_redirects=False)
        url, _, query = base_url.partition("?")
        client = openai.OpenAI(
            base_url=url,
            default_query=dict(parse_qsl(query, keep_blank_values=True)),
            api_key=api_key,
            timeout=timeout,
            max_retries=0,
            http_client=http_client,
        )
        self._completions = client.chat.completions

    def request_completion(self, model: str, messages: Messages, fields: Mapping[str, Any]) -> Completion:
        """Returns the reply of `model` to `messages`. `fields` are added to the request's JSON body.

        Raises:
            EndpointError: If the request fails, or the response is not a chat completion.
        """
        try:
            response = self._completions.create(model=model, messages=messages, extra_body=dict(fields))  # type: ignore[arg-type]
        except self._client_error as cause:
            detail = f" ({cause.__cause__})" if cause.__cause__ else ""
            error = EndpointError(f"The request to {self._base_url} failed: {cause}{detail}")
            error.status_code = getattr(cause, "status_code", None)
            raise error from cause
        except ValueError as cause:
            raise self._create_protocol_error(cause) from ConnectionError()
        try:
            choice = response.choices[0]
            text = choice.message.content or choice.message.refusal or ""
            if isinstance(text, list):  # Some reasoning models return content parts.
                text = "".join(part["text"] for part in text if part["type"] == "text")
            usage = {name: getattr(response.usage, name, None) or 0 for name in _TOKEN_COUNTS}
            return Completion(escape_surrogates(str(text)), choice.finish_reason == "length", usage)
        except AttributeError, LookupError, TypeError:
            raise self._create_protocol_error(response) from ConnectionError()

    def _create_protocol_error(self, response: object) -> EndpointError:
        """A proxy's error page is not the model's reply, so the caller raises this from a transient error."""
        return EndpointError(f"{self._base_url} did not return a chat completion: {redact_text(str(response))[:300]!r}")
