import csv
import io
import json
from types import SimpleNamespace

from navstress.reports.exports import format_csv


def test_csv_aligns_rows_with_optional_keys():
    rows = [{"agent": "a", "homes": 1}, {"agent": "=b", "retries": {"clean": 2}, "homes": 3}]
    first, second = csv.DictReader(io.StringIO(format_csv(SimpleNamespace(rows=rows))))
    assert first == {"agent": "a", "homes": "1", "retries": ""}
    assert (second["agent"], second["homes"], json.loads(second["retries"])) == ("'=b", "3", {"clean": 2})
