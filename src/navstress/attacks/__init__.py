"""Searches for conditions that make an agent fail."""
