"""Writes a room as a CAD program might (Z up, centimeters, arbitrary node names), and inspects it with navstress."""

from pathlib import Path

import trimesh

import navstress

BOXES = {
    "Floor": [(0, 0, -10), (700, 400, 0)],
    "Ceiling": [(0, 0, 250), (700, 400, 260)],
    "Wall_S": [(0, -10, 0), (700, 0, 250)],
    "Wall_N": [(0, 400, 0), (700, 410, 250)],
    "Wall_W": [(-10, 0, 0), (0, 400, 250)],
    "Wall_E": [(700, 0, 0), (710, 400, 250)],
    "SM_DiningChair_01": [(620, 320, 0), (670, 370, 90)],
    "Cube.004": [(5, 100, 0), (95, 300, 80)],
}

if __name__ == "__main__":
    trimesh.Scene({name: trimesh.creation.box(bounds=bounds) for name, bounds in BOXES.items()}).export("room.glb")
    Path("labels.toml").write_text('"Cube.004" = "sofa"\n')
    settings = {"world.up": "z", "world.units": "cm", "world.labels": "labels.toml"}
    print(navstress.scene("room.glb", settings=settings))
