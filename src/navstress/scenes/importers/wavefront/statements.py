"""Splits OBJ and MTL text into statements."""

import itertools
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from navstress.scenes.importers.file_reader import check_file, check_limit

_MAX_STATEMENT_LENGTH = 1_000_000
_BLOCK_LENGTH = 500_000
"""In characters. It is below `_MAX_STATEMENT_LENGTH`, so only the first statement of a block can exceed that."""
_SPACE = r"[^\S\n]"
_LINE_CONTINUATION = re.compile(rf"\\{_SPACE}*+\n")
_CONTINUED_LINES = re.compile(rf"(?m)^{_SPACE}*+(?:v[tn]?|f){_SPACE}(?:.*{_LINE_CONTINUATION.pattern})++")


def read_statement_blocks(path: Path, limit: int, keywords: Iterable[str]) -> Iterator[list[tuple[str, str]]]:
    """Yields consecutive, nonempty lists of (keyword, arguments) as they are written, with continued lines joined.

    Bytes that are not UTF-8 become lone surrogates, so that names in a legacy code page stay distinct.

    Args:
        path: An OBJ or MTL file.
        limit: Maximum file size in bytes.
        keywords: Keywords of the statements to read, which match in any case.
    """
    check_file(path, limit)
    pattern = re.compile(rf"\n{_SPACE}*+((?ai:{'|'.join(keywords)}))(?!\S){_SPACE}*+(.*)")
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        incomplete_line = ""
        for block in itertools.chain(iter(partial(file.read, _BLOCK_LENGTH), ""), ["\n\n"]):
            text = incomplete_line + block
            if "\\" in text:
                text = _CONTINUED_LINES.sub(lambda lines: _LINE_CONTINUATION.sub(" ", lines[0]), text)
            length = len(text.partition("\n")[0])
            check_limit(length, _MAX_STATEMENT_LENGTH, f"or more characters in one statement of {path.name!r}")
            text, _, incomplete_line = text.rpartition("\n")
            statements = pattern.findall("\n" + text)
            if statements:
                yield statements


def read_statements(path: Path, limit: int, keywords: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yields the lowercase keyword and the stripped arguments of each statement of `read_statement_blocks`."""
    for keyword, arguments in itertools.chain.from_iterable(read_statement_blocks(path, limit, keywords)):
        yield keyword.lower(), arguments.rstrip()
