"""The package's exception and warning types, and the diagnostics that record errors and warnings until reported."""

from typing import NamedTuple

# Values of `Diagnostic.invalidates`, besides the name of an option.
BATCH = "batch"
LOADER_KEYS = "loaders"  # the per-dataloader keys
POOLED_KEYS = "pooled"  # all keys except the per-dataloader keys

NON_FINITE = "non-finite"  # a `Diagnostic.code`, whose `message` is the value, such as "nan"
NO_LOSS = "Expected a loss, but the step made no loss call and returned no loss."


class UnsupportedStepError(ValueError):
    """Raised when exact metrics cannot be computed from a step. The message gives the cause and the fix."""


class PerplexityWarning(UserWarning):
    """The category of every warning that ppl_metrics emits."""


class BatchId(NamedTuple):
    """Identifies a batch in messages to the user."""

    step: int = -1
    batch_idx: int = -1
    rank: int = -1


class Diagnostic(NamedTuple):
    """An error or warning to report to the user. Only the earliest diagnostic with each `code` is kept."""

    code: str
    message: str
    invalidates: str | None = None  # BATCH, LOADER_KEYS, POOLED_KEYS, the name of an option, or None
    batch_id: BatchId = BatchId()

    @property
    def is_error(self) -> bool:
        """Whether a requested metric is missing or incomplete."""
        return self.invalidates not in (None, LOADER_KEYS, POOLED_KEYS)

    def to_error(self, owner: str, key: str = "ppl", step_name: str = "the step") -> UnsupportedStepError:
        """Create the exception that the class named `owner` raises for the metric `key`."""
        if self.invalidates is None or self.invalidates == BATCH:
            consequence = f"{owner} cannot compute `{key}`, because {step_name} is unsupported."
        else:
            consequence = f"{owner} cannot apply {format_option_name(self.invalidates)} to `{key}` in {step_name}."
        return UnsupportedStepError(f"{consequence} {self.message}")

    def format_warning(self, key: str = "ppl", step_name: str = "the step", is_stage_dropped: bool = False) -> str:
        """Prefix `message` with its consequence for `key`. Pass `is_stage_dropped` if no batch was accepted."""
        step, batch_idx, rank = self.batch_id
        if self.code == NON_FINITE:
            return f"`{key}` is {self.message}, for the first time, at step {step} (batch {batch_idx}, rank {rank})."
        if self.invalidates == BATCH and is_stage_dropped:
            consequence = f"`{key}` will not be logged, because {step_name} is unsupported."
        elif self.invalidates == BATCH:
            batch = f"batch {batch_idx} (step {step}, rank {rank})"
            consequence = f"`{key}` excludes {batch} and any similar batch, for which {step_name} is unsupported."
        elif self.invalidates == POOLED_KEYS:
            consequence = f"`{key}` will be omitted, because the batches of {step_name} cannot be pooled."
        elif self.invalidates == LOADER_KEYS:
            consequence = f"The per-dataloader keys of `{key}` will be omitted for {step_name}."
        elif self.invalidates is None:
            consequence = f"The metrics of {step_name}, such as `{key}`, may be inaccurate or incomplete."
        else:
            option = format_option_name(self.invalidates)
            consequence = f"The results that {option} adds to `{key}` will be omitted for {step_name}."
        return f"{consequence} {self.message}"


class ReportOnceFilter:
    """Suppresses duplicate messages."""

    def __init__(self) -> None:
        self._reported: set[tuple[str, ...]] = set()

    def mark_if_new(self, *key: str) -> bool:
        """Mark `key` as reported, and return whether this is its first occurrence."""
        is_new = key not in self._reported
        self._reported.add(key)
        return is_new


def format_option_name(option: str) -> str:
    """Quote `option` for a message. The callback and the trainer set `keep_sequences` through `sequences_dir`."""
    return "`sequences_dir` or `keep_sequences`" if option == "keep_sequences" else f"`{option}`"


def make_option_diagnostic(option: str, message: str = "") -> Diagnostic:
    """Mark the sums of `option` as incomplete. An empty `message` means nothing to fix, and is not reported."""
    return Diagnostic(code=option, message=message, invalidates=option)


def make_batch_diagnostic(error: Exception, batch_id: BatchId) -> Diagnostic:
    """Record a rejected batch. Only the text is kept, because the traceback references the step's activations."""
    message = str(error)
    if not isinstance(error, UnsupportedStepError):
        message = f"Processing the batch raised an exception ({type(error).__name__}: {error})."
    return Diagnostic(code="unread", message=message, invalidates=BATCH, batch_id=batch_id)
