"""The process's registry of secret values, and their redaction from everything that is stored or printed.

Redaction also escapes lone surrogates, so its result can always be encoded as UTF-8.
"""

import base64
import dataclasses
import functools
import html
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from navstress.core.secret_detection import (
    PLACEHOLDER,
    NamePredicate,
    find_secret_spans,
    find_secrets,
    get_child_name,
    get_item_names,
    is_credential_name,
    is_secret_name,
    is_secret_value,
)

MIN_SECRET_LENGTH = 6
"""A shorter value, such as `1` or `test`, occurs by coincidence. It is redacted only by its name or context."""

_FREE_TEXT_FIELD = re.compile(r"error|exception|message|note|details|annotations")
_secrets: set[str] = set()


def escape_surrogates(text: str) -> str:
    """Returns `text` with each lone surrogate replaced by its backslash escape."""
    return text.encode("utf-8", "backslashreplace").decode()


def _split_secret(secret: str) -> Iterator[str]:
    """Yields `secret` and the components that a program may print separately."""
    yield from (secret, unquote(secret))
    yield from (line for line in secret.splitlines() if len(line) >= 16)
    # The token of `Bearer TOKEN`, the password of `user:password`, cookie values and comma-separated keys.
    yield from re.findall(r"(?:^(?:Bearer|Basic|Token) +|^\w+:(?!//)|\w=)([^\s;=]+)", secret)
    if "," in secret:
        yield from (item for item in secret.split(",") if len(item) >= 16)


def register_secrets(value: object, name: str = "") -> None:
    """Adds the secrets in `value` to the registry, for the lifetime of the process.

    Args:
        value: A string, or nested mappings, lists, tuples and dataclasses, such as a suite or an agent's arguments.
        name: The name that `value` is stored under.
    """
    for secret in find_secrets(value, name):
        if "/" in secret and os.path.exists(secret):  # the path of a key file is not the key
            continue
        components = {component.strip() for component in _split_secret(secret)}
        _secrets.update(item for item in components if len(item) >= MIN_SECRET_LENGTH and item not in PLACEHOLDER)


@functools.lru_cache(maxsize=1)
def _register_environment(variables: tuple[tuple[str, str], ...]) -> None:
    register_secrets(dict(variables))


def get_secrets() -> frozenset[str]:
    """Returns the registered secrets, including those in the current environment variables."""
    _register_environment(tuple(os.environ.copy().items()))
    return frozenset(_secrets)


def _build_character_pattern(character: str, count: int) -> str:
    """Matches `count` repetitions of `character`, each literal or escaped for a URL, JSON, HTML or `repr`."""
    if character.isascii() and character.isalnum():
        return character * count
    if character == "\\":
        return rf"(?:\\|%(?:25)?5[Cc]){{{count},{4 * count}}}"
    encoded = character.encode("utf-8", "surrogatepass")
    literals = {character, html.escape(character), "+" if character == " " else character}
    literals |= {json.dumps(character)[1:-1], ascii(character)[1:-1], repr(encoded)[2:-1]}
    percent_encoded = "".join(f"%(?:25)?(?i:{byte:02x})" for byte in encoded)
    alternatives = "|".join(map(re.escape, sorted(literals, key=len, reverse=True)))
    return rf"(?:{percent_encoded}|\\{{0,3}}(?:{alternatives})){{{count}}}"


