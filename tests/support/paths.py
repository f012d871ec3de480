"""Directories that tests read."""

from pathlib import Path

SUPPORT_DIRECTORY = Path(__file__).parent
DATA_DIRECTORY = SUPPORT_DIRECTORY.with_name("data")
REPOSITORY_ROOT = SUPPORT_DIRECTORY.parents[1]
SCENE_FILES = DATA_DIRECTORY / "scene_files"
