"""Scene data structures: materials, lights, windows, objects and rooms."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike

from navstress.core.errors import InputError
from navstress.core.records import Point, Vector
from navstress.scenes.mesh import Mesh, merge_meshes

Color = tuple[float, float, float]
SurfaceKind = Literal["matte", "hard floor", "screen", "mirror", "pane"]


@dataclass(frozen=True, eq=False)
class Material:
    """Diffuse material with albedo `color * texture(uv / tile_size)`, in linear RGB.

    Attributes:
        color: Base color.
        texture: Optional texture, shape (H, W, 3).
        tile_size: Size of one texture repeat in UV units.
        emission: Emitted luminance per channel, in cd/m².
        lamp: Name of the switch that controls the emission, or None if it cannot be switched off.
        casts_light: Whether the emission illuminates other surfaces. If False, the surface only appears bright.
        surface: The kind of surface, which has an effect only under `Surfaces` or `Daylight`.
        is_single_sided: Whether the camera sees through the back of each face. Light and the robot do not pass.
    """

    color: Color
    texture: np.ndarray | None = None
    tile_size: float = 1.0
    emission: Color | None = None
    lamp: str | None = None
    casts_light: bool = True
    surface: SurfaceKind = "matte"
    is_single_sided: bool = False

    @cached_property
    def mean_texel(self) -> np.ndarray | int:
        """Mean RGB of the subsampled texture, shape (3,), or 1 without a texture."""
        if self.texture is None:
            return 1
        stride = max(1, len(self.texture) // 128)
        return self.texture[::stride, ::stride].mean(axis=(0, 1))


class Light(NamedTuple):
    """Point or spot light without visible geometry.

    Attributes:
        lamp: Name of the switch that controls the light.
        position: Position in meters.
        intensity: Luminous intensity per channel, in candela.
        direction: Unit vector along the cone axis.
        cone: Cosines of the inner (full intensity) and outer (zero intensity) cone angles.
    """

    lamp: str
    position: Vector
    intensity: Color
    direction: Vector = (0.0, -1.0, 0.0)
    cone: tuple[float, float] = (-1.0, -2.0)


class Window(NamedTuple):
    """Vertical rectangle through which daylight enters. Lengths are in meters.

    Attributes:
        center: Position of the rectangle's center, which is just inside any opaque pane.
        normal: Horizontal unit normal that points outdoors.
        width: Horizontal extent.
        height: Vertical extent.
        wall_depth: Geometry up to this distance outside the rectangle casts no shadow, since a wall may have no hole.
        room: Name of the room, or an empty string if the scene has no rooms.
    """

    center: Vector
    normal: Vector
    width: float
    height: float
    wall_depth: float = 0.0
    room: str = ""

    @property
    def tangent(self) -> Vector:
        """Horizontal unit vector along the width."""
        return -self.normal[2], 0.0, self.normal[0]

    @property
    def area(self) -> float:
        """Area in square meters."""
        return self.width * self.height

    @property
    def azimuth_deg(self) -> float:
        """Direction of `normal`, clockwise from north. North is -z, and east is +x."""
        return round(math.degrees(math.atan2(self.normal[0], -self.normal[2])), 1) % 360


class Submesh(NamedTuple):
    """Mesh with a single material."""

    mesh: Mesh
    material: Material


def find_single_sided_faces(submeshes: Sequence[Submesh]) -> np.ndarray | None:
    """Returns the mask of the single-sided faces of `submeshes` once merged, or None if there is none."""
    flags = [material.is_single_sided for _, material in submeshes]
    return np.repeat(flags, [len(mesh.faces) for mesh, _ in submeshes]) if any(flags) else None


@dataclass(frozen=True)
class SceneObject:
    """Object instance with a semantic category.

    Attributes:
        category: Semantic category, such as "chair".
        submeshes: Geometry, one entry per material.
        name: Name in the source file. Empty for generated objects.
    """

    category: str
    submeshes: tuple[Submesh, ...]
    name: str = ""

    @classmethod
    def from_meshes(cls, category: str, *material_groups: tuple[Material, Iterable[Mesh]]) -> SceneObject:
        """Creates an object from (material, meshes) pairs, skipping pairs without meshes."""
        groups = [(material, list(meshes)) for material, meshes in material_groups]
        return cls(category, tuple(Submesh(merge_meshes(meshes), material) for material, meshes in groups if meshes))

    def transform(self, x: float = 0.0, y: float = 0.0, z: float = 0.0, angle: float = 0.0) -> SceneObject:
        """Returns a copy rotated about Y by `angle` radians and then translated by (x, y, z) meters."""
        submeshes = (Submesh(mesh.rotate_y(angle).translate(x, y, z), material) for mesh, material in self.submeshes)
        return SceneObject(self.category, tuple(submeshes), self.name)

    @cached_property
    def mesh(self) -> Mesh:
        """All submeshes merged into one mesh."""
        return merge_meshes([submesh.mesh for submesh in self.submeshes])

    @cached_property
    def bounds(self) -> np.ndarray:
        """Minimum and maximum corners of the axis-aligned bounding box, shape (2, 3)."""
        vertices = np.concatenate([submesh.mesh.vertices for submesh in self.submeshes])
        return np.stack([vertices.min(axis=0), vertices.max(axis=0)])


class Rect(NamedTuple):
    """Axis-aligned rectangle in the XZ plane, in meters."""

    x0: float
    z0: float
    x1: float
    z1: float

    @property
    def center(self) -> tuple[float, float]:
        """Center as (x, z)."""
        return (self.x0 + self.x1) / 2, (self.z0 + self.z1) / 2

    @property
    def area(self) -> float:
        """Area in square meters."""
        return (self.x1 - self.x0) * (self.z1 - self.z0)

    def expand(self, margin: float) -> Rect:
        """Returns a copy with every side moved outward by `margin`, or inward if it is negative."""
        return Rect(self.x0 - margin, self.z0 - margin, self.x1 + margin, self.z1 + margin)

    def has_overlap(self, other: Rect) -> bool:
        """Returns whether the interiors of the two rectangles intersect."""
        return self.x0 < other.x1 and other.x0 < self.x1 and self.z0 < other.z1 and other.z0 < self.z1

    def contains(self, other: Rect) -> bool:
        """Returns whether `other` lies inside this rectangle, boundary included."""
        return self.x0 <= other.x0 and other.x1 <= self.x1 and self.z0 <= other.z0 and other.z1 <= self.z1

    @property
    def corners(self) -> tuple[Point, ...]:
        """The four (x, z) corners in order around the boundary."""
        return (self.x0, self.z0), (self.x1, self.z0), (self.x1, self.z1), (self.x0, self.z1)


class FloorPolygon(NamedTuple):
    """Polygon in the XZ plane, which may be concave."""

    corners: tuple[Point, ...]

    @property
    def center(self) -> tuple[float, float]:
        """Centroid as (x, z) or, if that is outside the polygon, the center of the largest inscribed circle."""
        polygon = shapely.Polygon(self.corners)
        contains_centroid = polygon.contains(polygon.centroid)
        x, z = (polygon.centroid if contains_centroid else shapely.maximum_inscribed_circle(polygon, 0.01)).coords[0]
        return x, z

    @property
    def area(self) -> float:
        """Area in square meters."""
        return shapely.Polygon(self.corners).area


class Room[Shape: Rect | FloorPolygon](NamedTuple):
    """Room with a unique `name`, a `kind` such as "kitchen", and a `floor` with `center`, `area` and `corners`."""

    name: str
    kind: str
    floor: Shape

    def contains(self, points: ArrayLike) -> np.ndarray:
        """Returns whether each point is in the room, boundary included.

        Args:
            points: (x, z) positions, shape (2,) or (N, 2).
        """
        return shapely.intersects_xy(shapely.Polygon(self.floor.corners), *np.transpose(points))


@dataclass(frozen=True, eq=False)
class FloorMask:
    """Region of a floor, as the boolean grid `cells`, which is indexed [x, z].

    Attributes:
        origin: (x, z) of the grid's corner, in meters, shape (2,).
        cell_size: Side of a cell, in meters.
        cells: Whether each cell is in the region.
    """

    origin: np.ndarray
    cell_size: float
    cells: np.ndarray

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Returns whether each of the (x, z) `points`, shape (N, 2), is in the region or nearest to a cell of it."""
        indices = ((points - self.origin) // self.cell_size).clip(0, np.subtract(self.cells.shape, 1))
        return self.cells[*indices.astype(int).T]


@dataclass(frozen=True)
class Scene:
    """Scene with its main floor at y = 0.

    Attributes:
        name: Scene name.
        objects: Objects. An object's index is its ID in instance segmentation images.
        rooms: Rooms, if they are known.
        lights: Point lights, in addition to emissive materials.
        is_imported_mesh: Whether it is from a mesh file, whose faces may be lit from behind and have any size, and
            whose floor may have several levels.
        ambient_fraction: Fraction of the lamp light that is added as constant light, for scenes without windows.
        notes: Messages for the user about how the file was imported.
        omitted_names: Names of the objects in the source file that were not imported.
        windows: Windows to the outdoors.
        glass: Transparent faces, if any. They are obstacles, but are not rendered and are not part of `mesh`.
        floor_height: Height of the main floor in the source file, in meters.
        walled_area: The part of the main floor that is between walls, if that storey has no ceiling.
    """

    name: str
    objects: tuple[SceneObject, ...]
    rooms: tuple[Room, ...] = ()
    lights: tuple[Light, ...] = ()
    is_imported_mesh: bool = False
    ambient_fraction: float = 0.0
    notes: tuple[str, ...] = ()
    omitted_names: tuple[str, ...] = ()
    windows: tuple[Window, ...] = ()
    glass: Mesh | None = None
    floor_height: float = 0.0
    walled_area: FloorMask | None = None

    @cached_property
    def submeshes(self) -> tuple[Submesh, ...]:
        """Submeshes of all objects, in object order."""
        return tuple(submesh for item in self.objects for submesh in item.submeshes)

    @cached_property
    def mesh(self) -> Mesh:
        """All submeshes merged into one mesh, in object order."""
        return merge_meshes([submesh.mesh for submesh in self.submeshes])

    @cached_property
    def lamps(self) -> tuple[str, ...]:
        """Unique names of the light switches, in order of first use."""
        switches = [*(submesh.material.lamp for submesh in self.submeshes), *(light.lamp for light in self.lights)]
        return tuple(dict.fromkeys(filter(None, switches)))

    @property
    def has_light_sources(self) -> bool:
        """Whether any light or material casts light. False if lighting is baked into the colors."""
        return bool(self.lights) or any(material.emission and material.casts_light for _, material in self.submeshes)

    @property
    def supports_daylight(self) -> bool:
        """Whether daylight can illuminate the scene."""
        return bool(self.windows) and self.has_light_sources

    def check_daylight(self) -> None:
        """Raises an `InputError` that names the cause unless `supports_daylight`."""
        if not self.has_light_sources:
            raise InputError(
                f"Cannot apply daylight: the lighting of scene {self.name} is baked into its colors "
                "(world.baked_light)."
            )
        if not self.windows:
            hint = " In glTF, a window is vertical glass in an outer wall, or an object labeled `window`."
            raise InputError(f"Cannot apply daylight: scene {self.name} has no window.{hint * self.is_imported_mesh}")

    @cached_property
    def face_instances(self) -> np.ndarray:
        """Object index of each face of `mesh`, shape (F,)."""
        face_counts = [sum(len(submesh.mesh.faces) for submesh in item.submeshes) for item in self.objects]
        return np.repeat(np.arange(len(face_counts)), face_counts)

    @cached_property
    def single_sided_faces(self) -> np.ndarray | None:
        """Mask of the faces of `mesh` whose material is single-sided, shape (F,), or None if no material is."""
        return find_single_sided_faces(self.submeshes)

    def share_vertex_arrays(self) -> Scene:
        """Returns an equal scene in which the vertex arrays of the submeshes are views of those of `mesh`."""
        merged, start = self.mesh, 0
        objects = []
        for item in self.objects:
            submeshes = []
            for mesh, material in item.submeshes:
                rows = slice(start, start + len(mesh.vertices))
                views = merged.vertices[rows], merged.normals[rows], merged.uv[rows]
                submeshes.append(Submesh(Mesh(*views, mesh.faces, mesh.colors), material))
                start = rows.stop
            objects.append(replace(item, submeshes=tuple(submeshes)))
        scene = replace(self, objects=tuple(objects))
        vars(scene)["mesh"] = merged  # the value of the cached property
        return scene

    def find_instances(self, category: str) -> list[int]:
        """Returns the indices of the objects of `category`."""
        return [index for index, item in enumerate(self.objects) if item.category == category]
