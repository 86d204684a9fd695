"""Encodes and decodes TensorBoard event files."""

import io
import struct
import time
from collections.abc import Iterable, Mapping

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from trainyard.runtime.histogram import Histogram

#: The scalars and histograms of one step, by tag. None values are skipped.
SummaryValues = Mapping[str, float | Histogram | None]

_CHECKSUM_BYTES = 4
_RECORD_HEADER = struct.Struct(f"<Q{_CHECKSUM_BYTES}x")  # the record's length, and a checksum of the length


def encode_events(steps: Iterable[tuple[int, SummaryValues]]) -> bytes:
    """Return an event file with one event for each (step, values) pair in `steps`, sorted by step."""
    buffer = io.BytesIO()
    wall_time = time.time()
    writer = RecordWriter(buffer)
    writer.write(Event(wall_time=wall_time, file_version="brain.Event:2").SerializeToString())
    for step, values in sorted(steps, key=lambda entry: entry[0]):
        entries = [_encode_value(tag, value) for tag, value in values.items() if value is not None]
        writer.write(Event(wall_time=wall_time, step=step, summary=Summary(value=entries)).SerializeToString())
    return buffer.getvalue()


def decode_scalars(content: bytes) -> list[tuple[int, dict[str, float]]]:
    """Return a (step, scalars by tag) pair for each event that has scalars in the event file `content`."""
    steps = []
    buffer = io.BytesIO(content)
    while header := buffer.read(_RECORD_HEADER.size):
        (length,) = _RECORD_HEADER.unpack(header)
        event = Event.FromString(buffer.read(length))
        buffer.seek(_CHECKSUM_BYTES, io.SEEK_CUR)
        scalars = {entry.tag: entry.simple_value for entry in event.summary.value if entry.HasField("simple_value")}
        if scalars:
            steps.append((event.step, scalars))
    return steps


def _encode_value(tag: str, value: float | Histogram) -> Summary.Value:
    if not isinstance(value, Histogram):
        return Summary.Value(tag=tag, simple_value=value)
    low, high, counts = value
    upper_edges = [low + (high - low) * (index + 1) / len(counts) for index in range(len(counts))]
    histogram = HistogramProto(min=low, max=high, num=sum(counts), bucket_limit=upper_edges, bucket=counts)
    return Summary.Value(tag=tag, histo=histogram)
