"""Utilities shared by the packages above `core`: caching, devices, imports and validation."""
