import importlib
import sys

KERNEL_SOURCE = """
import kernel_dependency
from navstress.utils.kernel_cache import compile_cached

@compile_cached([kernel_dependency])
def get_value():
    return kernel_dependency.VALUE
"""


def test_cache_is_reused_until_dependency_changes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "cached_kernel.py").write_text(KERNEL_SOURCE)
    results = []
    for value in (1, 1, 2):
        (tmp_path / "kernel_dependency.py").write_text(f"VALUE = {value}")
        kernel = importlib.import_module("cached_kernel").get_value
        results.append((kernel(), kernel.stats.cache_hits.total()))
        del sys.modules["cached_kernel"], sys.modules["kernel_dependency"]
    assert results == [(1, 0), (1, 1), (2, 0)]
