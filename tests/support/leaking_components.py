"""An agent, a world and an attack that disclose their secrets in every way that real clients do."""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import numpy as np

from navstress.attacks.base import BaseAttack
from navstress.core.contracts import Proposal
from navstress.core.records import Conditions, Episode, Pose


class OneStepBody:
    def __init__(self, pose):
        self.pose, self.finished = pose, False

    def step(self, action):
        self.finished = True

    def goal_point(self):
        return 0.0, 0.0

    def outcome(self):
        return self.finished, {}


class OneStepWorld:
    """Every episode succeeds after one action. A pixel's value is 100 times the light level."""

    sensors = ("rgb",)
    capabilities = frozenset({"relight"})
    max_lanes = 1

    def __init__(self, robot, resolution, token="", instruction="Stop."):
        self.robot, self.instruction, self.notes = robot, instruction, (f"Connected with {token}.", instruction)

    def episodes(self, task, indices):
        return [Episode(f"e{index}", "room", "tv", self.instruction, Pose(0, 1, 0)) for index in indices]

    def spawn(self, episode, nudge_seed):
        return OneStepBody(episode.start)

    def observe(self, glances, sensors):
        return [{"rgb": np.full((8, 8, 3), round(100 * glance.level), np.uint8)} for glance in glances]


class SurrogateWorld(OneStepWorld):
    def __init__(self, robot, resolution):
        super().__init__(robot, resolution, instruction="Stop \ud83d")


class LeakingAgent:
    """Prints its secrets, and raises an exception that contains them in dark frames."""

    sensors = ("rgb",)

    def __init__(self, api_key="", endpoint="", api_keys=(), headers=(), native_output=False, max_tokens=5):
        password = unquote(urlsplit(endpoint).password or "")
        secrets = [api_key, password, *api_keys, *(header.split()[-1] for header in headers)]
        secrets.append(os.environ.get("LLM_API_KEY", ""))
        encoded = [form for secret in secrets for form in (secret, quote(secret), json.dumps(secret), repr(secret))]
        self.message = " ".join(["429", endpoint, *encoded, base64.b64encode(f"bob:{password}".encode()).decode()])
        self.notes = (self.message,)
        print("stdout:", self.message)
        print("stderr:", self.message, file=sys.stderr)
        if native_output:
            subprocess.run(["echo", "subprocess:", self.message], check=True)

    def reset(self, instruction, seed):
        self.instruction = instruction

    def act(self, observation):
        if observation["rgb"].mean() < 40:
            raise RuntimeError(f"{self.message} {self.instruction}")
        return "stop"


class UnbuildableAgent(LeakingAgent):
    def __init__(self, api_key):
        raise PermissionError(f"Rejected {api_key}")


class FileReportingAgent(LeakingAgent):
    """Appends the path of its `weights` to the file `log` in `log_directory`."""

    def __init__(self, weights, log_directory, api_key, hang=False):
        super().__init__(api_key, native_output=True)
        self.hang = hang
        with Path(log_directory, "log").open("a") as log:
            print(weights, oct(Path(weights).stat().st_mode), file=log)

    def act(self, observation):
        if self.hang:
            subprocess.run(["sleep", "120"], check=True)
        return "stop"


class RemoteAttack(BaseAttack):
    api_key: str = ""
    model_key: str = ""

    def search(self, rng):
        print("attack:", self.api_key)
        yield Proposal([Conditions()])
