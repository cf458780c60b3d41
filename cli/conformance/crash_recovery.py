"""Repeatedly kills the broker while confluent-kafka produces idempotently or commits offsets."""

import multiprocessing
import random
import subprocess
import time
from collections import defaultdict
from ctypes import c_int64
from pathlib import Path
from typing import Any

import confluent_kafka

from processes import (
    TIMEOUT_S,
    URINGLOG,
    allocate_port,
    require,
    run_cli_json,
    run_command,
    run_uringlog,
    wait_until,
)

KILL_COUNT = 100
PARTITION_COUNT = 8
TOPIC = "kills"


def build_fast_retry_settings(address: str) -> dict[str, Any]:
    backoff_keys = ["reconnect.backoff.ms", "reconnect.backoff.max.ms", "retry.backoff.ms"]
    backoff_keys += ["retry.backoff.max.ms", "topic.metadata.refresh.fast.interval.ms"]
    return {"bootstrap.servers": address, "log_level": 0, **dict.fromkeys(backoff_keys, 10)}


class TrackingProducer:
    """Produces records with sequential keys, and stores each key's partition and offset on ack."""

    def __init__(self, address: str) -> None:
        self.producer = confluent_kafka.Producer(
            build_fast_retry_settings(address)
            | {"enable.idempotence": True, "linger.ms": 0, "batch.num.messages": 20}
        )
        self.sent_count = 0
        self.acknowledged: dict[int, tuple[int | None, int | None]] = {}

    def handle_delivery(self, error: object, message: confluent_kafka.Message) -> None:
        require(error is None, f"delivery to topic '{TOPIC}' failed: {error}")
        self.acknowledged[int(message.key() or b"")] = message.partition(), message.offset()

    def produce_until(self, target_count: int) -> None:
        """Produces until `target_count` records are acknowledged. Does not flush the producer."""
        deadline = time.monotonic() + TIMEOUT_S
        while len(self.acknowledged) < target_count:
            require(
                time.monotonic() < deadline,
                f"{len(self.acknowledged)} of {target_count} records acknowledged in {TIMEOUT_S} s",
            )
            while self.sent_count < len(self.acknowledged) + 1000:
                key = str(self.sent_count).encode()
                self.producer.produce(TOPIC, key * 50, key, on_delivery=self.handle_delivery)
                self.sent_count += 1
            self.producer.poll(0.001)


def check_records_survive_kills(data_directory: Path) -> None:
    port = allocate_port()
    rng = random.Random(1)
    address = f"127.0.0.1:{port}"
    flags = [f"--set=num.partitions={PARTITION_COUNT}", "--set=log.segment.bytes=1MiB"]
    client = TrackingProducer(address)
    for _ in range(KILL_COUNT):
        backend_flag = f"--set=io.backend={rng.choice(['io_uring', 'plain'])}"
        with run_uringlog(data_directory, port, backend_flag, *flags, kill_on_exit=True):
            client.produce_until(len(client.acknowledged) + rng.randrange(1, 3000))
    with run_uringlog(data_directory, port, *flags):
        require(
            client.producer.flush(TIMEOUT_S) == 0,
            f"records were not delivered within {TIMEOUT_S} s of the last restart",
        )
        output = run_command(
            ["kcat", "-b", address, "-t", TOPIC, "-C", "-e", "-q", "-f", "%k %p %o\n"]
        ).stdout
    keys_by_partition: dict[int, list[int]] = defaultdict(list)
    for line in output.splitlines():
        key, partition, offset = map(int, line.split())
        require(
            client.acknowledged[key] == (partition, offset),
            f"record {key} is at (partition, offset) {(partition, offset)},"
            f" but was acknowledged at {client.acknowledged[key]}",
        )
        keys_by_partition[partition].append(key)
    require(
        all(keys == sorted(keys) for keys in keys_by_partition.values()),
        f"a partition of topic '{TOPIC}' has records out of produce order",
    )
    stored_keys = sorted(key for keys in keys_by_partition.values() for key in keys)
    require(
        stored_keys == list(range(client.sent_count)),
        f"records are lost or duplicated: {len(stored_keys)} stored, {client.sent_count} sent",
    )
    run_command([URINGLOG, "verify", str(data_directory)])


