"""Finds the face that each pixel sees by rasterization, which on a CPU is several times as fast as ray casting.

The tree is traversed from front to back, and a node that is behind the depth buffer is skipped. Triangles are
rasterized in homogeneous coordinates (Olano and Greer, 1997), which needs no clipping. Both sides of a triangle are
visible unless it is single-sided.

In view space, a point (x, y, z) has the depth z, and projects to x / z pixels to the right of the image center and
y / z pixels below it.
"""

import numpy as np
from numba.extending import register_jitable

from navstress.sim.rendering import simd_intrinsics
from navstress.sim.rendering.simd_intrinsics import LANE_COUNT, broadcast, load
from navstress.sim.rendering.triangle_tree import TriangleTree
from navstress.utils import simd
from navstress.utils.simd import Vector, multiply_add

TILE_SIZE = 4
"""Pixels are stored in square tiles of this side. A vector is half a tile: a block of 4 x 2 pixels."""
BLOCK_HEIGHT = LANE_COUNT // TILE_SIZE
LANE_ROWS, LANE_COLUMNS = np.divmod(np.arange(LANE_COUNT, dtype=np.float32), TILE_SIZE)
_LANE_INDICES = np.arange(LANE_COUNT, dtype=np.int32)
_SET_LANE_COUNTS = np.bitwise_count(np.arange(256))
_MIN_DEPTH = 1e-12
_BOUNDS_MARGIN = 0.01
"""In pixels. It keeps projected bounds conservative despite rounding."""
_BLOCK_RADIUS = (BLOCK_HEIGHT - 1) / 2 + _BOUNDS_MARGIN
_STACK_SIZE = 128
_BOUNDS_ROWS = 5
"""Screen bounds are the first and last block column, the first and last block row, and the maximum inverse depth."""

_Point = tuple[Vector, Vector, Vector]
_compile = register_jitable(**simd_intrinsics.INLINE_OPTIONS)


@_compile
def _load_point(array: np.ndarray, offset: int) -> _Point:
    return load(array, offset), load(array, offset + LANE_COUNT), load(array, offset + 2 * LANE_COUNT)


@_compile
def _add(a: _Point, b: _Point) -> _Point:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@_compile
def _subtract(a: _Point, b: _Point) -> _Point:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@_compile
def _dot(a: _Point, b: _Point) -> Vector:
    return multiply_add(a[0], b[0], multiply_add(a[1], b[1], a[2] * b[2]))


@_compile
def _cross(a: _Point, b: _Point) -> _Point:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@_compile
def _transform(view: np.ndarray, point: _Point) -> _Point:
    """Maps world positions to view space. The rows of `view` are the camera position and the x, y and z axes."""
    offset = _subtract(point, (view[0, 0], view[0, 1], view[0, 2]))
    return (
        _dot(offset, (view[1, 0], view[1, 1], view[1, 2])),
        _dot(offset, (view[2, 0], view[2, 1], view[2, 2])),
        _dot(offset, (view[3, 0], view[3, 1], view[3, 2])),
    )


@_compile
def _compute_pixel_range(low: Vector, high: Vector, is_clipped: Vector, size: int) -> tuple[Vector, Vector]:
    """Returns the first and last pixel between the projected coordinates `low` and `high`.

    A shape that crosses the camera plane extends to infinity on each side of the optical axis that has a corner.
    """
    low = simd.where(is_clipped & (low < 0), -np.inf, low)
    high = simd.where(is_clipped & (high > 0), np.inf, high)
    first = simd.maximum(0, simd.ceil(low + ((size - 1) / 2 - _BOUNDS_MARGIN)))
    return first, simd.minimum(size - 1, simd.floor(high + ((size - 1) / 2 + _BOUNDS_MARGIN)))


