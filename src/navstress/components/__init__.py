"""Resolves agents, worlds, tasks, attacks and detectors by name, and builds them in any process."""
