"""The policy's cameras. Planning a run reads these without importing PyTorch."""

from navstress.core.robot import Resolution

CAMERA_SENSORS = ("rgb", "rgb_arm")
INPUT_SIZE = Resolution(96, 56)
