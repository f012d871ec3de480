"""Copies of an agent that share its weights and no other state."""

from navstress.core.agent_runtime import copy_agent
from navstress.core.contracts import Agent
from navstress.core.errors import InputError
from navstress.core.replay_forks import ReplayFork


def can_fork(agent: Agent) -> bool:
    """Returns whether an agent or its class allows copies, which it does unless it sets `fork = None`."""
    return getattr(agent, "fork", True) is not None


def forks_by_replay(agent: Agent) -> bool:
    """Returns whether an agent or its class sets `fork = "replay"`, because a server holds its state."""
    fork = getattr(agent, "fork", None)
    return isinstance(fork, str) and fork == "replay"


def fork_agent(agent: Agent) -> Agent:
    """Returns an independent copy of `agent` in the same state.

    Raises:
        InputError: If copying fails, or the agent's `fork` method does not return an agent.
    """
    try:
        fork = copy_agent(agent)
    except Exception as cause:
        raise InputError(
            f"{type(agent).__name__} cannot be copied ({type(cause).__name__}: {cause}). Give it a fork() method that "
            "works, set `fork = 'replay'` if a server holds its state, or set `fork = None`, which rules out only the "
            "attacks that look ahead."
        ) from cause
    if not (isinstance(fork, ReplayFork) or hasattr(fork, "act")):
        raise InputError(f"{type(agent).__name__}.fork() must return a copy of the agent, not {fork!r}.")
    return fork
