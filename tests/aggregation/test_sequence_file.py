"""The limits of the sequence file, and the edits that it tolerates."""

import json
import os
import tracemalloc
from pathlib import Path

import pytest

from ppl_metrics.aggregation import sequence_file
from ppl_metrics.aggregation.sequence_file import SequenceRecord, read_sequence_file, write_sequence_file

RECORD = SequenceRecord(id="a", tokens=10, nll=20.5, group=3)


def write_lines(*lines, sequences=1):
    header = {"format": "ppl_metrics sequences", "version": 2, "sequences": sequences}
    Path("val.jsonl").write_text("\n".join([json.dumps(header), *lines]), encoding="latin-1")
    return Path("val.jsonl")


def make_line(**fields):
    return json.dumps(RECORD._asdict() | fields, ensure_ascii=False)


@pytest.mark.parametrize(
    "fields",
    [
        {"note": {"tags": [[1], None]}},
        {"note": '\\"[{' * 100},
        {"note": [[]] * 100},
        {"note": json.loads("[" * 31 + "]" * 31)},
        {"tokens": 10.0, "group": 3.0},
    ],
)
def test_read_accepts_unknown_fields_and_integral_floats(fields):
    assert read_sequence_file(write_lines(make_line(**fields))) == [RECORD]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        pytest.param("[" * 200_000, "32 levels", id="unclosed"),
        pytest.param('"\\' * 200_000 + "[" * 40, "line 2 is corrupt", id="quotes"),
        (make_line(note=json.loads("[" * 32 + "]" * 32)), "32 levels"),
        (make_line(tokens=10**12 + 1), "`tokens`"),
        (make_line(tokens=2.5), "`tokens`"),
        (make_line(group=["a"]), "`group`"),
        (make_line(group="caf\xe9"), "UTF-8"),
        (make_line(nll=None), "`nll`"),
        (make_line(nll=1e200), "non-finite"),
        (make_line(nll=10**400), "non-finite"),
        (make_line() + "\n" + make_line(), "line 3 follows"),
    ],
)
def test_read_rejects_invalid_line(line, message):
    with pytest.raises(ValueError, match=message):
        read_sequence_file(write_lines(line))


@pytest.mark.parametrize("sequences", [10**9 + 1, -1, "1", None])
def test_read_rejects_invalid_sequence_count(sequences):
    with pytest.raises(ValueError, match="`sequences`"):
        read_sequence_file(write_lines(make_line(), sequences=sequences))


def test_read_rejects_long_line_in_bounded_memory():
    path = write_lines("")
    os.truncate(path, 100 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="1,048,576 characters"):
            read_sequence_file(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_write_shortens_long_labels_to_distinct_readable_ones():
    labels = ["\U0001f600" * sequence_file.MAX_LINE_LENGTH + suffix for suffix in ("a", "\udc80")]
    records = [RECORD._replace(group=label, sample_id=label) for label in labels]
    write_sequence_file(Path("val.jsonl"), records, stage=labels[0], step=0)
    assert len({record.group for record in read_sequence_file(Path("val.jsonl"))}) == 2
