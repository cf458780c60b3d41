"""The soak test's workload, with one client per thread.

The number of producer ids and groups is fixed, because the broker must retain their state for days.
New connections, group members and client ids are created throughout the run.
"""

import itertools
import random
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from confluent_kafka import OFFSET_BEGINNING, Consumer, Message, Producer, TopicPartition

from access_control import can_authenticate
from clients import COMMAND_BUILDERS, add_config_file
from processes import TIMEOUT_S, require
from secure_broker import ALICE, ANONYMOUS, SecureBroker, Settings
from soak_records import (
    ABORTED_SEQUENCE,
    PARTITION_COUNT,
    TOPIC_CONFIGS,
    PartitionId,
    SequenceTracker,
    apply_record,
    produce_record,
    validate_record,
)
from soak_sockets import DisconnectInjector

PARTITION_RECORDS_PER_SECOND = {"sized": 200, "timed": 100, "compacted": 100}
GROUP_TOPICS = ["sized", "timed", "transacted"]
# Each key is both a group id and that group's `group.protocol`.
GROUP_SETTINGS = {
    "classic": {"session.timeout.ms": "6000", "heartbeat.interval.ms": "500"},
    "consumer": {},
}
CREDENTIALS = [ANONYMOUS, ALICE, replace(ALICE, mechanism="SCRAM-SHA-512")]
CREDENTIALS += [ANONYMOUS, replace(ALICE, mechanism="PLAIN")]


