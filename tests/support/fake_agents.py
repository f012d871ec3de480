"""Fake agents with known failure modes, which use only the public agent interface."""

import os
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np


class LightInvariantAgent:
    """Follows the expert and ignores its camera. A subclass overrides the expert's action based on the RGB frame."""

    sensors = ("rgb", "expert_action")
    resolution = (32, 24)

    def reset(self, instruction, seed):
        self.instruction = instruction
        self.steps = 0

    def act(self, observation):
        self.steps += 1
        return self.select_action(observation["rgb"]) or observation["expert_action"]

    def select_action(self, rgb):
        return None


class FlakyAgent(LightInvariantAgent):
    """Stops at its first step with probability `rate`, sampled from NumPy's global generator."""

    def __init__(self, rate=0.2):
        self.rate = rate

    def select_action(self, rgb):
        return "stop" if self.steps == 1 and np.random.random() < self.rate else None


class PixelHashAgent(LightInvariantAgent):
    """Stops at its first step for 10% of frames, selected by a hash of the pixels."""

    def select_action(self, rgb):
        return "stop" if self.steps == 1 and zlib.crc32(rgb.tobytes()) % 10 == 0 else None


class BrightnessBandAgent(LightInvariantAgent):
    """Stops if the mean pixel value of its first frame is in [`low`, `high`]."""

    def __init__(self, low=0, high=60):
        self.low, self.high = low, high

    def select_action(self, rgb):
        return "stop" if self.steps == 1 and self.low <= rgb.mean() <= self.high else None


class TurnInDarkAgent(LightInvariantAgent):
    """Turns left on every dark frame, and records each frame's minimum pixel value."""

    def reset(self, instruction, seed):
        super().reset(instruction, seed)
        self.brightness_history = []

    def select_action(self, rgb):
        self.brightness_history.append(int(rgb.min()))
        return "left" if rgb.mean() < 40 else None


class SaturationSensitiveAgent(LightInvariantAgent):
    """Stops if more than 20% of a frame's pixels are highly saturated."""

    def select_action(self, rgb):
        return "stop" if (np.ptp(rgb, axis=2) > 130).mean() > 0.2 else None


class StopInDarkAgent(LightInvariantAgent):
    """Stops on any dark frame."""

    def select_action(self, rgb):
        return "stop" if rgb.mean() < 70 else None


class LeakyResetAgent(LightInvariantAgent):
    """Leaks state across `reset`: it looks up for one more step in each rollout, regardless of the seed."""

    reset_count = 0

    def reset(self, instruction, seed):
        super().reset(instruction, seed)
        self.reset_count += 1

    def select_action(self, rgb):
        return "look_up" if self.steps <= self.reset_count else None


class BatchedAgent(FlakyAgent):
    """Samples from a generator seeded in `reset`, as an agent with `act_batch` must."""

    def reset(self, instruction, seed):
        super().reset(instruction, seed)
        self.rng = np.random.default_rng(seed)

    def select_action(self, rgb):
        return "stop" if self.steps == 1 and (self.rng.random() < self.rate or rgb.mean() < 60) else None

    def act_batch(self, agents, observations):
        return [agent.act(observation) for agent, observation in zip(agents, observations, strict=True)]


class UnforkableAgent(LightInvariantAgent):
    """Declares that it cannot be forked."""

    fork = None


class FaultInjectingAgent(LightInvariantAgent):
    """Injects a fault at the first step of a rollout.

    Args:
        fault: One of "raise", "timeout", "once" (exits one time only), "segfault", "hang", "leak" and "jump" (an
            invalid action).
        word: The fault occurs only if the instruction contains this text.
        flag: The fault occurs only while this directory exists.
        log: A directory in whose file `log` the agent records process ids and fault times, or None.
    """

    def __init__(self, fault, word="", flag=".", log=None):
        self.fault = fault
        self.instruction_filter = word
        self.flag_directory = Path(flag)
        self.log_directory = log
        self.leaked_arrays = []
        self.write_log(f"built {os.getpid()}")

    def write_log(self, line):
        if self.log_directory:
            with open(Path(self.log_directory, "log"), "a") as log_file:
                print(line, file=log_file)

    def select_action(self, rgb):
        if self.steps > 1 or self.instruction_filter not in self.instruction or not self.flag_directory.exists():
            return None
        print("chatter that must stay out of the results")
        self.write_log(f"fault {time.time()}")
        if self.fault == "raise":
            raise RuntimeError("planted")
        if self.fault == "timeout":
            raise TimeoutError("planted")
        if self.fault == "once":
            self.flag_directory.rmdir()
            os._exit(9)
        if self.fault == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.fault == "hang":
            child_process = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            self.write_log(f"built {child_process.pid}")
            time.sleep(600)
        if self.fault == "leak":
            self.leaked_arrays.append(np.ones(2**27))
        return "jump" if self.fault == "jump" else None


class BatchedFaultInjectingAgent(FaultInjectingAgent):
    """A `FaultInjectingAgent` with `act_batch`."""

    act_batch = BatchedAgent.act_batch
