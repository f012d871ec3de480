"""The `reproduce` command, which regenerates the tables of the two papers in the built-in world."""
