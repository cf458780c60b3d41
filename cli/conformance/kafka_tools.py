"""Runs Kafka's command-line tools against uringlog, and checks their output."""

import re

import confluent_kafka

from processes import URINGLOG, build_java_command, require, run_command


def run_kafka_tool(
    tool: str, address: str, arguments: str, *expected_patterns: str, stdin: str = ""
) -> str:
    """Runs `tool`, and returns its stdout, which must match each of `expected_patterns`.

    Also fails if the output contains "Error" or "Exception": some tools exit with 0 on failure.
    """
    command = [*build_java_command(f"org.apache.kafka.tools.{tool}"), *arguments.split()]
    stdout, stderr = run_command([*command, "--bootstrap-server", address], stdin)
    require(
        not re.search("Error|Exception", stdout + stderr),
        f"{tool} {arguments} printed an error:\n{stdout}{stderr}",
    )
    for pattern in expected_patterns:
        require(
            re.search(pattern, stdout),
            f"the output of {tool} {arguments} does not match {pattern}:\n{stdout}",
        )
    return stdout


def check_topic_tools(address: str) -> None:
    tool = "TopicCommand"
    run_kafka_tool(
        tool, address, "--create --topic made --partitions 2 --config retention.ms=1000000"
    )
    run_kafka_tool(tool, address, "--alter --topic made --partitions 3")
    run_kafka_tool(
        tool,
        address,
        "--describe --topic made",
        "PartitionCount: 3",
        "retention.ms=1000000",
        r"Partition: 2\s+Leader: 1",
    )
    run_kafka_tool(tool, address, "--list", "(?m)^made$")
    run_kafka_tool(
        "LogDirsCommand", address, "--describe --topic-list made", '"partition":"made-2","size":0'
    )
    run_kafka_tool("GetOffsetShell", address, "--topic made", "made:2:0")
    run_kafka_tool("ClusterTool", address, "cluster-id", r"Cluster ID: [\w-]{22}")
    run_kafka_tool(tool, address, "--delete --topic made")
    require(
        "made" not in run_kafka_tool(tool, address, "--list").split(),
        "TopicCommand lists topic 'made' after --delete",
    )


def check_config_tool(address: str) -> None:
    tool = "ConfigCommand"
    entity_flags = "--entity-type topics --entity-name configured"
    run_kafka_tool("TopicCommand", address, "--create --topic configured --config segment.ms=9000")
    run_kafka_tool(
        tool,
        address,
        f"{entity_flags} --alter --add-config cleanup.policy=[compact,delete]"
        " --delete-config segment.ms",
    )
    run_kafka_tool(
        tool,
        address,
        f"{entity_flags} --describe --all",
        "cleanup.policy=compact,delete",
        "segment.ms=604800000",
    )
    entity_flags = "--entity-type brokers --entity-default"
    run_kafka_tool(tool, address, f"{entity_flags} --alter --add-config log.retention.ms=999999999")
    run_kafka_tool(tool, address, f"{entity_flags} --describe", "log.retention.ms=999999999")
    run_kafka_tool(
        tool, address, "--entity-type brokers --entity-name 1 --describe --all", "num.partitions=1"
    )


def check_console_and_group_tools(address: str) -> None:
    tool = "consumer.group.ConsumerGroupCommand"
    lines = "".join(f"k{index}\tv{index}\n" for index in range(1000))
    run_kafka_tool(
        "ConsoleProducer", address, "--topic console --reader-property parse.key=true", stdin=lines
    )
    consumer_flags = "--topic console --group console --from-beginning --max-messages 1000"
    consumer_flags += " --formatter-property print.key=true"
    require(
        run_kafka_tool("consumer.ConsoleConsumer", address, consumer_flags) == lines,
        "ConsoleConsumer's output differs from ConsoleProducer's input",
    )
    run_kafka_tool(tool, address, "--list", "(?m)^console$")
    run_kafka_tool(
        tool, address, "--group console --reset-offsets --all-topics --shift-by -10 --execute"
    )
    run_kafka_tool(tool, address, "--group console --describe", r"console\s+0\s+990\s+1000\s+10\s")
    run_kafka_tool(tool, address, "--group console --describe --state", "Empty")
    run_kafka_tool(tool, address, "--group console --delete-offsets --topic console", "Successful")
    run_kafka_tool(tool, address, "--group console --delete", "was successful")
    run_kafka_tool(
        "ConsumerPerformance", address, "--topic console --num-records 1000", r", 1000, "
    )


def check_transactions_tool(address: str) -> None:
    def run_transactions_tool(arguments: str, *expected_patterns: str) -> None:
        command = [
            *build_java_command("org.apache.kafka.tools.TransactionsCommand"),
            "--bootstrap-server",
        ]
        output = run_command([*command, address, *arguments.split()]).stdout
        for pattern in expected_patterns:
            require(
                re.search(pattern, output),
                f"TransactionsCommand {arguments}: stdout does not match {pattern}:\n{output}",
            )

    def read_topic(isolation: str) -> str:
        flags = f"--topic open --from-beginning --until-end --isolation-level read_{isolation}"
        return run_command(
            [URINGLOG, "consume", *flags.split(), "--bootstrap-server", address]
        ).stdout

    settings = {"bootstrap.servers": address, "transaction.timeout.ms": 600_000}
    producer = confluent_kafka.Producer(settings | {"transactional.id": "left-open"})
    producer.init_transactions()
    for value in [b"committed", b"open"]:
        producer.begin_transaction()
        producer.produce("open", value)
        if value == b"committed":
            producer.commit_transaction()
    producer.flush()
    run_transactions_tool("list", r"left-open\s+1\s+\d+\s+Ongoing")
    run_transactions_tool("describe --transactional-id left-open", r"Ongoing\s+600000.*open-0")
    run_transactions_tool("describe-producers --topic open --partition 0", r"(?m)\s2\s*$")
    run_transactions_tool(
        "find-hanging --topic open --broker-id 1 --max-transaction-timeout 0", r"\ATopic.*\n\Z"
    )
    run_transactions_tool("abort --topic open --partition 0 --start-offset 2")
    run_transactions_tool("forceTerminateTransaction --transactionalId left-open")
    run_transactions_tool("list", r"left-open\s+1\s+\d+\s+Empty")
    actual = [read_topic("committed").split(), read_topic("uncommitted").split()]
    expected = [["committed"], ["committed", "open"]]
    require(
        actual == expected,
        f"read_committed and read_uncommitted returned {actual}, expected {expected}",
    )


CHECKS = [
    check_topic_tools,
    check_config_tool,
    check_console_and_group_tools,
    check_transactions_tool,
]
