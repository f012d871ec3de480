"""Reproduces the lighting paper's Figure 1 and Tables I to IV in the built-in world."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator

from navstress.attacks.base import NameList
from navstress.core.errors import ErrorRateExceededError, UnknownNameError
from navstress.evaluation.attack_summary import ReportedRateName
from navstress.evaluation.results import Results
from navstress.evaluation.stored_records import CLEAN_ATTACK_NAME
from navstress.reports.formatting import format_percent
from navstress.reports.reproduction import MARKER_FILE_NAME, ReproductionResult
from navstress.reports.tables import strip_control_characters
from navstress.runner.execution import execute_plan
from navstress.runner.plan import AgentTaskPlan
from navstress.runner.planner import plan_run
from navstress.utils.filesystem import lock_directory
from navstress.utils.validation import apply_overrides, flatten_dict, validate_model
from navstress.workflows.reproductions import lighting_published as paper
from navstress.workflows.reproductions.lighting_claims import AgentTask, SummariesByAgentTask, evaluate_claims
lazy from navstress.reports.charts import plot_success_by_level

_FIGURE_PART = "1"
_PARTS = (*paper.TABLES, _FIGURE_PART)
_QUICK_SETTINGS = {
    "episodes": 3,
    "tasks": "objectnav",
    "controls": {"trials": 2, "retests": 2},
    "sila": {"iterations": 3},
    "texture-ga": {"rollouts": 6, "population": 3},
    "sweep": {"step": 0.5},
}
_RATES_BY_HEADER: dict[str, ReportedRateName] = {
    "ASR": "asr",
    "chance ASR": "asr_chance",
    "confirmed ASR": "asr_confirmed",
}
_SETUP_NOTE = (
    "The agents and the simulator differ from the paper's, which uses SPOC for `policy`, FLaRe for `policy-rl`, and "
    "AI2-THOR. These agents are far smaller, and have a hand-designed memory of their actions. "
    "Parentheses give 95% intervals over scenes."
)


class LightingReproductionSettings(BaseModel):
    """The settings of `reproduce lighting`. Any other key is passed to the suite. The defaults are the full study.

    Attributes:
        parts: The tables ("I" to "IV") and the figure ("1") to reproduce.
        agents: The agents to evaluate.
        tasks: The tasks to evaluate them on.
    """

    model_config = ConfigDict(extra="allow", frozen=True)
    __pydantic_extra__: dict[str, JsonValue]

    parts: NameList = Field(_PARTS, min_length=1)
    agents: NameList = ("policy", "policy-rl")
    tasks: NameList = ("objectnav", "fetch", "roomvisit")

    @field_validator("parts", mode="before")
    @classmethod
    def _convert_parts_to_strings(cls, parts: object) -> object:
        """`--set parts=1` is parsed as an integer."""
        return list(map(str, parts)) if isinstance(parts, list) else str(parts)

    def plan_method(self, method: paper.Method, world: str | None) -> list[AgentTaskPlan]:
        """Plans every agent and task under `method`, in `world` or else the built-in world."""
        overrides = {f"{method.attack}.{key}": value for key, value in method.overrides.items()}
        attacks = [] if method.attack == CLEAN_ATTACK_NAME else [method.attack]
        settings = flatten_dict(self.model_dump(exclude={"parts"})) | overrides
        return plan_run(None, None, settings, world=world, attacks=attacks)


def _get_part_methods(part: str) -> list[paper.Method]:
    if part == _FIGURE_PART:
        return [paper.SWEEP]
    return [method for method, _ in paper.TABLES[part].rows.values()]


def _merge_plans(plans_by_method: Sequence[list[AgentTaskPlan]]) -> list[AgentTaskPlan]:
    """Merges all methods into one run, in which an episode's attacks run together and share more ray casts."""
    for plan, *other_plans in zip(*plans_by_method, strict=True):
        for other_plan in other_plans:
            for attack_plan in other_plan.attack_plans:
                if attack_plan not in plan.attack_plans:
                    plan.attack_plans.append(attack_plan)
    return plans_by_method[0]


def _get_published_value(values: Sequence[float], agent_task: AgentTask) -> float | None:
    return dict(zip(paper.AGENT_TASK_PAIRS, values, strict=False)).get(agent_task)


