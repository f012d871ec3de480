"""Timing, step counts, cold caches, tables and JSON results for every benchmark script.

A script that finishes writes `benchmarks/results/SCRIPT[-CHOICE][-HASH].json`. CHOICE is the selected sub-benchmark.
HASH identifies the non-default options, so only a rerun with the same options replaces a result. Set
NAVSTRESS_BENCHMARK_RESULTS to write to another directory.
"""

import argparse
import contextlib
import datetime
import hashlib
import importlib.metadata
import json
import math
import multiprocessing
import os
import platform
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
import tomllib
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from tabulate import tabulate

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
NAVSTRESS_COMMAND = (sys.executable, "-m", "navstress")
RESULTS_VARIABLE = "NAVSTRESS_BENCHMARK_RESULTS"
BASELINE_REVISION = "92739e8"
"""The last release, which benchmarks run beside the working tree."""

_CACHE_VARIABLES = ("NAVSTRESS_CACHE", "NUMBA_CACHE_DIR", "DRJIT_CACHE_DIR")
_RECORDED_VARIABLES = ("NAVSTRESS_DEVICE", "MUJOCO_GL", "OMP_NUM_THREADS")
# Options that select an output path, and so do not change what is measured.
_OUTPUT_OPTIONS = ("out", "plot", "picture", "sheet", "misses")
_PARENT_DIRECTORIES = re.compile(r"(?<![\w./%)\]])(?:~|\.\.)?/(?:[^\s/]+/)*(?=[^\s/])")


class Timer:
    """Measures `seconds` from construction to the end of its `with` block, or to now if it is still running."""

    def __init__(self, clock=time.perf_counter):
        self._clock = clock
        self._end = None
        self._start = clock()

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self._end = self._clock()

    @property
    def seconds(self):
        """The elapsed time."""
        return (self._clock() if self._end is None else self._end) - self._start


def time_call(function, /, *args, **kwargs):
    """Returns the result of `function(*args, **kwargs)` and its wall-clock time in seconds."""
    with Timer() as timer:
        result = function(*args, **kwargs)
    return result, timer.seconds


def count_agent_steps(run_directory):
    """Returns the agent steps in a stored run, counting a rollout once even if several attacks share it."""
    with contextlib.closing(sqlite3.connect(run_directory / "results.sqlite")) as database:
        rows = database.execute("SELECT rollout FROM rollouts")
        return sum(json.loads(zlib.decompress(rollout))["agent_steps"] for (rollout,) in rows)


@contextlib.contextmanager
def create_temporary_directory():
    """Yields the `Path` of a new directory, and deletes it afterward."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


def create_output_directory(path):
    """Creates and returns `path`, or a new temporary directory that is not deleted if `path` is None."""
    directory = path or Path(tempfile.mkdtemp())
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def build_cold_environment(directory, include_kernels=True):
    """Returns `os.environ` with empty caches under `directory`: scenes, and compiled kernels if `include_kernels`."""
    variables = _CACHE_VARIABLES if include_kernels else _CACHE_VARIABLES[:1]
    return os.environ | {name: str(directory / name) for name in variables}


@contextlib.contextmanager
def override_environment(variables):
    """Sets the environment `variables` for the duration of a `with` block."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)


@contextlib.contextmanager
def use_cold_scene_cache():
    """Gives this process and its children an empty scene cache for the duration of a `with` block."""
    with (
        create_temporary_directory() as directory,
        override_environment(build_cold_environment(directory, include_kernels=False)),
    ):
        yield


@contextlib.contextmanager
def export_revision(revision):
    """Yields the environment variables with which a child process imports navstress from the git `revision`."""
    with create_temporary_directory() as directory:
        archive = directory / "source.tar"
        subprocess.run(["git", "archive", "--output", archive, revision, "src"], cwd=REPOSITORY_ROOT, check=True)
        shutil.unpack_archive(archive, directory)
        yield {"PYTHONPATH": str(directory / "src")}


def start_command(*arguments, cores=None, **popen_options):
    """Starts navstress with `arguments`, pinned to the CPU list `cores` if it is given."""
    prefix = ["taskset", "--cpu-list", cores] if cores else []
    command = [*prefix, *NAVSTRESS_COMMAND, *map(str, arguments)]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, **popen_options)


def profile_command(*arguments, **options):
    """Returns the command's duration in seconds, and samples of its process tree's resident memory in GiB."""
    memory_samples = []
    with Timer() as timer:
        process = start_command(*arguments, **options)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                process_tree = [process, *process.children(recursive=True)]
                memory_samples.append(sum(member.memory_info().rss for member in process_tree))
            time.sleep(0.25)
    if process.returncode:
        raise SystemExit(f"navstress exited with status {process.returncode}")
    return timer.seconds, np.array(memory_samples) / 2**30


