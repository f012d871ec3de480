"""Runs an agent, a world or both in another Python environment."""
