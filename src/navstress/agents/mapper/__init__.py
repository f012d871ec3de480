"""A modular agent in the style of PEANUT: semantic segmentation, mapping, frontier exploration and path planning."""
