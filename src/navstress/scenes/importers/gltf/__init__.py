"""Imports glTF scenes.

- Every instance is placed, including those of `EXT_mesh_gpu_instancing`, unless `KHR_node_visibility` hides it.
- Draco and meshopt are decoded.
- Base color, vertex colors, textures and `KHR_texture_transform` apply, with at most 2048 pixels per side. The mean
  reflectance of sheen and specular layers adds to the color. In a lit scene, mean albedo is limited to 0.85.
- `MASK` alpha is cut out, to about 1.5 cm. `BLEND` is cut out where empty, glass under 0.5, and otherwise opaque.
- A surface is also glass where transmission x (1 - metallic) is at least 0.5, unless it is nearly black.
- The camera sees through the back of a single-sided face, which stops light and the robot from both sides.
- Under gloss or mirrors, a `floor`, a `tv` and the thinnest part of a `mirror` reflect.
- A directional light is limited to 100 lux unless `world.lumens=file`. Beyond 16 lamps, neighbors share a switch.
- Skins, morph targets, animations, clearcoat, and normal, occlusion and roughness maps are ignored.
- A file that requires KTX2 textures is rejected, with the command that converts it.
"""