class SoakWorkload:
    def __init__(self, broker: SecureBroker) -> None:
        self.broker = broker
        self.id_counter = itertools.count()
        self.acknowledged = SequenceTracker("the producers' acknowledgements")
        self.tail_tracker = SequenceTracker("the tailing consumer")
        self.group_trackers = {
            group_id: SequenceTracker(f"group '{group_id}'", allow_duplicates=True)
            for group_id in GROUP_SETTINGS
        }
        self.latest_sequences: dict[bytes, int] = {}
        self.event_counts: Counter[str] = Counter()
        self.failures: list[str] = []
        self.stop_producing = threading.Event()
        self.stop_consuming = threading.Event()
        self.load_threads = [
            self.start_task_loop(self.stop_producing, task)
            for task in [
                self.run_idempotent_producer,
                self.run_transactional_producer,
                self.run_short_lived_producer,
                self.drop_connections,
                self.attempt_invalid_login,
            ]
            + [partial(self.run_crashing_member, group_id) for group_id in GROUP_SETTINGS]
        ]
        self.consumer_threads = [
            self.start_task_loop(self.stop_consuming, task)
            for task in [self.run_tailing_consumer]
            + [partial(self.run_short_lived_member, group_id) for group_id in GROUP_SETTINGS] * 2
        ]

    def start_task_loop(
        self, stop_event: threading.Event, task: Callable[[], None]
    ) -> threading.Thread:
        def run_loop() -> None:
            try:
                while not stop_event.is_set():
                    task()
            except Exception as error:
                self.failures.append(f"{getattr(task, 'func', task).__name__}: {error!r}")

        thread = threading.Thread(target=run_loop, daemon=True)
        thread.start()
        return thread

    def stop(self) -> None:
        self.stop_producing.set()
        self.stop_consuming.set()
        for thread in self.load_threads + self.consumer_threads:
            thread.join(TIMEOUT_S)

    def build_client_settings(self) -> Settings:
        """Returns settings with a new client id and the next entry of CREDENTIALS, round-robin."""
        client_index = next(self.id_counter)
        settings = {"client.id": f"client-{client_index}", "log_level": "3"}
        return (
            self.broker.build_librdkafka_settings(CREDENTIALS[client_index % len(CREDENTIALS)])
            | settings
        )

    def build_member_settings(self, group_id: str) -> Settings:
        settings = {
            "group.id": group_id,
            "group.protocol": group_id,
            "auto.offset.reset": "earliest",
        }
        return (
            self.build_client_settings()
            | settings
            | GROUP_SETTINGS[group_id]
            | {"fetch.wait.max.ms": "200"}
        )

    def handle_delivery(self, error: object, message: Message, sequence: int) -> None:
        require(not error, f"delivery of record {sequence} failed: {error}")
        topic = message.topic() or ""
        partition_id = topic, message.partition() or 0
        self.acknowledged.record_sequence(partition_id, sequence)
        if topic == "compacted":
            apply_record(self.latest_sequences, partition_id, sequence)

    def run_idempotent_producer(self) -> None:
        producer = Producer(
            self.broker.build_librdkafka_settings(ALICE) | {"enable.idempotence": True}
        )
        sent_counts: Counter[PartitionId] = Counter()
        while not self.stop_producing.wait(0.1):
            for topic, rate in PARTITION_RECORDS_PER_SECOND.items():
                for partition_id in [(topic, index) for index in range(PARTITION_COUNT)] * (
                    rate // 10
                ):
                    produce_record(
                        producer,
                        partition_id,
                        sent_counts[partition_id],
                        partial(self.handle_delivery, sequence=sent_counts[partition_id]),
                    )
                    sent_counts[partition_id] += 1
            producer.poll(0)
        require(
            producer.flush(TIMEOUT_S) == 0,
            f"the idempotent producer's records were not delivered within {TIMEOUT_S} s",
        )

    def run_transactional_producer(self) -> None:
        """Runs 20 transactions, and leaves a 21st open for the next producer epoch to abort."""
        producer = Producer(self.build_client_settings() | {"transactional.id": "soak"})
        producer.init_transactions(TIMEOUT_S)
        partition_ids = [("transacted", index) for index in range(PARTITION_COUNT)]
        for outcome in [*random.choices(["commits", "aborts"], [4, 1], k=20), "left open"]:
            if self.stop_producing.wait(0.2):
                return
            producer.begin_transaction()
            batch = [
                (partition_id, self.acknowledged.record_counts[partition_id] + index)
                for partition_id in partition_ids
                for index in range(5)
            ]
            for partition_id, sequence in batch:
                produce_record(
                    producer,
                    partition_id,
                    sequence if outcome == "commits" else ABORTED_SEQUENCE,
                    lambda *_: None,
                )
            require(
                producer.flush(TIMEOUT_S) == 0,
                f"a transaction's records were not delivered within {TIMEOUT_S} s",
            )
            if outcome == "commits":
                producer.commit_transaction(TIMEOUT_S)
                for partition_id, sequence in batch:
                    self.acknowledged.record_sequence(partition_id, sequence)
            elif outcome == "aborts":
                producer.abort_transaction(TIMEOUT_S)
            self.event_counts[f"transactions: {outcome}"] += 1

    def run_short_lived_producer(self) -> None:
        producer = Producer(self.build_client_settings())
        partition_id = ("visits", random.randrange(PARTITION_COUNT))
        sequence = self.acknowledged.record_counts[partition_id]
        producer.list_topics("visits", TIMEOUT_S)
        produce_record(
            producer, partition_id, sequence, partial(self.handle_delivery, sequence=sequence)
        )
        require(
            producer.flush(TIMEOUT_S) == 0,
            f"record {sequence} of {partition_id} was not delivered within {TIMEOUT_S} s",
        )
        self.event_counts["producers that sent one record and closed"] += 1
        self.stop_producing.wait(0.3)

    def drop_connections(self) -> None:
        injector = DisconnectInjector(self.broker)
        while not self.stop_producing.wait(0.1):
            injector.drop_connection()
            self.event_counts["connections dropped"] += 1

    def attempt_invalid_login(self) -> None:
        invalid_fields = random.choice(
            [{"password": "wrong"}, {"user": f"nobody-{next(self.id_counter)}"}]
        )
        require(
            not can_authenticate(self.broker, replace(ALICE, **invalid_fields)),
            f"authentication succeeded with {invalid_fields}",
        )
        self.event_counts["failed SCRAM logins"] += 1
        self.stop_producing.wait(1)

    def run_tailing_consumer(self) -> None:
        settings = {
            "group.id": "unused",
            "enable.auto.commit": "false",
            "auto.offset.reset": "error",
        }
        consumer = Consumer(self.broker.build_librdkafka_settings(ALICE) | settings)
        partition_ids = itertools.product(TOPIC_CONFIGS, range(PARTITION_COUNT))
        consumer.assign(
            [TopicPartition(*partition_id, OFFSET_BEGINNING) for partition_id in partition_ids]
        )
        while not self.stop_consuming.is_set():
            for message in consumer.consume(1000, 0.2):
                self.tail_tracker.record_sequence(*validate_record(message))
        consumer.close()

    def run_short_lived_member(self, group_id: str) -> None:
        """Consumes GROUP_TOPICS for 4 to 12 s, then leaves the group `group_id`.

        An offset is stored only after `record_sequence`, so a sequence gap is a broker bug.
        """
        consumer = Consumer(
            self.build_member_settings(group_id) | {"enable.auto.offset.store": False}
        )
        consumer.subscribe(GROUP_TOPICS)
        deadline = time.monotonic() + random.uniform(4, 12)
        while time.monotonic() < deadline and not self.stop_consuming.is_set():
            if (message := consumer.poll(0.2)) is not None:
                self.group_trackers[group_id].record_sequence(*validate_record(message))
                consumer.store_offsets(message)
        consumer.close()
        self.event_counts[f"members that left the {group_id} group"] += 1

    def run_crashing_member(self, group_id: str) -> None:
        """Starts a member of `group_id` that never commits, and kills the process after 3 s.

        The other members must consume its partitions once its session times out.
        """
        config_file = self.broker.write_config_file(
            self.build_member_settings(group_id) | {"enable.auto.commit": "false"}
        )
        command = add_config_file(
            COMMAND_BUILDERS["confluent-kafka"]("group", "", "timed", "default"), config_file
        )
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            self.stop_producing.wait(3)
            process.kill()
        config_file.unlink()
        require(
            process.returncode < 0,
            f"a member of group '{group_id}' exited early with status {process.returncode}",
        )
        self.event_counts[f"members killed in the {group_id} group"] += 1
        self.stop_producing.wait(random.uniform(15, 25))
