"""Reads and writes the results of a run. They are stored as JSON in one SQLite file, which never contains code."""

import contextlib
import functools
import itertools
import json
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from navstress.core.errors import InputError
from navstress.core.input_recorder import WRITTEN
from navstress.core.records import CLEAN, Episode, Rollout, RolloutSpec
from navstress.core.redaction import escape_surrogates, redact_data, redact_record
from navstress.core.replies import sum_usage
from navstress.core.seeding import compute_hash
from navstress.evaluation import reuse
from navstress.evaluation.database import open_database, wrap_decoding_errors
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.record_redaction import redact_attack_records
from navstress.evaluation.stored_records import (
    CLEAN_ATTACK_NAME,
    AgentTaskRecord,
    AttackRecord,
    PlanSnapshot,
    RuntimeMetadata,
    format_changes,
)
from navstress.utils.filesystem import lock_directory

DATABASE_FILE_NAME = "results.sqlite"

_SPEC_ADAPTER = TypeAdapter(RolloutSpec)
_ROLLOUT_ADAPTER = TypeAdapter(Rollout)
_RESULT_ADAPTER = TypeAdapter(EpisodeResult)
_METADATA_ADAPTER = TypeAdapter(RuntimeMetadata)
_USAGE_ADAPTER = TypeAdapter(dict[str, float])


class StoredAgentTask(NamedTuple):
    """The stored ID and identity of an agent on a task, with the paths of the files that it or its world writes."""

    id: int
    identity: Mapping[str, Any]
    output_paths: list[str]

    def check_identity(self, agent: str, identity: Mapping[str, Any]) -> None:
        """Raises `StaleResultsError`, which names `agent` and each difference, unless `identity` is the stored one."""
        changes = format_changes(self.identity, json.loads(_encode_json(identity)))
        if changes:
            raise reuse.StaleResultsError(f"The stored results of {agent!r} would not be comparable ({changes}).")


def _encode_json(value: object) -> str:
    return json.dumps(redact_data(value), sort_keys=True)


def _decode_rollout(blob: bytes) -> Rollout:
    return _ROLLOUT_ADAPTER.validate_json(zlib.decompress(blob))


def _decode_metadata(facts: Mapping[str, Any]) -> RuntimeMetadata:
    return _METADATA_ADAPTER.validate_python({name: value for name, value in facts.items() if name != "usage"})


def _compute_rollout_key(spec: RolloutSpec) -> str:
    """Hashes `spec` without its default values, so that a new field does not change the keys of stored rollouts."""
    return compute_hash(_SPEC_ADAPTER.dump_python(redact_record(spec), mode="json", exclude_defaults=True))


def _map_decal_image(result: EpisodeResult, convert: Callable[[str], str]) -> EpisodeResult:
    """Converts a finding's image to or from its hash. Many results share an image, so it is stored once."""
    if not (result.find and result.find.decal):
        return result
    decal = replace(result.find.decal, image=convert(result.find.decal.image))
    return replace(result, find=replace(result.find, decal=decal))


