"""Reads CSV and TSV files as spreadsheets, data frames and people write them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path

from ....transport.errors import InvalidRequest

MAX_CELL_CHARACTERS = 2**24
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_NO_SEPARATOR = "\0"  # no line has one
_QUOTE_ADVICE = 'put such a cell in quotes, and write a quote inside it as ""'


def read_table(path: Path, lines: Iterator[str]) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Yield each row that is not blank: the header's location, its own, and its cells by name."""
    records = _records(path, lines)
    header, cells = next(records, ("", []))
    given = [cell.strip() for cell in cells]
    # A column without a name, such as a data frame's index, gets the name that pandas gives it.
    names = [name or f"Unnamed: {index}" for index, name in enumerate(given)]
    for name, count in Counter(names).items():
        if count > 1:
            raise InvalidRequest(f"{header}: two columns are named {name!r}; rename one")
    for location, cells in records:
        if "".join(cells[len(names) :]).strip():
            raise InvalidRequest(
                f"{location}: {len(cells)} cells, but the header has {len(names)}. "
                f"If a cell has the separator in it, {_QUOTE_ADVICE}"
            )
        if cells[0].removeprefix("\ufeff").strip() == given[0] and cells[1:] == given[1:] != []:
            continue  # joined files repeat their header
        columns = zip_longest(given, names, cells[: len(names)], fillvalue="")
        yield header, location, {name: cell for named, name, cell in columns if named or cell}


def _records(path: Path, lines: Iterator[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield the cells of each record that is not blank, with the line on which it starts."""
    skipped, first = 0, next(lines, "")
    if stated := _SEPARATOR_LINE.fullmatch(first):  # Excel's way to name the separator
        skipped, first = 1, next(lines, "")
    while first.isspace():
        skipped, first = skipped + 1, next(lines, "")
    start = [first, *islice(lines, 9)]  # a name in quotes may have line breaks
    header = re.split(r"[\r\n]", re.sub(r'"[^"]*"', "x", "".join(start)), maxsplit=1)[0]
    separator = stated[1] if stated else _separator(path, header, skipped + 1)
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    reader = csv.reader(
        chain(start, lines),
        delimiter=separator,
        skipinitialspace=f"{separator} " in header,  # as in `prompt, seed`
        strict=True,
    )
    while True:
        location = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f"a quote is not closed, or text follows it; {_QUOTE_ADVICE}"
            if separator == _NO_SEPARATOR:
                problem += f". Or line {skipped + 1}, which has one column, is not the header"
            if "limit" in str(error):
                problem = f"a cell has over {MAX_CELL_CHARACTERS} characters, or an open quote"
            raise InvalidRequest(f"{location}: {problem}") from None
        if cells is None:
            return
        if "".join(cells).strip():
            yield location, cells


def _separator(path: Path, header: str, line: int) -> str:
    """Return the separator that the header has most of. A table of one column has none."""
    if "\t" in header and path.suffix.lower() == ".tsv":
        return "\t"
    (best, most), (other, next_most) = Counter({s: header.count(s) for s in ",;\t|"}).most_common(2)
    if most and most == next_most:
        raise InvalidRequest(
            f"{path}, line {line}: the separator could be {best!r} or {other!r}; "
            f"add a first line such as sep={best}"
        )
    return best if most else _NO_SEPARATOR
