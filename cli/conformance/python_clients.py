"""Implements the command line in clients.py for confluent-kafka, kafka-python and aiokafka."""

import asyncio
import os
import signal
import sys
import threading
from pathlib import Path

import aiokafka
import confluent_kafka
import kafka


def read_input_records() -> list[list[bytes]]:
    return [line.split() for line in sys.stdin.buffer]


def print_record(
    partition: int, offset: int, key: bytes, value: bytes, header: tuple[str, bytes]
) -> None:
    header_name, header_value = header
    print(partition, offset, key.decode(), value.decode(), f"{header_name}={header_value.decode()}")


def read_config_file() -> dict[str, str]:
    config_file = Path(os.environ.get("CLIENT_PROPERTIES", os.devnull))
    return dict(line.split("=", 1) for line in config_file.read_text().splitlines())


def run_confluent_producer(address: str, topic: str, codec: str) -> None:
    settings = {"bootstrap.servers": address, "compression.type": codec}
    producer = confluent_kafka.Producer(settings | read_config_file())
    errors = []
    for key, value in read_input_records():
        producer.produce(
            topic,
            value,
            key,
            headers=[("codec", codec.encode())],
            on_delivery=lambda error, _: errors.append(error),
        )
    if producer.flush() or any(errors):
        sys.exit(f"records for {topic} were not delivered: {set(errors)}")


def run_confluent_consumer(address: str, topic: str, record_count: str) -> None:
    # confluent-kafka requires a group id, even with manually assigned partitions.
    consumer = confluent_kafka.Consumer(
        {"bootstrap.servers": address, "group.id": "unused", "enable.auto.commit": False}
        | read_config_file()
    )
    partitions = consumer.list_topics(topic).topics[topic].partitions
    start_offset = confluent_kafka.OFFSET_BEGINNING
    consumer.assign(
        [confluent_kafka.TopicPartition(topic, index, start_offset) for index in partitions]
    )
    for _ in range(int(record_count)):
        message = consumer.poll()
        if message is None or message.error():
            sys.exit(f"polling {topic} returned no record: {message and message.error()}")
        fields = message.partition(), message.offset(), message.key(), message.value()
        match fields, message.headers():
            case (int(partition), int(offset), bytes(key), bytes(value)), [(name, bytes(codec))]:
                print_record(partition, offset, key, value, (name, codec))
    consumer.close()


def run_kafka_python_producer(address: str, topic: str, codec: str) -> None:
    compression = None if codec == "none" else codec
    producer = kafka.KafkaProducer(bootstrap_servers=address, compression_type=compression)
    headers = [("codec", codec.encode())]
    for future in [
        producer.send(topic, value, key, headers) for key, value in read_input_records()
    ]:
        future.get()
    producer.close()


def run_kafka_python_consumer(address: str, topic: str, record_count: str) -> None:
    consumer = kafka.KafkaConsumer(bootstrap_servers=address, enable_auto_commit=False)
    partitions = consumer.partitions_for_topic(topic)
    consumer.assign([kafka.TopicPartition(topic, index) for index in partitions])
    consumer.seek_to_beginning()
    for _ in range(int(record_count)):
        record = next(consumer)
        print_record(record.partition, record.offset, record.key, record.value, record.headers[0])
    consumer.close()


def install_sigterm_handler() -> threading.Event:
    stop_event = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_event.set())
    return stop_event


def run_confluent_member(address: str, topic: str, setting: str) -> None:
    settings = {"bootstrap.servers": address, "group.id": topic, "auto.offset.reset": "earliest"}
    name, _, value = setting.partition("=")
    consumer = confluent_kafka.Consumer(
        settings | read_config_file() | ({name: value} if value else {})
    )
    stop_event = install_sigterm_handler()
    consumer.subscribe([topic])
    while not stop_event.is_set():
        if message := consumer.poll(0.1):
            if message.error():
                sys.exit(str(message.error()))
            print(message.partition(), message.offset(), flush=True)
    consumer.close()


def run_kafka_python_member(address: str, topic: str, _setting: str) -> None:
    consumer = kafka.KafkaConsumer(
        topic, bootstrap_servers=address, group_id=topic, auto_offset_reset="earliest"
    )
    stop_event = install_sigterm_handler()
    while not stop_event.is_set():
        for record in sum(consumer.poll(100).values(), []):
            print(record.partition, record.offset, flush=True)
    consumer.close()


async def consume_with_aiokafka(address: str, topic: str) -> None:
    stop_event = install_sigterm_handler()
    async with aiokafka.AIOKafkaConsumer(
        topic, bootstrap_servers=address, group_id=topic, auto_offset_reset="earliest"
    ) as consumer:
        while not stop_event.is_set():
            for record in sum((await consumer.getmany(timeout_ms=100)).values(), []):
                print(record.partition, record.offset, flush=True)


def run_aiokafka_member(address: str, topic: str, _setting: str) -> None:
    asyncio.run(consume_with_aiokafka(address, topic))


ACTIONS = {
    ("aiokafka", "group"): run_aiokafka_member,
    ("confluent-kafka", "group"): run_confluent_member,
    ("kafka-python", "group"): run_kafka_python_member,
    ("confluent-kafka", "produce"): run_confluent_producer,
    ("confluent-kafka", "consume"): run_confluent_consumer,
    ("kafka-python", "produce"): run_kafka_python_producer,
    ("kafka-python", "consume"): run_kafka_python_consumer,
}

if __name__ == "__main__":
    ACTIONS[sys.argv[1], sys.argv[2]](*sys.argv[3:])