def call_in_subprocess(function, *args):
    """Returns `function(*args)`, evaluated in a newly spawned interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *args).result()


class Report:
    """Prints each measurement, and collects it under its title for the JSON result."""

    def __init__(self):
        self.sections = []

    def add_table(self, title, rows, **table_options):
        """Adds `rows`, each a dict from column name to value. `table_options` are passed to `tabulate`."""
        rows = list(rows)
        self._add_section(title, rows, tabulate(rows, "keys", **({"floatfmt": ".2f", "intfmt": ","} | table_options)))

    def add_values(self, title, values):
        """Adds `values`, a dict from metric name to value."""
        lines = (
            f"  {name}: {format(value, '.5g') if isinstance(value, float) else value}" for name, value in values.items()
        )
        self._add_section(title, values, "\n".join(lines))

    def add_run(self, title, run_result):
        """Adds the summary rows of a result of `navstress.run` or `navstress.load`."""
        self._add_section(title, run_result.rows, str(run_result))

    def add_text(self, title, value):
        """Adds the lines of `str(value)`, for results such as comparisons that format themselves."""
        self._add_section(title, str(value).splitlines(), str(value))

    def _add_section(self, title, data, text):
        self.sections.append({"title": title, "data": data})
        print(f"{title}\n{text}\n", flush=True)


def create_parser(description):
    """Returns an argument parser whose help preserves the line breaks of `description`."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


@contextlib.contextmanager
def record_benchmark(parser, private_options=()):
    """Parses the command line, yields `(args, report)`, and writes the JSON result unless the block raises.

    Args:
        parser: The script's argument parser.
        private_options: Options whose values may name a host. The recorded command shows the option's name instead.
    """
    args = parser.parse_args()
    script = Path(sys.argv[0])
    directory = Path(os.environ.get(RESULTS_VARIABLE) or REPOSITORY_ROOT / "benchmarks" / "results")
    path = directory / f"{_build_result_name(script.stem, parser, args)}.json"
    placeholders = {getattr(args, name): name.upper() for name in private_options}
    arguments = [placeholders.get(argument) or _redact_argument(argument) for argument in sys.argv[1:]]
    metadata = {
        "command": shlex.join(["python", f"benchmarks/{script.name}", *arguments]),
        "environment": {name: os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ},
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "git": _get_git_state(),
        "hardware": _get_hardware(),
        "versions": _get_versions(),
    }
    report = Report()
    yield args, report
    directory.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(metadata | {"results": _convert_to_json(report.sections)}, indent=2) + "\n")
    print(f"Wrote {path}", file=sys.stderr)


def _build_result_name(script_name, parser, args):
    parts, overrides = [script_name], {}
    for name, value in vars(args).items():
        if name == "benchmark":
            parts.append(value)
        elif name not in _OUTPUT_OPTIONS and value != parser.get_default(name):
            overrides[name] = value
    if "NAVSTRESS_DEVICE" in os.environ:
        overrides["NAVSTRESS_DEVICE"] = os.environ["NAVSTRESS_DEVICE"]
    if overrides:
        serialized = json.dumps(overrides, sort_keys=True, default=_identify_input_path)
        parts.append(hashlib.sha256(serialized.encode()).hexdigest()[:8])
    return "-".join(parts)


def _identify_input_path(path):
    """Returns the content hash of an input file, or the name of a directory."""
    if not path.is_file():
        return path.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _redact_paths(text):
    """Makes paths inside the repository relative, and reduces other absolute paths to their last component."""
    return _PARENT_DIRECTORIES.sub("", text.replace(f"{REPOSITORY_ROOT}/", ""))


def _redact_argument(argument):
    """Redacts one command-line argument, which may be a path that contains spaces."""
    option, separator, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
    if Path(value).is_absolute() and not Path(value).is_relative_to(REPOSITORY_ROOT):
        value = Path(value).name
    return option + separator + _redact_paths(value)


def _convert_to_json(value):
    """Returns `value` as strict JSON types, with paths redacted and None for NaN and infinity."""
    match value:
        case np.ndarray() | np.generic():
            return _convert_to_json(value.tolist())
        case dict():
            return {_redact_paths(str(key)): _convert_to_json(item) for key, item in value.items()}
        case list() | tuple():
            return [_convert_to_json(item) for item in value]
        case float() if not math.isfinite(value):
            return None
        case None | int() | float():
            return value
        case _:
            return _redact_paths(str(value))


def _read_command_output(*command):
    """Returns the standard output of `command`, or an empty string if it is missing or fails."""
    try:
        process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=60, check=True)
    except OSError, subprocess.SubprocessError:
        return ""
    return process.stdout.strip()


def _get_git_state():
    changes = _read_command_output("git", "status", "--porcelain", "--", ".", ":!benchmarks/results")
    return {"commit": _read_command_output("git", "rev-parse", "HEAD") or None, "dirty": bool(changes)}


def _get_cpu_model():
    if sys.platform == "darwin":
        return _read_command_output("sysctl", "-n", "machdep.cpu.brand_string")
    with contextlib.suppress(OSError):
        match = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        if match:
            return match[1]
    return platform.processor() or platform.machine()


def _get_hardware():
    gpus = _read_command_output("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader")
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu_model": _get_cpu_model(),
        "core_count": os.process_cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "gpus": gpus.splitlines(),
    }


def _get_versions():
    """Returns the versions of Python, navstress and every installed dependency, including optional ones."""
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    requirements = list(project["dependencies"])
    for extra, extra_requirements in project["optional-dependencies"].items():
        if extra != "dev":
            requirements += extra_requirements
    versions = {"python": platform.python_version(), "navstress": project["version"]}
    for name in sorted({re.match(r"[\w.-]+", requirement)[0] for requirement in requirements}):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.setdefault(name, importlib.metadata.version(name))
    return versions
