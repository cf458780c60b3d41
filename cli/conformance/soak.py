"""Runs one broker under a long-running mixed workload. Invoked by scripts/soak.

The run is split into five equal phases. Phase 1 is the warm-up and phase 2 is the baseline.
Resource usage is stable if no later phase's median exceeds the baseline by more than its tolerance.
"""

import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from confluent_kafka import OFFSET_BEGINNING, Consumer, Message, TopicPartition

from certificates import generate_pem_files
from processes import TIMEOUT_S, CheckError, require, wait_until
from secure_broker import ANONYMOUS, SecureBroker, run_secure_broker
from soak_clients import GROUP_TOPICS, SoakWorkload
from soak_records import (
    PARTITION_COUNT,
    TOPIC_CONFIGS,
    PartitionId,
    SequenceTracker,
    apply_record,
    validate_record,
)

Metrics = dict[str, float]


class Tolerance(NamedTuple):
    """The allowed growth of a metric: `relative` times its baseline, plus `absolute`."""

    relative: float
    absolute: int


class CleanupReport(NamedTuple):
    oldest_record_ages: Metrics
    # The latest sequence number of each live key in the compacted topic.
    latest_sequences: dict[bytes, int]


BROKER_SETTINGS = {
    "super.users": "User:admin;User:ANONYMOUS",
    "log.retention.check.interval.ms": "1000",
    "group.consumer.session.timeout.ms": "6000",
    "group.consumer.heartbeat.interval.ms": "500",
}
# The broker caches the descriptors of recently read segments, so "segment fds" varies with consumer
# lag. The descriptor of a deleted segment counts under "other fds".
TOLERANCES = {
    "RSS MiB": Tolerance(0.05, 2),
    "segment fds": Tolerance(0.25, 8),
    "other fds": Tolerance(0, 4),
    "metric lines": Tolerance(0.05, 0),
}
# The maximum age of a record that is eligible for deletion by retention or compaction.
MAX_RECORD_AGE_S = 80
SAMPLES_PER_PHASE = 360


def configure_broker(broker: SecureBroker) -> None:
    for topic, settings in (TOPIC_CONFIGS | {"idle": ""}).items():
        flags = "".join(f" --config {setting}" for setting in settings.split())
        broker.run_cli(f"topics create --topic {topic} --partitions {PARTITION_COUNT}{flags}")
    resource_flags = "--topic * --group * --transactional-id soak"
    broker.run_kafka_tool(
        "AclCommand", f"--add --allow-principal User:alice --operation All {resource_flags}"
    )
    # `quotas` exceeds the workload's rates, but makes the broker track quota state per client id.
    quotas = "producer_byte_rate=100000000,consumer_byte_rate=100000000"
    broker.run_kafka_tool(
        "ConfigCommand", f"--entity-type clients --entity-default --alter --add-config {quotas}"
    )


