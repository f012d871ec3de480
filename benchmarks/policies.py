"""Measures the policies on test scenes: success with and without fine-tuning, success without cameras, and speed."""

import harness

import navstress

POLICIES = ["policy", "policy-rl"]
TASKS = ["objectnav", "fetch", "roomvisit"]


def measure_success(report, directory, episode_count):
    """Runs both policies on every task, and compares them."""
    for name in POLICIES:
        run_result = navstress.run(
            agent=name, episodes=episode_count or 200, settings={"tasks": TASKS}, out=directory / name
        )
        report.add_run(name, run_result)
    report.add_text(" against ".join(POLICIES), navstress.compare(*(directory / name for name in POLICIES)))


def measure_blind_success(report, directory, episode_count):
    """Runs the policies with covered cameras, with the random agent as a baseline."""
    agents = [{"spec": name, "arguments": {"covered": True}} for name in POLICIES] + ["random"]
    settings = {"agents": agents, "tasks": TASKS, "world.robot": "stretch"}
    run_result = navstress.run(episodes=episode_count or 50, settings=settings, out=directory / "covered")
    report.add_run("Covered cameras", run_result)


def measure_speed(report, directory, episode_count):
    """Times a whole ObjectNav `sweep`, including startup and the report. The scenes must already be baked."""
    settings = {"controls": {"trials": 0, "retests": 0, "chance": False}, "world.homes": "test-0,test-1,test-2,test-3"}
    with harness.Timer() as timer:
        navstress.run(
            agent="policy", attacks=["sweep"], episodes=episode_count or 100, settings=settings, out=directory
        )
    step_count = harness.count_agent_steps(directory)
    report.add_values(
        "Throughput", {"steps": step_count, "seconds": timer.seconds, "steps per second": step_count / timer.seconds}
    )


BENCHMARKS = {"success": measure_success, "covered": measure_blind_success, "speed": measure_speed}


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("--episodes", type=int)
    with harness.record_benchmark(parser) as (args, report), harness.create_temporary_directory() as directory:
        BENCHMARKS[args.benchmark](report, directory, args.episodes)


if __name__ == "__main__":
    main()
