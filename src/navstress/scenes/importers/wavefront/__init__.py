"""Reads Wavefront OBJ files and their MTL materials.

`o` and `g` become nodes. Vertex colors are read, and so are `Kd`, `Ke`, `d`, `Tr`, `map_Kd`, `map_Ke` and `map_d`. An
absolute texture path is replaced with its file name. Lighting counts as baked if the file has only vertex colors, uses
`illum 0`, or is one object in texture atlases.
"""
