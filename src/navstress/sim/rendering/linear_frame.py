"""A frame before any camera is applied."""

from typing import NamedTuple

import numpy as np


class LinearFrame(NamedTuple):
    """One frame in linear light. Each layer is a C-contiguous H x W array that the caller may modify.

    Attributes:
        luminance: 3 x H x W linear RGB in cd/m², at the request's light level.
        depth: The distance to the surface along the optical axis in meters, or 0 where none is hit.
        instance: Indices into the scene's objects, or -1 where no surface is hit.
        sun_lux: The direct sun's illuminance on the surface.
        specular: The specular reflectance of a glossy surface at this view angle. It is 0 on a mirror.
        optical_depth: The depth at which the image appears: that of the reflection in a mirror, and 0 in a window.
    """

    luminance: np.ndarray
    depth: np.ndarray
    instance: np.ndarray
    sun_lux: np.ndarray
    specular: np.ndarray
    optical_depth: np.ndarray
