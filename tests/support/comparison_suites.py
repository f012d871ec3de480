"""Writes and runs suites that compare two agents with planted failures."""

import contextlib
import sqlite3

import navstress
from tests.support.planted_regressions import AGENT, WORLD


def write_suite(directory, baseline="", candidate="", attacks=("sweep",)):
    path = directory / "suite.toml"
    agents = "".join(
        f'[[agents]]\nspec = "{AGENT}"\nname = "{name}"\narguments = {{ {arguments} }}\n'
        for name, arguments in (("old", baseline), ("new", candidate))
    )
    path.write_text(f'world = "{WORLD}"\nattacks = {list(attacks)}\nsweep.levels = [0.25, 0.5]\n{agents}')
    return path


def compare_suite(directory, baseline="", candidate="", attacks=("sweep",), max_drop=0.05, out="run", **options):
    suite = write_suite(directory, baseline, candidate, attacks)
    return navstress.compare(suite, max_drop=max_drop, out=directory / out, **{"workers": 0} | options)


def count_rollouts(run_directory):
    with contextlib.closing(sqlite3.connect(run_directory / "results.sqlite")) as database:
        return database.execute("SELECT count(*) FROM rollouts").fetchone()[0]