@_compile
def _store_screen_bounds(
    corners: tuple[_Point, ...], cull_scores: Vector, width: int, height: int, bounds: np.ndarray
) -> int:
    """Writes the screen bounds of eight convex shapes to `bounds`, and returns a bit for each that contains a pixel.

    The shapes whose `cull_scores` are positive contain no pixel.
    """
    left = top = near = broadcast(np.inf)
    right = bottom = far = broadcast(-np.inf)
    for x, y, z in corners:
        scale = 1 / simd.maximum(_MIN_DEPTH, z)
        left, right = simd.minimum(left, x * scale), simd.maximum(right, x * scale)
        top, bottom = simd.minimum(top, y * scale), simd.maximum(bottom, y * scale)
        near, far = simd.minimum(near, z), simd.maximum(far, z)
    left, right = _compute_pixel_range(left, right, near < _MIN_DEPTH, width)
    top, bottom = _compute_pixel_range(top, bottom, near < _MIN_DEPTH, height)
    is_on_screen = (cull_scores <= 0) & (far > 0) & (left <= right) & (top <= bottom)
    simd.store(bounds, 0, simd.where(is_on_screen, simd.floor(left * (1 / TILE_SIZE)), np.inf))
    simd.store(bounds, LANE_COUNT, simd.where(is_on_screen, right * (1 / TILE_SIZE), -1))
    simd.store(bounds, 2 * LANE_COUNT, simd.where(is_on_screen, simd.floor(top * (1 / BLOCK_HEIGHT)), np.inf))
    simd.store(bounds, 3 * LANE_COUNT, simd.where(is_on_screen, bottom * (1 / BLOCK_HEIGHT), -1))
    simd.store(bounds, 4 * LANE_COUNT, 1 / simd.maximum(_MIN_DEPTH, near))
    return simd.pack_bits(is_on_screen)


