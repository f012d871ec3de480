"""Agents with the `habitat.Agent` interface. They support Python 3.6."""

import argparse
import os
import sys


class GreenTargetAgent:
    """Approaches bright green pixels and stops near them."""

    def reset(self):
        self.steps = 0

    def act(self, observations):
        self.steps += 1
        rgb, depth = observations["rgb"].astype(int), observations["depth"][..., 0]
        green = rgb[..., 1] - rgb[..., 0] > 70
        if not green.any() or self.steps > 30:
            return {"action": 2 if self.steps < 13 else 0}
        offset = green.nonzero()[1].mean() / green.shape[1] - 0.5
        if abs(offset) > 0.25:
            return "TURN_RIGHT" if offset > 0 else "TURN_LEFT"
        return 0 if 0.5 + 4.5 * depth[green].mean() < 0.85 else "move_forward"


def get_args():
    parser = argparse.ArgumentParser()
    parser.add_argument("--weights", default="weights.txt")
    return parser.parse_args(sys.argv[1:])


class ScriptedHabitatAgent:
    """Has PEANUT's constructor signature, and always returns `reply`."""

    def __init__(self, args, task_config):
        self.weights, self.config, self.reply = os.path.abspath(args.weights), task_config, 1

    def reset(self):
        pass

    def act(self, observations):
        self.seen = observations
        return self.reply
