"""The argument parser. It imports nothing heavy, so that `--help` is fast."""

import argparse
from pathlib import Path

from navstress.components import builtin_components

_OUTPUT_HELP = "the output directory (default: under runs/); the same command resumes it"
_AGENT_HELP = ", ".join([*builtin_components.AGENTS, "FILE.py:Class or PACKAGE.MODULE:Class"])
_ATTACK_HELP = ", ".join([*builtin_components.ATTACKS, *builtin_components.CORRUPTIONS, "or FILE.py:Class"])
_TASK_HELP = "objectnav (default), fetch, roomvisit, route, pointnav or imagenav"
_WORLD_HELP = (
    f"{', '.join(builtin_components.WORLDS)}; a procedural scene such as test-3; a glTF, OBJ, PLY or ProcTHOR file; "
    "or FILE.py:Class (default: homes)"
)
_EPISODE_FILE_HELP = "episodes in navstress's JSON Lines, CHORES, Habitat ObjectNav or VLN-CE format"
_REPORT_FORMAT_HELP = (
    "table (default), json, csv, episodes-csv, levels-csv, envelope-csv, markdown, latex, html or junit"
)


def _add_set_option(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help=f"a setting, such as {example}; repeatable"
    )


def _add_stored_world_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--world", help="the run's world, if it is an external simulator or a moved scene file")
    parser.add_argument("--episode-file", metavar="FILE", help="the run's episode file, if --world reads its goals")
    _add_set_option(parser, "bridge.world=COMMAND")


def _add_execution_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="the number of worker processes (default: one per core for a built-in agent, otherwise 1); "
        "0 runs in this process",
    )
    parser.add_argument("--cluster", metavar="ADDRESS", help="run on the Dask scheduler at this address")
    parser.add_argument(
        "--resume",
        action="store_true",
        help="reuse stored rollouts of a nondeterministic agent, which cannot be verified to be unchanged",
    )
    parser.add_argument("--retry-errors", action="store_true", help="rerun the episodes that ended in an error")


def _add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help=_OUTPUT_HELP)


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "suite", nargs="?", metavar="SUITE.toml", help="a suite file, or demo, quick, standard or fixed-levels"
    )
    parser.add_argument("--agent", help=f"{_AGENT_HELP} (default: mapper)")
    parser.add_argument("--world", help=_WORLD_HELP)
    parser.add_argument("--task", help=_TASK_HELP)
    parser.add_argument("--attack", action="append", metavar="NAME", help=f"{_ATTACK_HELP}; repeatable")
    parser.add_argument(
        "--episodes", type=int, metavar="N", help="the number of episodes (default: 200, or all of an episode file)"
    )
    parser.add_argument("--episode-file", metavar="FILE", help=_EPISODE_FILE_HELP)
    parser.add_argument("--seed", type=int, metavar="S", help="the random seed (default: 0)")
    _add_set_option(parser, "sila.step=0.1 or agent.checkpoint=a.pt")
    _add_execution_options(parser)
    parser.add_argument("--shard", metavar="I/N", help="run only shard I of N of the episodes")
    parser.add_argument(
        "--dry-run", action="store_true", help="validate the suite and estimate its rollouts, without calling an agent"
    )
    parser.add_argument(
        "--pilot",
        type=int,
        nargs="?",
        const=8,
        metavar="N",
        help="with --dry-run: evaluate N episodes (default: 8), which the run reuses, and estimate its steps and time",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help=_OUTPUT_HELP)


def _add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_directories", nargs="+", type=Path, metavar="DIR", help="one or more run directories")
    parser.add_argument("--format", default="table", help=_REPORT_FORMAT_HELP)


def _add_replay_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_directory", type=Path, metavar="DIR", help="the run directory")
    parser.add_argument("episode", metavar="EPISODE", help="the episode's ID, such as test-000")
    parser.add_argument("--attack", metavar="NAME", help="the attack (default: the one with the most severe finding)")
    parser.add_argument("--agent", metavar="NAME", help="the agent, if the run has several")
    _add_stored_world_options(parser)
    parser.add_argument("--out", type=Path, metavar="FILE.mp4", help="the video file (default: in the run directory)")


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_directory", type=Path, metavar="DIR", help="the run directory")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="export every Nth step (default: 1)")
    _add_stored_world_options(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the output directory (default: frames, in the run directory)"
    )


