"""The robot's state and actions in one episode of each task."""
