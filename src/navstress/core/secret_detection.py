"""Recognizes secrets by the name that they are stored under, or by their context in a string.

Every secret is redacted from the output. A credential is a secret that certainly does not select behavior, such as
`api_key`, so it is also excluded from an agent's identity. Other secret names, such as `model_key`, are ambiguous.

These are secrets:

- An agent, world or attack argument at any depth, or an environment variable, whose name suggests one: `api_key`,
  `api_keys`, `token`, `client.password`, `credentials`, `auth`, `OPENAI_API_KEY`, `HF_TOKEN`, `PGPASSWORD`.
- Credentials in a URL, as its password or as a query parameter such as `key`.
- An HTTP header such as `Authorization`, `X-Api-Key` or `Cookie`.
- An option in a bridge command, such as `-e HF_TOKEN=TOKEN` or `--api-key KEY`.
- A key in the format of OpenAI, Anthropic, Hugging Face, GitHub or Google.

`max_tokens`, `image_key`, `eos_token`, `password_file` and `SSH_AUTH_SOCK` are not secrets. Credentials are those in
URLs, in headers and in a provider's format, values with names such as `api_key`, `token`, `password`, `pwd`,
`auth_header` and `OPENAI_KEY_BACKUP`, and text files with such a name (`credentials.json`, `hf_token.txt`).
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

PLACEHOLDER = "[redacted]"

type NamePredicate = Callable[[str], bool]

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD_WORD = re.compile(r"\w*(secret|passw(or)?d|passphrase|credential|apikey)s?")
_KEY_WORD = re.compile(r"(?!(mon|don|tur|hot|hoc|joc)key)\w*(key|token)s?")
_CREDENTIAL_SUFFIX = re.compile(r"auth|authori[sz]ation|bearer|cookies?|jwt|pat|pwd")
_CREDENTIAL_QUALIFIER = re.compile(
    r"api|access|auth|bearer|oauth|private|refresh|db|mysql|redis|smtp|proxy|user|admin"
    r"|anthropic|aws|azure|claude|gemini|github|gitlab|google|groq|hf|hub|huggingface|mistral|openai|openrouter|wandb"
)
# These distinguish several values of one secret, as in `LLM_KEY_PROD` and `auth_header`.
_VARIANT_SUFFIX = re.compile(r"prod|production|dev|test|staging|backup|fallback|primary|secondary|old|headers?|value")
# A key or token with one of these qualifiers is a dictionary key or a language model's token.
_DATA_QUALIFIER = re.compile(
    r"action|cache|camera|checkpoint|ckpt|config|data|depth|dict|feature|frame|goal|group|image|img|index|info|input"
    r"|instruction|label|lookup|metric|norm|obs|observation|output|policy|pose|primary|prompt|public|reward|rgb|sensor"
    r"|sort|state|target|task|text|unnorm|weights?"
    r"|bos|cls|completion|end|eos|mask|max|min|new|num|pad|sep|special|start|stop|unk"
)
_METADATA_WORD = re.compile(
    r"backend|count|dir|directory|enabled|endpoint|env|file|helper|id|length|method|mode|name|path|provider|region|scheme"
    r"|scopes?|sock|source|store|timeout|type|uri|url|user|username|var"
)
_KEYWORD_VALUE = re.compile(
    r"|true|false|yes|no|on|off|none|null|auto|default|enabled|disabled|required|optional|basic|bearer|empty",
    re.IGNORECASE,
)

_CREDENTIAL_PATTERNS = (
    # The password in a URL. The lookahead excludes a port number.
    re.compile(r"""://[^\s/:@"]*:(?!\d+[/?#'",])([^\s/"]{1,4096}|(?:(?!://)[^\s@"]){1,4096})@"""),
    # A token in the position of the user name.
    re.compile(r"""https?://([^\s/:@?"']+):?@"""),
    re.compile(r"\bBearer +(?![a-z]+\b(?![-.]\w))([\w.~+/=-]{8,})"),
    # The key formats of OpenAI, Anthropic, Hugging Face, GitHub and Google.
    re.compile(r"(?<![\w/-])(sk-[\w-]{32,}|(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|AIza[\w-]{35})"),
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,200}+)(?P<separator>=(?!=)|["']?: *| = (?=["'])| +(?=[^\s-]))"""
)
_ASSIGNED_VALUE = re.compile(
    r"""(?:b?["'])?(?:Bearer|Basic|Token)\ +([^\s"',]+)
    | b?"((?:[^"\\\n]|\\.)*)" | b?'((?:[^'\\\n]|\\.)*)'
    | (hidden\ \([0-9a-f]{6}\))  # the hash that formats 1 and 2 store
    | (\[[^\]\n]*\])
    | ([^\s&"',;(){}$][^\s&"',;)]*)""",
    re.VERBOSE,
)
_URL_CREDENTIAL_NAME = re.compile(r"key|sig|[\w-]*signature|[\w-]*-token", re.IGNORECASE)
_COOKIE_VALUE = re.compile(r"""["']?([^\n"']+)""")


def _split_name(name: str) -> list[str]:
    """Returns the lowercase words of the last component of a dotted `name`, without variant suffixes."""
    words = [word.lower() for word in _WORD.findall(name.rpartition(".")[2])]
    while len(words) > 1 and _VARIANT_SUFFIX.fullmatch(words[-1]):
        words.pop()
    return words


def _matches_parent(name: str, predicate: NamePredicate) -> bool:
    """The parent of a dotted name is a table, as in `api_keys.openai`, unless it is the class name of an attack."""
    parent = name.rpartition(".")[0]
    return parent[:1].islower() and predicate(parent)


@functools.lru_cache(maxsize=4096)
def is_credential_name(name: str) -> bool:
    """Returns whether `name` certainly denotes a credential.

    `api_keys`, `HF_TOKEN` and `headers.Authorization` do. `model_key` and `signature` may select behavior instead.
    """
    if name == "PWD" or is_metadata_name(name.rpartition(".")[2]):
        return False
    words = _split_name(name)
    if words == ["token"] or (words and _CREDENTIAL_SUFFIX.fullmatch(words[-1])):
        return True
    for qualifier, word in itertools.pairwise(["", *words]):
        if _PASSWORD_WORD.fullmatch(word):
            return True
        if _CREDENTIAL_QUALIFIER.fullmatch(qualifier) and (_KEY_WORD.fullmatch(word) or word in ("pass", "pwd")):
            return True
    return _matches_parent(name, is_credential_name)


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Returns whether an argument, header, query parameter or environment variable `name` may denote a secret.

    Credential names, `model_key` and `signature` may. `max_tokens`, `image_key` and `SSH_AUTH_SOCK` do not.
    """
    if is_metadata_name(name.rpartition(".")[2]):
        return False
    qualifier, word = ["", "", *_split_name(name)][-2:]
    is_key = _KEY_WORD.fullmatch(word) and not _DATA_QUALIFIER.fullmatch(qualifier)
    if is_key or word in ("sig", "signature"):
        return True
    return is_credential_name(name) or _matches_parent(name, is_secret_name)


def is_metadata_name(name: str) -> bool:
    """Returns whether `name` describes a secret without holding it, as `password_file` and `auth.type` do."""
    words = _WORD.findall(name)
    return bool(words and _METADATA_WORD.fullmatch(words[-1].lower()))


def is_secret_value(name: str, value: object, predicate: NamePredicate = is_secret_name) -> bool:
    """Returns whether a scalar is a secret. Counts and keywords, such as `none`, are not.

    Args:
        name: The name that `value` is stored under.
        value: The scalar.
        predicate: Selects the names of secrets.
    """
    if isinstance(value, bool) or not isinstance(value, str | int) or not predicate(name):
        return False
    text = str(value)
    is_count = text.isdecimal() and (name.lower().endswith("tokens") or len(text) < 4)
    return not (is_count or _KEYWORD_VALUE.fullmatch(text) or text.startswith(PLACEHOLDER))


def _is_secret_assignment(assignment: re.Match[str], predicate: NamePredicate) -> bool:
    """Excludes prose and source code, such as `Unknown key: x` and `sorted(rows, key=len)`."""
    name, separator = assignment["name"], assignment["separator"]
    if name.startswith("--"):
        return predicate(name)
    if separator.isspace() or name.endswith(".py") or not is_secret_name(name):
        return False
    is_query_parameter = assignment.string.endswith(("?", "&"), 0, assignment.start())
    if is_query_parameter and _URL_CREDENTIAL_NAME.fullmatch(name):
        return True
    if not predicate(name):
        return False
    is_quoted_name = separator.startswith(("'", '"'))
    if is_query_parameter or is_quoted_name:
        return True
    if "=" in separator:
        return name.lower() not in ("key", "keys")
    is_prose = name.lower().rstrip("s") in ("key", "token", "auth", "credential", "secret", "sig", "signature")
    is_class_name = name.isalpha() and name[0].isupper() and len(_WORD.findall(name)) > 1
    return not (is_prose or is_class_name)


def find_secret_spans(text: str, predicate: NamePredicate = is_secret_name) -> Iterator[tuple[int, int]]:
    """Yields the (start, end) offsets of URL credentials and of secret parameters, headers and options.

    Args:
        text: The text to search.
        predicate: Selects the names of secrets.
    """
    matches = [match for pattern in _CREDENTIAL_PATTERNS for match in pattern.finditer(text)]
    position = 0
    for assignment in _ASSIGNMENT.finditer(text):
        if assignment.end() < position or not _is_secret_assignment(assignment, predicate):
            continue
        is_cookie = assignment["name"].lower().endswith("cookie") and ":" in assignment["separator"]
        value = (_COOKIE_VALUE if is_cookie else _ASSIGNED_VALUE).match(text, assignment.end())
        if value and is_secret_value(assignment["name"], value[value.lastindex or 0]):
            matches.append(value)
            position = value.end()
    return (match.span(match.lastindex or 0) for match in matches)


def get_child_name(parent_name: str, key: object, predicate: NamePredicate = is_secret_name) -> str:
    """Returns the name that applies to a mapping's entry. The entries of `api_keys` inherit that name.

    Args:
        parent_name: The name that the mapping is stored under.
        key: The entry's key.
        predicate: Selects the names of secrets.
    """
    return parent_name if predicate(parent_name) and not is_metadata_name(str(key)) else str(key)


def get_item_names(name: str, items: list[Any] | tuple[Any, ...]) -> list[str]:
    """Returns the name that applies to each of `items`: `name`, or the preceding header name or command-line option."""
    names = [name] * len(items)
    for index, previous in enumerate(items[:-1], start=1):
        is_name = isinstance(previous, str) and re.fullmatch(r"[\w-]{1,200}", previous) and is_secret_name(previous)
        if is_name and (len(items) == 2 or previous.startswith("--")):
            names[index] = previous
    return names


def find_secrets(value: object, name: str = "") -> Iterator[str]:
    """Yields the secrets at any depth of `value`, which may nest mappings, lists, tuples and dataclasses."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from find_secrets(item, get_child_name(name, key))
    elif isinstance(value, list | tuple):
        for item, item_name in zip(value, get_item_names(name, value), strict=True):
            yield from find_secrets(item, item_name)
    elif is_secret_value(name, value):
        yield str(value)
    if isinstance(value, str):
        yield from (value[start:end] for start, end in find_secret_spans(value))
