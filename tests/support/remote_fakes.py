"""Agents and a world for a remote interpreter. They support Python 3.6, and do not import navstress."""

import ctypes
import math
import os
import random
import subprocess
import sys
import weakref
import zlib

import numpy as np

AT_IMPORT = random.random() + np.random.random()
ALIVE = weakref.WeakSet()


class StochasticAgent:
    """Its actions depend on all past observations, and on the global generators at import, build, reset and act."""

    sensors = ("rgb", "depth", "gps", "compass", "goal", "expert_action")
    resolution = (32, 24)

    def __new__(cls, *arguments, **keywords):
        agent = super().__new__(cls)
        ALIVE.add(agent)
        return agent

    def __init__(self, steps=25):
        self.steps = steps
        self.build_sample = random.random() + np.random.random()

    def reset(self, instruction, seed):
        self.memory = [AT_IMPORT, self.build_sample, random.random(), np.random.random(), instruction, seed]

    def act(self, observation):
        self.memory.append([zlib.crc32(np.asarray(value).tobytes()) for value in observation.values()])
        checksum = zlib.crc32(repr([self.memory, random.random(), np.random.random()]).encode())
        if len(self.memory) > 6 + self.steps:
            return "stop"
        return observation.get("expert_action", "forward") if checksum % 3 else ("left", "right")[checksum // 3 % 2]


class BatchedStochasticAgent(StochasticAgent):
    actions = ("stop", "forward", "left", "right", "look_up", "look_down")

    def act_batch(self, agents, observations):
        return np.array([self.actions.index(action) for action in map(StochasticAgent.act, agents, observations)])


class TorchAgent(StochasticAgent):
    """Imports torch only in its constructor, and returns actions as tensors."""

    actions = ("forward", "left", "right", "stop")

    def __init__(self):
        import torch

        self.layer = torch.nn.Linear(3, 3)

    def reset(self, instruction, seed):
        self.state, self.steps = self.layer.bias * 0, 0

    def act(self, observation):
        self.steps += 1
        self.state = self.layer(self.state + observation["rgb"].mean().item() / 50).tanh()
        return self.state.softmax(0).multinomial(1)[0] if self.steps < 15 else 3


class CrashingAgent:
    """Triggers the fault that its instruction names."""

    sensors = ("expert_action",)

    def reset(self, instruction, seed):
        self.fault = instruction

    def act(self, observation):
        if self.fault == "raise":
            raise RuntimeError("planted")
        if self.fault == "exit":
            sys.exit(4)
        if self.fault == "segfault":
            ctypes.string_at(0)
        if self.fault == "hang":
            block_interpreter()
        if self.fault == "print":
            print("from Python", sys.stdin.read())
            sys.__stdout__.write("from the first stdout\n")
            sys.__stdout__.flush()
            ctypes.CDLL(None).puts(b"from C")
            ctypes.CDLL(None).fflush(None)
            subprocess.call("cat; echo from a child", shell=True)
        return observation["expert_action"]


class BatchedCrashingAgent(CrashingAgent):
    def act_batch(self, agents, observations):
        return list(map(CrashingAgent.act, agents, observations))


class UnforkableAgent(CrashingAgent):
    fork = None


class UncopyableAgent(CrashingAgent):
    def __init__(self):
        self.steps = (step for step in range(3))


class WrongSignatureAgent(CrashingAgent):
    def reset(self):
        pass


def start_helper():
    return [os.getpid(), subprocess.Popen(["sleep", "600"]).pid]


def block_interpreter():
    ctypes.PyDLL(None).sleep(600)  # blocks in C with the GIL held, so that no other thread can run


class PlainDataBody:
    def __init__(self, episode):
        self.pose, self.scene, self.actions, self.finished = episode.start, episode.scene, [], False

    def predict(self, action):
        x, z, heading = self.pose[:3]
        stride, turn = 0.25 * (action == "forward"), math.radians(30) * ((action == "left") - (action == "right"))
        return x + stride * math.sin(heading), z + stride * math.cos(heading), heading + turn

    def step(self, action):
        if self.scene == "raise":
            raise RuntimeError("planted")
        if self.scene == "exit":
            os._exit(1)
        self.pose = self.predict(action)
        self.actions.append(action)
        self.finished = action == "stop" or len(self.actions) >= 20

    def goal_point(self):
        return np.array([0, 1])

    def outcome(self):
        distance = math.hypot(self.pose[0], self.pose[1] - 1)
        success = np.bool_("stop" in self.actions and distance < 0.3)
        return success, {"spl": success, "soft_spl": success, "distance_to_goal": distance}


class PlainDataWorld:
    """The world of fake_world.py, in plain data."""

    sensors = ("rgb",)
    capabilities = ("relight", "predict a pose")
    max_lanes = 4
    notes = ("The hall is bare.",)

    def __init__(self, robot, side=4):
        self.robot, self.side = robot, side

    def episodes(self, task, indices):
        fields = {"scene": "hall", "goal": "tv", "instruction": "Find a TV.", "start": (0, 0, 0)}
        return [dict(fields, id=f"e{index}") for index in indices]

    def spawn(self, episode, perturbation_seed):
        return PlainDataBody(episode)

    def observe(self, requests, sensors):
        return [
            {"rgb": np.full((self.side, self.side, 3), round(100 * request.level), np.uint8)} for request in requests
        ]


class LightDependentAgent:
    """Moves forward 1 m, but turns in the dark."""

    sensors = ("rgb",)

    def reset(self, instruction, seed):
        self.forward_count = 0

    def act(self, observation):
        if observation["rgb"].mean() < 40:
            return "left"
        self.forward_count += 1
        return "forward" if self.forward_count <= 4 else "stop"
