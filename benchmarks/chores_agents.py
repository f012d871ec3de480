"""Runs the real SPOC or FLaRe class, with random weights, through the bridge in the built-in world.

    python benchmarks/chores_agents.py spoc CHECKOUT PYTHON [--steps 4]

PYTHON must have the checkout's dependencies and ai2thor. The script compares the 20 action probabilities bit for bit,
to check that the adapter matches the authors' agent, that forks are exact and that no state leaks between episodes.
It exits with status 1 if a check fails.
"""

import contextlib
import shlex
import statistics
import sys
from pathlib import Path

import harness
import numpy as np

from navstress.adapters.bridge.agent import build_bridged_agent
from navstress.adapters.bridge.interpreter import RemoteInterpreter
from navstress.adapters.thor import agents_remote
from navstress.core.agent_forking import fork_agent
from navstress.core.contracts import ObservationRequest
from navstress.core.robot import STRETCH
from navstress.sim.world import SimWorld
from navstress.tasks.episodes import generate_split_episodes

FIXTURES_DIRECTORY = Path(__file__).resolve().with_name("fixtures")


def step_agent(agent, observation, seed):
    """Returns the action name and the action probabilities."""
    agent.seed_global_generators(seed)
    action = agent.act(observation)
    action_name = STRETCH.actions[action] if isinstance(action, int) else action
    return action_name, agent._remote.probabilities.tolist()


def run_baseline_episode(agent, world, episode, step_count):
    """Returns, for every step, the (lit, dark) observations, the agent's output and the duration in seconds."""
    body = world.spawn(episode, None)
    observation_pairs, outputs, durations = [], [], []
    agent.reset(episode.instruction, 0)
    for seed in range(step_count):
        observation_pairs.append(
            world.observe([ObservationRequest(body, level, (), seed) for level in (1, 0)], agent.sensors)
        )
        output, seconds = harness.time_call(step_agent, agent, observation_pairs[-1][0], seed)
        outputs.append(output)
        durations.append(seconds)
        body.step(output[0].replace("stop", "left"))
    return observation_pairs, outputs, durations


def run_forked_episode(agent, episode, observation_pairs):
    """Forks at every step, and returns the lit outputs, the dark outputs and the fork durations in seconds.

    One copy receives the dark observation and is discarded. The steps cycle through which copy that is, and whether
    it acts first or last.
    """
    lit_outputs, dark_outputs, durations = [], [], []
    agent.reset(episode.instruction, 0)
    for seed, (lit, dark) in enumerate(observation_pairs):
        probe, seconds = harness.time_call(fork_agent, agent)
        durations.append(seconds)
        if seed % 2 == 0:
            agent, probe = probe, agent
        probe_acts_first = seed % 4 < 2
        if probe_acts_first:
            dark_outputs.append(step_agent(probe, dark, seed))
        lit_outputs.append(step_agent(agent, lit, seed))
        if not probe_acts_first:
            dark_outputs.append(step_agent(probe, dark, seed))
    return lit_outputs, dark_outputs, durations


def compute_max_difference(first_outputs, second_outputs):
    """Returns the largest absolute difference in any action probability."""
    first, second = ([probabilities for _, probabilities in outputs] for outputs in (first_outputs, second_outputs))
    return np.abs(np.subtract(first, second)).max()


def check_adapter(args, report):
    """Returns whether the adapter, the authors' agent and the forks agree, while the dark control differs."""
    world = SimWorld(STRETCH)
    (episode,) = generate_split_episodes("train", [0], world.stage)
    command = f"{args.python} {shlex.quote(str(FIXTURES_DIRECTORY / 'offline_python.py'))}"
    with (
        harness.create_temporary_directory() as directory,
        contextlib.closing(RemoteInterpreter(command)) as interpreter,
    ):
        paths = {"checkout": str(args.checkout.resolve()), "checkpoint": str(directory / "model.ckpt")}
        upstream_spec = f"{FIXTURES_DIRECTORY / 'chores_upstream.py'}:UpstreamAgent"
        upstream_agent = build_bridged_agent(interpreter, upstream_spec, paths | {"name": args.agent}, 0)
        adapter_spec = f"{agents_remote.__file__}:{args.agent.title()}"
        agent = build_bridged_agent(interpreter, adapter_spec, paths | {"device": "cpu"}, 0)

        observation_pairs, baseline, step_durations = run_baseline_episode(agent, world, episode, args.steps)
        upstream_agent.reset(episode.instruction, 0)
        upstream = [step_agent(upstream_agent, lit, seed) for seed, (lit, _) in enumerate(observation_pairs)]
        forked, dark, fork_durations = run_forked_episode(agent, episode, observation_pairs)
        versions = f"{interpreter.versions}, torch {interpreter.load('torch:__version__')}"

    report.add_values(args.agent, {"versions": versions, "actions": ", ".join(action for action, _ in baseline)})
    report.add_values(
        "Largest difference in a probability from the adapter's first episode",
        {
            "the authors' agent, called directly": compute_max_difference(baseline, upstream),
            "a second episode, forked at every step": compute_max_difference(baseline, forked),
            "control: the forks with dark observations": compute_max_difference(baseline, dark),
        },
    )
    fork_seconds, step_seconds = statistics.median(fork_durations), statistics.median(step_durations)
    report.add_values("Median fork time", {"ms": 1000 * fork_seconds, "% of a step": 100 * fork_seconds / step_seconds})
    return baseline == upstream == forked != dark


def main():
    """Runs the benchmark, and returns the exit status."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("agent", choices=["spoc", "flare"])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("python")
    parser.add_argument("--steps", type=int, default=4)
    with harness.record_benchmark(parser, private_options=["python"]) as (args, report):
        passed = check_adapter(args, report)
        report.add_values("Checks", {"passed": passed})
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
