"""The suite's schema and its loader."""
