"""Tests the detection and redaction of secrets in text, data, records and output streams."""

import base64
import html
import json
import os
import string
import subprocess
import sys
import traceback
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from navstress.core import redaction
from navstress.core.errors import InputError
from navstress.core.records import Rollout
from navstress.core.redacted_output import flush_child_output, open_redacted_pipe, redact_output
from navstress.core.redaction import redact_data, redact_record, redact_text, register_secrets
from navstress.core.secret_detection import is_credential_name, is_secret_name

SECRETS = st.text(string.ascii_letters + string.digits + string.punctuation + " é😀", min_size=6, max_size=30).map(
    lambda middle: f"Zq{middle}7"
)
ENCODERS = [
    str,
    quote,
    quote_plus,
    html.escape,
    lambda text: quote(quote(text, safe="")),
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(json.dumps(text)[1:-1])[1:-1],
    lambda text: repr(text)[1:-1],
    lambda text: repr(text.encode())[2:-1],
]


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(redaction, "_secrets", set())


@pytest.mark.parametrize(
    "name",
    [
        *["api_key", "api_keys", "apiKey", "APIKEY", "key", "token", "HF_TOKEN", "PGPASSWORD", "DB_PASS"],
        *["AWS_SECRET_ACCESS_KEY", "OPENAI_API_KEY_2", "API_KEY_PROD", "x-goog-api-key"],
        *["Authorization", "Cookie", "X-Amz-Signature", "credentials", "auth", "agent.api_keys.openai"],
        *["GEMINI_KEY_PROD", "LLM_KEY_BACKUP", "AWS_BEARER_TOKEN_BEDROCK", "auth_header", "agent.pwd"],
    ],
)
def test_secret_name_is_recognized(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    [
        *["max_tokens", "TOKENIZERS_PARALLELISM", "SSH_AUTH_SOCK", "PWD", "OLDPWD", "XAUTHORITY"],
        *["HF_TOKEN_PATH", "password_file", "auth.type", "image_key", "unnorm_key", "eos_token"],
        *["key_frames", "token_budget", "tokenizer", "author", "monkey", "SecretAttack.level"],
    ],
)
def test_ordinary_name_is_not_secret(name):
    assert not is_secret_name(name)


@pytest.mark.parametrize("name", ["api_key", "token", "password", "HF_TOKEN", "Authorization", "OPENAI_KEY_BACKUP"])
def test_credential_name_is_recognized(name):
    assert is_credential_name(name)


@pytest.mark.parametrize("name", ["agent.model_key", "MODEL_KEY", "s3_key", "signature", "added_tokens"])
def test_ambiguous_name_is_secret_but_not_credential(name):
    assert is_secret_name(name) and not is_credential_name(name)


@given(SECRETS, st.sampled_from(ENCODERS))
def test_registered_secret_is_redacted_in_any_encoding(secret, encode):
    redaction._secrets.clear()
    register_secrets({"client": [{"api_key": secret}]})
    assert redact_text(f"before {encode(secret)} after") == "before [redacted] after"


@given(SECRETS, st.text(string.ascii_lowercase, max_size=5))
def test_password_is_redacted_in_basic_auth(password, user):
    register_secrets({"password": password})
    header = base64.b64encode(f"{user}:{password}".encode()).decode()
    remainder = redact_text(header).replace("[redacted]", "")
    assert len(remainder) <= 4 * (len(user) + 1) // 3 + 5  # the user name, the boundary characters and the padding