def sample_resource_usage(broker: SecureBroker) -> Metrics:
    broker.http_get("/readyz")
    resident_pages = int(Path(f"/proc/{broker.pid}/statm").read_text().split()[1])
    open_files = []
    for descriptor in Path(f"/proc/{broker.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            open_files.append(descriptor.readlink())
    segment_fd_count = sum(
        file.stem.isdecimal() and file.suffix in (".log", ".index") for file in open_files
    )
    return {
        "RSS MiB": resident_pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
        "segment fds": segment_fd_count,
        "other fds": len(open_files) - segment_fd_count,
        "metric lines": broker.http_get("/metrics").count("\n"),
    }


def read_partition(broker: SecureBroker, topic: str, partition: int) -> Iterator[Message]:
    settings = {
        "group.id": "unused",
        "enable.auto.commit": "false",
        "auto.offset.reset": "earliest",
    }
    topic_partition = TopicPartition(topic, partition, OFFSET_BEGINNING)
    with closing(Consumer(broker.build_librdkafka_settings(ANONYMOUS) | settings)) as consumer:
        _, end_offset = consumer.get_watermark_offsets(topic_partition, TIMEOUT_S)
        consumer.assign([topic_partition])
        while (message := consumer.poll(TIMEOUT_S)) is not None:
            validate_record(message)
            yield message
            if (message.offset() or 0) + 1 >= end_offset:
                return
    raise CheckError(f"timed out reading {topic}-{partition} up to end offset {end_offset}")


def verify_log_cleanup(broker: SecureBroker) -> CleanupReport:
    """Requires retention and compaction to have removed records within MAX_RECORD_AGE_S."""
    now = oldest_retained_time = oldest_obsolete_time = time.time()
    latest_sequences: dict[bytes, int] = {}
    for partition in range(PARTITION_COUNT):
        for topic in TOPIC_CONFIGS.keys() - {"compacted"}:
            first_message = next(read_partition(broker, topic, partition))
            oldest_retained_time = min(oldest_retained_time, first_message.timestamp()[1] / 1000)
        # A record becomes obsolete at the timestamp of the next record with the same key.
        # A tombstone is obsolete from its own timestamp.
        seen_keys = set()
        for message in read_partition(broker, "compacted", partition):
            apply_record(latest_sequences, *validate_record(message))
            if message.key() in seen_keys or message.value() is None:
                oldest_obsolete_time = min(oldest_obsolete_time, message.timestamp()[1] / 1000)
            seen_keys.add(message.key())
    retained_age_s = now - oldest_retained_time
    obsolete_age_s = now - oldest_obsolete_time
    require(
        retained_age_s < MAX_RECORD_AGE_S,
        f"retention kept a record for {retained_age_s:.0f} s; the limit is {MAX_RECORD_AGE_S} s",
    )
    require(
        obsolete_age_s < MAX_RECORD_AGE_S,
        f"compaction kept an obsolete record for {obsolete_age_s:.0f} s;"
        f" the limit is {MAX_RECORD_AGE_S} s",
    )
    return CleanupReport(
        {"retained age s": retained_age_s, "obsolete age s": obsolete_age_s}, latest_sequences
    )


def measure_phase(broker: SecureBroker, workload: SoakWorkload, duration_s: float) -> Metrics:
    deadline = time.monotonic() + duration_s
    samples = []
    while (remaining_s := deadline - time.monotonic()) > 0:
        require(not workload.failures, "\n".join(workload.failures))
        samples.append(sample_resource_usage(broker))
        time.sleep(min(remaining_s, max(0.5, duration_s / SAMPLES_PER_PHASE)))
    metrics = {name: statistics.median(sample[name] for sample in samples) for name in TOLERANCES}
    with workload.acknowledged.lock:
        metrics["total records"] = workload.acknowledged.record_counts.total()
    return metrics | verify_log_cleanup(broker).oldest_record_ages


def drain_workload(broker: SecureBroker, workload: SoakWorkload) -> None:
    def wait_for_consumer(
        tracker: SequenceTracker, expected_counts: dict[PartitionId, int]
    ) -> None:
        message = f"{tracker.name} did not reach the acknowledged record counts {expected_counts}"
        wait_until(
            lambda: workload.failures or dict(tracker.record_counts) == expected_counts, message
        )

    workload.stop_producing.set()
    wait_until(
        lambda: not any(thread.is_alive() for thread in workload.load_threads),
        "a load thread did not stop",
    )
    acknowledged_counts = dict(workload.acknowledged.record_counts)
    require(
        len(acknowledged_counts) == len(TOPIC_CONFIGS) * PARTITION_COUNT,
        f"only these partitions have acknowledged records: {acknowledged_counts}",
    )
    group_counts = {
        (topic, partition): count
        for (topic, partition), count in acknowledged_counts.items()
        if topic in GROUP_TOPICS
    }
    wait_for_consumer(workload.tail_tracker, acknowledged_counts)
    for group_tracker in workload.group_trackers.values():
        wait_for_consumer(group_tracker, group_counts)
    require(not workload.failures, "\n".join(workload.failures))
    require(
        verify_log_cleanup(broker).latest_sequences == workload.latest_sequences,
        "topic 'compacted' does not have the latest acknowledged value of each key",
    )


def require_stable_usage(phases: list[Metrics]) -> None:
    exceeded_metrics = []
    for name, (relative, absolute) in TOLERANCES.items():
        limit = phases[1][name] * (1 + relative) + absolute
        maximum = max(metrics[name] for metrics in phases[2:])
        formula = f"median of phase 2 + {relative:.0%} + {absolute}"
        print(f"{name}: maximum {maximum:.1f} in phases 3 to 5, limit {limit:.1f} ({formula})")
        exceeded_metrics += [name] * (maximum > limit)
    require(
        not exceeded_metrics,
        f"these metrics exceeded their limits after the warm-up: {', '.join(exceeded_metrics)}",
    )


def run_soak_test(directory: Path, duration_s: float) -> None:
    generate_pem_files(directory)
    phases: list[Metrics] = []
    with run_secure_broker(
        directory, {name: name for name in ["PLAINTEXT", "SASL_SSL"]}, BROKER_SETTINGS
    ) as broker:
        configure_broker(broker)
        start_times = os.times()
        workload = SoakWorkload(broker)
        try:
            for phase_number in range(1, 6):
                phases.append(measure_phase(broker, workload, duration_s / 5))
                if phase_number == 1:
                    print("phase", *(f"{name:>14}" for name in phases[0]))
                print(
                    f"{phase_number:5}",
                    *(f"{value:14,.1f}" for value in phases[-1].values()),
                    flush=True,
                )
            drain_workload(broker, workload)
        finally:
            workload.stop()
        require(not workload.failures, "\n".join(workload.failures))
        end_times = os.times()
    for event, count in sorted(workload.event_counts.items()):
        print(f"{count:9,} {event}")
    cpu_utilization = (sum(end_times[:4]) - sum(start_times[:4])) / (
        end_times.elapsed - start_times.elapsed
    )
    print(f"The clients used {cpu_utilization:.0%} of a core.")
    require_stable_usage(phases)


def main() -> int:
    minutes = " ".join(sys.argv[1:]) or "30"
    if not minutes.isdecimal() or int(minutes) < 2:
        sys.exit(
            f"error: MINUTES is {minutes!r}, expected an integer of at least 2:"
            " a shorter run cannot show that old records are deleted"
        )
    # SIGTERM raises KeyboardInterrupt, so that the broker is stopped and its data is deleted.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as temp_directory:
        try:
            run_soak_test(Path(temp_directory), int(minutes) * 60)
        except CheckError as error:
            print(f"FAILED {error}")
            return 1
    print("ok     no record lost or duplicated, old records deleted, and resource usage stable")
    return 0


if __name__ == "__main__":
    sys.exit(main())
