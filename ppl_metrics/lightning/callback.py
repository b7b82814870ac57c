"""`PerplexityCallback`: its arguments and its Lightning hooks."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast, override

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from ppl_metrics.aggregation.sequence_file import parse_sequences_dir
from ppl_metrics.aggregation.totals import WorstSequence
from ppl_metrics.lightning.config import DEFAULT_KEY_FORMAT, STEP_NAMES, CallbackConfig
from ppl_metrics.lightning.coordinator import RunCoordinator
from ppl_metrics.lightning.state import TrainingState, load_training_state
from ppl_metrics.meter import PerplexityMeter, select_meter_options
from ppl_metrics.utilities import checks, torch_internals
from ppl_metrics.utilities.checks import Stage, Unit
from ppl_metrics.utilities.config import LabelSource

if TYPE_CHECKING or not importlib.util.find_spec("lightning") or not importlib.util.find_spec("lightning.pytorch"):
    _CallbackBase = Callback
else:

    class _CallbackBase(Callback, importlib.import_module("lightning.pytorch").Callback):
        """Inherits from both Lightning packages, whose Trainer and CLI each accept only their own Callback."""


class PerplexityCallback(_CallbackBase):
    """Log exact perplexity for training, validation and testing, with no change to the LightningModule.

    >>> callback = PerplexityCallback(group_by="source", worst=10)
    >>> trainer = Trainer(callbacks=[callback])  # doctest: +SKIP

    Metrics are computed from the first available source: `extract`, a mapping that the step returns, or the step's
    traced loss. `PerplexityMeter` documents the arguments that are not listed here.

    Args:
        metrics: More torchmetrics by name. `{"seq_ppl": Perplexity(average="sequence")}` logs `train_seq_ppl` and
            `val_seq_ppl` every epoch. A metric named "ppl" or "ce" replaces the default.
        stages: Any of "train", "val" and "test". By default, every stage whose step is supported.
        watch: Whether to trace the step's loss. If False, the callback runs no code inside the step, and uses only a
            returned mapping or `extract`.
        shift: Applies only to logits and labels from a returned mapping or `extract`. A traced loss never needs it.
        extract: A function of (outputs, batch) that returns `logits` and `target`, `nll`, or `mean_nll` and `tokens`.
        prefix: A prefix for every logged key.
        key_format: The format of every key. "{stage}/{name}" gives `val/ppl` and `val/ppl/wiki`.
        prog_bar: Whether to show perplexity in the progress bar.
        decode: A function from token IDs to text, such as `tokenizer.decode`, to display the `worst` sequences.
        sequences_dir: The directory to which each validation or test run writes a sequence file for `compare`.
    """

    def __init__(
        self,
        *,
        metrics: Mapping[str, Metric] | MetricCollection | None = None,
        stages: Sequence[Stage] | None = None,
        watch: bool = True,
        ignore_index: int | None = -100,
        shift: bool = False,
        unit: Unit = "nats",
        extract: Callable[[Any, Any], Any] | None = None,
        prefix: str = "",
        key_format: str = DEFAULT_KEY_FORMAT,
        prog_bar: bool = True,
        token_bytes: Sequence[int] | Tensor | None = None,
        group_by: LabelSource | None = None,
        interval: float | None = None,
        by_position: bool = False,
        loss_call: int | None = None,
        accuracy: bool = False,
        entropy: bool = False,
        worst: int = 0,
        sample_id: LabelSource | None = None,
        decode: Callable[[list[int]], str] | None = None,
        sequences_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(stages, str):
            stages = [cast(Stage, stages)]
        self._config = CallbackConfig(
            meter_options=select_meter_options(locals()),
            explicit_stages=None if stages is None else tuple(stages),
            watch=watch,
            extract=extract,
            prefix=prefix,
            key_format=key_format,
            prog_bar=prog_bar,
            decode=decode,
            sequences_dir=parse_sequences_dir(sequences_dir),
        )
        self._training_state = TrainingState(self._config.create_meter("train", is_distributed=False))
        self._evaluation_meters: dict[Stage, PerplexityMeter] = {}  # from each stage's latest run
        # A stack, since a hook may pass this callback to a nested Trainer.
        self._coordinators: list[RunCoordinator] = []

    def worst(self, stage: Stage) -> list[WorstSequence]:
        """Return the worst sequences across ranks of the latest run of `stage`, or of the current training epoch.

        Training sequences are ranked by their mean NLL minus the moving average of the preceding steps.
        """
        checks.check_choice("stage", stage, *STEP_NAMES)
        meter = self._training_state.meter if stage == "train" else self._evaluation_meters.get(stage)
        return [] if meter is None else meter.summary.worst

    @property
    def _coordinator(self) -> RunCoordinator:
        return self._coordinators[-1]

    @override
    def __getstate__(self) -> dict[str, Any]:
        # Lightning binds `log` and `log_dict` to the model.
        attributes = {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}
        return attributes | {"_coordinators": []}

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        torch_internals.configure_torch()
        all_configs = [callback._config for callback in _move_callbacks_to_front(trainer)]
        keys = [config.format_key(name) for config in all_configs for name in set(config.stages)]
        if len(keys) > len(set(keys)):
            raise ValueError("Two PerplexityCallbacks would log the same keys. Change `prefix` or `key_format`.")
        self._coordinators.append(RunCoordinator(trainer, self._config, all_configs, self._training_state))
        if trainer.global_step == 0:
            self._set_training_state(TrainingState(self._create_training_meter()))

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage in ("validate", "test"):
            self._coordinator.sync_if_dataloaders_empty(self._coordinator.evaluation_stage)
        self._end_run(trainer)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end_run(trainer)

    def _end_run(self, trainer: Trainer) -> None:
        if self._coordinators and self._coordinator.trainer is trainer:
            self._coordinators.pop().close()
        if self._coordinators:
            self._training_state = self._coordinator.training

    # Training

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._coordinator.begin_training()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        self._coordinators[-1].begin_training_batch(batch, batch_idx)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        self._coordinators[-1].end_training_batch()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._coordinator.end_epoch()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._coordinator.log_epoch_completed_before_resume()

    # Validation and testing. Lightning passes `dataloader_idx` only if there are several dataloaders.

    @override
    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stage = self._coordinator.evaluation_stage
        self._evaluation_meters[stage] = self._coordinator.get_meter(stage)
        self._coordinator.begin_evaluation(stage)

    @override
    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: object,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        self._coordinators[-1].begin_evaluation_batch(batch, batch_idx, dataloader_idx)

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._coordinator.end_evaluation(self._coordinator.evaluation_stage)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            self._coordinator.monitors.record_logged_keys("val")

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end

    # Checkpoints

    @functools.cached_property  # Lightning reads it at every hook
    @override
    def state_key(self) -> str:
        return self._config.name

    @override
    def state_dict(self) -> dict[str, Any]:
        """Return the training state without a collective, waiting a few seconds at most for ranks that do not save."""
        return self._training_state.serialize(with_ids=self._config.decode is not None)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Reset the training state. Lightning calls `load_state_dict` next only if the checkpoint has such state."""
        self._set_training_state(TrainingState(self._create_training_meter()))

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._set_training_state(load_training_state(state_dict, self._create_training_meter()))

    def _create_training_meter(self) -> PerplexityMeter:
        is_distributed = bool(self._coordinators) and self._coordinator.trainer.world_size > 1
        return self._config.create_meter("train", is_distributed)

    def _set_training_state(self, training: TrainingState) -> None:
        """Replace the training state, except in `validate` and `test`, which also load checkpoints."""
        if not self._coordinators:
            self._training_state = training
        elif self._coordinator.is_fit:
            self._training_state = self._coordinator.training = training


def _move_callbacks_to_front(trainer: Any) -> list[PerplexityCallback]:
    """Run the PerplexityCallbacks first, so that other callbacks see up-to-date metrics and state."""
    first = [callback for callback in trainer.callbacks if isinstance(callback, PerplexityCallback)]
    trainer.callbacks = first + [callback for callback in trainer.callbacks if callback not in first]
    return first
