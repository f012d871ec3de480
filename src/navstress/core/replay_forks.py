"""Forks of an agent whose state is in a server, and can be restored only by replaying its calls."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from navstress.core.contracts import Agent


class AgentCall(NamedTuple):
    """A call to one of an agent's methods, with the seed of the global generators."""

    method: str
    arguments: tuple[Any, ...]
    seed: int


type _History = tuple[tuple[AgentCall, object], ...]
"""The calls since `reset`, including it, with their results."""


@dataclass
class _Session:
    """The real agent, and the history that it is in. That is None during a call, and after one that raised."""

    agent: Agent
    history: _History | None = None


class ReplayFork:
    """One history of `agent`. All forks share the agent, so they must not be called concurrently.

    Forking is free. The cost is paid when a fork is called after another one: the agent is reset, and receives the
    fork's earlier calls again.
    """

    def __init__(self, agent: Agent) -> None:
        self._session = _Session(agent)
        self._history: _History = ()

    def fork(self) -> ReplayFork:
        """Returns a fork with the same history."""
        return copy.copy(self)

    def call_agent(
        self,
        call: AgentCall,
        invoke: Callable[[Agent, AgentCall], object],
        replay: Callable[[Agent, AgentCall, object], None],
    ) -> object:
        """Restores the agent to this fork's history, and returns the result of `call`.

        Args:
            call: The new call.
            invoke: Makes a call to the real agent.
            replay: Makes an earlier call again. It also receives that call's first result.
        """
        session = self._session
        history = () if call.method == "reset" else self._history
        is_current = session.history is history
        session.history = None
        for earlier_call, result in () if is_current else history:
            replay(session.agent, _copy_arguments(earlier_call), result)
        result = invoke(session.agent, _copy_arguments(call))
        self._history = session.history = (*history, (call, result))
        return result


def _copy_arguments(call: AgentCall) -> AgentCall:
    """An agent may modify its observation in place."""
    return call._replace(arguments=copy.deepcopy(call.arguments))
