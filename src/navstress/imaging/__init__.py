"""Image formation: the sensor model, camera geometry, decal rendering and sensor corruptions."""