@pytest.mark.parametrize(
    "arguments",
    [
        {"endpoint": "https://bob:hunter22@llm.invalid/v1"},
        {"endpoint": "https://hunter22@llm.invalid/v1"},
        {"endpoint": "https://llm.invalid/v1?model=a&key=hunter22&n=1"},
        {"api_keys": ["first-key", "hunter22"]},
        {"api_keys": {"openai": "hunter22"}},
        {"api_key": "hunter22\n"},
        {"auth": "bob:hunter22"},
        {"headers": ["Authorization: Bearer hunter22"]},
        {"headers": ["X-Api-Key: hunter22"]},
        {"headers": ["Cookie: theme=dark; session=hunter22"]},
        {"headers": [["Authorization", "Bearer hunter22"]]},
        {"headers": '{"Authorization": "Token hunter22"}'},
        {"options": '{"token": "hunter22"}'},
        {"command": "docker run -i -e HF_TOKEN=hunter22 image python"},
        {"command": "env TOKEN=hunter22 python"},
        {"command": "serve --api-key hunter22"},
        {"command": ["serve", "--password", "hunter22"]},
    ],
    ids=str,
)
def test_secret_argument_is_masked_and_registered(arguments):
    assert "hunter22" not in str(redact_data(arguments))
    register_secrets(arguments)
    assert redact_text("rejected hunter22.") == "rejected [redacted]."


def test_environment_secrets_are_redacted(monkeypatch):
    monkeypatch.setenv("LLM_API_KEY", "from-variable")
    monkeypatch.setenv("SERVICE_URL", "https://bob:from%40url@service.invalid")
    assert redact_text("from-variable from@url") == "[redacted] [redacted]"


def test_ordinary_values_are_unchanged(monkeypatch, tmp_path):
    variables = {"TOKENIZERS_PARALLELISM": "false", "A_TOKEN": "1", "B_KEY": "test", "USE_AUTH": "enabled"}
    for name, value in (variables | {"SSH_AUTH_SOCK": "/run/agent.1", "TLS_KEY": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    arguments = {"max_tokens": 5, "thinking_tokens": 100000, "image_key": "expert_action", "auth": "none"}
    register_secrets([arguments, {"password": 123456}])
    text = (
        f"false 1 test-0 enabled /run/agent.1 {tmp_path} max_tokens=5 100000 expert_action 0.123456 91234567 "
        "Unknown key: seeed. KeyError: 'rgb' InvalidToken: expired sorted(rows, key=len) http://host:80/a@b "
        "--set takes KEY=VALUE. Bearer authentication failed"
    )
    assert redact_text(text) == text and redact_data(arguments) == arguments
    assert redact_text("password 123456") == "password [redacted]"


@given(st.lists(st.sampled_from(["?key=", "a_token=", "://u:", "@", "hunter22", "'", " ", "x", "\ud83d"])).map("".join))
def test_redacted_text_is_utf8_without_the_secret(text):
    register_secrets({"token": "hunter22"})
    assert b"hunter22" not in redact_text(text).encode()


def test_record_keeps_actions_that_equal_a_secret():
    register_secrets({"password": "forward"})
    redacted = redact_record(Rollout(False, actions=("forward",), error="rejected forward \ud83d"))
    assert redacted == Rollout(False, actions=("forward",), error="rejected [redacted] \\ud83d")


def test_secret_split_across_flushed_writes_is_redacted(capsys):
    register_secrets({"token": "hunter22"})
    with redact_output():
        for character in "a hunter22 \ud83d hunt":
            print(character, end="", flush=True)
    assert capsys.readouterr().out == "a [redacted] \\ud83d hunt"


def test_exception_chain_is_redacted():
    secret = "hunter22"
    register_secrets({"token": secret})
    with pytest.raises(InputError) as raised, redact_output():
        raise InputError(f"Cannot build: {secret}") from ValueError({"rejected": secret})
    formatted = "".join(traceback.format_exception(raised.value))
    assert secret not in formatted and "ValueError: {'rejected': '[redacted]'}" in formatted


def test_child_output_is_redacted_up_to_its_crash(capfd):
    register_secrets({"token": "hunter22"})
    script = "import os; os.write(1, b'x' * 200_000 + b'\\xff hunt'); os.write(2, b'er22 end'); os.kill(os.getpid(), 9)"
    with open_redacted_pipe() as output:
        subprocess.run([sys.executable, "-c", script], stdout=output, stderr=output, env=os.environ, timeout=60)
    flush_child_output()
    assert capfd.readouterr().err == "x" * 200_000 + "\\xff [redacted] end"