def run_commit_loop(
    address: str, group_id: str, sent_offset: c_int64, acknowledged_offset: c_int64
) -> None:
    """Commits increasing offsets, with 20 commits in flight, until this process is killed.

    The function runs in a subprocess, because closing a consumer blocks if the broker is killed.
    """

    def handle_commit(error: object, offsets: list[confluent_kafka.TopicPartition]) -> None:
        if error is None and offsets[0].error is None:
            acknowledged_offset.value = max(acknowledged_offset.value, offsets[0].offset)

    settings = {"group.id": group_id, "enable.auto.commit": False, "on_commit": handle_commit}
    consumer = confluent_kafka.Consumer(build_fast_retry_settings(address) | settings)
    while True:
        while sent_offset.value < acknowledged_offset.value + 20:
            sent_offset.value += 1
            consumer.commit(offsets=[confluent_kafka.TopicPartition(TOPIC, 0, sent_offset.value)])
        consumer.poll(0.001)


def kill_broker_during_commits(
    broker: subprocess.Popen[str], address: str, group_id: str, target_offset: int
) -> range:
    """Kills `broker` once the commit of `target_offset` is acknowledged.

    Returns the valid committed offsets after recovery: from the last acknowledged to the last sent.
    """
    context = multiprocessing.get_context("spawn")
    sent_offset = context.RawValue(c_int64)
    acknowledged_offset = context.RawValue(c_int64)
    client = context.Process(
        target=run_commit_loop, args=(address, group_id, sent_offset, acknowledged_offset)
    )
    client.start()
    try:
        wait_until(
            lambda: acknowledged_offset.value >= target_offset,
            f"the commit of offset {target_offset} by {group_id} was not acknowledged",
        )
        broker.kill()
    finally:
        client.kill()
        client.join()
    return range(acknowledged_offset.value, sent_offset.value + 1)


def check_commits_survive_kills(data_directory: Path) -> None:
    """Checks that committed offsets persist across SIGKILL, with a new client to avoid retries."""
    port = allocate_port()
    rng = random.Random(2)
    valid_offsets = dict[str, range]()
    address = f"127.0.0.1:{port}"
    flags = ["--set=offsets.topic.num.partitions=2", "--set=log.retention.check.interval.ms=10"]
    with run_uringlog(data_directory, port, *flags):
        run_cli_json(address, f"topics create --topic {TOPIC}")
        run_cli_json(address, f"groups reset-offsets --group first --topic {TOPIC} --to-earliest")
        # Segments of 4096 bytes roll and compact frequently, so some kills interrupt a compaction.
        run_cli_json(
            address,
            "configs alter --topic __consumer_offsets --add-config internal.segment.bytes=4096",
        )
    for round_index in range(KILL_COUNT // 2 + 1):
        backend_flag = f"--set=io.backend={rng.choice(['io_uring', 'plain'])}"
        with run_uringlog(data_directory, port, backend_flag, *flags, kill_on_exit=True) as broker:
            recovered_offsets = {
                row["group"]: row["current_offset"]
                for row in run_cli_json(address, "groups describe --all-groups")
            }
            require(
                all(
                    recovered_offsets.get(group_id) in offsets
                    for group_id, offsets in valid_offsets.items()
                ),
                f"the recovered offsets {recovered_offsets} are not all within {valid_offsets}",
            )
            group_id = f"group-{round_index}"
            valid_offsets[group_id] = kill_broker_during_commits(
                broker, address, group_id, rng.randrange(1, 500)
            )
    run_command([URINGLOG, "verify", str(data_directory)])
