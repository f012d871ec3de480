"""A `Text` space that works in Gymnasium's `AsyncVectorEnv` with shared memory.

`AsyncVectorEnv` calls `read_from_shared_memory` once and expects a live view of the buffer. For `Text`, Gymnasium
returns decoded strings instead, so every later observation would be that of the still empty buffer.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gymnasium.spaces import Text
from gymnasium.vector.utils import read_from_shared_memory


class SharedText(Text):
    """`Text` whose shared-memory buffer is decoded on each access."""


class _TextBatchView(Sequence[str]):
    """One string per sub-environment. A deep copy, which `AsyncVectorEnv` returns by default, is a plain tuple."""

    def __init__(self, decode_buffer: Callable[[], tuple[str, ...]]) -> None:
        self._decode_buffer = decode_buffer

    def __getitem__(self, index: Any) -> Any:
        return self._decode_buffer()[index]

    def __len__(self) -> int:
        return len(self._decode_buffer())

    def __deepcopy__(self, memo: dict[int, Any]) -> tuple[str, ...]:
        return self._decode_buffer()

    def __repr__(self) -> str:
        return repr(self._decode_buffer())


@read_from_shared_memory.register(SharedText)
def _create_batch_view(space: SharedText, shared_memory: Any, n: int = 1) -> _TextBatchView:
    decode_text: Any = read_from_shared_memory.dispatch(Text)
    return _TextBatchView(partial(decode_text, space, shared_memory, n))
