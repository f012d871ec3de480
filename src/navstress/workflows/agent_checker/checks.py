"""The public function `check`, which tests whether an agent can be evaluated reliably."""

import contextlib
import functools
import pickle
import shlex
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from navstress.adapters.bridge.interpreter import RemoteInterpreter
from navstress.core.actions import Chunk
from navstress.core.agent_runner import preserve_global_rng_state
from navstress.core.redacted_output import redact_output
from navstress.core.redaction import redact_text
from navstress.evaluation.executors.subprocess_executor import build_worker_environments
from navstress.reports.tables import strip_control_characters
from navstress.runner.plan import AgentTaskPlan
from navstress.runner.planner import plan_run
from navstress.tasks.objectnav import MAX_STEPS
from navstress.utils.filesystem import lock_directory, sanitize_file_name
from navstress.workflows.agent_checker.harness import AgentHarness
from navstress.workflows.agent_checker.observation_dump import save_observations
from navstress.workflows.agent_checker.trajectories import (
    AgentCheckError,
    HarnessClient,
    RecordedTrajectory,
    count_steps,
    format_chunk,
)

CheckState = Literal["ok", "note", "FAILED", "skipped"]
REPORT_NAME = "check.txt"
_SLOW_CALL_SECONDS = 0.005
_MAX_LISTED_ACTIONS = 20
_MAX_REPLAY_FORK_TRAJECTORIES = 3
_MAX_REPLAY_FORK_STEPS = 6
"""Forking by replay at each of n steps takes about n² calls."""
_TEXT_WRAPPER = textwrap.TextWrapper(98, break_long_words=False, break_on_hyphens=False)
_SUGGESTED_FIXES = {
    "contract": "docs/agents.md specifies the contract. The traceback of a crash is on standard error, and `navstress "
    "run --workers 0` lets you attach a debugger. For a slow agent, raise limits.step_timeout or limits.start_timeout.",
    "determinism": "Sample from the seed that reset receives, or from the global generators of random, NumPy or torch, "
    "and never from an unseeded default_rng() or the clock. Sort a set before iterating over it. On a GPU, call "
    "torch.use_deterministic_algorithms(True). A run still works, but a finding may not be reproducible.",
    "reset": "Clear all state that act modifies in reset, and not only in __init__: hidden states, maps, counters, "
    "random generators and class attributes. Call eval() on torch modules. Otherwise results depend on the order of "
    "rollouts.",
    "fork": "Keep state on the instance, and not in globals, closures or hooks. Alternatively, define a fork() that "
    "copies all state, set `fork = 'replay'` if a server holds the state, or set `fork = None`, which disables only "
    "DILA and batching.",
    "batch": "In act_batch, keep each agent's state on that agent, sample from a per-agent generator that reset seeds, "
    "and pad the batch to a fixed size. Alternatively, set `max_batch = 1`.",
    "concurrency": "Sample from a generator on the instance that reset seeds, because threads share the global ones. "
    "If the server keeps state, give each instance its own session. Alternatively, set `concurrent_rollouts = 1`.",
}


class CheckResult(NamedTuple):
    """The result of one check of an agent.

    Attributes:
        subject: "contract", "determinism", "reset", "fork", "batch" or "concurrency", "speed", "sensors", and
            "replies" for an agent with annotations or usage.
        state: "ok", "FAILED", "skipped", or "note" for a limitation that is not a failure.
        detail: What was observed.
        suggested_fix: How to fix a failure or a slow agent. It is otherwise empty.
    """

    subject: str
    state: CheckState
    detail: str
    suggested_fix: str = ""

    def __str__(self) -> str:
        prefix = f"{self.state:9}{self.subject:13}"
        paragraphs = redact_text(self.detail).splitlines()  # Before wrapping, which may split a secret.
        if self.suggested_fix:
            paragraphs.append(f"To fix: {self.suggested_fix}")
        lines = [line for text in paragraphs for line in _TEXT_WRAPPER.wrap(strip_control_characters(text))]
        return prefix + ("\n" + " " * len(prefix)).join(lines)


