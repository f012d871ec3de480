"""The array functions of the shading code, each for Dr.Jit arrays and, in compiled code, for the vectors of `simd`.

`Float` is a float32 array and `UInt` a uint32 array. This module also serves as the sensor model's `ArrayOps`.
"""

from collections.abc import Callable
from typing import Any

import drjit as dr
import mitsuba as mi
from numba.extending import overload, register_jitable
from numpy.polynomial import Chebyshev, Polynomial

from navstress.sim.rendering import ray_casting, simd_intrinsics
from navstress.utils import simd

Float = Any
UInt = Any
Mask = Any
Table = Any
"""A flat array: of Dr.Jit, or of NumPy in compiled code."""

shared_function = register_jitable(**simd_intrinsics.INLINE_OPTIONS)
"""Decorates a function that Dr.Jit can trace and that compiled code can call."""

_GAMMA_COEFFICIENTS = tuple(
    Chebyshev.interpolate(lambda root: root ** (5 / 3), 6, (0.0031308**0.25, 1)).convert(kind=Polynomial).coef.tolist()
)


def _pair(drjit_function: Callable[..., Any], intrinsic: Any) -> Callable[..., Any]:
    """Returns a function that calls `drjit_function`, and that Numba compiles to `intrinsic`."""

    def call_drjit(*operands: Any) -> Any:
        return drjit_function(*operands)

    def call_intrinsic(*operands: Any) -> Any:
        return intrinsic(*operands)

    def select_implementation(*operands: Any) -> Any:
        return call_intrinsic

    overload(call_drjit, jit_options=simd_intrinsics.INLINE_OPTIONS)(select_implementation)
    return call_drjit


where = _pair(dr.select, simd.where)
sqrt = _pair(dr.sqrt, simd.sqrt)
floor = _pair(dr.floor, simd.floor)
absolute = _pair(dr.abs, simd.absolute)
minimum = _pair(dr.fmin, simd.minimum)
maximum = _pair(dr.fmax, simd.maximum)
multiply_add = _pair(dr.fma, simd.multiply_add)
to_float = _pair(lambda values: mi.Float(mi.Int32(values)), simd.to_float)
"""Converts integers, read as signed."""
to_integer = _pair(lambda values: mi.UInt32(mi.Int32(values)), simd.to_integer)
"""Truncates floats. A negative value wraps around."""
get_bits = _pair(lambda values: dr.reinterpret_array(mi.UInt32, values), simd.get_bits)
gather = _pair(lambda table, index: dr.gather(mi.UInt32, table, index), simd_intrinsics.gather)
"""`gather(table, index)` reads integers."""
gather_row = _pair(lambda table, index: tuple(ray_casting.gather_row(table, index, 8)), simd_intrinsics.gather_row)
"""`gather_row(table, index)` reads rows of eight floats, and returns one array per column."""
read_row = _pair(lambda table, index: gather_row(table, mi.UInt32(index)), simd_intrinsics.read_row)
"""`read_row(table, index)` is `gather_row` for one integer `index` that all lanes share."""
gather_float = _pair(lambda table, index: dr.gather(mi.Float, table, index), simd_intrinsics.gather_float)
may_be_set = _pair(lambda _: True, simd.pack_bits)
"""`may_be_set(mask)` is false only if no lane is set. It lets compiled code skip work that no lane needs."""


@shared_function
def apply_gamma(values: Float) -> Float:
    """Evaluates x^(1 / 2.4) = (x^(1/4))^(5/3) by a polynomial, to within 0.002 of an 8-bit level."""
    root = sqrt(sqrt(values))
    c0, c1, c2, c3, c4, c5, c6 = _GAMMA_COEFFICIENTS
    high = multiply_add(root, multiply_add(root, multiply_add(root, c6, c5), c4), c3)
    return multiply_add(root, multiply_add(root, multiply_add(root, high, c2), c1), c0)
