"""The synchronized totals of all ranks, and the metrics that are computed from them."""

import hashlib
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from ppl_metrics.aggregation.deduplication import diagnose_duplicates
from ppl_metrics.aggregation.sequence_file import make_unique_path, write_sequence_file
from ppl_metrics.aggregation.totals import ALL, TOO_MANY_GROUPS, Totals, WorstSequence
from ppl_metrics.aggregation.user_metrics import UserMetric, get_default_metrics
from ppl_metrics.utilities.compute import Sums, convert_unit
from ppl_metrics.utilities.config import Options
from ppl_metrics.utilities.exceptions import (
    BATCH,
    LOADER_KEYS,
    NO_LOSS,
    POOLED_KEYS,
    BatchId,
    Diagnostic,
    make_option_diagnostic,
)

_STEP_METRICS = ("ppl", "ce", "accuracy", "entropy")


@dataclass(frozen=True)
class Summary:
    """The totals of all ranks over three scopes, each of which ends at the last sync."""

    options: Options
    epoch: Totals = field(default_factory=Totals)  # since the last reset or the start of the epoch
    log_window: Totals = field(default_factory=Totals)  # since the step metrics were last logged
    run: Totals = field(default_factory=Totals)  # since the last reset; overall sums only

    def add_totals(self, new_totals: Totals) -> "Summary":
        epoch = self.epoch.merge(new_totals)
        # These diagnostics require the totals of all ranks.
        class_diagnostics = diagnose_num_classes_mismatch(epoch)
        epoch = epoch.with_diagnostics(
            [*diagnose_duplicates(epoch.counts), *diagnose_name_collision(epoch), *class_diagnostics]
        )
        log_window = self.log_window.merge(replace(new_totals, record_chunks=()))
        log_window = log_window.with_diagnostics(class_diagnostics)
        run = self.run.merge(Totals(sums={ALL: new_totals.overall}))
        if TOO_MANY_GROUPS in epoch.diagnostics:
            # A short logging window would stay under the group limit, and log up to 1,000 new keys.
            run = run.invalidate_options(["group_by"])
        return Summary(self.options, epoch, log_window, run)

    @property
    def tokens_seen(self) -> float:
        return float(self.run.overall.tokens)

    @property
    def perplexity(self) -> float | None:
        """The running perplexity of the epoch, which is cheaper than `compute_metrics`."""
        overall = self.epoch.overall
        if not overall.tokens or self.epoch.is_invalid(POOLED_KEYS):
            return None
        if "ppl" in self.options.metrics:
            return _compute_metric_values(self.options.metrics["ppl"], self.epoch).get("ppl")
        return compute_perplexity(overall.nll / overall.tokens)

    @property
    def batch_count(self) -> float:
        """The number of accumulated batches in the epoch. State saved by the first release lacks this count."""
        return self.epoch.counts.get("batches", min(self.epoch.overall.tokens, 1))

    @property
    def rejected_batch_count(self) -> float:
        return self.epoch.counts.get("unread_batches", 0)

    @property
    def has_only_skipped_batches(self) -> bool:
        return "skipped_batches" in self.epoch.counts and not (self.batch_count or self.rejected_batch_count)

    @property
    def failure(self) -> Diagnostic | None:
        """The diagnostic that explains why all batches of the epoch were rejected, or why an option is invalid."""
        if self.has_only_skipped_batches:
            return Diagnostic(code="unread", message=NO_LOSS, invalidates=BATCH, batch_id=BatchId(0, 0, 0))
        return next((error for error in self.epoch.errors if error.invalidates != BATCH or not self.batch_count), None)

    @property
    def worst(self) -> list[WorstSequence]:
        return list(self.epoch.worst)

    def compute_metrics(self) -> dict[str, float]:
        """Return the epoch metrics: "ppl", "ce", "tokens", "ppl/wiki" and so on."""
        return compute_metrics(self.epoch, self.options)

    def compute_window_metrics(self) -> dict[str, float]:
        """Return the logging window's metrics, such as "ppl_step" and "ppl_step/wiki", or {} if it has no tokens."""
        if not self.log_window.overall.tokens:
            return {}
        excluded_options = ["by_position", "interval"]
        if self.run.is_invalid("group_by"):
            excluded_options.append("group_by")

        metrics = {}
        log_window = self.log_window.invalidate_options(excluded_options)
        for key, value in _compute_metrics_from_sums(log_window, self.options).items():
            metric, slash, name = key.partition("/")
            if metric in _STEP_METRICS and (metric != "ce" or not name):
                metrics[f"{metric}_step{slash}{name}"] = value
        if "ppl_step" in metrics:
            metrics["ppl_step_max"] = compute_perplexity(self.log_window.max_batch_nll)
        return metrics

    def add_window_user_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        """Return `metrics` with the values of the `metrics` option for the logging window, under their own names."""
        if not self.log_window.overall.tokens:
            return metrics
        return _add_metric_values(metrics, self.options.metrics, self.log_window)

    @property
    def has_all_sequences(self) -> bool:
        is_complete = not any(map(self.epoch.is_invalid, ("keep_sequences", BATCH, POOLED_KEYS)))
        return self.options.keep_sequences and is_complete

    def write_sequences(self, path: Path, stage: str | None, step: int | None) -> None:
        records = [record for chunk in self.epoch.record_chunks for record in chunk]
        write_sequence_file(path, records, stage=stage, step=step)

    def write_to_directory(self, directory: Path, name: str, stage: str, step: int) -> None:
        """Write a new sequence file for one evaluation, unless some sequences are missing."""
        if self.has_all_sequences:
            self.write_sequences(make_unique_path(directory, name, step), stage, step)


