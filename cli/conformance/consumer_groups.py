"""Checks rebalancing: two consumers join a group while its topic is written, then leave."""

import re
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import confluent_kafka

from clients import GROUP_MEMBERS
from processes import TIMEOUT_S, require, run_cli_json, wait_until

PARTITION_COUNT = 6

PartitionOffsets = set[tuple[int, int]]


@contextmanager
def run_group_member(command: list[str]) -> Iterator[PartitionOffsets]:
    """Runs `command`, and yields a set to which each consumed (partition, offset) is added."""
    consumed: PartitionOffsets = set()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:

        def read_stdout() -> None:
            for line in process.stdout or []:
                partition, offset = map(int, re.findall(rb"\d+", line))
                consumed.add((partition, offset))

        reader_thread = threading.Thread(target=read_stdout)
        reader_thread.start()
        try:
            yield consumed
            process.terminate()
            require(
                process.wait(TIMEOUT_S) in (0, 143),
                f"a member exited with status {process.returncode} on SIGTERM, expected 0 or 143",
            )
        finally:
            process.kill()
            reader_thread.join()


def check_group_rebalance(address: str, client: str) -> None:
    build_command, setting, expected_assignor = GROUP_MEMBERS[client]
    topic = f"group-{client}"
    run_cli_json(address, f"topics create --topic {topic} --partitions {PARTITION_COUNT}")
    producer = confluent_kafka.Producer({"bootstrap.servers": address})
    produced = PartitionOffsets()

    def produce_to_each_partition() -> None:
        for partition in range(PARTITION_COUNT):
            producer.produce(topic, b"value", partition=partition)
            produced.add((partition, len(produced) // PARTITION_COUNT))
        require(
            producer.flush(TIMEOUT_S) == 0,
            f"records for {topic} were not delivered within {TIMEOUT_S} s",
        )

    def is_balanced() -> bool:
        produce_to_each_partition()
        assignments = [
            row["partitions"]
            for row in run_cli_json(address, f"groups describe --group {topic} --members")
        ]
        return (
            bool(second_consumed)
            and [len(assignment) for assignment in assignments] == [PARTITION_COUNT // 2] * 2
        )

    with ExitStack() as second_member_context:
        with run_group_member(build_command("group", address, topic, setting)) as first_consumed:
            produce_to_each_partition()
            wait_until(
                lambda: first_consumed == produced,
                "the first member did not consume every partition",
            )
            second_consumed = second_member_context.enter_context(
                run_group_member(build_command("group", address, topic, setting))
            )
            wait_until(
                is_balanced,
                f"the two members do not consume {PARTITION_COUNT // 2} partitions each",
            )
            [state] = run_cli_json(address, f"groups describe --group {topic} --state")
            require(
                state["assignor"] == expected_assignor,
                f"the group's state is {state}, expected assignor {expected_assignor}",
            )
        produce_to_each_partition()
        wait_until(
            lambda: first_consumed | second_consumed == produced,
            "the second member did not consume every partition after the first member left",
        )
    lags_and_consumer_ids = [
        (row["lag"], row["consumer_id"])
        for row in run_cli_json(address, f"groups describe --group {topic}")
    ]
    require(
        lags_and_consumer_ids == [(0, None)] * PARTITION_COUNT,
        f"after both members left, the (lag, consumer_id) rows are {lags_and_consumer_ids},"
        " expected (0, None) for each partition",
    )