class _ResultIndex:
    """Looks up a run's attack summaries by method."""

    def __init__(self, results: Results, settings: LightingReproductionSettings, world: str | None) -> None:
        self._results = results
        self._settings = settings
        self._world = world
        self._cache: dict[str, SummariesByAgentTask] = {}

    def get_summaries(self, method: paper.Method) -> SummariesByAgentTask:
        """Returns the stored results of `method`. They are cached, because planning hashes the agents' files."""
        key = str(method)
        if key not in self._cache:
            self._cache[key] = self._find_summaries(method)
        return self._cache[key]

    def _find_summaries(self, method: paper.Method) -> SummariesByAgentTask:
        plans = self._settings.plan_method(method, self._world)
        attack_plans = {(plan.label, plan.task): plan.attack_plans[-1] for plan in plans}
        summaries = {}
        for summary in self._results.attack_summaries:
            agent_task = (summary.agent, summary.agent_task.task)
            expected = attack_plans.get(agent_task)
            if expected and (summary.attack, summary.attack_record.settings) == (expected.name, expected.settings):
                summaries[agent_task] = summary
        return summaries

    def build_table(self, part: str) -> list[dict[str, Any]]:
        """Returns the rows of one of the paper's tables, with measured and published values."""
        rows: list[dict[str, Any]] = []
        for label, (method, published_rates) in paper.TABLES[part].rows.items():
            for agent_task, summary in self.get_summaries(method).items():
                agent, task = agent_task
                row = {
                    "agent": strip_control_characters(agent),
                    "task": task,
                    "method": label,
                    "episodes": len(summary.valid_results),
                    "success": format_percent(summary.estimate_rate("success_rate")),
                    "paper, ASR": _get_published_value(published_rates, agent_task),
                }
                for header, rate_name in _RATES_BY_HEADER.items():
                    row[header] = format_percent(summary.estimate_rate(rate_name))
                if part == "I":
                    episode_length = summary.to_dict()["episode_length"]
                    row["paper, EL"] = _get_published_value(paper.EPISODE_LENGTHS.get(label, ()), agent_task)
                    row["EL"] = episode_length and round(episode_length)
                rows.append(row)
        return sorted(rows, key=lambda row: (row["agent"], self._settings.tasks.index(row["task"])))


def _write_success_figure(sweeps: SummariesByAgentTask, output_directory: Path) -> list[dict[str, Any]]:
    """Writes Figure 1, and returns its data as table rows."""
    curves = {}
    plotted_sweeps = []
    for agent_task, sweep in sweeps.items():
        curve = sweep.compute_success_curve()
        if curve:
            curves[strip_control_characters(", ".join(agent_task))] = curve
            plotted_sweeps.append(sweep)
    if plotted_sweeps:
        (output_directory / "figure-1.svg").write_bytes(plot_success_by_level(plotted_sweeps))
    levels = sorted({level for curve in curves.values() for level in curve})
    return [
        {"level": f"{level:g}"} | {name: format_percent(curve.get(level)) for name, curve in curves.items()}
        for level in levels
    ]


def reproduce_lighting(
    quick: bool, world: str | None, settings: Mapping[str, Any], out: str | Path | None, progress: bool
) -> ReproductionResult:
    """Implements `reproduce("lighting")`. All parts are one run, so that none repeats another's rollouts."""
    study = validate_model(LightingReproductionSettings, apply_overrides(_QUICK_SETTINGS if quick else {}, settings))
    for part in study.parts:
        if part not in _PARTS:
            raise UnknownNameError("part", part, _PARTS)
    plans = _merge_plans(
        [study.plan_method(method, world) for part in study.parts for method in _get_part_methods(part)]
    )
    output_directory = Path(out or Path("runs", "reproduce-lighting-quick" if quick else "reproduce-lighting"))
    run_directory = output_directory / "run"
    with lock_directory(output_directory, MARKER_FILE_NAME, "reproduction"):
        (output_directory / MARKER_FILE_NAME).touch()
        run_result = execute_plan(plans, run_directory, progress=progress)
        index = _ResultIndex(run_result, study, world)
        tables = {
            f"Table {part}: {table.title}": index.build_table(part)
            for part, table in paper.TABLES.items()
            if part in study.parts
        }
        if _FIGURE_PART in study.parts:
            sweeps = index.get_summaries(paper.SWEEP)
            tables["Figure 1: success against light level"] = _write_success_figure(sweeps, output_directory)
        claims = list(evaluate_claims(index.get_summaries))
        if claims:
            tables["The paper's claims"] = claims
        note = _SETUP_NOTE
        if run_result.stopped_at_limit:
            note += " The run stopped at its limit. The same command resumes it."
        reproduction = ReproductionResult(note, tables, run_result.exit_status)
        reproduction.save(output_directory)
    if run_result.exit_status == ErrorRateExceededError.exit_status:
        raise ErrorRateExceededError(
            f"Too many episodes ended in an error. `navstress report {run_directory}` lists them."
        )
    return reproduction
