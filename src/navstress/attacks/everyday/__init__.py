"""Attacks within the everyday envelope: daylight, bulbs, gloss, a stereo sensor and the camera mount."""
