"""A run's history as JSON lines and as TensorBoard events."""

import io
import json
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from proxygen.store import files

METRICS = "metrics.jsonl"


def to_lines(history: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in history).encode()


def write_metrics(folder: Path, history: list[dict[str, Any]], since_step: int) -> None:
    files.write_atomically(folder / METRICS, to_lines(history))

    # One event file for each stretch, so that a stretch that is redone replaces its own.
    events = io.BytesIO()
    writer = RecordWriter(events)
    for row in history:
        if row["step"] > since_step:
            values = [Summary.Value(tag=key, simple_value=row[key]) for key in row if key != "step"]
            event = Event(wall_time=time.time(), step=row["step"], summary=Summary(value=values))
            writer.write(event.SerializeToString())
    (folder / "tensorboard").mkdir(exist_ok=True)
    name = f"events.out.tfevents.{since_step:09d}"
    files.write_atomically(folder / "tensorboard" / name, events.getvalue())