class ResultStore:
    """The database of one run directory. Open it with `open_for_reading` or `open_for_writing`.

    An `agent_task_id` comes from `add_agent_task`, and an `attack_id` from `add_attack_record`. Secrets are redacted
    from everything that is written.
    """

    def __init__(self, connection: sqlite3.Connection, is_writable: bool) -> None:
        self._connection = connection
        self.is_writable = is_writable

    @classmethod
    @contextlib.contextmanager
    def open_for_reading(cls, run_directory: Path) -> Iterator[ResultStore]:
        """Yields a snapshot of the run in `run_directory`, which another process may still be writing."""
        if not (run_directory / DATABASE_FILE_NAME).is_file():
            raise InputError(f"{run_directory} is not a navstress run: it has no {DATABASE_FILE_NAME}.")
        with open_database(run_directory / DATABASE_FILE_NAME, is_writable=False) as connection:
            yield cls(connection, is_writable=False)

    @classmethod
    @contextlib.contextmanager
    def open_for_writing(cls, run_directory: Path) -> Iterator[ResultStore]:
        """Creates or reopens the run in `run_directory`, and locks it until the block ends or the process dies."""
        with (
            lock_directory(run_directory, DATABASE_FILE_NAME, "run"),
            open_database(run_directory / DATABASE_FILE_NAME, is_writable=True) as connection,
        ):
            store = cls(connection, is_writable=True)
            store.check_integrity()
            yield store

    def _write_rows(self, statement: str, rows: Iterable[tuple[Any, ...]]) -> None:
        with self._connection:
            self._connection.executemany(statement, rows)

    def _insert_row(self, statement: str, row: tuple[Any, ...]) -> int:
        with self._connection:
            return self._connection.execute(f"{statement} RETURNING id", row).fetchall()[0][0]

    def _select_column(self, query: str, *parameters: object) -> list[Any]:
        return [value for (value,) in self._connection.execute(query, parameters)]

    def check_integrity(self) -> None:
        """Raises `sqlite3.DatabaseError` if a page is damaged, since a query would then silently miss rows."""
        (problem,) = self._connection.execute("PRAGMA main.integrity_check(1)").fetchone()
        if problem != "ok":
            raise sqlite3.DatabaseError(f"the file is damaged ({problem.splitlines()[-1]})")

    def add_run(self, record: Mapping[str, Any]) -> None:
        """Appends the `record` of one command: its suite, versions and start time."""
        self._write_rows("INSERT INTO runs (record) VALUES (?)", [(_encode_json(record),)])

    @wrap_decoding_errors()
    def load_runs(self) -> list[dict[str, Any]]:
        """Returns the record of each command, oldest first."""
        return [redact_data(json.loads(text)) for text in self._select_column("SELECT record FROM runs ORDER BY id")]

    @wrap_decoding_errors()
    def get_agent_task(self, agent: str, task: str) -> StoredAgentTask | None:
        """Returns the stored entry of `agent` on `task`, whatever its identity, or None."""
        query = "SELECT id, identity FROM subjects WHERE agent = ? AND task = ?"
        row = self._connection.execute(query, (agent, task)).fetchone()
        if row is None:
            return None
        agent_task_id, identity = row
        paths = self._select_column("SELECT name FROM inputs WHERE subject = ? AND hash = ?", agent_task_id, WRITTEN)
        return StoredAgentTask(agent_task_id, redact_data(json.loads(identity)), paths)

    def find_agent_task(self, agent: str, task: str, identity: Mapping[str, Any]) -> int | None:
        """Returns the ID of `agent` on `task` with `identity`, or None if it is not stored.

        Raises:
            StaleResultsError: If it is stored with another identity, and has a rollout that is not an error.
        """
        stored = self.get_agent_task(agent, task)
        if stored is None:
            return None
        if self.has_results(stored.id):
            stored.check_identity(agent, identity)
        return stored.id if stored.identity == json.loads(_encode_json(identity)) else None

    def set_identity(self, agent_task_id: int, identity: Mapping[str, Any]) -> None:
        """Replaces the stored identity."""
        self._write_rows("UPDATE subjects SET identity = ? WHERE id = ?", [(_encode_json(identity), agent_task_id)])

    def delete_empty_plans(self) -> None:
        """Deletes what earlier commands planned and never started, such as an agent that could not be built."""
        with self._connection:
            self._connection.execute(
                "DELETE FROM subjects WHERE id NOT IN (SELECT subject FROM rollouts UNION "
                "SELECT subject FROM studies JOIN verdicts ON study = id)"
            )
            self._connection.execute(
                "DELETE FROM studies WHERE attack != ? AND id NOT IN (SELECT study FROM verdicts)", (CLEAN_ATTACK_NAME,)
            )

    def add_agent_task(self, agent: str, task: str, identity: Mapping[str, Any]) -> int:
        """Returns the ID of `agent` on `task`. An entry that has only errors cannot be verified, and is replaced.

        Raises:
            StaleResultsError: If results are stored under another `identity`.
        """
        agent_task_id = self.find_agent_task(agent, task, identity)
        if agent_task_id is not None and self.has_results(agent_task_id):
            return agent_task_id
        self._write_rows("DELETE FROM subjects WHERE agent = ? AND task = ?", [(agent, task)])
        row = (agent, task, _encode_json(identity))
        return self._insert_row("INSERT INTO subjects VALUES (NULL, ?, ?, ?, 0, '')", row)

    def update_agent_task(
        self, agent_task_id: int, privileged: bool, resolution: str, metadata: RuntimeMetadata
    ) -> None:
        """Stores the fields of `AgentTaskRecord` that are known only after the agent is built."""
        statement = "UPDATE subjects SET privileged = ?, resolution = ? WHERE id = ?"
        self._write_rows(statement, [(privileged, resolution, agent_task_id)])
        with self._connection:
            self._update_facts(agent_task_id, metadata._asdict())

    @wrap_decoding_errors()
    def _load_facts(self, agent_task_id: int) -> dict[str, Any]:
        """Returns the fields of `RuntimeMetadata` and, if the agent has reported any, `usage`."""
        texts = self._select_column("SELECT facts FROM facts WHERE subject = ?", agent_task_id)
        return dict(json.loads(texts[0])) if texts else {}

    @wrap_decoding_errors()
    def _load_usage(self, agent_task_id: int) -> dict[str, float]:
        return _USAGE_ADAPTER.validate_python(self._load_facts(agent_task_id).get("usage", {}))

    def _update_facts(self, agent_task_id: int, changes: Mapping[str, Any]) -> None:
        row = (agent_task_id, _encode_json(self._load_facts(agent_task_id) | dict(changes)))
        self._connection.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", row)

    @wrap_decoding_errors()
    def load_notes(self, agent_task_id: int) -> tuple[str, ...]:
        """Returns the stored `RuntimeMetadata.notes`."""
        return _decode_metadata(self._load_facts(agent_task_id)).notes

    def add_note(self, agent_task_id: int, note: str) -> None:
        """Appends `note` to the stored `RuntimeMetadata.notes`, unless it is already there."""
        if note not in self.load_notes(agent_task_id):
            statement = "UPDATE facts SET facts = json_insert(facts, '$.notes[#]', ?) WHERE subject = ?"
            self._write_rows(statement, [(note, agent_task_id)])

    def has_results(self, agent_task_id: int | None = None) -> bool:
        """Returns whether `agent_task_id`, or by default any agent, has a rollout that is not an error."""
        query = "SELECT 1 FROM rollouts WHERE subject = coalesce(?, subject) AND NOT broke LIMIT 1"
        return bool(self._select_column(query, agent_task_id))

    def add_attack_record(
        self, agent_task_id: int, attack: str, variant: str, settings: Mapping[str, Any], planned_count: int
    ) -> int:
        """Returns the ID of the `AttackRecord` with these fields. An existing one gets the new `planned_count`."""
        return self._insert_row(
            "INSERT INTO studies VALUES (NULL, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET planned = excluded.planned",
            (agent_task_id, attack, variant, _encode_json(settings), planned_count),
        )

    def find_attack_id(self, agent_task_id: int, attack: str, settings: Mapping[str, Any]) -> int | None:
        """Returns the ID of the `AttackRecord` with these fields, or None."""
        query = "SELECT id FROM studies WHERE subject = ? AND attack = ? AND settings = ?"
        return next(iter(self._select_column(query, agent_task_id, attack, _encode_json(settings))), None)

    def take_plan_snapshot(self) -> PlanSnapshot:
        """Returns the state to which `restore_plans` returns."""
        (last_result_id,) = self._select_column("SELECT coalesce(max(rowid), 0) FROM verdicts")
        return PlanSnapshot(self._connection.execute("SELECT id, planned FROM studies").fetchall(), last_result_id)

    def restore_plans(self, snapshot: PlanSnapshot, kept_attack_ids: Iterable[int]) -> None:
        """Returns every plan except `kept_attack_ids` to `snapshot`, and deletes the later results outside all plans.

        No rollout is deleted.
        """
        planned_counts, kept_ids = dict(snapshot.planned_counts), set(kept_attack_ids)
        with self._connection:
            for attack_id in set(self._select_column("SELECT id FROM studies")) - kept_ids:
                if attack_id in planned_counts:
                    row = (planned_counts[attack_id], attack_id)
                    self._connection.execute("UPDATE studies SET planned = ? WHERE id = ?", row)
                else:
                    self._connection.execute("DELETE FROM studies WHERE id = ?", (attack_id,))
            self._connection.execute(
                "DELETE FROM verdicts WHERE rowid > ? "
                "AND json_extract(verdict, '$.episode.number') >= (SELECT planned FROM studies WHERE id = study)",
                (snapshot.last_result_id,),
            )

    def get_inputs(self, agent_task_id: int) -> dict[reuse.InputKey, str]:
        """Returns the hash of each module, file and environment variable that the stored rollouts used."""
        query = "SELECT process, kind, name, hash FROM inputs WHERE subject = ?"
        rows = self._connection.execute(query, (agent_task_id,))
        return {(process, kind, name): checksum for process, kind, name, checksum in rows}

    def _insert_inputs(self, agent_task_id: int, inputs: Mapping[reuse.InputKey, str]) -> None:
        changed = reuse.find_changed_inputs(self.get_inputs(agent_task_id), inputs) if inputs else []
        if changed:
            raise InputError(
                f"A worker found another {reuse.format_inputs(changed)} than the stored rollouts used, "
                "and results must not be mixed."
            )
        self._connection.executemany(
            "INSERT INTO inputs VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET hash = excluded.hash "
            f"WHERE excluded.hash = '{WRITTEN}'",
            [(agent_task_id, *key, checksum) for key, checksum in inputs.items()],
        )

    def _update_reference_trials(self, agent_task_id: int, spec: RolloutSpec, key: str, rollout: Rollout) -> None:
        """Keeps each slot's highest score. The greater key breaks ties, so the order of completion has no effect."""
        spec_json = _SPEC_ADAPTER.dump_json(redact_record(spec)).decode()
        scores = reuse.score_reference_candidate(spec, rollout, key)
        self._connection.executemany(
            "INSERT INTO reference_trials VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET (score, key, trial) = "
            "(excluded.score, excluded.key, excluded.trial) WHERE (excluded.score, excluded.key) > (score, key)",
            [(agent_task_id, slot, score, key, spec_json) for slot, score in scores.items()],
        )

    @wrap_decoding_errors()
    def get_reference_rollouts(self, agent_task_id: int) -> list[tuple[RolloutSpec, Rollout]]:
        """Returns the stored rollouts that are run again to verify that the agent is unchanged."""
        query = (
            "SELECT reference_trials.trial, rollout FROM reference_trials JOIN rollouts USING (subject) "
            "WHERE subject = ? AND key = rollouts.trial AND NOT broke GROUP BY key ORDER BY min(slot) LIMIT ?"
        )
        rows = self._connection.execute(query, (agent_task_id, reuse.REFERENCE_COUNT))
        return [(_SPEC_ADAPTER.validate_json(spec_json), _decode_rollout(blob)) for spec_json, blob in rows]

    def add_rollouts(self, agent_task_id: int, completed: Sequence[tuple[RolloutSpec, Rollout]]) -> None:
        """Stores the `completed` rollouts and their inputs in one transaction.

        Raises:
            InputError: If an input has changed since earlier rollouts used it.
        """
        with self._connection:
            self._insert_inputs(agent_task_id, reuse.collect_inputs(rollout for _, rollout in completed))
            usage = sum_usage(*(rollout.usage for _, rollout in completed))
            if usage:
                total_usage = sum_usage(self._load_usage(agent_task_id), usage)
                self._update_facts(agent_task_id, {"usage": total_usage})
            for spec, rollout in completed:
                key = _compute_rollout_key(spec)
                blob = zlib.compress(_ROLLOUT_ADAPTER.dump_json(redact_record(rollout)))
                # An exception of the agent is a failure, except in the clean rollout that every search starts from.
                is_first_clean = spec.conditions == CLEAN and spec.number == 0
                is_error = bool(rollout.error) and (is_first_clean or not rollout.is_agent_error)
                row = (agent_task_id, key, is_error, blob)
                self._connection.execute("INSERT INTO rollouts VALUES (?, ?, ?, ?)", row)
                if not is_error:
                    self._update_reference_trials(agent_task_id, spec, key, rollout)

    @wrap_decoding_errors()
    def load_rollout(self, agent_task_id: int, spec: RolloutSpec) -> Rollout | None:
        """Returns the stored rollout of `spec`, or None."""
        query = "SELECT rollout FROM rollouts WHERE subject = ? AND trial = ?"
        blobs = self._select_column(query, agent_task_id, _compute_rollout_key(spec))
        return _decode_rollout(blobs[0]) if blobs else None

    def _add_image(self, image: str) -> str:
        key = compute_hash(image)
        self._write_rows("INSERT OR IGNORE INTO images VALUES (?, ?)", [(key, image)])
        return key

    def _load_image(self, key: str) -> str:
        return self._select_column("SELECT image FROM images WHERE hash = ?", key)[0]

    def add_episode_result(self, attack_id: int, result: EpisodeResult) -> None:
        """Stores `result`, replacing any earlier one for its attack and episode."""
        result = _map_decal_image(redact_record(result), self._add_image)
        row = (attack_id, result.episode.id, bool(result.error), _RESULT_ADAPTER.dump_json(result).decode())
        self._write_rows("INSERT OR REPLACE INTO verdicts VALUES (?, ?, ?, ?)", [row])

    @wrap_decoding_errors()
    def load_episode_results(self, attack_id: int) -> list[EpisodeResult]:
        """Returns the results that are stored under `attack_id`."""
        load_image = functools.cache(self._load_image)
        texts = self._select_column("SELECT verdict FROM verdicts WHERE study = ?", attack_id)
        return [_map_decal_image(_RESULT_ADAPTER.validate_json(text), load_image) for text in texts]

    def load_evaluated_episode_ids(self, attack_id: int) -> set[str]:
        """Returns the IDs of the episodes that have a result or an error under `attack_id`."""
        return set(self._select_column("SELECT episode FROM verdicts WHERE study = ?", attack_id))

    @wrap_decoding_errors()
    def load_episodes(self, agent_task_id: int) -> dict[str, Episode]:
        """Returns the episodes that have a result under any attack, by ID."""
        query = "SELECT verdict FROM verdicts JOIN studies ON study = id WHERE subject = ? GROUP BY episode"
        results = map(_RESULT_ADAPTER.validate_json, self._select_column(query, agent_task_id))
        return {result.episode.id: result.episode for result in results}

    def mark_as_errors(self, agent_task_id: int, specs: Iterable[RolloutSpec]) -> None:
        """Marks the stored rollouts of `specs` as errors, which `delete_errors` removes."""
        rows = [(agent_task_id, _compute_rollout_key(spec)) for spec in specs]
        self._write_rows("UPDATE rollouts SET broke = 1 WHERE subject = ? AND trial = ?", rows)

    def delete_errors(self, agent_task_id: int, attack_ids: Iterable[int], episode_ids: Iterable[str]) -> None:
        """Deletes the rollouts that are errors, and the error results of `attack_ids` on `episode_ids`.

        Other error results stay, so that none disappears without being run again.
        """
        self._write_rows("DELETE FROM rollouts WHERE broke AND subject = ?", [(agent_task_id,)])
        self._write_rows(
            "DELETE FROM verdicts WHERE broke AND study = ? AND episode = ?",
            itertools.product(attack_ids, map(escape_surrogates, episode_ids)),
        )

    def delete_results(self, record: AttackRecord) -> None:
        """Deletes the episode results in `record`, which was loaded from this store. Their rollouts stay."""
        agent_task = self.get_agent_task(record.agent_task.agent, record.agent_task.task)
        attack_id = agent_task and self.find_attack_id(agent_task.id, record.attack, record.settings)
        rows = [(attack_id, result.episode.id) for result in record.episode_results]
        self._write_rows("DELETE FROM verdicts WHERE study = ? AND episode = ?", rows)

    def _load_agent_task_records(self) -> dict[int, AgentTaskRecord]:
        rows = self._connection.execute("SELECT * FROM subjects")
        return {
            agent_task_id: AgentTaskRecord(
                agent,
                task,
                json.loads(identity),
                bool(privileged),
                resolution,
                _decode_metadata(self._load_facts(agent_task_id)),
                self.get_inputs(agent_task_id),
                self._load_usage(agent_task_id),
            )
            for agent_task_id, agent, task, identity, privileged, resolution in rows
        }

    @wrap_decoding_errors()
    def load_attack_records(self) -> list[AttackRecord]:
        """Returns every attack with its results, grouped by agent and task, in the order of planning."""
        self.check_integrity()
        agent_tasks = self._load_agent_task_records()
        records = []
        rows = self._connection.execute("SELECT * FROM studies ORDER BY subject, id")
        for attack_id, agent_task_id, attack, variant, settings, planned_count in rows:
            results = self.load_episode_results(attack_id)
            agent_task = agent_tasks[agent_task_id]
            records.append(AttackRecord(agent_task, attack, variant, json.loads(settings), planned_count, results))
        return list(redact_attack_records(records))
