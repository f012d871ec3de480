"""The public function `reproduce`, which selects a paper by name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from navstress.core.errors import UnknownNameError
from navstress.reports.reproduction import ReproductionResult
from navstress.workflows.reproductions.lighting import reproduce_lighting
from navstress.workflows.reproductions.patch import reproduce_patch

PAPERS = {"lighting": reproduce_lighting, "patch": reproduce_patch}


def reproduce(
    paper: str,
    *,
    quick: bool = False,
    world: str | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    progress: bool = True,
) -> ReproductionResult:
    """Runs a paper's experiments in the built-in world, and tabulates the results beside the published ones.

    The same call resumes an interrupted reproduction.

    Args:
        paper: `lighting` or `patch`.
        quick: Whether to run a small version, as a smoke test.
        world: A procedural scene such as `test-3`, or a scene file. The default is the test split for `lighting`, and
            its first scene that contains the target for `patch`.
        settings: Overrides in dotted form. `lighting` takes `parts` and any key of a suite. `patch` takes `passes`,
            `held_out`, `episodes`, `target`, `detector`, `input_size`, `seed` and `pgd.*`.
        out: The directory for `tables.md`, `tables.json` and the runs. The default is under `runs/`.
        progress: Whether to show progress bars.

    Returns:
        The tables, with a note on how the setup differs from the paper's.

    Raises:
        InputError: If `paper` or a setting is invalid, or `out` holds other files.
        NavstressError: If too many episodes of `lighting` end in an error.
    """
    if paper not in PAPERS:
        raise UnknownNameError("paper", paper, PAPERS)
    return PAPERS[paper](quick, world, settings or {}, out, progress)
