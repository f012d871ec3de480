"""Counts, times and retries an agent's calls to its model, within the limits of the command."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus

from navstress.core.agent_runtime import take_reports
from navstress.core.call_limiter import CallLimiter, sleep_without_timeout
from navstress.core.contracts import Agent
from navstress.core.descriptors import AgentDescriptor
from navstress.core.errors import InputError, format_error
from navstress.core.replies import LATENCY, MODEL_CALLS, Reply, is_count
from navstress.core.timeouts import defer_timeouts
from navstress.core.transient import get_http_status, get_retry_after, is_transient

_MAX_BACKOFF_SECONDS = 60
_MAX_PRINTED_RETRIES = 5
_RETRY_AFTER_WEIGHT = 0.1
"""A server that names a delay is working, and concurrent rollouts compete for it, so ten such retries count as one."""
_CONFIGURATION_STATUSES = (
    HTTPStatus.UNAUTHORIZED,
    HTTPStatus.PAYMENT_REQUIRED,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.NOT_FOUND,
)


class UndeclaredCallsError(InputError):
    """An agent made more model calls than were reserved for it, so the run cannot keep `limits.model_calls`."""


class ModelCallMeter:
    """Makes the calls to `act` and `act_batch`. Several threads may use it at once.

    Args:
        descriptor: The agent's members.
        limiter: The limits of the command.
    """

    def __init__(self, descriptor: AgentDescriptor, limiter: CallLimiter) -> None:
        self.limiter = limiter
        self._descriptor = descriptor
        self._is_remote = bool(descriptor.concurrent_rollouts or descriptor.can_retry_act)
        self._reserves_calls = self._is_remote or limiter.has_limits
        self._printed_errors: set[str] = set()

    def call_model[T](self, function: Callable[[], T], agents: Sequence[Agent], replies: Sequence[Reply]) -> T:
        """Returns the result of `function`, which is called again after an infrastructure error if the agent allows it.

        Args:
            function: Calls `act` or `act_batch` once.
            agents: The agents that it calls.
            replies: One for each of `agents`. It receives the annotations and the usage, even after an exception.

        Raises:
            CallLimitError: If `limits.model_calls` has been reached.
        """
        if not self._reserves_calls:  # nothing to pause or retry
            return self._call_once(function, agents, replies)
        retry_count = 0.0
        while True:
            try:
                # Each attempt has the whole of `limits.step_timeout`.
                with defer_timeouts(self.limiter.timeout) if retry_count else contextlib.nullcontext():
                    return self._call_once(function, agents, replies)
            except Exception as error:
                retry_after = get_retry_after(error)
                if retry_after:
                    self.limiter.pause_calls(retry_after)
                if retry_count >= self.limiter.retries or not self._can_retry(error):
                    raise
                delay = retry_after or min(self.limiter.backoff * 2 ** (retry_count - 1), _MAX_BACKOFF_SECONDS)
                self._print_retry(error, delay)
            retry_count += _RETRY_AFTER_WEIGHT if retry_after else 1
            replies[0].add_usage({"retried_calls": 1})
            sleep_without_timeout(delay)

    def _can_retry(self, error: Exception) -> bool:
        return (
            self._descriptor.can_retry_act
            and is_transient(error)
            and get_http_status(error) not in _CONFIGURATION_STATUSES
        )

    def _print_retry(self, error: Exception, delay: float) -> None:
        message = format_error(error)
        if len(self._printed_errors) < _MAX_PRINTED_RETRIES and message not in self._printed_errors:
            self._printed_errors.add(message)
            print(f"Retrying a model call in {delay:.3g} s after {message!r}", file=sys.stderr)

    def _call_once[T](self, function: Callable[[], T], agents: Sequence[Agent], replies: Sequence[Reply]) -> T:
        if self._reserves_calls:
            self.limiter.reserve_calls(self._descriptor.max_calls_per_act * len(agents))
        start_time = time.perf_counter()
        has_returned = False
        try:
            result = function()
            has_returned = True
            return result
        finally:
            seconds = time.perf_counter() - start_time
            for agent, reply in zip(agents, replies, strict=True):
                self._record_call(agent, reply, seconds, has_returned)

    def _record_call(self, agent: Agent, reply: Reply, seconds: float, has_returned: bool) -> None:
        reply.annotations, usage = take_reports(agent)
        if not (usage or self._is_remote):  # Without a latency, the rollouts of a local agent are reproducible.
            return
        reserved_count = self._descriptor.max_calls_per_act
        call_count = math.ceil(usage[MODEL_CALLS]) if is_count(usage.get(MODEL_CALLS)) else reserved_count
        if not has_returned:  # A request that failed may have been served.
            call_count = max(call_count, reserved_count)
        reply.add_usage(usage | {MODEL_CALLS: call_count, LATENCY: seconds})
        self._settle_calls(agent, call_count, reserved_count)

    def record_observation(self, agent: Agent, reply: Reply) -> None:
        """Moves into `reply` what `agent` reported in `observe`, for which no model call is reserved."""
        reply.annotations, usage = take_reports(agent)
        reply.add_usage(usage)
        if is_count(usage.get(MODEL_CALLS)):
            self._settle_calls(agent, math.ceil(usage[MODEL_CALLS]), 0)

    def _settle_calls(self, agent: Agent, call_count: int, reserved_count: int) -> None:
        if self.limiter.max_calls is None or call_count == reserved_count:
            return
        if call_count > reserved_count:
            raise UndeclaredCallsError(
                f"{type(agent).__name__} reported {call_count} model_calls where {reserved_count} were reserved, so "
                "limits.model_calls cannot be kept. Call the model only in act, and set the agent's max_calls_per_act "
                "to the most calls that one act makes."
            )
        self.limiter.release_calls(reserved_count - call_count)
