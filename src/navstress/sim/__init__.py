"""The built-in simulator: rendering, baked lighting, robot bodies and navigation grids."""
