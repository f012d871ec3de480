"""The on-disk cache: checksums, eviction, permissions, and unwritable directories."""

import errno
import os
import stat
import subprocess
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from navstress.core.errors import InputError
from navstress.utils import cache

PAYLOAD = bytes(range(256)) * 40


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("NAVSTRESS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def list_entries():
    return sorted(path.name for path in cache.get_cache_directory().iterdir())


def test_stored_entry_is_not_computed_again():
    assert cache.get_or_compute("key", lambda: PAYLOAD) == PAYLOAD
    assert cache.get_or_compute("key", pytest.fail) == PAYLOAD
    assert list_entries() == ["key"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(offset=st.integers(0, len(PAYLOAD) - 2), truncate=st.booleans())
def test_damaged_entry_is_computed_again(offset, truncate):
    cache.write_entry("key", PAYLOAD)
    path = cache.get_cache_directory() / "key"
    contents = path.read_bytes()
    path.write_bytes(contents[:offset] if truncate else contents[:offset].ljust(len(contents), b"\0"))
    assert cache.read_entry("key") is None
    assert cache.get_or_compute("key", lambda: PAYLOAD) == PAYLOAD == cache.read_entry("key")


def test_entry_under_another_key_is_rejected():
    cache.write_entry("first", PAYLOAD)
    (cache.get_cache_directory() / "first").rename(cache.get_cache_directory() / "second")
    assert cache.read_entry("second") is None


def test_least_recently_used_entry_is_evicted(cache_root, monkeypatch):
    monkeypatch.setenv("NAVSTRESS_CACHE_GB", str(3.5 * len(PAYLOAD) / 2**30))
    cache_root.mkdir()
    (cache_root / "user-file").write_bytes(10 * PAYLOAD)
    for key in "abc":
        cache.write_entry(key, PAYLOAD)
    cache.read_entry("a")
    cache.write_entry("d", PAYLOAD)
    assert list_entries() == ["a", "c", "d"]
    assert cache.get_or_compute("oversized", lambda: 4 * PAYLOAD) == 4 * PAYLOAD
    assert list_entries() == ["a", "c", "d"] and (cache_root / "user-file").exists()


@pytest.mark.parametrize("limit", ["-1", "nan", "inf", "4GB"])
def test_invalid_size_limit_is_rejected(limit, monkeypatch):
    monkeypatch.setenv("NAVSTRESS_CACHE_GB", limit)
    with pytest.raises(InputError, match=f"NAVSTRESS_CACHE_GB.*{limit}"):
        cache.write_entry("key", PAYLOAD)


def test_entries_are_private_under_any_umask(cache_root):
    previous_umask = os.umask(0)
    try:
        cache.get_or_compute("key", lambda: PAYLOAD)
    finally:
        os.umask(previous_umask)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (cache_root, *sorted(cache_root.rglob("*")))]
    assert modes == [0o700, 0o700, 0o600]


@pytest.mark.parametrize("error_number", [errno.EROFS, errno.ENOSPC])
def test_unwritable_cache_serves_hits_and_computes_misses(error_number, monkeypatch):
    cache.write_entry("stored", PAYLOAD)

    def fail_write(*arguments, **keywords):
        raise OSError(error_number, os.strerror(error_number))

    with monkeypatch.context() as patched:  # permissions do not restrict root, so the system calls are replaced
        for function_name in ("open", "mkdir", "utime", "unlink", "replace"):
            patched.setattr(os, function_name, fail_write)
        patched.setattr(tempfile, "NamedTemporaryFile", fail_write)
        results = [cache.get_or_compute("stored", pytest.fail), cache.get_or_compute("missing", lambda: b"computed")]
    assert results == [PAYLOAD, b"computed"] and list_entries() == ["stored"]


def test_cache_directory_that_cannot_be_created_is_skipped(cache_root):
    cache_root.write_text("a regular file")
    assert cache.get_or_compute("key", lambda: PAYLOAD) == PAYLOAD


def test_concurrent_processes_read_correct_entries_during_eviction(monkeypatch):
    monkeypatch.setenv("NAVSTRESS_CACHE_GB", str(35_000 / 2**30))
    script = """
from navstress.utils.cache import get_or_compute
for index in range(150):
    expected = bytes([index % 7]) * 10_000
    assert get_or_compute(f"key-{index % 7}", lambda: expected) == expected
"""
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(3)]
    assert [process.wait(60) for process in processes] == [0, 0, 0]
    assert sum(path.stat().st_size for path in cache.get_cache_directory().iterdir()) <= 35_000