def compute_metrics(totals: Totals, options: Options) -> dict[str, float]:
    """Return the metrics without a stage prefix, omitting dataloaders, groups and buckets with no scored token."""
    metrics = {**get_default_metrics(options.unit), **options.metrics}
    return _add_metric_values(_compute_metrics_from_sums(totals, options), metrics, totals)


def _add_metric_values(values: dict[str, float], metrics: Mapping[str, UserMetric], totals: Totals) -> dict[str, float]:
    values = dict(values)
    if not totals.is_invalid(POOLED_KEYS):
        for name, metric in metrics.items():
            new_values = _compute_metric_values(metric, totals)
            if name not in new_values:
                values.pop(name, None)  # a failed replacement of "ppl" or "ce" must not fall back to the default
            values |= new_values
    return values


def _compute_metric_values(metric: UserMetric, totals: Totals) -> dict[str, float]:
    if metric.needs_tokens and (totals.is_invalid("metrics") or totals.is_invalid(metric.option_name)):
        return {}
    return metric.compute_values(totals.metric_states.get(metric.name), totals.overall)


def _compute_metrics_from_sums(totals: Totals, options: Options) -> dict[str, float]:
    rows = _select_reported_rows(totals, options)
    values = torch.tensor(list(rows.values()), dtype=torch.float64, device="cpu").view(-1, len(Sums._fields))
    table = Sums(*values.T)  # each field is [rows]
    columns = {name: column.tolist() for name, column in _compute_metric_columns(table, totals, options).items()}

    metrics = {}
    for index, key in enumerate(rows):
        kind, _, name = key.partition("/")
        if kind == "position":
            metrics[f"ce_position/{name}"] = columns["ce"][index]
            continue
        suffix = "" if key == ALL else f"/{name}"
        for metric, column in columns.items():
            metrics[metric + suffix] = column[index]
    # Average over groups if they are in use, else over dataloaders. A fallback for invalid groups would mislead.
    has_groups = options.group_by is not None or any(key.startswith("group/") for key in totals.sums)
    macro_rows = [row for key, row in rows.items() if key.startswith("group/" if has_groups else "loader/")]
    if macro_rows and ALL in rows:
        metrics["ppl_macro"] = compute_perplexity(statistics.fmean(row.nll / row.tokens for row in macro_rows))
    if rejected_count := totals.counts.get("unread_batches"):
        metrics["unread_batches"] = rejected_count
    return metrics


def to_metric_tensor(key: str, value: float) -> Tensor:
    """Return a float32 scalar, or float64 for a token count, which float32 would round."""
    tensor = torch.tensor(value, dtype=torch.float64, device="cpu")
    is_count = "tokens" in key
    return tensor if is_count else tensor.float()


