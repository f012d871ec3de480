"""Scene data structures, procedural generation and scene file import."""
