"""Helpers for tests that run rollouts in remote interpreters."""

import os
import sys

PYTHONS = [sys.executable, *filter(None, os.environ.get("NAVSTRESS_OLD_PYTHONS", "").split(os.pathsep))]
"""This interpreter, followed by those in NAVSTRESS_OLD_PYTHONS, which is separated like PATH."""
