"""The code fingerprint."""

import pytest

from navstress.components import fingerprints


@pytest.mark.parametrize(("constant", "missing"), [("_HASHED_PACKAGES", "moved"), ("_HASHED_MODULES", "core/moved.py")])
def test_package_hash_fails_on_missing_source(monkeypatch, constant, missing):
    monkeypatch.setattr(fingerprints, constant, (*getattr(fingerprints, constant), missing))
    with pytest.raises(FileNotFoundError, match="moved"):
        fingerprints.hash_package()
