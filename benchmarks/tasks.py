"""Measures the reference agents' success on the Stretch tasks, and the simulation speed.

python benchmarks/tasks.py expert --episodes 200
python benchmarks/tasks.py mapper --tasks fetch roomvisit --episodes 100
python benchmarks/tasks.py expert --episodes 5 --sensors rgb rgb_arm holding --resolution 96 56
"""

import time
from collections import defaultdict

import harness
import numpy as np

from navstress.agents.baselines import ExpertAgent
from navstress.components.detector_loader import build_mapper
from navstress.core.contracts import ObservationRequest
from navstress.core.robot import STRETCH, Resolution
from navstress.core.seeding import derive_seed
from navstress.sim.world import SimWorld
from navstress.tasks.episodes import task_episodes


def run_rollout(world, agent, episode, trial, sensors):
    """Returns the episode's metrics and CPU seconds. The time excludes the first step, which loads the scene."""
    body = world.spawn(episode, derive_seed(episode.id, trial) if trial else None)
    agent.reset(episode.instruction, trial)
    timer = None
    while not body.finished:
        (observation,) = world.observe(
            [ObservationRequest(body, 1.0, (), derive_seed(episode.id, body.steps))], sensors
        )
        body.step(agent.act(observation))
        timer = timer or harness.Timer(time.process_time)
    seconds = timer.seconds
    success, metrics = body.outcome()
    return {"success": success, "steps": body.steps, "seconds": seconds, **metrics}


def evaluate_task(world, agent, task, args):
    """Returns the task's table row, and prints each failed rollout."""
    columns = defaultdict(list)
    for episode in task_episodes(task, STRETCH, range(args.episodes), world.stage, split=args.split):
        for trial in range(args.trials):
            metrics = run_rollout(world, agent, episode, trial, {*agent.sensors, *args.sensors})
            for name, value in metrics.items():
                columns[name].append(value)
            if not metrics["success"]:
                print(f"failed: {episode.id} {episode.goal} trial {trial} after {metrics['steps']} steps", flush=True)
    means = {name: np.mean(columns[name]) for name in ("success", "sel", "rooms_visited", "steps") if columns[name]}
    speed = np.median(np.subtract(columns["steps"], 1) / np.maximum(columns["seconds"], 1e-9))
    return {"task": task, "rollouts": len(columns["steps"]), **means, "median steps per CPU second": speed}


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("agent", choices=("expert", "mapper"))
    parser.add_argument("--tasks", nargs="+", default=["objectnav", "fetch", "roomvisit"])
    parser.add_argument("--split", default="test")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--trials", type=int, default=1, help="trials after the first perturb the start pose")
    parser.add_argument("--sensors", nargs="*", default=[], help="sensors to render in addition to the agent's")
    parser.add_argument("--resolution", nargs=2, type=int, default=list(STRETCH.resolution))
    with harness.record_benchmark(parser) as (args, report):
        world = SimWorld(STRETCH, Resolution(*args.resolution), max_cached_scenes=25)
        agent = ExpertAgent() if args.agent == "expert" else build_mapper(robot=STRETCH.name)
        report.add_table(args.agent, [evaluate_task(world, agent, task, args) for task in args.tasks], floatfmt=".3f")


if __name__ == "__main__":
    main()
