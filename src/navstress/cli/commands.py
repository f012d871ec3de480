"""The command handlers. Each calls one public function, prints its result and returns the exit status."""

import sys
import textwrap
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tabulate import tabulate

import navstress
from navstress.core.errors import InputError, SetupError
from navstress.core.redaction import escape_surrogates
from navstress.reports import exports
from navstress.reports.decision import make_decision
from navstress.runner.reporting import REPORT_NAME, RunResult, render_report
from navstress.utils.validation import parse_assignment


def _parse_settings(args: Namespace) -> dict[str, Any]:
    return dict(map(parse_assignment, args.set))


def _print_run_footer(run_directory: Path, has_errors: bool) -> None:
    if has_errors:
        print("\nAdd --retry-errors to the same command to run the errors again.")
    print(f"\nResults: {run_directory}\nReport:  {(run_directory / REPORT_NAME).absolute().as_uri()}")


def _print_run_result(result: RunResult) -> int:
    print(result)
    if result.stopped_at_limit:
        print(
            "\nThe run stopped at its limit. The same command resumes it (add --resume for a nondeterministic agent)."
        )
    _print_run_footer(result.run_directories[0], bool(result.error_counts))
    return result.exit_status


def _handle_demo(args: Namespace) -> int:
    return _print_run_result(navstress.demo(args.out))


def _handle_run(args: Namespace) -> int:
    options = {
        "agent": args.agent,
        "world": args.world,
        "task": args.task,
        "attacks": args.attack,
        "episodes": args.episodes,
        "episode_file": args.episode_file,
        "seed": args.seed,
        "shard": args.shard,
        "settings": _parse_settings(args),
    }
    execution_options = {"workers": args.workers, "cluster": args.cluster, "resume": args.resume, "out": args.out}
    if args.pilot is not None and not args.dry_run:
        raise InputError("--pilot requires --dry-run.")
    if args.dry_run:
        print(tabulate(navstress.count_work(args.suite, **options), "keys", intfmt=","), flush=True)
        if args.pilot is not None:
            print(f"\n{navstress.run_pilot(args.suite, **options, **execution_options, pilot_episodes=args.pilot)}")
        return 0
    return _print_run_result(navstress.run(args.suite, **options, **execution_options, retry_errors=args.retry_errors))


def _handle_report(args: Namespace) -> int:
    result = navstress.load(*args.run_directories)
    sys.stdout.buffer.write(render_report(result, args.format).rstrip("\n").encode() + b"\n")
    # The other formats feed pipelines, which a failed gate should not abort.
    return result.exit_status if args.format in ("table", "junit") else 0


def _handle_replay(args: Namespace) -> int:
    video_path = navstress.replay(
        args.run_directory,
        args.episode,
        args.attack,
        args.agent,
        args.out,
        world=args.world,
        settings=_parse_settings(args),
        episode_file=args.episode_file,
    )
    print(video_path)
    return 0


def _handle_export(args: Namespace) -> int:
    world_options = {"world": args.world, "settings": _parse_settings(args), "episode_file": args.episode_file}
    print(navstress.export(args.run_directory, args.out, every=args.every, **world_options))
    return 0


def _handle_compare(args: Namespace) -> int:
    if args.junit and args.after and args.max_drop is None:
        raise InputError("--junit needs --max-drop, which defines the gates.")
    comparison = navstress.compare(
        args.before,
        args.after,
        args.max_drop,
        episodes=args.episodes,
        settings=_parse_settings(args),
        workers=args.workers,
        cluster=args.cluster,
        retry_errors=args.retry_errors,
        resume=args.resume,
        out=args.out,
        html=args.html,
    )
    print(comparison)
    if comparison.gate_results:
        print(f"\n{make_decision(comparison.gate_results, comparison.exit_status, is_comparison=True).headline}.")
    if comparison.run_directory and not args.before.is_dir():
        _print_run_footer(comparison.run_directory, bool(comparison.error_counts))
    if args.junit:
        args.junit.write_text(escape_surrogates(exports.format_junit(comparison.gate_results)), encoding="utf-8")
    return comparison.exit_status


def _handle_patch(args: Namespace) -> int:
    result = navstress.patch(
        args.target,
        world=args.world,
        episode_file=args.episode_file,
        detector=args.detector,
        method=args.method,
        settings=_parse_settings(args),
        out=args.out,
    )
    print(result)
    return 0


def _handle_scene(args: Namespace) -> int:
    summary = navstress.scene(args.world, settings=_parse_settings(args), out=args.out)
    print(summary.to_json() if args.format == "json" else summary)
    return 0


def _handle_check(args: Namespace) -> int:
    report = navstress.check(
        args.agent,
        world=args.world,
        task=args.task,
        episode_file=args.episode_file,
        settings=_parse_settings(args),
        out=args.out,
    )
    print(report)
    return report.exit_status


def _handle_reproduce(args: Namespace) -> int:
    settings = _parse_settings(args)
    result = navstress.reproduce(args.paper, quick=args.quick, world=args.world, settings=settings, out=args.out)
    print(result)
    return result.exit_status


def _handle_train(args: Namespace) -> int:
    print(navstress.train(args.model, args.out, _parse_settings(args), harden=args.harden))
    return 0


def _handle_doctor(_: Namespace) -> int:
    exit_status = 0
    for result in navstress.doctor():
        if result.ok:
            state = "ok"
        elif result.required:
            state = "MISSING"
            exit_status = SetupError.exit_status
        else:
            state = "optional"
        print(f"{state:9}{result.subject:19}{textwrap.indent(result.detail, ' ' * 28).lstrip()}")
    return exit_status


COMMANDS: dict[str, Callable[[Namespace], int]] = {
    "demo": _handle_demo,
    "run": _handle_run,
    "report": _handle_report,
    "replay": _handle_replay,
    "export": _handle_export,
    "compare": _handle_compare,
    "patch": _handle_patch,
    "scene": _handle_scene,
    "check": _handle_check,
    "reproduce": _handle_reproduce,
    "train": _handle_train,
    "doctor": _handle_doctor,
}
