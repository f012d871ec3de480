"""Procedural meshes of furniture and small objects."""
