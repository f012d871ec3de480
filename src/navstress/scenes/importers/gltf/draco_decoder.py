"""Script that decodes Draco streams. `compression.decode_draco_streams` runs it in a child process.

Standard input is a pickled list of streams. For each, standard output gets a pickled dict from attribute ID to values,
shape (V, components), with the vertex indices, shape (3 F, 1), under None.
"""

import pickle
import sys

import DracoPy
import numpy as np


def main() -> None:
    """Decodes every stream."""
    for stream in pickle.load(sys.stdin.buffer):
        mesh = DracoPy.decode(stream)
        arrays = {attribute["unique_id"]: attribute["data"] for attribute in mesh.attributes}
        arrays[None] = np.asarray(getattr(mesh, "faces", ()), np.uint32).reshape(-1, 1)
        pickle.dump(arrays, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)


if __name__ == "__main__":
    main()