@dataclass(frozen=True)
class CheckReport:
    """The result of `check`. `str()` gives the text of `check.txt`.

    Attributes:
        findings: The result of each check, in the order in which they ran.
        output_directory: The directory with `check.txt` and the saved observations.
    """

    findings: tuple[CheckResult, ...]
    output_directory: Path

    @property
    def exit_status(self) -> int:
        """1 if a check failed, and otherwise 0."""
        return int(any(finding.state == "FAILED" for finding in self.findings))

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))


def _require_same_actions(trajectory: RecordedTrajectory, chunks: Iterable[Chunk], situation: str) -> None:
    for step_index, (step, chunk) in enumerate(zip(trajectory.steps, chunks, strict=True)):
        if chunk != step.chunk:
            action = format_chunk(chunk)
            raise AgentCheckError(f"{situation}, the agent chose {action} at step {step_index}, not {step.action}.")


def _format_sensor_value(sensor: str, value: Any) -> str:
    if not isinstance(value, np.ndarray) or value.ndim < 2:
        return f"{sensor}: {value!r}"
    return f"{sensor}: {value.dtype}, {' x '.join(map(str, value.shape))}, {value.min():.3g} to {value.max():.3g}"


class _AgentChecker:
    """Runs the checks. Each `_check_*` method returns a state and a detail, or raises `AgentCheckError`."""

    def __init__(
        self, open_client: Callable[[], contextlib.AbstractContextManager[HarnessClient]], output_directory: Path
    ) -> None:
        self._open_client = open_client
        self._output_directory = output_directory
        self._client_stack = contextlib.ExitStack()
        self._median_durations: dict[str, float] = {}
        self._is_concurrent = False

    def run_checks(self) -> Iterator[CheckResult]:
        """Yields each check's result. A check presupposes the earlier ones, so a failure skips the rest."""
        checks = {
            "contract": self._check_contract,
            "determinism": self._check_determinism,
            "reset": self._check_reset,
            "fork": self._check_fork,
            "batch": self._check_batch,
        }
        failed_subject = None
        with self._client_stack:
            for subject, run_check in checks.items():
                if subject == "batch" and self._is_concurrent:
                    subject = "concurrency"
                if failed_subject:
                    yield CheckResult(subject, "skipped", f"Fix {failed_subject} first.")
                    continue
                try:
                    yield CheckResult(subject, *run_check())
                except AgentCheckError as error:
                    failed_subject = subject
                    yield CheckResult(subject, "FAILED", str(error), _SUGGESTED_FIXES[subject])
        if failed_subject != "contract":
            yield self._summarize_speed()
            yield self._sensors_result
            yield from self._reply_results

    def _restart_client(self) -> None:
        """Closes the current agent before building the next, because a GPU may have memory for only one."""
        self._client_stack.close()
        self._client = self._client_stack.enter_context(self._open_client())

    def _update_durations(self) -> None:
        self._median_durations = self._client.call(AgentHarness.get_median_durations) | self._median_durations

    def _save_first_trajectory(self) -> CheckResult:
        steps = self._trajectories[0].steps
        observations = [self._client.call(AgentHarness.to_agent_observation, step.observation) for step in steps]
        save_observations(steps, observations, self._output_directory)
        paths = " and ".join(map(str, sorted(self._output_directory.glob("seen.*"))))
        lines = [_format_sensor_value(sensor, value) for sensor, value in observations[0].items()]
        return CheckResult("sensors", "ok", "\n".join([*lines, f"The first rollout is saved in {paths}."]))

    def _summarize_replies(self) -> list[CheckResult]:
        annotations, usage = self._client.call(AgentHarness.get_reports)
        lines = [f"{name}: {value!r}" for name, value in annotations.items()]
        if usage:
            totals = ", ".join(f"{name} {round(total, 1):,.12g}" for name, total in usage.items())
            lines.append(f"Usage in the first check: {totals}.")
        state: CheckState = "note" if usage.get("unparsable_replies") else "ok"
        return [CheckResult("replies", state, "\n".join(lines))] if lines else []

    def _check_contract(self) -> tuple[CheckState, str]:
        self._restart_client()
        self._is_concurrent = bool(self._client.metadata["concurrency"])
        self._trajectories = trajectories = self._client.record_trajectories()
        self._update_durations()
        self._sensors_result = self._save_first_trajectory()
        self._reply_results = self._summarize_replies()
        chunks = [step.chunk for trajectory in trajectories for step in trajectory.steps]
        actions = list(dict.fromkeys(action for chunk in chunks for action in chunk))
        action_list = ", ".join(actions[:_MAX_LISTED_ACTIONS]) + ", ..." * (len(actions) > _MAX_LISTED_ACTIONS)
        step_count = count_steps(trajectories)
        detail = f"The agent took {step_count} steps in {len(trajectories)} rollouts, and chose {action_list}."
        if max(map(len, chunks)) > 1:
            detail += f" Its replies expand to chunks of up to {max(map(len, chunks))} actions."
        if len(set(chunks)) == 1:
            return "note", f"{detail} With only one action, the checks below are weak."
        return "ok", detail

    def _check_determinism(self) -> tuple[CheckState, str]:
        self._restart_client()
        for trajectory in self._trajectories:
            _require_same_actions(trajectory, self._client.replay(trajectory), "Rebuilt and given the same inputs")
        return "ok", "Rebuilt and given the same inputs, the agent chooses the same actions."

    def _check_reset(self) -> tuple[CheckState, str]:
        for trajectory in reversed(self._trajectories):
            _require_same_actions(trajectory, self._client.replay(trajectory), "In a replay after other rollouts")
        return "ok", "The actions in a rollout do not depend on earlier rollouts."

    def _check_fork(self) -> tuple[CheckState, str]:
        if "fork" not in self._client.metadata["capabilities"]:
            return "note", "The agent has `fork = None`, which disables DILA and batching."
        trajectories = self._trajectories
        if self._client.metadata["forks_by_replay"]:
            trajectories = [
                trajectory._replace(steps=trajectory.steps[:_MAX_REPLAY_FORK_STEPS])
                for trajectory in trajectories[:_MAX_REPLAY_FORK_TRAJECTORIES]
            ]
        for keep_fork, situation in ((False, "After its fork had acted"), (True, "Continuing as a fork")):
            for trajectory in trajectories:
                _require_same_actions(trajectory, self._client.replay_with_forks(trajectory, keep_fork), situation)
        self._update_durations()
        return "ok", "A fork chooses the same actions as the original, and neither affects the other."

    def _check_batch(self) -> tuple[CheckState, str]:
        batch_size = self._client.metadata["batch_size"]
        if batch_size == 1:
            return "skipped", "The agent runs one rollout at a time."
        trajectories = self._trajectories[:batch_size]
        situation = f"In a batch of {len(trajectories)}"
        if self._is_concurrent:
            situation = f"In {len(trajectories)} concurrent rollouts"
        for trajectory, actions in zip(trajectories, self._client.replay_batch(trajectories), strict=True):
            _require_same_actions(trajectory, actions, situation)
        manner = "concurrently" if self._is_concurrent else "in a batch"
        return "ok", f"The agent chooses the same actions {manner} as alone."

    def _summarize_speed(self) -> CheckResult:
        medians = self._median_durations
        world_seconds = medians["observe"] + medians["step"]
        durations: dict[str, float] = {name: medians[name] for name in ("act", "reset", "fork") if name in medians}
        durations["world"] = world_seconds
        timings = ", ".join(f"{name} {1000 * seconds:.2f} ms" for name, seconds in durations.items())
        rollout_seconds = MAX_STEPS * (medians["act"] + world_seconds)
        detail = f"Medians: {timings}. One rollout of {MAX_STEPS} steps takes about {rollout_seconds:.1f} s."
        slow_threshold = max(2 * medians["act"], _SLOW_CALL_SECONDS)
        fixes = []
        if medians.get("fork", 0) > slow_threshold:
            fixes.append("Forking dominates DILA's time. Define a fork() that shares whatever act does not modify.")
        if world_seconds > slow_threshold:
            width, height = self._client.metadata["resolution"]
            fixes.append(
                f"The world dominates the time. If the agent needs less than {width} x {height}, set its `resolution`."
            )
        return CheckResult("speed", "note" if fixes else "ok", detail, " ".join(fixes))