@_compile
def get_block_offset(block_column: int, block_row: int, width: int) -> int:
    """Returns the index of a block's first pixel in tile order, for a frame that is `width` pixels wide."""
    tile = (block_row >> 1) * ((width + TILE_SIZE - 1) // TILE_SIZE) + block_column
    return (2 * tile + (block_row & 1)) * LANE_COUNT


@_compile
def _is_occluded(stack: np.ndarray, entry: int, width: int, inverse_depths: np.ndarray) -> bool:
    """Returns whether the depth buffer is nearer than the screen bounds `stack[entry]` at all of their pixels."""
    for block_row in range(int(stack[entry, 2]), int(stack[entry, 3]) + 1):
        for block_column in range(int(stack[entry, 0]), int(stack[entry, 1]) + 1):
            block = load(inverse_depths, get_block_offset(block_column, block_row, width))
            if simd.pack_bits(block < stack[entry, 4]):
                return False
    return True


@_compile
def _store_plane(planes: np.ndarray, index: int, normal: _Point, scale: Vector) -> None:
    simd.store(planes, 3 * index * LANE_COUNT, normal[0] * scale)
    simd.store(planes, (3 * index + 1) * LANE_COUNT, normal[1] * scale)
    simd.store(planes, (3 * index + 2) * LANE_COUNT, normal[2] * scale)


@_compile
def _compute_cull_scores(tree: TriangleTree, leaf: int, view: np.ndarray) -> Vector:
    """Returns normal . (corner - camera position) for the single-sided triangles of `leaf`, and 0 for the others.

    It is computed in world space, because the view space of a mirror reverses the winding.
    """
    if not len(tree.single_sided):
        return broadcast(0)
    a = _load_point(tree.leaves, 10 * leaf * LANE_COUNT)
    b = _load_point(tree.leaves, (10 * leaf + 3) * LANE_COUNT)
    c = _load_point(tree.leaves, (10 * leaf + 6) * LANE_COUNT)
    normal, offset = _cross(_subtract(b, a), _subtract(c, a)), _subtract(a, (view[0, 0], view[0, 1], view[0, 2]))
    return load(tree.single_sided, leaf * LANE_COUNT) * _dot(normal, offset)


@_compile
def _store_triangle_planes(a: _Point, b: _Point, c: _Point, planes: np.ndarray) -> None:
    """Writes four linear functions of a pixel's ray (x, y, 1): the weights of a, b and c, and the inverse depth.

    The weight of a is proportional to ray . ((b + c) x (c - b)). The neighbor across the edge bc computes exactly the
    negative of this, so no pixel falls between the two.
    """
    normal = _cross(_subtract(b, a), _subtract(c, a))
    distance = _dot(normal, a)
    sign = simd.where(distance < 0, -1, 1)
    _store_plane(planes, 0, _cross(_add(b, c), _subtract(c, b)), sign)
    _store_plane(planes, 1, _cross(_add(c, a), _subtract(a, c)), sign)
    _store_plane(planes, 2, _cross(_add(a, b), _subtract(b, a)), sign)
    _store_plane(planes, 3, normal, simd.where((distance < 0) | (distance > 0), 1 / distance, 0))


@_compile
def _clip_span(left: Vector, right: Vector, planes: np.ndarray, index: int, y: float) -> tuple[Vector, Vector]:
    """Narrows each interval of x to where the edge function `index` is positive in the block row centered on `y`."""
    x_slope, y_slope, constant = _load_point(planes, 3 * index * LANE_COUNT)
    value = multiply_add(y, y_slope, multiply_add(simd.absolute(y_slope), _BLOCK_RADIUS, constant))
    root = value * (-1 / x_slope)
    return simd.maximum(simd.where(x_slope > 0, root, -np.inf), left), simd.minimum(
        simd.where(x_slope < 0, root, np.inf), right
    )


@_compile
def _list_fragments(bounds: np.ndarray, planes: np.ndarray, width: int, height: int, fragments: np.ndarray) -> int:
    """Lists the blocks that each of eight triangles may cover, and returns their count.

    A fragment is `block row << 17 | lane << 14 | block column`. Drawing from this list has no unpredictable branch,
    unlike loops over the bounds of each small triangle.
    """
    top, bottom = load(bounds, 2 * LANE_COUNT), load(bounds, 3 * LANE_COUNT)
    count, steps = 0, simd.get_bits(load(_LANE_INDICES, 0))
    for block_row in range(int(simd.reduce_minimum(top)), int(simd.reduce_maximum(bottom)) + 1):
        y = BLOCK_HEIGHT * block_row + (BLOCK_HEIGHT - height) / 2
        left, right = _clip_span(broadcast(-np.inf), broadcast(np.inf), planes, 0, y)
        left, right = _clip_span(left, right, planes, 1, y)
        left, right = _clip_span(left, right, planes, 2, y)
        left = simd.maximum(simd.ceil(left + ((width - 1) / 2 - _BOUNDS_MARGIN)) * (1 / TILE_SIZE), load(bounds, 0))
        right = simd.minimum(
            simd.floor(right + ((width - 1) / 2 + _BOUNDS_MARGIN)) * (1 / TILE_SIZE), load(bounds, LANE_COUNT)
        )
        is_covered = (top <= block_row) & (bottom >= block_row) & (left <= right)
        left = simd.where(is_covered, simd.floor(left), 0)
        lengths = simd.where(is_covered, simd.floor(right) - left + 1, 0)
        if simd.pack_bits(lengths > LANE_COUNT):
            for lane in range(LANE_COUNT):
                first = block_row << 17 | lane << 14 | simd_intrinsics.get_integer(left, lane)
                for column in range(0, simd_intrinsics.get_integer(lengths, lane), LANE_COUNT):
                    simd.store(fragments, count + column, steps + (first + column))
                count += simd_intrinsics.get_integer(lengths, lane)
        else:
            for lane in range(LANE_COUNT):
                simd.store(
                    fragments, count, steps + (block_row << 17 | lane << 14 | simd_intrinsics.get_integer(left, lane))
                )
                count += simd_intrinsics.get_integer(lengths, lane)
    return count


@_compile
def _evaluate_plane(planes: np.ndarray, index: int, lane: int, x: Vector, y: Vector) -> Vector:
    return multiply_add(x, planes[index, 0, lane], multiply_add(y, planes[index, 1, lane], planes[index, 2, lane]))


@_compile
def _transform_box_corners(view: np.ndarray, low: _Point, high: _Point) -> tuple[_Point, ...]:
    (x0, y0, z0), (x1, y1, z1) = low, high
    return (
        _transform(view, (x0, y0, z0)),
        _transform(view, (x0, y0, z1)),
        _transform(view, (x0, y1, z0)),
        _transform(view, (x0, y1, z1)),
        _transform(view, (x1, y0, z0)),
        _transform(view, (x1, y0, z1)),
        _transform(view, (x1, y1, z0)),
        _transform(view, (x1, y1, z1)),
    )


@_compile
def _compute_box_clearance(clip_planes: np.ndarray, low: _Point, high: _Point) -> Vector:
    """Returns the largest value of the world-space plane's function in each box."""
    a, b, c, d = clip_planes[0, 0], clip_planes[0, 1], clip_planes[0, 2], clip_planes[0, 3]
    horizontal = simd.maximum(a * low[0], a * high[0]) + simd.maximum(c * low[2], c * high[2])
    return horizontal + simd.maximum(b * low[1], b * high[1]) + d


@_compile
def _compute_point_clearance(clip_planes: np.ndarray, x: Vector, y: Vector, inverse_depth: Vector) -> Vector:
    """Returns the view-space plane's function, divided by the depth, at a point on each pixel's ray (x, y, 1)."""
    return _dot((x, y, inverse_depth), (clip_planes[1, 0], clip_planes[1, 1], clip_planes[1, 3])) + clip_planes[1, 2]


@register_jitable(error_model="numpy")
def rasterize_frame(
    tree: TriangleTree,
    view: np.ndarray,
    width: int,
    height: int,
    faces: np.ndarray,
    depths: np.ndarray,
    second_weights: np.ndarray,
    third_weights: np.ndarray,
    clip_planes: np.ndarray | None,
) -> None:
    """Writes the nearest hit of each pixel of one frame.

    The four float32 outputs are in tile order, padded to whole tiles, and are 0 for a miss.

    Args:
        tree: The scene's triangles.
        view: 4 x 3 float32, with the camera position and the x, y and z axes of view space as rows.
        width: The frame's width in pixels.
        height: The frame's height in pixels.
        faces: Receives the bits of the int32 face index.
        depths: Receives the depth in meters.
        second_weights: Receives the barycentric weight of the face's second corner.
        third_weights: Receives that of the third corner.
        clip_planes: None, or 2 x 4 float32 with one plane (a, b, c, d), in world space and then in view space. Only
            points with a x + b y + c z + d > 0 are drawn. With a plane, `depths` must hold 0 for each pixel to draw
            and infinity for the others.
    """
    boxes, first_children, leaves, _ = tree
    inverse_depths = depths
    for offset in range(len(faces)):
        faces[offset], second_weights[offset], third_weights[offset] = 0, 0, 0
        if clip_planes is None:
            inverse_depths[offset] = 0
    lane_x, lane_y = load(LANE_COLUMNS, 0) - (width - 1) / 2, load(LANE_ROWS, 0) - (height - 1) / 2
    bounds, planes = np.empty((_BOUNDS_ROWS, LANE_COUNT), np.float32), np.empty((4, 3, LANE_COUNT), np.float32)
    stack_bounds, stack_nodes = np.empty((_STACK_SIZE, _BOUNDS_ROWS), np.float32), np.empty(_STACK_SIZE, np.int64)
    fragments = np.empty(len(faces) + LANE_COUNT, np.int32)
    node, stack_size = len(leaves) + len(boxes) - 1, 0
    while True:
        if node >= len(leaves):
            node -= len(leaves)
            low, high = _load_point(boxes, 6 * node * LANE_COUNT), _load_point(boxes, (6 * node + 3) * LANE_COUNT)
            visible = _store_screen_bounds(_transform_box_corners(view, low, high), broadcast(0), width, height, bounds)
            if clip_planes is not None:
                visible &= simd.pack_bits(_compute_box_clearance(clip_planes, low, high) > 0)
            # Push the children from far to near. A child's slot is its rank, with ties broken by lane.
            nearest, bits = load(bounds, 4 * LANE_COUNT), visible
            while bits:
                lane, bits = simd_intrinsics.find_first_bit(bits), bits & (bits - 1)
                farther = simd.pack_bits(nearest < bounds[4, lane]) | simd.pack_bits(nearest <= bounds[4, lane]) & (
                    (1 << lane) - 1
                )
                slot = stack_size + _SET_LANE_COUNTS[farther & visible]
                stack_nodes[slot] = child = first_children[node] + lane
                for row in range(_BOUNDS_ROWS):
                    stack_bounds[slot, row] = bounds[row, lane]
                if child < len(leaves):
                    for row in range(0, 11, 2):
                        simd_intrinsics.prefetch(leaves, (10 * child + row) * LANE_COUNT)
                else:
                    for row in range(0, 7, 2):
                        simd_intrinsics.prefetch(boxes, (6 * (child - len(leaves)) + row) * LANE_COUNT)
            stack_size += _SET_LANE_COUNTS[visible]
        else:
            a = _transform(view, _load_point(leaves, 10 * node * LANE_COUNT))
            b = _transform(view, _load_point(leaves, (10 * node + 3) * LANE_COUNT))
            c = _transform(view, _load_point(leaves, (10 * node + 6) * LANE_COUNT))
            if _store_screen_bounds((a, b, c), _compute_cull_scores(tree, node, view), width, height, bounds):
                _store_triangle_planes(a, b, c, planes)
                for fragment in range(_list_fragments(bounds, planes, width, height, fragments)):
                    code = fragments[fragment]
                    block_row, lane, block_column = code >> 17, code >> 14 & 7, code & 0x3FFF
                    x, y = lane_x + TILE_SIZE * block_column, lane_y + BLOCK_HEIGHT * block_row
                    offset = get_block_offset(block_column, block_row, width)
                    first = _evaluate_plane(planes, 0, lane, x, y)
                    second = _evaluate_plane(planes, 1, lane, x, y)
                    third = _evaluate_plane(planes, 2, lane, x, y)
                    total = first + second + third
                    inverse_depth = simd.minimum(bounds[4, lane], _evaluate_plane(planes, 3, lane, x, y))
                    is_inside = (simd.minimum(simd.minimum(first, second), third) >= 0) & (total > 0)
                    if clip_planes is not None:
                        is_inside = is_inside & (_compute_point_clearance(clip_planes, x, y, inverse_depth) > 0)
                    inverse_depth, nearest = simd.where(is_inside, inverse_depth, 0), load(inverse_depths, offset)
                    is_nearest, scale = inverse_depth > nearest, 1 / total
                    # All loads precede all stores. Otherwise LLVM emits masked stores, which are slow on AMD CPUs.
                    face = simd.where(is_nearest, leaves[node, 9, lane], load(faces, offset))
                    second = simd.where(is_nearest, second * scale, load(second_weights, offset))
                    third = simd.where(is_nearest, third * scale, load(third_weights, offset))
                    simd.store(inverse_depths, offset, simd.maximum_number(inverse_depth, nearest))
                    simd.store(faces, offset, face)
                    simd.store(second_weights, offset, second)
                    simd.store(third_weights, offset, third)
        stack_size -= 1
        while stack_size >= 0 and _is_occluded(stack_bounds, stack_size, width, inverse_depths):
            stack_size -= 1
        if stack_size < 0:
            break
        node = stack_nodes[stack_size]
    for offset in range(0, len(depths), LANE_COUNT):
        inverse_depth = load(inverse_depths, offset)
        simd.store(depths, offset, simd.where(inverse_depth > 0, 1 / inverse_depth, 0))
