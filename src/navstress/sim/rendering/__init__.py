"""Ray casting, rasterization, light baking and image synthesis."""
