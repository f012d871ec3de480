"""Measures milliseconds per frame for every sensor corruption at 224 x 224, on one thread."""

import statistics

import harness
from PIL import Image, ImageDraw

from navstress.core.contracts import ObservationRequest
from navstress.core.records import Corruption
from navstress.core.robot import Resolution
from navstress.imaging.corruptions import SENSOR_CORRUPTIONS, apply_corruptions
from navstress.sim.world import SimWorld
from navstress.tasks.episodes import generate_split_episodes

SEVERITY = 5


def render_observation(resolution):
    """Returns an RGB-D observation from within 1.5 m of a goal, and the robot."""
    world = SimWorld(resolution=resolution)
    body = world.spawn(generate_split_episodes("test", [5], None)[0], None)
    while body.outcome()[1]["distance_to_goal"] > 1.5:
        body.step(body.expert_action())
    return world.observe([ObservationRequest(body, 1.0, (), 0)], ("rgb", "depth"))[0], world.robot


def time_corruptions():
    """Yields a row with the median time of each corruption over 400 frames."""
    observation, robot = render_observation(Resolution(224, 224))
    for name in SENSOR_CORRUPTIONS:
        corruptions = [Corruption(name, SEVERITY, 0)]
        durations = [
            harness.time_call(apply_corruptions, observation, corruptions, step, robot)[1] for step in range(400)
        ]
        yield {"corruption": name, "ms per frame": 1000 * statistics.median(durations)}


def save_contact_sheet(path):
    """Saves a labeled grid of the clean frame and every RGB corruption."""
    observation, robot = render_observation(Resolution(300, 225))
    sheet = Image.new("RGB", (1200, 450))
    rgb_names = [name for name, (sensor, _) in SENSOR_CORRUPTIONS.items() if sensor == "rgb"]
    for index, name in enumerate(["clean", *rgb_names]):
        x, y = index % 4 * 300, index // 4 * 225
        rgb = apply_corruptions(observation, [Corruption(name, SEVERITY, 0)], 0, robot)["rgb"]
        sheet.paste(Image.fromarray(rgb), (x, y))
        ImageDraw.Draw(sheet).text((x + 6, y + 4), name, "white", font_size=16, stroke_width=2, stroke_fill="black")
    sheet.save(path, quality=85)


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--sheet", metavar="FILE.jpg", help="save a contact sheet of the RGB corruptions")
    with harness.record_benchmark(parser) as (args, report):
        report.add_table("Median time of each corruption", time_corruptions())
        if args.sheet:
            save_contact_sheet(args.sheet)


if __name__ == "__main__":
    main()
