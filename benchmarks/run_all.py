"""Reruns every ratio in the docs at its published size, together with its baseline. Takes hours, and needs OSMesa."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import harness

SEARCH = "searches.py {} --out {{out}} --agent {} --episodes {}"
SMALL_SEARCH = "--episodes 2 --iterations 20"
SMALL_BLACKOUT = "--episodes 2 --steps 200"
SMALL_HARDENING = "--episodes 1 --clean-episodes 2 --training-homes 1 --patched-homes 1 --passes 10 --steps 10"
SMALL_EVERYDAY_HARDENING = "--training-episodes 6 --episodes 2 --clean-episodes 2 --set homes=1 --set steps=20"

# Maps each command template to the options that --small appends.
BENCHMARKS = {
    "rendering.py": "--homes 1",
    "rendering.py --world {scene}": "--homes 1",
    "rendering_mujoco.py": "--homes 1",
    "rendering_mujoco.py --world {scene} --sizes 128x96 384x224": "",
    "throughput.py": "--agents policy --workloads small",
    "sequential_comparison.py": "--repeats 20",
    "action_forms.py": "--episodes 2",
    "endpoints.py throughput": "--seconds 2",
    "everyday.py efficiency --factors light --out {out}/everyday": "--episodes 2 --samples 2 --rollouts 2",
    "everyday_planted.py --out {out}/everyday-planted": "--episodes 1",
    "envelope_statistics.py": "--runs 2 --episodes 24 --comparison-runs 1 --comparison-episodes 50",
    "everyday_hardening.py --out {out}/everyday-hardening": SMALL_EVERYDAY_HARDENING,
    "illuminance.py --out {out}/illuminance": "--homes 1 --samples 2",
    "protocol.py": "--pool 16 --repeats 10",
    "standard_suite.py policy --out {out}/standard": "--episodes 1 --check-episodes 1 --default-episodes 1",
    "standard_suite.py mapper --out {out}/standard": "--episodes 1 --check-episodes 1 --default-episodes 1",
    "patch_detr.py --out {out}/patch-detr": "--homes test-3 --set passes=4 held_out=2",
    "patch_methods.py gradient": "",
    "patch_methods.py race --plot {out}/patch-race.png": "--passes 20",
    "executor_throughput.py workers": "--episodes 2",
    SEARCH.format("savings", "mapper", 16): "--episodes 1",
    SEARCH.format("savings", "policy", 40): "--episodes 1",
    SEARCH.format("savings", "policy", 16): "--episodes 1",
    SEARCH.format("margin", "policy", 36): SMALL_SEARCH,
    SEARCH.format("margin", "mapper", 38): SMALL_SEARCH,
    SEARCH.format("blackout", "mapper", 132) + " --dark-share 0.1 --steps 1500": SMALL_BLACKOUT,
    SEARCH.format("blackout", "policy", 30) + " --dark-share 0.1 --steps 2000": SMALL_BLACKOUT,
    SEARCH.format("blackout", "policy", 200) + " --dark-share 1 --steps 2000": SMALL_BLACKOUT,
    "search_curves.py {out} {out}/search-curves.png": "",
    "hardening.py --out {out}/hardening": f"{SMALL_HARDENING} --control-steps 10",
}


def main():
    """Runs every benchmark in a subprocess, which writes its JSON result."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--scene", type=Path, help="a glTF or GLB file, such as the apartment in docs/results.md")
    parser.add_argument(
        "--small", action="store_true", help="a smoke test: the ratios are meaningless, and results go under --out"
    )
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("bench-%Y%m%d-%H%M%S")))
    args = parser.parse_args()
    harness.create_output_directory(args.out)
    environment = {"MUJOCO_GL": "osmesa", **os.environ}
    if args.small:
        environment[harness.RESULTS_VARIABLE] = str(args.out / "results")
    failed_commands = []
    for template, small_options in BENCHMARKS.items():
        if "{scene}" in template and not args.scene:
            print("\nSkipping the scene file rendering benchmark, because --scene is not set.")
            continue
        words = template.split() + (small_options.split() if args.small else [])
        script, *options = (word.format_map(vars(args)) for word in words)
        display_command = shlex.join([script, *options])
        print(f"\n$ {display_command}", flush=True)
        if subprocess.run([sys.executable, Path(__file__).with_name(script), *options], env=environment).returncode:
            failed_commands.append(display_command)
    if failed_commands:
        raise SystemExit("\n".join(["These benchmarks failed:", *failed_commands]))


if __name__ == "__main__":
    main()
