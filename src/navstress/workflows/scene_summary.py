"""The public function `scene`, which lists a scene's contents and plots it from above."""

import json
import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from navstress.components.world_spec import is_scene_file
from navstress.core.errors import InputError
from navstress.core.everyday_records import Daylight
from navstress.core.illuminance import WORK_PLANE_HEIGHT
from navstress.core.records import CLEAN, Conditions
from navstress.core.robot import GOAL_CATEGORIES, HABITAT_2022, get_robot
from navstress.reports.formatting import format_count
from navstress.reports.tables import strip_control_characters
from navstress.scenes.importers import SceneSettings, load_scene
from navstress.scenes.importers.labels import UNLABELED
from navstress.scenes.procedural.generator import generate_scene
from navstress.scenes.procedural.names import SCENE_NAME_PATTERN
from navstress.sim.frame_checks import describe_frame_problems
from navstress.sim.navigation.navigation_grid import CELL_SIZE
from navstress.sim.scene_instance import SceneInstance
from navstress.utils.validation import apply_overrides, expand_user_path, map_strings, validate_model
from navstress.workflows.top_down_plot import GoalObject, draw_top_down_plot

_MAX_LISTED_NAMES = 40
_OVERCAST_SKY_LUX = 10_000.0


@dataclass(frozen=True)
class WindowSummary:
    """A window through which daylight enters.

    Attributes:
        room: The name of its room, or an empty string if the scene has no rooms.
        position: The (x, y, z) of its center, in meters.
        size: Its width and height, in meters.
        azimuth_deg: The direction that it faces, clockwise from north. North is -z, and east is +x.
    """

    room: str
    position: list[float]
    size: list[float]
    azimuth_deg: float


@dataclass(frozen=True)
class SceneSummary:
    """The contents of a scene. `str()` gives the text that `navstress scene` prints.

    Attributes:
        scene: The scene's name.
        objects: The number of objects in each category.
        goals: The objects of the goal categories.
        unlabelled: The names of the objects that have no category.
        left_out: The names of the file's objects that the importer omitted.
        rooms: Whether the robot can reach each room, by name.
        lamps: The names of the lamps.
        size: The scene's (x, y, z) extent in meters.
        walkable_area: The area that the robot can reach, in square meters.
        triangles: The triangle count, after large triangles are subdivided for lighting.
        notes: The importer's notes and warnings.
        plan: The path of the top-down plot.
        windows: The windows to the outdoors.
        room_lux: Each room's mean illuminance at light level 1, 0.75 m above the floor. A scene without rooms is
            divided into the areas near each lamp.
        overcast_lux: The same with the lamps off under a sky of 10,000 lux, if the scene has windows.
        storeys: The height of each storey that the robot can reach, in meters, in ascending order.
    """

    scene: str
    objects: dict[str, int]
    goals: list[GoalObject]
    unlabelled: list[str]
    left_out: list[str]
    rooms: dict[str, bool]
    lamps: list[str]
    size: list[float]
    walkable_area: float
    triangles: int
    notes: list[str]
    plan: str
    windows: list[WindowSummary] = field(default_factory=list)
    room_lux: dict[str, float] = field(default_factory=dict)
    overcast_lux: dict[str, float] = field(default_factory=dict)
    storeys: list[float] = field(default_factory=list)

    def to_json(self) -> str:
        """Returns a JSON object with one key for each attribute."""
        return json.dumps(asdict(self), indent=1)

    def _format_goal_table(self) -> str:
        rows = []
        for category in GOAL_CATEGORIES:
            goals = [goal for goal in self.goals if goal.category == category]
            names = strip_control_characters(", ".join(goal.name for goal in goals if goal.name))
            rows.append((category, len(goals), sum(goal.reachable for goal in goals), textwrap.shorten(names, 80)))
        return tabulate(rows, ("goal", "count", "reachable", "names"), disable_numparse=[3])

    def _format_light_sections(self) -> list[str]:
        if not self.room_lux:
            return []
        lux_rows = [
            {f"lux at {WORK_PLANE_HEIGHT} m": strip_control_characters(room), "lamps on": lux}
            | ({"lamps off, overcast": self.overcast_lux[room]} if self.overcast_lux else {})
            for room, lux in self.room_lux.items()
        ]
        window_rows = [
            {
                "window": strip_control_characters(window.room)
                or "at ({:.1f}, {:.1f}, {:.1f})".format(*window.position),
                "size": "{:.1f} x {:.1f} m".format(*window.size),
                "azimuth": window.azimuth_deg,
            }
            for window in self.windows
        ]
        window_table = tabulate(window_rows, "keys", floatfmt=".0f") or "It has no window, so daylight is unavailable."
        return [tabulate(lux_rows, "keys", floatfmt=".0f"), window_table]

    def _format_name_lists(self) -> list[str]:
        other_objects = {name: count for name, count in self.objects.items() if name not in GOAL_CATEGORIES}
        rooms = [name if is_reachable else f"{name} (unreachable)" for name, is_reachable in self.rooms.items()]
        counts_by_title = {
            "Other objects": Counter(other_objects),
            "Rooms": Counter(rooms),
            "Lamps": Counter(self.lamps),
            "Omitted": Counter(self.left_out),
            "Not labelled": Counter(self.unlabelled),
        }
        lines = [f"{title}: {_format_name_counts(counts)}." for title, counts in counts_by_title.items() if counts]
        if self.unlabelled:
            example = json.dumps(self.unlabelled[0], ensure_ascii=False)
            lines.append(f'To label these, write lines such as {example} = "chair" in a file, and set world.labels.')
        return lines

    def __str__(self) -> str:
        width, height, depth = self.size
        heading = (
            f"{self.scene}: {width:.1f} x {depth:.1f} m and {height:.1f} m high, with {self.triangles:,} triangles. "
            f"The robot can reach {self.walkable_area:.0f} square meters."
        )
        if len(self.storeys) > 1:
            heights = " and ".join(f"{height:z.1f}" for height in self.storeys)
            heading += f" They are on {len(self.storeys)} storeys, at y = {heights} m."
        sections = [
            _wrap_lines([heading]),
            self._format_goal_table(),
            _wrap_lines(self._format_name_lists()),
            *self._format_light_sections(),
            _wrap_lines([*self.notes, f"Top-down plot: {self.plan}"]),
        ]
        return "\n\n".join(sections)


