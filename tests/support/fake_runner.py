"""A rollout runner and functions for tests of worker processes, which import this module quickly."""

import os
from collections import deque

from navstress.core.errors import InputError
from navstress.core.records import Rollout
from navstress.evaluation.executors.base import WorkerInfo, get_scene_names

BATCH_SIZE = 16


class FakeRunner:
    """Completes one rollout in each step. Its metrics are the process ID and the number of scenes in use."""

    def __init__(self):
        self.pending = deque()

    @property
    def is_busy(self):
        return bool(self.pending)

    @property
    def has_capacity(self):
        return len(self.pending) < BATCH_SIZE

    def step(self):
        metrics = {"pid": os.getpid(), "scene_count": len(get_scene_names(self.pending))}
        return [(self.pending.popleft(), Rollout(True, metrics=metrics))]


def build_fake_runner():
    return FakeRunner(), WorkerInfo(frozenset(), BATCH_SIZE, False, "8x8")


def exit_unless_in_process(pid):
    if os.getpid() != pid:
        os._exit(1)
    return pid


def raise_input_error():
    raise InputError("There is no episode.")
