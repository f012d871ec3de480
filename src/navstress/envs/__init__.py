"""The Gymnasium environment and its wrappers."""