def _format_name_counts(counts: Counter[str]) -> str:
    entries = [name if count == 1 else f"{name} ({count})" for name, count in counts.most_common(_MAX_LISTED_NAMES)]
    if len(counts) > _MAX_LISTED_NAMES:
        entries.append(f"and {format_count(len(counts) - _MAX_LISTED_NAMES, 'other')}")
    return ", ".join(entries)


def _wrap_lines(lines: list[str]) -> str:
    wrapper = textwrap.TextWrapper(110, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)
    return "\n".join(wrapper.fill(strip_control_characters(line)) for line in lines)


def _round_to_millimeters(lengths: np.ndarray) -> list[float]:
    return lengths.astype(float).round(3).tolist()


def _summarize_scene(stage: SceneInstance, plot_path: Path) -> SceneSummary:
    objects = stage.scene.objects
    walkable_positions = stage.navigation_grid.get_cell_positions(stage.navigation_grid.walkable)
    goals = [
        GoalObject(
            category=scene_object.category,
            name=scene_object.name,
            position=_round_to_millimeters(scene_object.bounds.mean(axis=0)),
            reachable=bool(stage.compute_view_points(index).any()),
        )
        for index, scene_object in enumerate(objects)
        if scene_object.category in GOAL_CATEGORIES
    ]
    category_counts = Counter(scene_object.category for scene_object in objects if scene_object.category != UNLABELED)
    windows = [
        WindowSummary(
            window.room,
            _round_to_millimeters(np.array(window.center)),
            _round_to_millimeters(np.array([window.width, window.height])),
            window.azimuth_deg,
        )
        for window in stage.scene.windows
    ]
    frame_warnings = describe_frame_problems(stage) if stage.scene.is_imported_mesh else []
    overcast = Conditions(level=0.0, daylight=Daylight(sky_lux=_OVERCAST_SKY_LUX))
    return SceneSummary(
        scene=stage.scene.name,
        objects=dict(sorted(category_counts.items())),
        goals=goals,
        unlabelled=[objects[index].name for index in stage.scene.find_instances(UNLABELED)],
        left_out=list(stage.scene.omitted_names),
        rooms={room.name: bool(room.contains(walkable_positions).any()) for room in stage.scene.rooms},
        lamps=list(stage.scene.lamps),
        size=_round_to_millimeters(np.ptp(stage.scene.mesh.vertices, axis=0)),
        walkable_area=round(len(walkable_positions) * CELL_SIZE**2, 2),
        triangles=len(stage.scene.mesh.faces),
        notes=[*stage.scene.notes, *stage.navigation_grid.notes, *frame_warnings],
        plan=str(plot_path),
        windows=windows,
        room_lux=stage.measure_room_lux(CLEAN),
        overcast_lux=stage.measure_room_lux(overcast) if stage.scene.supports_daylight else {},
        storeys=_round_to_millimeters(np.array(stage.navigation_grid.storey_heights)),
    )


def scene(
    world: str | Path, *, settings: Mapping[str, Any] | None = None, out: str | Path | None = None
) -> SceneSummary:
    """Lists a scene's objects, rooms, lamps, windows and illuminance, and writes a top-down plot of it.

    Args:
        world: A glTF, OBJ, PLY or ProcTHOR file, or a procedural scene such as `test-3`.
        settings: A run's `world.robot` and scene file settings, such as `{"world.up": "z"}`. The prefix `world.` is
            optional.
        out: The plot's file, or a directory for it. The default is `NAME-plan.png` in the working directory.

    Returns:
        The scene's contents, with the path of the plot.

    Raises:
        InputError: If the scene cannot be loaded, a setting is invalid, or the plot cannot be written.
    """
    world_settings = apply_overrides({}, {key.removeprefix("world."): value for key, value in (settings or {}).items()})
    robot = get_robot(world_settings.pop("robot", HABITAT_2022.name))
    if SCENE_NAME_PATTERN.fullmatch(str(world)):
        if world_settings:
            raise InputError(f"world.{next(iter(world_settings))} is not a setting of procedural scenes.")
        loaded_scene = generate_scene(str(world))
    elif is_scene_file(str(world)):
        scene_settings = validate_model(SceneSettings, map_strings(world_settings, expand_user_path), "world")
        loaded_scene = load_scene(Path(world), scene_settings)
    else:
        raise InputError(
            f"{str(world)!r} is not a .glb, .gltf, .obj, .ply or ProcTHOR .json file, "
            "or a procedural scene such as test-3."
        )
    stage = SceneInstance(loaded_scene, robot)
    plot_path = Path(out or ".")
    if plot_path.is_dir() or not plot_path.suffix:
        plot_path /= f"{loaded_scene.name}-plan.png"
    summary = _summarize_scene(stage, plot_path)
    draw_top_down_plot(stage, summary.goals, plot_path)
    return summary
