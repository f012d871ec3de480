import pytest

from navstress.perception import hardware
from navstress.perception.layers import has_bfloat16


def test_bfloat16_check_agrees_with_torch():
    assert hardware.may_support_bfloat16() or not has_bfloat16()


@pytest.mark.parametrize(
    ("has_driver", "has_instructions", "expected"), [(False, False, False), (True, False, True), (False, True, True)]
)
def test_bfloat16_needs_gpu_driver_or_cpu_instructions(monkeypatch, has_driver, has_instructions, expected):
    monkeypatch.delenv("NAVSTRESS_DEVICE", raising=False)
    monkeypatch.setattr(hardware, "_has_gpu_driver", lambda: has_driver)
    monkeypatch.setattr(hardware, "get_host_cpu_features", lambda: {"avx512bf16": has_instructions})
    assert hardware.may_support_bfloat16() == expected
