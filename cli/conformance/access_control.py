"""Changes ACLs, users and quotas with Kafka's tools, and checks the effect on a real client."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from confluent_kafka import (
    Consumer,
    KafkaError,
    KafkaException,
    Producer,
    ThrottleEvent,
    TopicPartition,
)

from processes import TIMEOUT_S, require, wait_until
from secure_broker import ADMIN, ALICE, ANONYMOUS, Credentials, SecureBroker

CAROL = Credentials("SASL_SSL", "SCRAM-SHA-512", "carol", "carol-secret-62d4")
# The topic name, group id and transactional id that the ACLs apply to.
RESOURCE_NAME = "ledger"
# Authorization errors are expected, so librdkafka logs to a queue that is never polled.
NO_LOG_SETTINGS = {"log.queue": "true"}


def get_result_name(action: Callable[[], object]) -> str:
    """Calls `action`, and returns the name of the Kafka error that it raises, or "ok"."""
    try:
        action()
    except KafkaException as error:
        return str(error.args[0].name())
    return "ok"


def produce_record(producer: Producer, topic: str, value: str) -> None:
    errors: list[KafkaError | None] = []
    producer.produce(topic, value, on_delivery=lambda error, _: errors.append(error))
    require(producer.flush(TIMEOUT_S) == 0, f"no delivery report for {topic} within {TIMEOUT_S} s")
    if any(errors):
        raise KafkaException(*errors)


def consume_records(consumer: Consumer, topic: str, record_count: int) -> None:
    try:
        consumer.subscribe([topic])
        for _ in range(record_count):
            message = consumer.poll(TIMEOUT_S)
            require(message is not None, f"no record from {topic} within {TIMEOUT_S} s")
            if message is not None and message.error():
                raise KafkaException(message.error())
    finally:
        consumer.close()


def check_acls(broker: SecureBroker) -> None:
    alice_settings = broker.build_librdkafka_settings(ALICE) | NO_LOG_SETTINGS
    consumer_settings = alice_settings | {
        "group.id": RESOURCE_NAME,
        "auto.offset.reset": "earliest",
    }
    # The connection of `producer` stays open while Alice's ACLs change.
    producer = Producer(alice_settings | {"topic.metadata.refresh.interval.ms": 200})

    def run_transaction(with_offsets: bool) -> None:
        txn_producer = Producer(alice_settings | {"transactional.id": RESOURCE_NAME})
        txn_producer.init_transactions(TIMEOUT_S)
        txn_producer.begin_transaction()
        produce_record(txn_producer, RESOURCE_NAME, "transacted")
        if with_offsets:
            consumer = Consumer(consumer_settings)
            group_metadata = consumer.consumer_group_metadata()
            consumer.close()
            txn_producer.send_offsets_to_transaction(
                [TopicPartition(RESOURCE_NAME, 0, 0)], group_metadata, TIMEOUT_S
            )
        txn_producer.commit_transaction(TIMEOUT_S)

    def require_result(expected: str, action: Callable[[], object]) -> None:
        actual = get_result_name(action)
        require(
            re.match(expected, actual), f"the request's result is {actual}, expected {expected}"
        )

    def require_access_denied() -> None:
        require_result(
            "TOPIC_AUTHORIZATION_FAILED", partial(produce_record, producer, RESOURCE_NAME, "denied")
        )
        require_result("TRANSACTIONAL_ID_AUTHORIZATION_FAILED", partial(run_transaction, False))
        require_result(
            "(GROUP|TOPIC)_AUTHORIZATION_FAILED",
            partial(consume_records, Consumer(consumer_settings), RESOURCE_NAME, 1),
        )

    broker.run_cli(f"topics create --topic {RESOURCE_NAME}")
    require_access_denied()
    # Grant the minimal ACLs that Kafka documents: Write and Read each imply Describe.
    allow_flags = f"--add --allow-principal User:alice --topic {RESOURCE_NAME}"
    broker.run_kafka_tool(
        "AclCommand", f"{allow_flags} --operation Write --transactional-id {RESOURCE_NAME}"
    )
    wait_until(
        lambda: get_result_name(partial(produce_record, producer, RESOURCE_NAME, "sent")) == "ok",
        f"alice cannot produce to {RESOURCE_NAME} after Write was allowed",
    )
    require_result("ok", partial(run_transaction, False))
    require_result("GROUP_AUTHORIZATION_FAILED", partial(run_transaction, True))
    require_result(
        "GROUP_AUTHORIZATION_FAILED",
        partial(consume_records, Consumer(consumer_settings), RESOURCE_NAME, 1),
    )
    broker.run_kafka_tool("AclCommand", f"{allow_flags} --operation Read --group {RESOURCE_NAME}")
    require_result("ok", partial(run_transaction, True))
    require_result("ok", partial(consume_records, Consumer(consumer_settings), RESOURCE_NAME, 3))
    anonymous_producer = Producer(broker.build_librdkafka_settings(ANONYMOUS) | NO_LOG_SETTINGS)
    require_result(
        "TOPIC_AUTHORIZATION_FAILED",
        partial(produce_record, anonymous_producer, RESOURCE_NAME, "denied"),
    )

    resource_patterns = [
        f"resourceType={resource_type}, name={RESOURCE_NAME},"
        for resource_type in ["TOPIC", "GROUP", "TRANSACTIONAL_ID"]
    ]
    operations = re.findall(
        r"User:alice.*operation=(\w+)",
        broker.run_kafka_tool("AclCommand", "--list", *resource_patterns),
    )
    require(
        sorted(operations) == ["READ", "READ", "WRITE", "WRITE"],
        f"AclCommand lists {operations} for alice, expected 2 READ and 2 WRITE",
    )
    resource_flags = (
        f"--topic {RESOURCE_NAME} --group {RESOURCE_NAME} --transactional-id {RESOURCE_NAME}"
    )
    broker.run_kafka_tool("AclCommand", f"--remove --force {resource_flags}")
    require(
        "alice" not in broker.run_kafka_tool("AclCommand", "--list"),
        "AclCommand lists an ACL for alice after --remove",
    )
    require_access_denied()
    flags = "--from-beginning --until-end --isolation-level read_committed"
    values = broker.run_cli(f"consume --topic {RESOURCE_NAME} {flags}").split()
    require(
        values == ["sent", "transacted", "transacted"],
        f"{RESOURCE_NAME} contains {values}, expected only the 3 authorized records",
    )


def can_authenticate(broker: SecureBroker, credentials: Credentials) -> bool:
    error_codes: list[int] = []
    client = Producer(
        broker.build_librdkafka_settings(credentials)
        | NO_LOG_SETTINGS
        | {"error_cb": lambda error: error_codes.append(error.code())}
    )

    def is_authentication_complete() -> bool:
        has_metadata = get_result_name(partial(client.list_topics, timeout=0.5)) == "ok"
        client.poll(0)
        return has_metadata or KafkaError._AUTHENTICATION in error_codes

    wait_until(
        is_authentication_complete,
        f"{credentials.mechanism} authentication of {credentials.user} has no result",
    )
    return KafkaError._AUTHENTICATION not in error_codes


def check_scram_users(broker: SecureBroker) -> None:
    def get_accepted_mechanisms() -> list[str]:
        candidates = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]
        return [
            name for name in candidates if can_authenticate(broker, replace(CAROL, mechanism=name))
        ]

    tool = "ConfigCommand"
    entity_flags = "--entity-type users --entity-name carol"
    credential = f"SCRAM-SHA-512=[iterations=8192,password={CAROL.password}]"
    broker.run_kafka_tool(tool, f"{entity_flags} --alter --add-config {credential}")
    broker.run_kafka_tool(
        tool, f"{entity_flags} --describe", "'carol' are SCRAM-SHA-512=iterations=8192"
    )
    mechanisms = get_accepted_mechanisms()
    require(
        mechanisms == ["PLAIN", "SCRAM-SHA-512"],
        f"new user carol authenticates with {mechanisms}, expected PLAIN and SCRAM-SHA-512",
    )
    broker.run_kafka_tool(tool, f"{entity_flags} --alter --delete-config SCRAM-SHA-512")
    mechanisms = get_accepted_mechanisms()
    require(not mechanisms, f"deleted user carol still authenticates with {mechanisms}")


def check_quotas(broker: SecureBroker) -> None:
    def measure_throttle_times_s(client_id: str) -> list[float]:
        """Transfers 400 kB as `client_id`. Returns the maximum produce and fetch throttle times."""
        produce_throttles: list[ThrottleEvent] = []
        fetch_throttles: list[ThrottleEvent] = []
        settings = broker.build_librdkafka_settings(ADMIN) | {"client.id": client_id}
        producer = Producer(settings | {"throttle_cb": produce_throttles.append})
        for _ in range(4):
            produce_record(producer, client_id, "x" * 100_000)
        consumer_settings = {"group.id": client_id, "auto.offset.reset": "earliest"}
        consumer_settings["max.partition.fetch.bytes"] = "50000"
        consume_records(
            Consumer(settings | consumer_settings | {"throttle_cb": fetch_throttles.append}),
            client_id,
            4,
        )
        return [
            max((event.throttle_time for event in events), default=0)
            for events in [produce_throttles, fetch_throttles]
        ]

    tool = "ConfigCommand"
    quotas = ["producer_byte_rate=110000", "consumer_byte_rate=110000"]
    entity_flags = (
        "--entity-type users --entity-name admin --entity-type clients --entity-name slow"
    )
    broker.run_kafka_tool(tool, f"{entity_flags} --alter --add-config {','.join(quotas)}")
    broker.run_kafka_tool(tool, f"{entity_flags} --describe", *quotas)
    throttle_times_s = measure_throttle_times_s("slow")
    require(
        all(throttle_times_s),
        f"with a quota, the produce and fetch throttle times are {throttle_times_s}, expected > 0",
    )
    throttle_times_s = measure_throttle_times_s("free")
    require(
        not any(throttle_times_s),
        f"with no quota, the produce and fetch throttle times are {throttle_times_s}, expected 0",
    )


CHECKS: dict[str, Callable[[SecureBroker], None]] = {
    "AclCommand grants and revokes access": check_acls,
    "ConfigCommand adds and deletes a user": check_scram_users,
    "ConfigCommand sets a quota that throttles": check_quotas,
}
