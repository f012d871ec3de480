"""An agent that finds Miniworld's red box by its color. It needs `pip install miniworld`.

navstress run --world miniworld --agent examples/miniworld_agent.py:RedSeeker --attack sila --attack sweep --episodes 12
"""

import numpy as np


class RedSeeker:
    """Turns until it sees red pixels, and moves toward them, using only RGB.

    Args:
        saturation: Minimum HSV saturation of a red pixel, from 0 to 255.
        value: Minimum HSV value of a red pixel, from 0 to 255.
    """

    name = "red-seeker"
    sensors = ("rgb",)

    def __init__(self, saturation=100, value=100):
        self.saturation, self.value = saturation, value

    def reset(self, instruction, seed):
        pass

    def act(self, observation):
        red, green, blue = np.moveaxis(observation["rgb"].astype(int), -1, 0)
        chroma = red - np.minimum(green, blue)
        has_red_hue = 3 * abs(green - blue) < chroma  # within 20 degrees of red
        _, columns = np.nonzero(has_red_hue & (255 * chroma >= self.saturation * red) & (red >= self.value))
        if not columns.size:
            return "left"
        offset = (columns.mean() + 0.5) / red.shape[1] - 0.5
        if abs(offset) < 0.15:
            return "forward"
        return "left" if offset < 0 else "right"
