"""The sequence file format: JSON Lines, with a header followed by one record per sequence."""

import functools
import itertools
import json
import math
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple, TextIO

from ppl_metrics.aggregation.state_encoding import MAX_JSON_DEPTH, parse_state
from ppl_metrics.utilities.compute import is_negative_sum
from ppl_metrics.utilities.config import check_argument
from ppl_metrics.utilities.metric_names import truncate_name

FORMAT = "ppl_metrics sequences"
VERSION = 2

MAX_LINE_LENGTH = 2**20  # in characters
MAX_SEQUENCE_COUNT = 10**9
MAX_TOKEN_COUNT = 10**12  # per sequence
MAX_LABEL_LENGTH = 2**15  # a line has two labels, and JSON escapes a character with up to 12 characters
_MAX_FINITE_NLL = 1e100  # sums of its square must not overflow


class SequenceRecord(NamedTuple):
    """The loss of one sequence. Version 1 of the format lacks the last two fields."""

    id: str  # a digest of the scored ids
    tokens: int
    nll: float  # the sum, in nats
    group: str | int | None
    context: str | None = None  # a digest of the context ids, or None if they are unknown
    sample_id: str | int | None = None


def write_sequence_file(path: Path, records: list[SequenceRecord], stage: str | None, step: int | None) -> None:
    """Write the file atomically."""
    if len(records) > MAX_SEQUENCE_COUNT:
        raise ValueError(f"Expected at most {MAX_SEQUENCE_COUNT:,} sequences for {path}, but got {len(records):,}.")
    header = {"format": FORMAT, "version": VERSION, "stage": stage, "step": step, "sequences": len(records)}
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("w", encoding="utf-8") as file:
            file.write(_format_line(header))
            file.writelines(_format_line(record._asdict()) for record in records)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _format_line(fields: dict[str, Any]) -> str:
    for name, value in fields.items():
        if isinstance(value, str):
            fields[name] = truncate_name(value, MAX_LABEL_LENGTH)
        elif isinstance(value, float) and not math.isfinite(value):
            fields[name] = str(value)  # JSON has only finite numbers
    return json.dumps(fields) + "\n"


def make_unique_path(directory: Path, name: str, step: int) -> Path:
    """Return an unused path in `directory` for the sequence file of one evaluation."""
    stem = re.sub(r"[^\w-]", "_", name) + f"-step={step}"
    path = directory / f"{stem}.jsonl"
    version = 0
    while path.exists():
        version += 1
        path = directory / f"{stem}-v{version}.jsonl"
    return path


def read_sequence_file(path: Path) -> list[SequenceRecord]:
    """Return the records. Raise ValueError if the file is corrupt, exceeds a limit or contains a non-finite loss."""
    if path.is_dir():
        raise ValueError(f"{path} is a directory. Pass one of its .jsonl files.")
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        lines = _iterate_lines(file)
        expected_count = _parse_header(path, next(lines, (1, ""))[1])
        records = [_parse_record(path, line, number) for number, line in itertools.islice(lines, expected_count)]
        if surplus_line := next(lines, None):
            raise ValueError(
                f"Expected {expected_count:,} sequences in {path}, as its header states, but line {surplus_line[0]} "
                "follows them. Pass the unedited file of one evaluation."
            )

    if not records or len(records) < expected_count:
        raise ValueError(f"{path} is empty or incomplete: it has {len(records):,} sequences. Rerun the evaluation.")
    if not all(abs(record.nll) <= _MAX_FINITE_NLL for record in records):
        raise ValueError(f"{path} contains a non-finite loss, so it has no perplexity. Use `worst` to locate it.")
    if any(record.tokens < 1 or is_negative_sum(record.nll) for record in records):
        raise ValueError(f"{path} is corrupt: it has a negative loss or a token count below 1. Rerun the evaluation.")
    return records


def _iterate_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """Yield the non-blank lines and their numbers. A line is cut off as soon as it exceeds `MAX_LINE_LENGTH`."""
    for number, line in enumerate(iter(functools.partial(file.readline, MAX_LINE_LENGTH + 1), ""), start=1):
        if line.strip() or len(line) > MAX_LINE_LENGTH:
            yield number, line


