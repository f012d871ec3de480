"""Fixtures shared by the AI2-THOR tests."""

import json
import sys
from pathlib import Path

import pytest

from navstress.core.contracts import ObservationRequest
from tests.support import fake_checkout, fake_unity


class FakeUnity:
    """Installs the fake Unity process behind the real client, and reads its command log."""

    def __init__(self, directory, monkeypatch):
        self._directory, self._monkeypatch = directory, monkeypatch
        variables, self.controller = fake_unity.install(directory)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        self._log = Path(variables["STAND_IN_LOG"])

    def set_faults(self, **faults):
        self._monkeypatch.setenv("STAND_IN_FAULTS", json.dumps(faults))

    def write_houses(self, *houses):
        path = self._directory / "houses.jsonl"
        path.write_text("".join(json.dumps(house) + "\n" for house in houses))
        return str(path)

    def get_commands(self, *actions):
        commands = map(json.loads, self._log.read_text().splitlines()) if self._log.exists() else ()
        return [command for command in commands if not actions or command["action"] in actions]


@pytest.fixture
def unity(tmp_path, monkeypatch):
    return FakeUnity(tmp_path, monkeypatch)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield fake_checkout.write_checkout(tmp_path / "checkout")
    for name in [name for name in sys.modules if name.partition(".")[0] in fake_checkout.PACKAGES]:
        del sys.modules[name]


def get_observations(world, body, *levels, sensors=("rgb",)):
    return world.observe([ObservationRequest(body, level, (), 0) for level in levels], sensors)