@contextlib.contextmanager
def _open_client(plan: AgentTaskPlan, world: str | Path | None, settings: Mapping[str, Any]) -> Iterator[HarnessClient]:
    """Builds the agent and its world in a new harness.

    An agent that is given by name runs in a subprocess, as in a worker. It then inherits no state, and a crash or a
    hang is a failed check.
    """
    agent, limits = plan.worker_spec.agent.spec, plan.suite.limits
    plain_settings = {key: str(value) if isinstance(value, Path) else value for key, value in settings.items()}
    with contextlib.ExitStack() as stack:
        interpreter = None
        if isinstance(agent, str):
            variables = map("=".join, build_worker_environments(1, plan.suite.threads)[0].items())
            interpreter = RemoteInterpreter(shlex.join(["env", *variables, sys.executable, "-P"]), limits.start_timeout)
            stack.callback(interpreter.close)
            interpreter.load("sys:").path = list(map(str, sys.path))
            harness = interpreter.load(f"{AgentHarness.__module__}:{AgentHarness.__name__}")()
        else:
            harness = AgentHarness()
        client = HarnessClient(harness)
        stack.callback(client.close)
        world_name = str(world) if world else None
        limiter = pickle.dumps(plan.worker_spec.call_limiter)
        client.agent, client.metadata = client.call(AgentHarness.build, agent, world_name, plain_settings, limiter)
        if interpreter:
            interpreter.timeout = limits.step_timeout
        yield client


