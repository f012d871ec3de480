"""Machine-readable exports of results: JSON, CSV and JUnit XML."""

import csv
import io
import json
from collections.abc import Sequence
from xml.etree import ElementTree

from navstress.evaluation.gates import GateResult
from navstress.evaluation.results import Results, TableName
from navstress.reports.tables import strip_control_characters

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def format_json(results: Results) -> str:
    """Returns the document of `navstress report --format json`, which is one object of six lists.

    - `rows`, `episodes`, `levels` and `envelope` hold `RowSummary`, `EpisodeDetails`, `LevelSummary` and `EnvelopeRow`.
    - `subjects` has each agent and task, with its `identity` (settings and fingerprints), `robot`, `notes` and any
      `usage`. That `usage` counts a rollout once, even if several rows share it.
    - `runs` has the suite, the versions and the start time of each command.
    """
    records = {(summary.agent, summary.agent_task.task): summary.agent_task for summary in results.attack_summaries}
    subjects = [
        {
            "agent": agent,
            "task": task,
            "identity": record.identity,
            "robot": record.metadata.robot,
            "notes": record.metadata.notes,
        }
        | ({"usage": results.usage[agent, task]} if (agent, task) in results.usage else {})
        for (agent, task), record in records.items()
    ]
    document = {
        "rows": results.rows,
        "episodes": results.episodes,
        "levels": results.levels,
        "envelope": results.envelope,
        "subjects": subjects,
        "runs": results.runs,
    }
    return json.dumps(document, indent=1)


def _format_csv_cell(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{value}"  # A spreadsheet would otherwise evaluate the text as a formula.
    return value


def format_csv(results: Results, table: TableName = "rows") -> str:
    """Returns the list `table` of `results` as CSV with a header. Lists and dictionaries are encoded as JSON."""
    rows = getattr(results, table)
    # An optional key is present only in the rows that have a value for it.
    column_names = list(dict.fromkeys(key for row in rows for key in row))
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, column_names, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _format_csv_cell(value) for key, value in row.items()} for row in rows)
    return buffer.getvalue()


def format_junit(gate_results: Sequence[GateResult]) -> str:
    """Returns a JUnit XML document with one test case per gate.

    Args:
        gate_results: The evaluated gates. An undecided one is an error, since CI systems treat a skip as a pass.
    """
    statuses = [gate_result.status for gate_result in gate_results]
    root = ElementTree.Element("testsuites")
    test_suite = ElementTree.SubElement(
        root,
        "testsuite",
        name="navstress",
        tests=str(len(statuses)),
        failures=str(statuses.count("failed")),
        errors=str(statuses.count("undecided")),
    )
    for name, status, reason in gate_results:
        test_case = ElementTree.SubElement(
            test_suite, "testcase", classname="navstress", name=strip_control_characters(name)
        )
        if status == "passed":
            ElementTree.SubElement(test_case, "system-out").text = reason
        else:
            ElementTree.SubElement(test_case, "failure" if status == "failed" else "error", type=status, message=reason)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode()
