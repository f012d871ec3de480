"""Repeats the expert's routes as metric actions, chunks, waypoints and velocities.

python benchmarks/action_forms.py --episodes 50

"identical" counts the rollouts with the expert's actions, poses, success and metrics.
"""

from collections import defaultdict

import harness
import numpy as np
from fixtures.route_followers import VelocityFollower, WaypointFollower, create_chunk_agent, create_metric_agent

from navstress.agents.baselines import ExpertAgent
from navstress.core.agent_runner import AgentRunner
from navstress.core.records import RolloutSpec
from navstress.core.robot import get_robot
from navstress.core.rollout import BatchedRolloutRunner
from navstress.sim.world import SimWorld
from navstress.tasks.episodes import task_episodes

AGENT_FACTORIES = {
    "metric": create_metric_agent,
    "chunks": create_chunk_agent,
    "waypoints": WaypointFollower,
    "velocities": VelocityFollower,
}


def run_rollout(world, agent, episode):
    """Returns the clean trial 0 of `episode`."""
    runner = BatchedRolloutRunner(world, AgentRunner(agent, world), seed=0)
    runner.pending.append(RolloutSpec(episode))
    finished = []
    while runner.is_busy:
        finished += runner.step()
    return finished[0][1]


def evaluate_task(world, task, episode_count):
    """Yields one row for each form of action."""
    pairs_by_form = defaultdict(list)
    for episode in task_episodes(task, world.robot, range(episode_count), world.stage):
        expert = run_rollout(world, ExpertAgent(), episode)
        pairs_by_form["named"].append((expert, expert))
        for form, create_agent in AGENT_FACTORIES.items():
            pairs_by_form[form].append((expert, run_rollout(world, create_agent(expert, world.robot), episode)))
    for form, pairs in pairs_by_form.items():
        rollouts = [rollout for _, rollout in pairs]
        fields = ("actions", "poses", "success", "metrics")
        yield {
            "task": task,
            "form": form,
            "episodes": len(pairs),
            "successes": sum(rollout.success for rollout in rollouts),
            "identical": sum(
                all(getattr(expert, name) == getattr(rollout, name) for name in fields) for expert, rollout in pairs
            ),
            "SPL": np.mean([rollout.metrics.get("spl", 0) for rollout in rollouts]),
            "steps": np.mean([rollout.steps for rollout in rollouts]),
            "calls": np.mean([rollout.agent_steps for rollout in rollouts]),
        }


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--robot", default="habitat-2022")
    parser.add_argument("--tasks", nargs="+", default=["objectnav", "pointnav", "route"])
    with harness.record_benchmark(parser) as (args, report):
        world = SimWorld(get_robot(args.robot), max_cached_scenes=25)
        report.add_table(args.robot, [row for task in args.tasks for row in evaluate_task(world, task, args.episodes)])


if __name__ == "__main__":
    main()
