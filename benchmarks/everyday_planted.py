"""Runs `everyday`, with all factors, on agents that fail only when their rendered frames show one planted condition.

A finding should name that factor alone, and the agent that ignores its camera should have none. Resumes from --out.
"""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import harness
from fixtures import planted_light_agents

import navstress
from navstress.core.illuminance import NOMINAL_KELVIN
from navstress.core.records import LampSetting
from navstress.core.robot import HABITAT_2022
from navstress.core.search_rules import REAL_CAMERA_BASELINE
from navstress.reports.condition_descriptions import describe_constant_conditions
from navstress.scenes.procedural.generator import generate_scene
from navstress.sim.scene_instance import SceneInstance

GOAL = "bed"


def is_only_daylight(conditions, landmark_lamp):
    """Returns whether only the sky and its sun differ from nominal."""
    return replace(conditions, daylight=None) == REAL_CAMERA_BASELINE and not conditions.daylight.blinds


def is_only_warm_light(conditions, landmark_lamp):
    """Returns whether the only change is one color temperature below nominal."""
    (level, kelvin), *others = {(setting.level, setting.kelvin) for setting in conditions.lamps} or {(1, None)}
    is_warm = (kelvin or NOMINAL_KELVIN) < NOMINAL_KELVIN
    return replace(conditions, lamps=()) == REAL_CAMERA_BASELINE and level == 1 and is_warm and not others


def is_only_landmark_off(conditions, landmark_lamp):
    """Returns whether the only change is that `landmark_lamp` is off."""
    return conditions == replace(REAL_CAMERA_BASELINE, lamps=(LampSetting(landmark_lamp, 0.0),))


EXPECTED_FINDINGS = {
    "GlareAgent": is_only_daylight,
    "WarmLightAgent": is_only_warm_light,
    "LandmarkLampAgent": is_only_landmark_off,
    "BlindAgent": lambda conditions, landmark_lamp: False,
}


def write_episodes(args, path):
    """Writes an episode for each of the first scenes with a floor lamp and a `GOAL`, and returns that lamp by scene."""
    landmark_lamps, lines = {}, []
    for index in itertools.count(args.first_scene):
        name = f"{args.split}-{index}"
        scene = SceneInstance(generate_scene(name), HABITAT_2022)
        landmark = planted_light_agents.find_landmark_start(scene)
        if landmark and scene.get_goal_positions(GOAL):
            landmark_lamps[name], start = landmark
            lines.append(json.dumps({"scene": name, "goal": GOAL, "start": start}))
        if len(lines) == args.episodes:
            break
    path.write_text("\n".join(lines))
    return landmark_lamps


def measure_agent(args, report, agent_name, episode_file, landmark_lamps):
    """Reports each finding of one agent, and returns its row of the summary."""
    run = navstress.run(
        agent=f"{planted_light_agents.__file__}:{agent_name}",
        attacks=["everyday"],
        episode_file=episode_file,
        settings={"controls.chance": False, "controls.confirmations": args.episodes},
        workers=args.workers,
        out=args.out / agent_name,
    )
    row = run.attack_summaries[-1]
    findings = [
        {
            "scene": result.episode.scene,
            "finding": describe_constant_conditions(result.find, result.light_survey),
            "lux": result.illuminance_lux,
            "confirmed": result.is_confirmed,
            "planted factor alone": EXPECTED_FINDINGS[agent_name](result.find, landmark_lamps[result.episode.scene]),
        }
        for result in row.valid_results
        if result.find
    ]
    report.add_table(agent_name, findings, floatfmt=".0f")
    return {
        "agent": agent_name,
        "errors": row.error_count,
        "clean successes": sum(result.clean_success for result in row.valid_results),
        "findings": len(findings),
        **{key: sum(finding[key] for finding in findings) for key in ("confirmed", "planted factor alone")},
    }


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--agents", nargs="+", choices=EXPECTED_FINDINGS, default=list(EXPECTED_FINDINGS))
    parser.add_argument("--split", default="test")
    parser.add_argument("--first-scene", type=int, default=0)
    parser.add_argument("--episodes", type=int, default=8, help="each in its own scene")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path)
    with harness.record_benchmark(parser) as (args, report):
        args.out = harness.create_output_directory(args.out)
        episode_file = args.out / "episodes.jsonl"
        landmark_lamps = write_episodes(args, episode_file)
        rows = [measure_agent(args, report, name, episode_file, landmark_lamps) for name in args.agents]
        report.add_table("Summary", rows)


if __name__ == "__main__":
    main()
