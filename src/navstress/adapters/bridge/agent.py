"""An agent in another Python environment, which behaves as it would in this one."""

from collections.abc import Mapping, Sequence
from typing import Any

from navstress.adapters.bridge.connection import RemoteProxy, get_remote_class_name, is_disconnected
from navstress.adapters.bridge.errors import RemoteDisconnectedError, RemoteError, format_error_with_traceback
from navstress.adapters.bridge.interpreter import RemoteInterpreter
from navstress.core import agent_runtime
from navstress.core.agent_forking import can_fork, forks_by_replay
from navstress.core.agent_runner import check_agent_methods
from navstress.core.contracts import Agent, Observation
from navstress.core.errors import InputError, NavstressError
from navstress.core.seeding import derive_seed


class _RemoteAgentFactory:
    """The state that an agent and its forks share. It builds the agent, and rebuilds it after a disconnection."""

    next_seed = 0

    def __init__(self, interpreter: RemoteInterpreter, spec: str, arguments: Mapping[str, Any], seed: int) -> None:
        self._interpreter = interpreter
        self._spec = spec
        self._arguments = arguments
        self._seed = seed
        self._build_agent()

    def _build_agent(self) -> None:
        try:
            runtime = self._interpreter.load(f"{agent_runtime.__file__}:")
            self._call_seeded = runtime.call_seeded
            self._call_and_take_reports = runtime.call_and_take_reports
            self._take_reports = runtime.take_reports
            self.copy_agent = runtime.copy_agent
            runtime.seed_global_generators(derive_seed(self._seed, "import"))
            factory = self._interpreter.load(self._spec)
            self._original = runtime.build_agent(factory, self._arguments, derive_seed(self._seed, "build"))
        except (RemoteError, RemoteDisconnectedError) as error:
            raise InputError(f"Cannot build {self._spec}: {format_error_with_traceback(error)}") from error
        if not isinstance(self._original, RemoteProxy):
            raise InputError(f"{self._spec} must make an agent, not {self._original!r}.")

    def get_original(self) -> RemoteProxy:
        """Returns the agent that the forks are copied from, and rebuilds it if its process has ended."""
        if is_disconnected(self._original):
            try:
                self._build_agent()
            except NavstressError as cause:  # an error's text is stored, and the command may hold a key
                error = NavstressError("The agent's bridged Python was lost, and could not be started again.")
                error.add_note(str(cause))
                raise error from None
        return self._original

    def call_method(self, agent: RemoteProxy, method: str, *arguments: Any) -> Any:
        """Seeds the remote global generators with `next_seed` and calls `method`, in one request."""
        return self._call_seeded(self.next_seed, agent, method, *arguments)

    def call_with_reports(
        self, agents: Sequence[BridgedAgent], target: RemoteProxy, method: str, *arguments: Any
    ) -> Any:
        """Calls `method` of `target`, and copies the step's annotations and usage to `agents`, even if it raises."""
        reports = []
        try:
            result, reports = self._call_and_take_reports(self.next_seed, target, method, *arguments)
            return result
        except RemoteError:
            reports = [self._take_reports(agent._remote) for agent in agents]
            raise
        finally:
            for agent, report in zip(agents, reports, strict=False):
                agent.step_annotations, agent.step_usage = report


class BridgedAgent:
    """Forwards the `Agent` contract to a remote agent.

    After a disconnection, the rollouts in progress fail, and each agent is rebuilt at its next `reset`.

    Args:
        factory: The state shared with the agent's forks.
        remote: The remote agent.
        is_fork: Whether `remote` is a copy of the original agent.
    """

    def __init__(self, factory: _RemoteAgentFactory, remote: RemoteProxy, is_fork: bool = False) -> None:
        self._factory = factory
        self._remote = remote
        self._is_fork = is_fork
        self.step_annotations: dict[str, Any] = {}
        self.step_usage: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        """Forwards `sensors` and the agent's optional members."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._factory.get_original(), name)

    def seed_global_generators(self, seed: int) -> None:
        """Sets the `seed` of the remote global generators, which is sent with the next call."""
        self._factory.next_seed = seed

    def reset(self, instruction: str, seed: int) -> None:
        """Resets the remote agent, after rebuilding it if its process has ended."""
        if is_disconnected(self._remote):
            original = self._factory.get_original()
            self._remote = self._factory.copy_agent(original) if self._is_fork else original
        self._factory.call_method(self._remote, "reset", instruction, seed)

    def act(self, observation: Observation) -> Any:
        """Returns the remote agent's action for `observation`."""
        return self._factory.call_with_reports([self], self._remote, "act", observation)

    def observe(self, observation: Observation) -> None:
        """Passes the remote agent an `observation` from within a chunk."""
        self._factory.call_with_reports([self], self._remote, "observe", observation)

    def act_batch(self, agents: Sequence[BridgedAgent], observations: Sequence[Observation]) -> Any:
        """Returns the action of each of `agents` for its entry of `observations`, in one request."""
        forks = [agent._remote for agent in agents]
        original = self._factory.get_original()
        return self._factory.call_with_reports(agents, original, "act_batch", forks, list(observations))

    def fork(self) -> Any:
        """Returns a bridged copy of the agent. If a faulty `fork` returns plain data, that is returned unchanged."""
        try:
            clone = self._factory.copy_agent(self._remote)
        except RemoteDisconnectedError:  # The fork is disconnected too, which its `act` will report.
            clone = self._remote
        return type(self)(self._factory, clone, is_fork=True) if isinstance(clone, RemoteProxy) else clone


def build_bridged_agent(interpreter: RemoteInterpreter, spec: str, arguments: Mapping[str, Any], seed: int) -> Agent:
    """Builds an agent in a remote interpreter, seeded as it would be in this process.

    Args:
        interpreter: The interpreter that runs the agent.
        spec: The agent's factory, as `FILE.py:Name` or `MODULE:Name`.
        arguments: The factory's keyword arguments.
        seed: The run's seed.

    Raises:
        InputError: If the agent cannot be built, or lacks `reset` or `act`.
    """
    factory = _RemoteAgentFactory(interpreter, spec, arguments, seed)
    remote: Any = factory.get_original()
    class_name = get_remote_class_name(remote)
    check_agent_methods(remote, class_name)
    overrides: dict[str, Any] = {name: None for name in ("act_batch", "observe") if getattr(remote, name, None) is None}
    if forks_by_replay(remote) or not can_fork(remote):
        overrides["fork"] = remote.fork
    # The subclass has the agent's class name, so that error messages are the same as for a local agent.
    return type(class_name, (BridgedAgent,), overrides)(factory, remote)
