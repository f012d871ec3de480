"""Seeded procedural scenes: floor plan, structure, furniture and lighting."""
