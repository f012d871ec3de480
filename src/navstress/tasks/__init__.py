"""Task definitions: episode generation, success criteria and metrics."""
