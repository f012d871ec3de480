"""The SQLite schema of a run, and connections that check and upgrade its format.

The names in the schema are part of the stored format:

| Table or column | Contents |
|---|---|
| `subjects`, `subject` | An `AgentTaskRecord`, and its ID |
| `facts` | Its `RuntimeMetadata` |
| `studies`, `study` | An `AttackRecord`, and its ID |
| `verdicts` | `EpisodeResult`s |
| `trial` | A `RolloutSpec`, or in `rollouts` its hash |
| `broke` | Whether the row is an error, which `--retry-errors` deletes |
"""

import contextlib
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path

from navstress.core.errors import InputError, NavstressError

FORMAT_VERSION = 3
_APPLICATION_ID = int.from_bytes(b"navs")
_LOCK_TIMEOUT_SECONDS = 120

_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = 1;
CREATE TABLE runs (id INTEGER PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE subjects (
    id INTEGER PRIMARY KEY, agent TEXT NOT NULL, task TEXT NOT NULL, identity TEXT NOT NULL,
    privileged INTEGER NOT NULL, resolution TEXT NOT NULL, UNIQUE (agent, task));
CREATE TABLE studies (
    id INTEGER PRIMARY KEY, subject INTEGER NOT NULL REFERENCES subjects ON DELETE CASCADE, attack TEXT NOT NULL,
    variant TEXT NOT NULL, settings TEXT NOT NULL, planned INTEGER NOT NULL, UNIQUE (subject, attack, settings));
CREATE TABLE verdicts (
    study INTEGER NOT NULL REFERENCES studies ON DELETE CASCADE, episode TEXT NOT NULL, broke INTEGER NOT NULL,
    verdict TEXT NOT NULL, PRIMARY KEY (study, episode));
CREATE TABLE rollouts (
    subject INTEGER NOT NULL REFERENCES subjects ON DELETE CASCADE, trial TEXT NOT NULL, broke INTEGER NOT NULL,
    rollout BLOB NOT NULL, PRIMARY KEY (subject, trial));
CREATE TABLE images (hash TEXT PRIMARY KEY, image TEXT NOT NULL);
COMMIT;
"""
_AGENT_TASK_COLUMN = "subject INTEGER NOT NULL REFERENCES subjects ON DELETE CASCADE"
_TABLES_ADDED_BY_FORMAT = {
    2: ["facts (subject INTEGER PRIMARY KEY REFERENCES subjects ON DELETE CASCADE, facts TEXT NOT NULL)"],
    3: [
        f"inputs ({_AGENT_TASK_COLUMN}, process TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, "
        "hash TEXT NOT NULL, PRIMARY KEY (subject, process, kind, name)) WITHOUT ROWID",
        f"reference_trials ({_AGENT_TASK_COLUMN}, slot INTEGER NOT NULL, score REAL NOT NULL, key TEXT NOT NULL, "
        "trial TEXT NOT NULL, PRIMARY KEY (subject, slot))",
    ],
}


def _upgrade_schema(connection: sqlite3.Connection, version: int, is_writable: bool) -> None:
    """Adds the tables of later formats. A reader gets temporary tables, and so leaves the file unchanged."""
    tables = [table for added_in, tables in _TABLES_ADDED_BY_FORMAT.items() if added_in > version for table in tables]
    statements = [f"CREATE {'' if is_writable else 'TEMP'} TABLE {table}" for table in tables]
    if is_writable:
        statements = ["BEGIN", *statements, f"PRAGMA user_version = {FORMAT_VERSION}", "COMMIT"]
    connection.executescript("; ".join(statements))


@contextlib.contextmanager
def open_database(path: Path, is_writable: bool) -> Iterator[sqlite3.Connection]:
    """Yields a connection that has the tables of the current format.

    Args:
        path: The SQLite file.
        is_writable: Whether to create or upgrade the file. Otherwise the connection reads one snapshot.

    Raises:
        InputError: If the file belongs to another application, or has a newer format.
        NavstressError: If SQLite reports an error, also inside the `with` block.
    """
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)) as connection:
            connection.execute("PRAGMA foreign_keys = ON")
            if is_writable and not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                connection.executescript(_SCHEMA)
            query = "SELECT * FROM pragma_application_id, pragma_user_version"
            application_id, version = connection.execute(query).fetchone()
            if application_id != _APPLICATION_ID:
                raise InputError(f"{path} is not a navstress result file.")
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format {version}, and this navstress reads up to {FORMAT_VERSION}. Upgrade it."
                )
            if version < FORMAT_VERSION:
                _upgrade_schema(connection, version, is_writable)
            if not is_writable:  # A transaction isolates the reader from a run that is still writing.
                connection.execute("BEGIN")
            yield connection
    except sqlite3.DatabaseError as error:
        raise NavstressError(f"Cannot use {path}: {error}. Nothing that it held has been changed.") from error


@contextlib.contextmanager
def wrap_decoding_errors() -> Iterator[None]:
    """Reports a row that cannot be decoded as a database error, since SQLite does not check a row's contents."""
    try:
        yield
    except (ValueError, TypeError, LookupError, zlib.error) as error:
        raise sqlite3.DatabaseError(f"a stored record is damaged ({type(error).__name__})") from error
