"""Generates and validates the soak test's records.

Each partition's records have sequence numbers from 0. The partition and the sequence number
determine the key and the value, so one counter per partition is enough to verify every record.
"""

import threading
import zlib
from collections import Counter
from collections.abc import Callable

from confluent_kafka import Message, Producer

from processes import CheckError, require

# A topic name and a partition index.
PartitionId = tuple[str, int]

PARTITION_COUNT = 2
TIME_RETENTION_CONFIG = "retention.ms=35000 segment.ms=4000"
# Retention is long enough that a healthy consumer reads every record before it is deleted. At the
# workload's produce rate, topic `sized` retains records for about as long as topic `timed`.
TOPIC_CONFIGS = {
    "sized": "retention.bytes=4194304 segment.bytes=1048576",
    "timed": TIME_RETENTION_CONFIG,
    "transacted": TIME_RETENTION_CONFIG,
    "visits": TIME_RETENTION_CONFIG,
    "compacted": "cleanup.policy=compact segment.ms=4000 min.compaction.lag.ms=15000"
    " min.cleanable.dirty.ratio=0.05 delete.retention.ms=10000",
}
ABORTED_SEQUENCE = -1


def generate_record(partition_id: PartitionId, sequence: int) -> tuple[bytes, bytes | None]:
    topic, partition = partition_id
    record_hash = zlib.crc32(f"{partition_id}{sequence}".encode())
    value = b"%08x" % record_hash * (64 if topic == "sized" else 1 + record_hash % 24)
    if topic != "compacted":
        return b"%d" % sequence, value
    # "once" keys are written once and must survive every compaction. "brief" keys are written once
    # and later deleted by a tombstone. "busy" keys are repeatedly overwritten or deleted.
    if sequence < 100:
        return b"%d-once-%d" % (partition, sequence), value
    if sequence % 8 == 0:
        return b"%d-brief-%d" % (partition, sequence), value
    if sequence % 8 == 1:
        return b"%d-brief-%d" % (partition, sequence - 801), None
    return b"%d-busy-%d" % (partition, record_hash % 499), value if record_hash % 10 else None


def produce_record(
    producer: Producer,
    partition_id: PartitionId,
    sequence: int,
    on_delivery: Callable[[object, Message], None],
) -> None:
    topic, partition = partition_id
    key, value = generate_record(partition_id, sequence)
    headers: dict[str, str | bytes | None] = {"number": str(sequence)}
    producer.produce(topic, value, key, partition, on_delivery=on_delivery, headers=headers)


def validate_record(message: Message) -> tuple[PartitionId, int]:
    """Checks the key and value of `message`, and returns its partition and sequence number."""
    require(not message.error(), f"a consumer received the error {message.error()}")
    match message.topic(), message.partition(), message.headers():
        case str(topic), int(partition), [("number", bytes(header_value))]:
            partition_id = (topic, partition)
            sequence = int(header_value)
            require(sequence != ABORTED_SEQUENCE, f"{partition_id} returned an aborted record")
            is_valid = (message.key(), message.value()) == generate_record(partition_id, sequence)
            require(is_valid, f"record {sequence} of {partition_id} has the wrong key or value")
            return partition_id, sequence
    raise CheckError(f"a record of {message.topic()} has no 'number' header")


def apply_record(
    latest_sequences: dict[bytes, int], partition_id: PartitionId, sequence: int
) -> None:
    """Sets `latest_sequences[key]` to `sequence`, or removes the key for a tombstone record."""
    key, value = generate_record(partition_id, sequence)
    if value is None:
        latest_sequences.pop(key, None)
    else:
        latest_sequences[key] = sequence


class SequenceTracker:
    """Counts each partition's records, and requires their sequence numbers to have no gaps."""

    def __init__(self, name: str, allow_duplicates: bool = False) -> None:
        self.name = name
        self.allow_duplicates = allow_duplicates
        self.record_counts: Counter[PartitionId] = Counter()
        self.lock = threading.Lock()

    def record_sequence(self, partition_id: PartitionId, sequence: int) -> None:
        with self.lock:
            expected = self.record_counts[partition_id]
            is_in_order = sequence == expected or (self.allow_duplicates and sequence < expected)
            require(
                is_in_order,
                f"{self.name}: received record {sequence} of {partition_id}, expected {expected}",
            )
            self.record_counts[partition_id] = max(expected, sequence + 1)
