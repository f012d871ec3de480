import numpy as np
import pytest
import torch

from navstress.agents.policy.agent import PolicyAgent
from navstress.perception.segmenter import Segmenter
from navstress.utils.arithmetic import pin_cuda_arithmetic

CUDNN, MATMUL = torch.backends.cudnn, torch.backends.cuda.matmul
PINNED_FLAGS = (True, False, "ieee", "ieee", "ieee", False)


def get_flags():
    precisions = (backend.fp32_precision for backend in (CUDNN.conv, CUDNN.rnn, MATMUL))
    return CUDNN.deterministic, CUDNN.benchmark, *precisions, torch.backends.cuda.mem_efficient_sdp_enabled()


@pytest.fixture
def user_flags(monkeypatch):
    """Those of an agent that enables TF32 and autotuning."""
    monkeypatch.setattr(CUDNN, "benchmark", True)
    MATMUL.fp32_precision = "tf32"
    yield get_flags()
    MATMUL.fp32_precision = "none"


def test_flags_are_restored_after_exception(user_flags):
    with pytest.raises(ZeroDivisionError), pin_cuda_arithmetic("cuda"):
        assert get_flags() == PINNED_FLAGS
        raise ZeroDivisionError
    assert get_flags() == user_flags


def test_last_overlapping_block_restores_flags(user_flags):
    first, second = pin_cuda_arithmetic("cuda"), pin_cuda_arithmetic("cuda")
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert get_flags() == PINNED_FLAGS
    assert get_flags() == user_flags


def test_precision_inheritance_is_preserved():
    with pin_cuda_arithmetic("cuda"):
        pass
    assert CUDNN.allow_tf32
    with torch.backends.flags(fp32_precision="ieee"):
        assert CUDNN.conv.fp32_precision == "ieee"


def test_cpu_is_unaffected(user_flags):
    with pin_cuda_arithmetic("cpu"):
        assert get_flags() == user_flags


def test_flags_are_pinned_only_inside_built_in_networks(user_flags, monkeypatch):
    segmenter, policy, frame = Segmenter(), PolicyAgent(task="objectnav"), np.zeros((56, 96, 3), np.uint8)
    policy.reset("find a bed", 0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for call_network in (lambda: segmenter.detect(frame[None]), lambda: policy.act({"rgb": frame})):
        observed_flags = []
        with torch.nn.modules.module.register_module_forward_hook(
            lambda *_, flags=observed_flags: flags.append(get_flags())
        ):
            call_network()
        assert set(observed_flags) == {PINNED_FLAGS}
        assert get_flags() == user_flags