@redact_output()
def check(
    agent: object,
    *,
    world: str | Path | None = None,
    task: str | None = None,
    episode_file: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
) -> CheckReport:
    """Tests an agent's contract, determinism, reset, forking, batching and speed, and saves its observations.

    It records the first 30 steps of a few rollouts, some with the lights switching off and on. It then replays those
    observations and compares the actions. A chunk counts as one action. A failed check skips those that depend on it.

    - `contract` fails if the agent cannot be constructed, lacks a required member, requests an unknown sensor, returns
      an invalid action, crashes or hangs.
    - `determinism` fails if it acts differently when it is rebuilt in a new process.
    - `reset` fails if it acts differently after other rollouts.
    - `fork` fails if it cannot be copied, is affected by its copy, or diverges from it.
    - `batch` fails if it acts differently in a batch than alone. `concurrency` replaces it for an agent with
      `concurrent_rollouts`.
    - `replies` shows its first annotations and its usage, and `speed` times `act`, `reset`, a fork and the simulator.
      Neither fails.

    `seen.png` has frames of the first rollout with the chosen actions, and the same views with the lights off.
    `seen.npz` has each sensor's value at each step, exactly as the agent received it, and `action`.

    Args:
        agent: A built-in name, `file.py:Class` or `module:Class`, which runs in a subprocess. A class or a factory runs
            in this process, without a timeout.
        world: The world, as for `run`. The default is the built-in world.
        task: The task, as for `run`. The default is `objectnav`, or that of the episode file.
        episode_file: A file of episodes, as for `run`.
        settings: A suite's keys in dotted form, such as `{"agent.checkpoint": "a.pt"}`.
        out: The directory for `check.txt`, `seen.npz` and `seen.png`. The default is `runs/check-NAME`.

    Returns:
        The result of each check. A failed check raises no exception, and makes `exit_status` 1.

    Raises:
        InputError: If the arguments are invalid, or `out` holds other files.
        SetupError: If a dependency is missing, or a bridged interpreter cannot start.
    """
    options = {"tasks": task, "episode_file": episode_file}
    settings = {key: value for key, value in options.items() if value is not None} | dict(settings or {})
    plan = plan_run(None, agent, settings, world=world)[0]
    output_directory = Path(out or Path("runs", sanitize_file_name(f"check {plan.label[:60]}")))
    with (
        lock_directory(output_directory, REPORT_NAME, "check"),
        preserve_global_rng_state(),
        contextlib.redirect_stdout(sys.stderr),
    ):
        (output_directory / REPORT_NAME).write_text("")
        for stale_path in output_directory.glob("seen.*"):
            stale_path.unlink()
        checker = _AgentChecker(functools.partial(_open_client, plan, world, settings), output_directory)
        report = CheckReport(tuple(checker.run_checks()), output_directory)
        (output_directory / REPORT_NAME).write_text(redact_text(f"{report}\n"), encoding="utf-8")
    return report
