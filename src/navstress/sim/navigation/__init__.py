"""Navigable space, shortest paths and goal visibility."""
