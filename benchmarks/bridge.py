"""Checks that a bridged agent gives the same results as in process, and measures the bridge's overhead per step.

micromamba create -y -p py38 -c conda-forge python=3.8 "numpy<2"
python benchmarks/bridge.py py38/bin/python
"""

import contextlib
import sqlite3

import harness
import numpy as np

import navstress
from navstress.components.component_spec import RemoteInterpreterPool
from navstress.components.worker_spec import AgentSpec, WorkerSpec
from navstress.core.contracts import ObservationRequest
from navstress.tasks.episodes import generate_split_episodes

RESOLUTION = (384, 224)
AGENT_SOURCE = """
import random
import zlib

import numpy as np

class ConstantAgent:
    def __init__(self, sensors):
        self.sensors = sensors

    def reset(self, instruction, seed):
        pass

    def act(self, observation):
        return "left"

class NoisyExpertAgent:
    '''Follows the expert, with random turns that depend on all past observations and on the global generators.'''

    sensors = ("rgb", "depth", "expert_action")

    def reset(self, instruction, seed):
        self.checksum, self.dark_steps = 0, 0

    def act(self, observation):
        self.checksum = zlib.crc32(observation["depth"], zlib.crc32(observation["rgb"], self.checksum))
        self.dark_steps += observation["rgb"].mean() < 40
        if self.dark_steps > 8:
            return "stop"
        deviates = (self.checksum + np.random.randint(10)) % 10 == 0
        return random.choice(["left", "right"]) if deviates else observation["expert_action"]
"""


def compare_rollouts(report, agent_file, command, episode_count):
    """Compares every stored rollout, including actions and poses, of an in-process run and a bridged run."""
    settings = {"world.resolution": RESOLUTION, "sila.iterations": 1, "controls.trials": 1}
    tables = []
    for name, bridge_settings in (("in-process", {}), ("bridged", {"bridge.agent": command})):
        run_directory = agent_file.parent / name
        run_result = navstress.run(
            agent=f"{agent_file}:NoisyExpertAgent",
            attacks=["sila", "dila"],
            episodes=episode_count,
            out=run_directory,
            settings=settings | bridge_settings,
            progress=False,
        )
        print(run_result, end="\n\n")  # Not recorded, because its settings contain the bridge command.
        with contextlib.closing(sqlite3.connect(next(run_directory.glob("*.sqlite")))) as database:
            tables.append(sorted(database.execute("SELECT * FROM rollouts")))
    report.add_values("Stored rollouts", {"count": len(tables[0]), "identical": tables[0] == tables[1]})


def measure_step_overhead(report, agent_file, command, sensors, step_count):
    """Alternates between the local and the remote agent, rendering a frame between calls as a run does."""
    with RemoteInterpreterPool() as interpreters:

        def build_worker(bridge):
            agent_spec = AgentSpec(f"{agent_file}:ConstantAgent", {"sensors": sensors}, bridge)
            return WorkerSpec(agent_spec, resolution=RESOLUTION).build(interpreters)

        world, local_runner, _ = build_worker(None)
        _, remote_runner, _ = build_worker(command)
        body = world.spawn(*generate_split_episodes("test", [0], None), None)
        durations = {local_runner: [], remote_runner: []}
        for step in range(step_count):
            for runner, runner_durations in durations.items():
                observations = world.observe([ObservationRequest(body, 1.0, (), step)], sensors)
                actions, seconds = harness.time_call(runner.act, [runner.agent], observations, [step])
                assert actions == ["left"]
                runner_durations.append(seconds)
        overhead = np.percentile(durations[remote_runner], (10, 50, 90)) - np.median(durations[local_runner])
        report.add_values(
            f"Overhead per step in ms: {interpreters[command].versions}; {', '.join(sensors)}",
            dict(zip(("10th percentile", "median", "90th percentile"), 1000 * overhead, strict=True)),
        )


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("command", help="the value of bridge.agent")
    parser.add_argument("--episodes", type=int, default=4)
    parser.add_argument("--steps", type=int, default=1000)
    with (
        harness.record_benchmark(parser, private_options=["command"]) as (args, report),
        harness.create_temporary_directory() as directory,
    ):
        agent_file = directory / "agents.py"
        agent_file.write_text(AGENT_SOURCE)
        for sensors in (("rgb",), ("rgb", "depth", "gps", "compass", "goal")):
            measure_step_overhead(report, agent_file, args.command, sensors, args.steps)
        if args.episodes:
            compare_rollouts(report, agent_file, args.command, args.episodes)


if __name__ == "__main__":
    main()