def _parse_object(line: str) -> dict[str, Any]:
    """Return the line's JSON object, or raise a ValueError whose message is the cause."""
    if len(line) > MAX_LINE_LENGTH:
        raise ValueError(f"It exceeds the limit of {MAX_LINE_LENGTH:,} characters.")
    may_be_too_deep = line.count("[") + line.count("{") > MAX_JSON_DEPTH
    try:
        # Both branches encode the line, which fails for the bytes that could not be decoded.
        fields = parse_state(line) if may_be_too_deep else json.loads(line.encode())
    except (json.JSONDecodeError, UnicodeError):
        fields = None
    if not isinstance(fields, dict):
        raise ValueError("It is not a JSON object in UTF-8.")
    return fields


def _parse_header(path: Path, line: str) -> int:
    """Return the number of sequences."""
    if not line:
        return 0
    try:
        header = _parse_object(line)
    except ValueError:
        header = {}
    if header.get("format") != FORMAT:
        raise ValueError(f"{path} is not a UTF-8 sequence file written by `sequences_dir` or `save_sequences`.")
    try:
        version = _get_field(header, "version", int)
        if 1 <= version <= VERSION:
            return _get_count(header, "sequences", MAX_SEQUENCE_COUNT)
    except ValueError as error:
        raise ValueError(f"In {path}, the header is corrupt. {error} Rerun the evaluation.") from None
    raise ValueError(
        f"{path} has version {version!r:.50}, but this release supports versions up to {VERSION}. Upgrade ppl_metrics."
    )


def _parse_record(path: Path, line: str, line_number: int) -> SequenceRecord:
    """Return the line's record, ignoring unknown fields."""
    try:
        fields = _parse_object(line)
        nll = fields.get("nll")
        return SequenceRecord(
            id=_get_field(fields, "id", str),
            tokens=_get_count(fields, "tokens", MAX_TOKEN_COUNT),
            nll=float(str(nll if nll in ("nan", "inf", "-inf") else _get_field(fields, "nll", float, int))),
            group=_get_field(fields, "group", str, int, NoneType),
            context=_get_field(fields, "context", str, NoneType),
            sample_id=_get_field(fields, "sample_id", str, int, NoneType),
        )
    except ValueError as error:
        raise ValueError(f"In {path}, line {line_number} is corrupt. {error} Rerun the evaluation.") from None


def _get_field(fields: dict[str, Any], name: str, *types: type) -> Any:
    value = fields.get(name)
    if isinstance(value, float) and value.is_integer():  # tools such as pandas rewrite integers as floats
        value = int(value)
    if type(value) not in types:
        expected = " or ".join(allowed_type.__name__ for allowed_type in types)
        raise ValueError(f"Expected `{name}` to be of type {expected}, but found {value!r:.50}.")
    return value


def _get_count(fields: dict[str, Any], name: str, maximum: int) -> int:
    count: int = _get_field(fields, name, int)
    if not 0 <= count <= maximum:
        raise ValueError(f"Expected `{name}` to be non-negative and at most {maximum:,}, but found {count!r:.50}.")
    return count


def parse_sequences_dir(value: str | os.PathLike[str] | None) -> Path | None:
    """Convert the `sequences_dir` option. `Path` would turn a URL into a local directory."""
    check_argument("sequences_dir", value, value is None or "://" not in os.fspath(value), "a local directory")
    return None if value is None else Path(value)


def find_directory_error(sequences_dir: Path) -> str | None:
    """Return why no file can be created in `sequences_dir`, if so. The directory itself is not created."""
    directory = sequences_dir.absolute()
    try:
        while not _has_directory_entry(directory) and directory != directory.parent:
            directory = directory.parent
        tempfile.TemporaryFile(dir=directory).close()
    except (OSError, ValueError) as error:
        return f"`sequences_dir` must be a writable directory, but got {str(sequences_dir)!r} ({error!r})."
    return None


def _has_directory_entry(path: Path) -> bool:
    """Unlike `Path.exists`, accept a broken symbolic link, and raise for an invalid path."""
    try:
        path.lstat()
    except FileNotFoundError:
        return False
    return True
