"""Format the worst sequences as a Markdown table for TensorBoard."""

import itertools
import math
import re
from collections.abc import Callable, Sequence

from ppl_metrics.aggregation.totals import WorstSequence
from ppl_metrics.utilities.checks import Unit
from ppl_metrics.utilities.compute import NATS_PER_UNIT

Decode = Callable[[list[int]], str]

_MAX_TOKENS = 96
_MAX_CHARACTERS = 600
_MAX_LABEL_LENGTH = 200
_MAX_BOLD_TOKENS = 5

# Wraps text at 44 characters. Next to one long line, TensorBoard would wrap the numbers in the other columns.
_LINE_PATTERN = re.compile(r".{1,44}\Z|.{1,43}\s|.{44}", re.DOTALL)


def format_worst_table(worst: Sequence[WorstSequence], unit: Unit, decode: Decode | None, has_baselines: bool) -> str:
    """Return a table with one row per sequence. The text columns require `decode`."""
    rows = [_format_cells(sequence, unit, decode, has_baselines) for sequence in worst]
    hidden_columns = [name for name in ("sample", "loader", "prompt") if not any(row.get(name) for row in rows)]
    if all(row["sample"] for row in rows):  # the ID identifies the sample, which leaves more width for the text
        hidden_columns += ["rank", "batch", "row"]
    columns = [name for name in rows[0] if name not in hidden_columns]
    lines = [columns, ["---"] * len(columns)]
    lines += [[row[name] for name in columns] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _format_cells(sequence: WorstSequence, unit: Unit, decode: Decode | None, has_baselines: bool) -> dict[str, str]:
    cells = {
        "sample": _format_label(sequence.sample_id),
        "step": str(sequence.step),
        "rank": str(sequence.rank),
        "loader": _format_label(sequence.loader),
        "batch": str(sequence.batch_idx),
        "row": str(sequence.row),
        "group": _format_label(sequence.group),
        "tokens": str(sequence.tokens),
        f"loss ({unit})": f"{sequence.nll / NATS_PER_UNIT[unit]:.3f}",
    }
    if has_baselines:
        cells[f"baseline loss ({unit})"] = f"{sequence.baseline / NATS_PER_UNIT[unit]:.3f}"
    if decode is not None:
        cells["prompt"] = _format_prompt(sequence.prompt or [], decode)
        cells["text"] = _format_target(sequence.target or [], sequence.token_nll or [], decode)
    return cells


def _format_label(name: str | int | None) -> str:
    return "" if name is None else _escape_markdown(str(name)[:_MAX_LABEL_LENGTH])


def _format_prompt(ids: list[int], decode: Decode) -> str:
    """Format the prompt's end, which usually has the question. A lone unscored first token is not a prompt."""
    if len(ids) < 2:
        return ""
    decoded = str(decode(ids[-_MAX_TOKENS:]))
    text = decoded[-_MAX_CHARACTERS:]
    is_truncated = len(ids) > _MAX_TOKENS or text != decoded
    return ("…" if is_truncated else "") + "<br>".join(map(_escape_markdown, _LINE_PATTERN.findall(text)))


def _format_target(target: list[int], token_nll: list[float], decode: Decode) -> str:
    """Format the text around the token with the highest NLL, with the highest-NLL tokens in bold."""
    if not target:
        return ""
    indices_by_nll = sorted(range(len(target)), key=lambda index: -token_nll[index])
    start = max(0, min(indices_by_nll[0] - _MAX_TOKENS // 3, len(target) - _MAX_TOKENS))
    ids = target[start : start + _MAX_TOKENS]
    decoded = str(decode(ids))
    text = decoded[:_MAX_CHARACTERS]

    visible_indices = [index - start for index in indices_by_nll if start <= index < start + len(ids)]
    bold_indices = visible_indices[: min(_MAX_BOLD_TOKENS, math.ceil(len(ids) / 4))]
    characters = [_escape_markdown(character) for character in text]
    end = 0
    for index in sorted(bold_indices):
        first = max(end, _count_prefix_characters(text, ids[:index], decode))
        end = min(len(text), max(first + 1, _count_prefix_characters(text, ids[: index + 1], decode)))
        if first < end:
            characters[first] = "<strong>" + characters[first]
            characters[end - 1] += "</strong>"
    for line in list(_LINE_PATTERN.finditer(text))[:-1]:
        characters[line.end() - 1] += "<br>"

    before = "…" if start > 0 else ""
    after = "…" if start + len(ids) < len(target) or text != decoded else ""
    return before + "".join(characters) + after


def _count_prefix_characters(text: str, prefix_ids: list[int], decode: Decode) -> int:
    """Count the characters of `text` that `prefix_ids` decode to. Decoding single tokens would split characters."""
    if not prefix_ids:
        return 0
    pairs = zip(text, str(decode(prefix_ids)), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _escape_markdown(text: str) -> str:
    """Escape Markdown, HTML and non-printable characters, including line breaks."""
    visible = "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
    return re.sub(r"[\\`*_\[\]<>|&~!]", lambda match: f"&#{ord(match[0])};", visible)