def compute_perplexity(cross_entropy: float) -> float:
    try:
        return math.exp(cross_entropy)
    except OverflowError:
        return math.inf


def diagnose_name_collision(totals: Totals) -> list[Diagnostic]:
    """Return a diagnostic if a group and a dataloader have the same name but different sums."""
    if totals.is_invalid("group_by") or totals.is_invalid(LOADER_KEYS):
        return []
    for key, loader_sums in totals.sums.items():
        kind, _, name = key.partition("/")
        group_sums = totals.sums.get(f"group/{name}") if kind == "loader" else None
        if group_sums is None:
            continue
        if group_sums.tokens != loader_sums.tokens or abs(group_sums.nll - loader_sums.nll) > 1e-9 * loader_sums.nll:
            message = (
                f"A group and a dataloader are both named {name!r} but contain different tokens, so their metric "
                "keys would collide. Name the dataloaders with a dict, or rename the group."
            )
            return [Diagnostic(code="names", message=message, invalidates="group_by")]
    return []


def diagnose_num_classes_mismatch(totals: Totals) -> list[Diagnostic]:
    """Return diagnostics if the sums mix different numbers of classes, such as a language model's and a tagger's."""
    sizes = sorted({num_classes for _, num_classes in totals.num_classes})
    if len(sizes) < 2:
        return []
    message = (
        f"The batches have losses over {sizes[0]:,} and over {sizes[-1]:,} classes, which cannot be pooled. Metrics "
        "are reported only for dataloaders with a constant number of classes, under keys such as `ppl/name`."
    )
    diagnostics = [Diagnostic(code=POOLED_KEYS, message=message, invalidates=POOLED_KEYS)]
    if len({loader for loader, _ in totals.num_classes}) < len(totals.num_classes):
        diagnostics.append(make_option_diagnostic(LOADER_KEYS))
    return diagnostics


def _select_reported_rows(totals: Totals, options: Options) -> dict[str, Sums]:
    kinds = set()
    if not totals.is_invalid(LOADER_KEYS):
        kinds.add("loader")
    if not totals.is_invalid("group_by") and not diagnose_name_collision(totals):
        kinds.add("group")
    if options.by_position and not totals.is_invalid("by_position"):
        kinds.add("position")

    rows = {ALL: totals.overall}
    if totals.is_invalid(POOLED_KEYS):
        rows = {}
        kinds &= {"loader"}
    for key, row in resolve_unnamed_keys(totals.sums).items():
        if row.tokens and key.partition("/")[0] in kinds:
            rows[key] = row
    return rows


def _compute_metric_columns(table: Sums, totals: Totals, options: Options) -> dict[str, Tensor]:
    valid_options = [option for option in options.enabled_options if not totals.is_invalid(option)]
    columns = {
        "ppl": table.compute_perplexity(),
        "ce": table.compute_cross_entropy(options.unit),
        "tokens": table.tokens,
    }
    if "token_bytes" in valid_options:
        columns["bpb"] = table.compute_bits_per_byte()
    if "interval" in valid_options and options.interval:
        columns["ppl_low"], columns["ppl_high"] = table.compute_confidence_interval(options.interval)
    if "accuracy" in valid_options:
        columns["accuracy"] = table.correct / table.tokens
    if "entropy" in valid_options:
        columns["entropy"] = convert_unit(table.entropy / table.tokens, options.unit)
    return columns


def resolve_unnamed_keys(sums: Mapping[str, Sums]) -> Mapping[str, Sums]:
    """Merge each "unnamed/<hash>" row into the row whose key has that hash.

    Version 2 of the callback state stored such rows for keys that only another rank knew.
    """
    if not any(key.startswith("unnamed/") for key in sums):
        return sums
    resolved = {}
    for key, row in sums.items():
        digest = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=7).digest()
        key_hash = (1 << 62) + int.from_bytes(digest, "little")
        signed_hash = key_hash if key.startswith("group/") else -key_hash
        resolved[key] = row.merge(sums.get(f"unnamed/{signed_hash}", Sums()))
    return resolved
