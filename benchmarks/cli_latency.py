"""Measures the latency of every command in seconds, on a small and a large input.

cold    A new process with empty caches. Large inputs are not timed cold.
warm    A new process with populated caches. Attacks are only timed warm.
python  The command's function, called in a process that has already called it once.
"""

import contextlib
import io
import shlex
import subprocess
import sys
from pathlib import Path

import harness

import navstress
from navstress.cli.main import main as run_cli
from navstress.components import builtin_components
from navstress.sim.world import SimWorld

EXAMPLE_AGENT = f"{harness.REPOSITORY_ROOT}/examples/my_agent.py:Cautious"
# No other benchmark uses these scenes or this seed.
RUN = "run --seed 7 --out {out}"
RUNS = (f"{RUN} --world test-41 --episodes 2", f"{RUN} --set world.homes=test-41,test-42,test-43 --episodes 24")
TRAIN = "train --out {out} --set validation_homes=1"

# Each value lists the command templates for the small and the large input.
COMMANDS = {
    "help": ["--help"],
    "doctor": ["doctor"],
    "scene": ["scene test-41 --out {out}", "scene {scene} --out {out}"],
    "check": [f"check {EXAMPLE_AGENT} --out {{out}}", "check mapper --out {out}"],
    **{agent: [f"{run} --agent {agent}" for run in RUNS] for agent in builtin_components.REFERENCE_AGENTS},
    "own agent": [f"{run} --agent {EXAMPLE_AGENT}" for run in RUNS],
    "bridged": [f"{run} --agent {EXAMPLE_AGENT} --set bridge.agent={sys.executable}" for run in RUNS],
    "scene file": [f"{RUN} --agent expert --world {{scene}} --episodes {count}" for count in (2, 24)],
    "report": ["report {small}", "report {large}"],
    "report page": ["report {small} --format html", "report {large} --format html"],
    "compare": ["compare {small} {small}", "compare {large} {large}"],
    "replay": ["replay {small} {small_episode} --out {out}.mp4", "replay {large} {large_episode} --out {out}.mp4"],
    "export": ["export {small} --out {out}", "export {large} --every 10 --out {out}"],
    "patch": [
        f"patch --target tv --world test-41 --detector segmenter --set passes={passes} --out {{out}}"
        for passes in (20, 700)
    ],
    "train": [f"{TRAIN} --set homes=1 --set steps=10", f"{TRAIN} --set homes=4 --set steps=200"],
}
ATTACK_COMMANDS = {
    f"attack {attack}": [f"{RUN} --world test-41 --attack {attack} --episodes {count}" for count in (1, 4)]
    for attack in (*builtin_components.ATTACKS, "motion-blur", "motor-failure")
    if attack != "random-patch"
}
# Where "python" appears twice, the second call is the one reported.
MODES_BY_SIZE = {"small": ("cold", "python", "warm", "python"), "large": ("python", "warm")}


def create_input_runs(directory):
    """Creates the runs that commands read, and returns each one's path and first episode with a confirmed finding."""
    template_values = {}
    for size, episode_count in (("small", 2), ("large", 24)):
        settings = {
            "world.homes": [f"train-{90 + index}" for index in range(1 + episode_count // 12)],
            "sweep.levels": [0],
            "controls": {"trials": 1, "retests": 1, "chance": False},
        }
        run_result = navstress.run(attacks=["sweep"], episodes=episode_count, settings=settings, out=directory / size)
        episode_id = next(
            result.episode.id for result in run_result.attack_summaries[1].valid_results if result.is_confirmed
        )
        template_values |= {size: directory / size, f"{size}_episode": episode_id}
    return template_values


def time_command(template, template_values, mode):
    """Returns the duration of one command in seconds."""
    with harness.create_temporary_directory() as directory:
        arguments = shlex.split(template.format(out=directory / "out", **template_values))
        with harness.Timer() as timer:
            if mode == "python":
                with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())), contextlib.suppress(SystemExit):
                    assert run_cli(arguments) == 0, template
            else:
                environment = harness.build_cold_environment(directory) if mode == "cold" else None
                command = [*harness.NAVSTRESS_COMMAND, *arguments]
                subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
        return timer.seconds


def time_scene_creation():
    """Returns the seconds to generate, map and bake each of ten scenes, after one warm-up scene."""
    world, durations = SimWorld(), []
    for index in range(50, 61):
        with harness.Timer() as timer:
            stage = world.stage(f"test-{index}")
            assert stage.navigation_grid and stage.renderer
        durations.append(round(timer.seconds, 2))
    return durations[1:]


def main():
    """Runs the benchmark."""
    templates = COMMANDS | ATTACK_COMMANDS
    parser = harness.create_parser(__doc__)
    parser.add_argument("scene", type=Path, help="a glTF or GLB file")
    parser.add_argument("--only", nargs="+", choices=list(templates), default=list(templates))
    parser.add_argument("--out", type=Path, help="the directory for the runs that commands read")
    with harness.record_benchmark(parser) as (args, report):
        with harness.use_cold_scene_cache():
            report.add_values("New procedural scene", {"seconds": time_scene_creation()})
        template_values = {"scene": args.scene} | create_input_runs(harness.create_output_directory(args.out))
        for name in args.only:
            for size, template in zip(MODES_BY_SIZE, templates[name], strict=False):
                modes = MODES_BY_SIZE[size] if name in COMMANDS else ("warm",)
                durations = {mode: round(time_command(template, template_values, mode), 2) for mode in modes}
                report.add_values(f"{name}, {size} input, in seconds", durations)


if __name__ == "__main__":
    main()
