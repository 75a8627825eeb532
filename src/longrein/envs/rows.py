"""Lists of tasks, a row for each: Parquet, JSON Lines, JSON, CSV, and datasets on the hub."""

import ast
import csv
import io
import json
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from longrein.core.errors import InputError
from longrein.core.settings import as_list, locate
from longrein.system.extras import require_extra
from longrein.system.files import read_text

HUB = "hf:"
_HUB_SOURCE = re.compile(r"hf:(?P<name>[^:]+)(?::(?P<config>[^:\[]+))?:(?P<split>(?:[^:\[]|\[[^]]*\])+)")
"""A split may have a slice, as in `train[:100]`."""
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def _source(value: object) -> object:
    if not isinstance(value, str | Path):
        return value
    if str(value).startswith(HUB):
        if not _HUB_SOURCE.fullmatch(str(value)):
            raise ValueError("expected hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT")
        return value
    return str(locate(value))


Sources = Annotated[tuple[Annotated[str, BeforeValidator(_source)], ...], BeforeValidator(as_list)]


@dataclass(frozen=True)
class Row:
    place: str
    """The file and the line, for messages."""
    cells: dict[str, Any]
    """The values by normalised column name, without the empty ones."""
    record: dict[str, Any]
    """The row as the file has it, with None for an empty cell of a CSV file."""
    is_padded: bool = False
    """Whether its file gives all objects of a column the same keys, as Parquet does. `cells` then has no null keys."""
    folder: Path = Path()
    """Where its relative paths start."""


def read_source(source: str, keys: Collection[str]) -> list[Row]:
    """Read one of `Sources`."""
    if not source.startswith(HUB):
        return read_rows(Path(source), keys)
    return _read_dataset(source, keys)


def read_rows(path: Path, keys: Collection[str]) -> list[Row]:
    """Read a list of tasks. If `keys` are given, the file must have at least one of these columns."""
    match path.suffix.lower():
        case ".parquet" | ".pq":
            return _rows(str(path), _parquet(path), keys, is_padded=True)
        case ".json" | ".jsonl" | ".ndjson":
            records = _json(path)
        case ".csv" | ".tsv":
            records = _csv(path, keys)
        case _:
            raise InputError(f"{path}: a file of rows is a .parquet, .jsonl, .json, .csv or .tsv file")
    return _rows(str(path), records, keys)


def _read_dataset(source: str, keys: Collection[str]) -> list[Row]:
    """Read a split of a dataset on the Hugging Face hub. Its cache serves where the hub cannot be reached."""
    require_extra("swe", "datasets", source)
    import datasets

    parts = _HUB_SOURCE.fullmatch(source)
    assert parts
    try:
        records = datasets.load_dataset(parts["name"], parts["config"], split=parts["split"]).to_list()
    except Exception as error:
        cause, *more = str(error).strip().splitlines() or [type(error).__name__]
        if "Config name is missing" in cause:
            cause = f"name one of its configs, as in hf:NAME:CONFIG:SPLIT. {more[0] if more else ''}"
        raise InputError(f"{source}: cannot be loaded: {cause}") from None
    numbered = ((f"row {number}", record) for number, record in enumerate(records, 1))
    return _rows(source, numbered, keys, is_padded=True)


def nested(cell: Any) -> Any:
    """Read a list or an object that a cell holds as a text: of JSON, or of Python as pandas writes it."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        for read in (json.loads, ast.literal_eval):
            with suppress(*_UNREADABLE), warnings.catch_warnings(action="ignore"):
                return read(cell.strip())
    return cell


def as_chat(cell: Any) -> list[dict[str, Any]] | None:
    """Give the chat messages that a cell holds, as a list or as a text, or None if it holds something else."""
    items = nested(cell)
    is_chat = isinstance(items, list) and items and all(isinstance(item, dict) and "role" in item for item in items)
    return items if is_chat else None


def without_nulls(value: Any) -> Any:
    """Drop the keys whose value is null, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _rows(path: str, records: Iterable[tuple[str, Any]], keys: Collection[str], is_padded: bool = False) -> list[Row]:
    rows, folder = [], Path() if path.startswith(HUB) else Path(path).parent
    for where, record in records:
        if not isinstance(record, dict):
            raise InputError(
                f"{path}, {where}: expected an object with {' or '.join(keys) or 'fields'}, found {record!r:.40}"
            )
        # A column with no name is the index that pandas writes.
        filled = {name: value for name, value in record.items() if name and value is not None and str(value).strip()}
        if cells := {column_name(name): value for name, value in filled.items()}:
            cells = without_nulls(cells) if is_padded else cells
            rows.append(Row(f"{path}, {where}", cells, record, is_padded, folder))
    if not rows:
        raise InputError(f"{path}: it has no row")
    if keys and not any(key in row.cells for row in rows for key in keys):
        raise InputError(f"{path}: no column is named {' or '.join(keys)}; there are {', '.join(rows[0].cells)}")
    return rows


def column_name(name: str) -> str:
    """Normalising a name lets a spreadsheet's "Task Name" stand for task_name."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    # Slow to import, and most jobs have no use for it.
    import pyarrow.parquet  # type: ignore[import-untyped]

    try:
        records = pyarrow.parquet.ParquetFile(path).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: not a readable Parquet file: {error}") from None
    for number, record in enumerate(records, 1):
        yield f"row {number}", record


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    """Read one array, or one value after another, since both kinds of file occur under both suffixes."""
    text = read_text(path)
    decoder = json.JSONDecoder()
    value_start = re.compile(r"\S")
    line, counted, end = 1, 0, 0
    while found := value_start.search(text, end):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}: not valid JSON: {error}") from None
        if isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _csv(path: Path, keys: Collection[str]) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    skipped, delimiter = _find_header(path, text, keys)
    body = io.StringIO(text.split("\n", skipped)[-1])
    # Spaces after a delimiter belong to the cell, unless the header shows that they were typed for looks.
    is_spaced = f"{delimiter} " in body.getvalue().partition("\n")[0]
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        header = next(reader, [])
        if twice := [name for name, count in Counter(map(column_name, header)).items() if name and count > 1]:
            raise InputError(f"{path}, line {skipped + 1}: two columns are named {twice[0]}")
        for cells in reader:
            line = skipped + reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(f"{path}, line {line}: more cells than columns; quote a cell that has {delimiter!r}")
            if cells != header:
                yield f"line {line}", {name: cell or None for name, cell in zip(header, cells, strict=False)}
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + reader.line_num}: not valid CSV: {error}") from None


def _find_header(path: Path, text: str, keys: Collection[str]) -> tuple[int, str]:
    """Count the lines above the header, such as a title, and find the delimiter."""
    if not keys:
        return 0, max(",;\t", key=text.partition("\n")[0].count)
    for number, line in enumerate(text.split("\n", 50)[:50]):
        for delimiter in ",;\t|":
            if any(column_name(cell.strip().strip('"')) in keys for cell in line.split(delimiter)):
                return number, delimiter
    raise InputError(f"{path}: found no header with a column named {' or '.join(keys)}")
