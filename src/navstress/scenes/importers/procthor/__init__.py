"""Imports ProcTHOR houses.

The schema is ProcTHOR's 1.0.0, or Holodeck's. The x axis is mirrored. Only `world.lumens` and `world.asset_database`
apply.

- Rooms must not overlap. Walls keep a solid color, and other materials are replaced.
- A door is open by `openness` x 90 degrees. It is closed if it is exterior, or leaves a gap under 0.4 m.
- Furniture is sized by `asset_database`, Holodeck's footprints, or else typical dimensions. A piece that would block a
  room is shrunk or omitted. Small objects, objects inside others, and wall shelves are omitted.
- Lights keep their position and color, with an intensity that is computed from the room. The sun is ignored.
"""
