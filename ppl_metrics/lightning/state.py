"""The callback's training state and its checkpoint format."""

from dataclasses import dataclass, field
from typing import Any

from ppl_metrics.aggregation.serialization import METER_STATE_VERSION, translate_load_errors
from ppl_metrics.aggregation.state_encoding import MAX_ENTRIES, check_container
from ppl_metrics.aggregation.totals import WorstSequence
from ppl_metrics.meter import PerplexityMeter

VERSION = 4

_METER_SCOPES = {"train": "epoch", "step": "recent", "run": "run"}  # callback state key -> meter state key


@dataclass
class TrainingState:
    """The state that persists across calls to `fit`."""

    meter: PerplexityMeter
    epoch: int | None = None  # not stored in version 1
    epoch_batches: int = 0  # batches started in this epoch
    epoch_due_at: int | None = None  # the logger step of the epoch's latest batch, until the epoch is logged
    latest_metrics: dict[str, float] = field(default_factory=dict)  # restored to `callback_metrics` on resume
    has_unsynced_steps: bool = False  # not saved in checkpoints

    def serialize(self, with_ids: bool) -> dict[str, Any]:
        # Ranks train in lockstep, so if this rank has no unsynced steps, no other rank has finished a batch either.
        meter_state = self.meter.export_state(with_ids=with_ids, wait_for_ranks=self.has_unsynced_steps)
        return {
            "version": VERSION,
            "complete": meter_state["complete"],
            "totals": {name: meter_state["totals"][scope] for name, scope in _METER_SCOPES.items()},
            "worst": meter_state["worst"],
            "metrics": meter_state["metrics"],
            "baseline": meter_state["baseline"],
            "counting": meter_state["counting"],
            "epoch": self.epoch,
            "epoch_batches": self.epoch_batches,
            "epoch_due_at": self.epoch_due_at,
            "epoch_extras": meter_state["options"],
            "latest": dict(self.latest_metrics),
        }


def load_training_state(state: Any, meter: PerplexityMeter) -> TrainingState:
    """Deserialize `state`, and load its totals into the newly created `meter`."""
    with translate_load_errors(state, VERSION):
        for name in _METER_SCOPES:
            check_container("a table of totals", state["totals"][name], dict)
        if state["version"] == 1:
            state = _migrate_from_version_1(state)
        if state["version"] < 3:
            state = _migrate_from_version_2(state)
        latest = check_container("`latest`", state["latest"], dict, limit=10 * MAX_ENTRIES)
        training = TrainingState(
            meter=meter,
            epoch=None if state["epoch"] is None else int(state["epoch"]),
            epoch_batches=int(state["epoch_batches"]),
            epoch_due_at=None if state["epoch_due_at"] is None else int(state["epoch_due_at"]),
            latest_metrics={key: float(value) for key, value in latest.items() if isinstance(key, str)},
        )
        meter_state = {
            "version": METER_STATE_VERSION,
            "complete": state["complete"],
            "options": state["epoch_extras"],
            "counting": state["counting"],
            "baseline": state["baseline"],
            "batches": 0,
            "totals": {scope: state["totals"][name] for name, scope in _METER_SCOPES.items()},
            "worst": state["worst"],
            "metrics": state["metrics"] if state["version"] >= 4 else {},
        }
    meter.import_state(meter_state)
    return training


def _migrate_from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    renamed = {"note/mixed_loaders": "lost/loaders", "note/faults": "note/unread_batches"}
    tables = {}
    for scope in _METER_SCOPES:
        tables[scope] = {renamed.get(key, key): row for key, row in state["totals"][scope].items()}
    if tables["step"]:  # version 1 had no breakdowns in the logging window
        tables["step"] |= {"lost/loaders": [1.0], "lost/group_by": [1.0]}
    return {**state, "totals": tables, "worst": [], "epoch": None}


def _migrate_from_version_2(state: dict[str, Any]) -> dict[str, Any]:
    """Use the epoch's mean NLL as the `baseline` of the worst sequences, which version 2 did not store."""
    nll, tokens = state["totals"]["train"].get("all/", [0, 0])[:2]
    worst = [
        {name: record[name] for name in WorstSequence._fields if name in record} | {"baseline": nll / max(tokens, 1)}
        for record in check_container("`worst`", state["worst"], list)
    ]
    return {**state, "worst": worst, "baseline": None, "counting": {}}
