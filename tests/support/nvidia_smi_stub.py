"""A stub of `nvidia-smi`, for machines without a GPU."""

import os


def install_nvidia_smi(directory, monkeypatch, free_mib=(8000,), driver_version="580.1"):
    """Put it first on PATH, with one GPU for each entry of `free_mib`."""
    rows = [f"{index}, GPU-{index}abc-def, {driver_version}, {free}" for index, free in enumerate(free_mib)]
    executable = directory / "nvidia-smi"
    executable.write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
    executable.chmod(0o755)
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("NAVSTRESS_DEVICE", raising=False)