@functools.cache
def _compile_secret_pattern(secret: str) -> re.Pattern[str]:
    """Matches `secret` in any escaping, and inside base64 text such as a basic-auth header."""
    pattern = "".join(_build_character_pattern(key, len(list(run))) for key, run in itertools.groupby(secret))
    if secret.isdecimal():  # not inside a longer number
        pattern = rf"(?<![\d.]){pattern}(?!\d)"
    encoded = secret.encode("utf-8", "surrogatepass")
    alternatives = [pattern]
    # Base64 encodes 6 bits per character. At byte offset k of a 3-byte group, the characters that depend only on
    # n secret bytes are those from ceil(8k / 6) to floor(8(k + n) / 6).
    for offset in range(3):
        start, end = -(-8 * offset // 6), 8 * (offset + len(encoded)) // 6
        alternatives.append(re.escape(base64.b64encode(bytes(offset) + encoded)[start:end].decode()))
    return re.compile("|".join(alternatives))


def _redact(text: str, secrets: Iterable[str], predicate: NamePredicate = is_secret_name) -> str:
    spans = [match.span() for secret in secrets for match in _compile_secret_pattern(secret).finditer(text)]
    pieces: list[str] = []
    position = 0
    for start, end in sorted([*spans, *find_secret_spans(text, predicate)]):
        if start > position or not pieces:  # overlapping spans share one placeholder
            pieces += [text[position:start], PLACEHOLDER]
        position = max(position, end)
    return escape_surrogates("".join(pieces) + text[position:])


def redact_text(text: str) -> str:
    """Returns `text` with every registered or recognizable secret replaced by `PLACEHOLDER`."""
    return _redact(text, get_secrets())


def _redact_data(value: Any, name: str, secrets: frozenset[str], predicate: NamePredicate) -> Any:
    if isinstance(value, Mapping):
        redacted = {}
        for key, item in value.items():
            redacted_key = _redact_data(key, "", frozenset(), predicate)
            redacted[redacted_key] = _redact_data(item, get_child_name(name, key, predicate), secrets, predicate)
        return redacted
    if isinstance(value, list | tuple):
        named_items = zip(value, get_item_names(name, value), strict=True)
        items = [_redact_data(item, item_name, secrets, predicate) for item, item_name in named_items]
        return items if isinstance(value, list) else tuple(items)
    if is_secret_value(name, value, predicate):
        return PLACEHOLDER
    return _redact(value, secrets, predicate) if isinstance(value, str) else value


def redact_data(value: Any, name: str = "", *, use_registry: bool = True) -> Any:
    """Returns a copy of JSON-like data without secrets. Nothing derived from a secret remains, not even a hash.

    Args:
        value: Settings, arguments or an identity.
        name: The name that `value` is stored under.
        use_registry: If false, redact only by name and context, so that every process gets the same result.
    """
    return _redact_data(value, name, get_secrets() if use_registry else frozenset(), is_secret_name)


def remove_credentials(value: Any, name: str = "") -> Any:
    """Returns a copy of JSON-like data without credentials. It may still hold ambiguous secrets, so only hash it.

    Args:
        value: Arguments, a command line or the value of an environment variable.
        name: The name that `value` is stored under.
    """
    return _redact_data(value, name, frozenset(), is_credential_name)


def _map_strings(value: Any, transform: Callable[[str], str], free_text_transform: Callable[[str], str]) -> Any:
    """Applies `free_text_transform` to the strings under free-text fields of `value`, and `transform` to the others."""

    def map_item(item: Any, field_name: str = "") -> Any:
        if isinstance(item, float | int | None):
            return item
        is_free_text = _FREE_TEXT_FIELD.search(field_name)
        return _map_strings(item, free_text_transform if is_free_text else transform, free_text_transform)

    if isinstance(value, str):
        return transform(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: map_item(getattr(value, name), name) for name in names})
    if isinstance(value, tuple) and all(isinstance(item, float | int) for item in value):
        return value  # Rebuilding a pose from its elements would lose its height.
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(map_item, value, value._fields, strict=True))
    if isinstance(value, list | tuple):
        return type(value)(map(map_item, value))
    if isinstance(value, Mapping):
        return {escape_record(key): map_item(item) for key, item in value.items()}
    return value


def escape_record[Record](record: Record) -> Record:
    """Returns a copy of a dataclass, a named tuple or JSON-like data with all lone surrogates escaped."""
    return _map_strings(record, escape_surrogates, escape_surrogates)


def redact_record[Record](record: Record) -> Record:
    """Returns a copy of a dataclass or named tuple, such as a `Rollout`, that is safe to store.

    Errors, notes, details and annotations are redacted. In identifiers, actions and instructions, which a replay
    depends on, only surrogates are escaped.
    """
    get_secrets_once = functools.cache(get_secrets)
    return _map_strings(record, escape_surrogates, lambda text: _redact(text, get_secrets_once()))
