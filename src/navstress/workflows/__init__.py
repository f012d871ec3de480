"""The commands other than `run`: patch, check, export, scene, train, reproduce and doctor."""