def _add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "before",
        type=Path,
        metavar="SUITE.toml|DIR",
        help="a suite with two agents, baseline first, to run until the gate is decided; the directory of such a "
        "comparison; or the baseline's run directory",
    )
    parser.add_argument("after", nargs="?", type=Path, metavar="CANDIDATE_DIR", help="the candidate's run directory")
    parser.add_argument(
        "--max-drop",
        type=float,
        metavar="FRACTION",
        help="fail if the candidate's success rate is below the baseline's by more than this",
    )
    parser.add_argument("--junit", type=Path, metavar="FILE", help="write the gates of --max-drop as JUnit XML")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page with both agents side by side")
    parser.add_argument(
        "--episodes",
        type=int,
        metavar="N",
        help="the most episodes of a suite to run (default: 1500, or all of an episode file)",
    )
    _add_set_option(parser, "sweep.levels=0.25 or limits.steps=100000")
    _add_execution_options(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help=_OUTPUT_HELP)


def _add_patch_arguments(parser: argparse.ArgumentParser) -> None:
    detectors = ", ".join(builtin_components.DETECTORS)
    parser.add_argument("--target", required=True, metavar="CATEGORY", help="chair, bed, plant, toilet, tv or sofa")
    parser.add_argument("--world", help="as for run (default: the first test scene that contains the target)")
    parser.add_argument("--episode-file", metavar="FILE", help="episodes that locate the objects in an external world")
    parser.add_argument("--detector", help=f"{detectors}, a model or FILE.py:Class (default: detr)")
    parser.add_argument(
        "--method", help="fast (default), paper, or the baselines random, 2d, single-view and camouflage"
    )
    _add_set_option(parser, "opacity=0.2 or max_area=0.1")
    parser.add_argument("--out", type=Path, metavar="DIR", help=_OUTPUT_HELP)


def _add_scene_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "world", metavar="WORLD", help="a glTF, OBJ, PLY or ProcTHOR file, or a procedural scene such as test-3"
    )
    parser.add_argument("--format", default="table", choices=("table", "json"), help="default: table")
    _add_set_option(parser, "up=z or labels=labels.toml")
    parser.add_argument("--out", type=Path, metavar="FILE.png", help="the top-down plot (default: NAME-plan.png)")


def _add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("agent", metavar="AGENT", help=_AGENT_HELP)
    parser.add_argument("--world", help=_WORLD_HELP)
    parser.add_argument("--task", help=_TASK_HELP)
    parser.add_argument("--episode-file", metavar="FILE", help=_EPISODE_FILE_HELP)
    _add_set_option(parser, "agent.checkpoint=a.pt or bridge.agent=COMMAND")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the directory for the report and observations (default: under runs/)"
    )


def _add_reproduce_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paper", help="lighting or patch")
    parser.add_argument("--quick", action="store_true", help="run a small version, as a smoke test")
    parser.add_argument("--world", help="a procedural scene such as test-3")
    _add_set_option(parser, "episodes=10")
    parser.add_argument("--out", type=Path, metavar="DIR", help=_OUTPUT_HELP)


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="segmenter (default), spotter, policy or policy-rl")
    parser.add_argument("--harden", type=Path, metavar="RUN", help="fine-tune this run's agent on its findings")
    _add_set_option(parser, "steps=2000 or imitation.rounds=100")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="the output directory (default: runs/MODEL or runs/MODEL-hardened); the same command resumes it",
    )


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser of the `navstress` command, which stores the subcommand's name in `command`."""
    parser = argparse.ArgumentParser(
        prog="navstress",
        description="Finds, in simulation, the everyday conditions that make an indoor navigation agent fail.",
        epilog="Exit status: 0 success, 1 a gate failed, 2 invalid input, 3 too many errors, "
        "4 undecided or incomplete, 5 internal error.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(name, help=summary, description=f"{summary.capitalize()}.")

    _add_demo_arguments(add_command("demo", "attack a built-in agent in a few scenes, and write a report"))
    _add_run_arguments(add_command("run", "evaluate an agent, clean and under attacks"))
    _add_report_arguments(add_command("report", "print the results of a run, or merge several runs"))
    _add_replay_arguments(add_command("replay", "write a side-by-side video of an episode, clean and attacked"))
    _add_export_arguments(add_command("export", "write the frames of a run's findings, with labels and expert actions"))
    _add_compare_arguments(add_command("compare", "decide whether one agent may replace another"))
    _add_patch_arguments(add_command("patch", "optimize a patch that hides an object from a detector"))
    _add_scene_arguments(add_command("scene", "list a scene's contents, and plot it from above"))
    _add_check_arguments(add_command("check", "test an agent against the contract, and suggest fixes"))
    _add_reproduce_arguments(add_command("reproduce", "reproduce a paper's tables in the built-in world"))
    _add_train_arguments(add_command("train", "train a built-in model, or fine-tune it on a run's findings"))
    add_command("doctor", "check the installation, and explain how to install what is missing")
    return parser
