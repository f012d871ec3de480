"""Runs an agent in a world, without an evaluation around it."""

from navstress.core.agent_runner import AgentRunner
from navstress.core.rollout import BatchedRolloutRunner


def run_rollouts(world, agent, specs):
    """Returns one rollout per element of `specs`, in order."""
    return run_trials(BatchedRolloutRunner(world, AgentRunner(agent, world), seed=0), specs)


def run_trials(runner, specs):
    """Runs `specs` to completion in a `BatchedRolloutRunner`, and returns their rollouts in the same order."""
    runner.pending.extend(specs)
    rollouts = {}
    while runner.is_busy:
        rollouts.update(runner.step())
    return [rollouts[spec] for spec in specs]
