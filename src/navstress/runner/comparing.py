"""The public function `compare`, for a suite, a stored comparison or two runs."""

import contextlib
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from navstress.core.errors import InputError
from navstress.core.redacted_output import redact_output
from navstress.core.redaction import escape_surrogates
from navstress.evaluation.comparison import Comparison, compare_results
from navstress.evaluation.results import Results
from navstress.evaluation.sequential_bounds import BLOCK_SIZE_KEY
from navstress.evaluation.sequential_comparison import add_error_results, summarize_comparison
from navstress.reports.comparison import format_comparison
from navstress.reports.decision import make_decision
from navstress.runner.replay_renderer import ReplayRenderer
from navstress.runner.reporting import load, write_comparison_page
from navstress.tasks.episodes import count_episodes_for_scenes
lazy from navstress.reports.comparison_section import build_comparison_context
lazy from navstress.reports.html import render_notebook_html
lazy from navstress.runner.comparison_executor import execute_comparison
lazy from navstress.runner.comparison_planner import plan_comparison
lazy from navstress.runner.execution import execute_in_run_directory
lazy from navstress.runner.execution_options import ExecutionOptions


class _PrintableComparison(Comparison):
    def __str__(self) -> str:
        return format_comparison(self)

    def _repr_html_(self) -> str:
        decision = make_decision(self.gate_results, self.exit_status, is_comparison=True)
        return escape_surrogates(render_notebook_html(None, decision, [self]))


def _check_writable(path: Path) -> None:
    """Creates the directory of `path`, so that a bad path is refused before any agent runs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"--html must name a file that can be written, got {path}.")


def _write_page(comparison: Comparison, path: Path | None) -> Comparison:
    if path is not None:
        with contextlib.closing(ReplayRenderer({})) as renderer:
            write_comparison_page(build_comparison_context(comparison, renderer.render_replay), path)
    return comparison


def _load_results(run: str | Path | Results) -> Results:
    return run if isinstance(run, Results) else load(run)


def _summarize_stored_comparison(results: Results, max_drop: float | None) -> Comparison:
    comparison = summarize_comparison(results, max_drop) if len(results.run_directories) == 1 else None
    if comparison is None:
        raise InputError(
            f"{results.run_directories[0]} was not made by `navstress compare SUITE.toml`. "
            "Give the baseline's and the candidate's run directories, or a suite with two agents."
        )
    return _PrintableComparison(**vars(add_error_results(comparison, results)))


def _compare_runs(baseline: Results, candidate: Results, max_drop: float | None) -> Comparison:
    for results in (baseline, candidate):
        if any(BLOCK_SIZE_KEY in row.agent_task.identity for row in results.attack_summaries):
            directory = results.run_directories[0]
            raise InputError(
                f"{directory} is a comparison that stops early, so a fixed-sample interval does not hold for its "
                f"results. `navstress compare {directory}` prints its result."
            )
    comparison = compare_results(baseline, candidate, max_drop, count_episodes_for_scenes)
    for side, results in (("baseline", baseline), ("candidate", candidate)):
        for message, count in results.error_counts.items():
            comparison.error_counts[f"{message} (in the {side}, where the table counts it as a failure)"] = count
    return _PrintableComparison(**vars(comparison))


@redact_output()
def compare(
    before: str | Path | Results,
    after: str | Path | Results | None = None,
    max_drop: float | None = None,
    *,
    episodes: int | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    retry_errors: bool = False,
    resume: bool = False,
    out: str | Path | None = None,
    html: str | Path | None = None,
    progress: bool = True,
) -> Comparison:
    """Compares the success of two agents on the same episodes and conditions.

    Given a suite, it runs the suite's two agents, baseline first, until the gate is decided or `episodes` is reached.
    The same call resumes it. Given run directories, it runs nothing, and its only keyword-only argument is `html`.

    Args:
        before: A suite file, the directory of such a comparison, or the baseline's run: a run directory, or the result
            of `run` or `load`.
        after: The candidate's run, if `before` is the baseline's.
        max_drop: Makes each row a gate on the drop in success, as a fraction from 0 to 1. A suite requires it.
        episodes: The most episodes to run. The default is the suite's, or else 1,500, or all of an episode file.
        settings: The suite's keys in dotted form, such as `{"sweep.levels": [0.25]}`.
        workers: The number of worker processes for each agent. With 0 the agents run in this process.
        cluster: The address of a Dask scheduler.
        retry_errors: Whether to run stored errors again.
        resume: Whether to reuse the stored rollouts of a nondeterministic agent, which cannot be verified.
        out: The run directory. The default is under `runs/`.
        html: A file for the comparison's page. A suite's `report.html` opens with the same content.
        progress: Whether to show a progress bar.

    Raises:
        NavstressError: If the input is invalid, the runs have no row in common, or the stored results are those of
            other agents.

    Examples:
        >>> import navstress
        >>> options = {"agent": "examples/my_agent.py:Cautious", "attacks": ["sweep"], "episodes": 2}
        >>> baseline = navstress.run(**options, settings={"sweep.levels": [0.3]})
        >>> candidate = navstress.run(**options, settings={"sweep.levels": [0.3], "agent.darkest": 90})
        >>> print(navstress.compare(baseline, candidate, max_drop=0.05))
        >>> print(navstress.compare("examples/compare.toml", max_drop=0.05, episodes=2))
    """
    if max_drop is not None and not 0 <= max_drop <= 1:
        raise InputError(f"--max-drop is a fraction from 0 to 1, such as 0.05 for five points, not {max_drop}.")
    page_path = None if html is None else Path(html)
    if page_path:
        _check_writable(page_path)
    if after is not None or isinstance(before, Results) or Path(before).is_dir():
        if settings or retry_errors or resume or any(value is not None for value in (episodes, workers, cluster, out)):
            raise InputError(
                "Comparing stored runs takes only --max-drop, --junit and --html. The others need a suite."
            )
        if after is None:
            return _write_page(_summarize_stored_comparison(_load_results(before), max_drop), page_path)
        return _write_page(_compare_runs(_load_results(before), _load_results(after), max_drop), page_path)

    if max_drop is None:
        raise InputError(f"{before} is not a run directory, and comparing a suite needs --max-drop, such as 0.05.")
    overrides = {} if episodes is None else {"episodes": episodes}
    plans, design = plan_comparison(before, max_drop, overrides | dict(settings or {}))
    options = ExecutionOptions(workers, cluster=cluster, retry_errors=retry_errors, resume=resume, progress=progress)
    options.validate(plans[0])
    execute = functools.partial(execute_comparison, plans, design, options, page_path)
    return _summarize_stored_comparison(execute_in_run_directory(plans, out, None, execute), None)
