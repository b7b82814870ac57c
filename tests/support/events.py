"""Readers for the plugin data in TensorBoard event files, and for captured log records."""

import logging

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout


def load_plugin_events(log_dir):
    return EventAccumulator(log_dir).Reload()


def read_layouts(log_dir):
    events = load_plugin_events(log_dir).Tensors("custom_scalars__config__")
    return [Layout.FromString(event.tensor_proto.string_val[0]) for event in events]


def read_tables(log_dir, tag):
    events = load_plugin_events(log_dir).Tensors(f"{tag}/text_summary")
    return [event.tensor_proto.string_val[0].decode() for event in events]


def get_suppressed_exception_types(caplog):
    """Return the types of the exceptions that the package logged, asserting debug level and a traceback."""
    records = [record for record in caplog.records if record.name.startswith("ppl_metrics.") and record.exc_info]
    for record in records:
        assert record.levelno == logging.DEBUG
        assert "Traceback (most recent call last)" in caplog.handler.format(record)
    return {record.exc_info[0] for record in records}
