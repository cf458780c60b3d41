"""The client threads of chaos.py, which record the acknowledged records and offset commits."""

import random
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from confluent_kafka import Consumer, KafkaException, Message, Producer

from crash_recovery import build_fast_retry_settings

COPIER_HANG_TIMEOUT_S = 50

PartitionOffset = tuple[int | None, int | None]


class ChaosWorkload:
    """Produces to topic `in`, consumes `in`, and copies `in` to topic `out` in transactions."""

    def __init__(self, address: str) -> None:
        self.settings = build_fast_retry_settings(address) | {
            "socket.timeout.ms": 4000,
            "topic.metadata.refresh.interval.ms": 1000,
        }
        self.sent_count = 0
        self.copier_heartbeat_time = 0.0
        self.acknowledged: dict[PartitionOffset, int] = {}
        # librdkafka reports no offset for a batch that a later batch's ack implicitly acknowledges.
        self.acknowledged_without_offset: set[int] = set()
        self.consumed: dict[PartitionOffset, set[int]] = {}
        self.committed_offsets: dict[int, int] = {}
        self.failures: list[str] = []
        self.stop_producing = threading.Event()
        self.stop_consuming = threading.Event()
        self.threads = [
            threading.Thread(target=self.run_task, args=(task,), daemon=True)
            for task in [self.run_producer, self.run_consumer, self.supervise_copier]
        ]
        for thread in self.threads:
            thread.start()

    def run_task(self, task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:
            self.failures.append(f"{task.__name__}: {error!r}")

    def handle_delivery(self, error: object, message: Message) -> None:
        if error:
            self.failures.append(f"delivery to topic 'in' failed: {error}")
        elif message.offset() is None:
            self.acknowledged_without_offset.add(int(message.value() or b""))
        elif (
            self.acknowledged.setdefault(
                (message.partition(), message.offset()), value := int(message.value() or b"")
            )
            != value
        ):
            self.failures.append(
                f"two records were acknowledged at offset {message.offset()}"
                f" of partition {message.partition()}"
            )

    def run_producer(self) -> None:
        producer = Producer(
            self.settings | {"enable.idempotence": True, "request.timeout.ms": 3000}
        )
        while not self.stop_producing.wait(0.005):
            for _ in range(10 * (len(producer) < 5000)):
                producer.produce(
                    "in",
                    str(self.sent_count),
                    str(self.sent_count),
                    on_delivery=self.handle_delivery,
                )
                self.sent_count += 1
            producer.poll(0)
        producer.flush()

    def create_consumer(self, group_id: str) -> Consumer:
        group_settings: dict[str, Any] = {
            "group.id": group_id,
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
        }
        # With static membership, a new consumer replaces the previous one immediately.
        consumer = Consumer(
            self.settings
            | group_settings
            | {
                "session.timeout.ms": 30_000,
                "heartbeat.interval.ms": 500,
                "group.instance.id": "only",
            }
        )
        consumer.subscribe(["in"])
        return consumer

    def run_consumer(self) -> None:
        consumer = self.create_consumer("reader")
        while not self.stop_consuming.is_set():
            messages = [message for message in consumer.consume(500, 0.1) if not message.error()]
            for message in messages:
                position = message.partition(), message.offset()
                if position not in self.consumed and (
                    message.offset() or 0
                ) < self.committed_offsets.get(message.partition() or 0, 0):
                    self.failures.append(
                        f"(partition, offset) {position} was skipped: a later offset was committed"
                        " before it was consumed"
                    )
                self.consumed.setdefault(position, set()).add(int(message.value() or b""))
            try:
                for commit_result in consumer.commit(asynchronous=False) if messages else []:
                    if not commit_result.error and commit_result.offset >= 0:
                        self.committed_offsets[commit_result.partition] = commit_result.offset
            except KafkaException:
                pass
        consumer.close()

    def supervise_copier(self) -> None:
        """Starts a new `run_copier` thread whenever the current thread hangs in librdkafka.

        COPIER_HANG_TIMEOUT_S exceeds every timeout that `run_copier` passes to librdkafka.
        """
        while not self.stop_consuming.is_set():
            self.copier_heartbeat_time = time.monotonic()
            copier = threading.Thread(target=self.run_task, args=(self.run_copier,), daemon=True)
            copier.start()
            while (
                copier.is_alive()
                and time.monotonic() < self.copier_heartbeat_time + COPIER_HANG_TIMEOUT_S
            ):
                copier.join(1)
            if frame := copier.is_alive() and sys._current_frames().get(copier.ident or 0):
                print("the copier hangs in", traceback.format_stack(frame)[-1])

    def run_copier(self) -> None:
        """Copies `in` to `out`. Restarts from the committed offsets after an abort or an error."""
        rng = random.Random(1)
        while not self.stop_consuming.is_set():
            self.copier_heartbeat_time = time.monotonic()
            producer = Producer(
                self.settings | {"transactional.id": "copier", "transaction.timeout.ms": 10_000}
            )
            consumer = None
            try:
                producer.init_transactions(10)
                consumer = self.create_consumer("copier")
                while not self.stop_consuming.is_set():
                    self.copier_heartbeat_time = time.monotonic()
                    if messages := [
                        message for message in consumer.consume(300, 0.05) if not message.error()
                    ]:
                        producer.begin_transaction()
                        for message in messages:
                            producer.produce("out", message.value(), message.value())
                        producer.send_offsets_to_transaction(
                            consumer.position(consumer.assignment()),
                            consumer.consumer_group_metadata(),
                            10,
                        )
                        if rng.random() < 0.03:
                            producer.flush(10)
                            producer.abort_transaction(10)
                            break
                        producer.commit_transaction(10)
            except KafkaException:
                time.sleep(0.1)
            finally:
                producer.purge()
                if consumer:
                    consumer.close()
