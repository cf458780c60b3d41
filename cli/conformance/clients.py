"""Builds the command lines of the real clients, which run with their default settings.

Each client in COMMAND_BUILDERS supports two actions:

    produce ADDRESS TOPIC CODEC   sends each "KEY VALUE" line of stdin, with the header
                                  codec=CODEC, and fails unless all are acknowledged
    consume ADDRESS TOPIC COUNT   reads all partitions from their start, with no group, and prints
                                  COUNT lines of "PARTITION OFFSET KEY VALUE HEADER=VALUE"

Each client in GROUP_MEMBERS supports this action, where SETTING is NAME=VALUE or "default":

    group ADDRESS TOPIC SETTING   joins the group whose id is TOPIC, starts from the earliest
                                  offsets, and prints "PARTITION OFFSET" for each record.
                                  On SIGTERM it commits its offsets and leaves the group

Java, kcat, confluent-kafka and franz-go read more settings from a file: see `add_config_file`.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from processes import CLIENTS_DIRECTORY, URINGLOG, build_java_command

# Maps the action, the address, the topic and the action's argument to a command line.
CommandBuilder = Callable[[str, str, str, str], list[str]]


class GroupMember(NamedTuple):
    build_command: CommandBuilder
    setting: str
    expected_assignor: str


def build_kcat_command(action: str, address: str, topic: str, argument: str) -> list[str]:
    prefix = ["kcat", "-b", address, "-t", topic]
    if action == "group":
        flags = ["-X", "auto.offset.reset=earliest", "-u", "-q", "-f", "%p %o\n"]
        return ["kcat", "-b", address, *flags, "-G", topic, topic]
    if action == "produce":
        return [*prefix, "-P", "-K", " ", "-z", argument, "-H", f"codec={argument}"]
    return [*prefix, "-C", "-q", "-o", "beginning", "-c", argument, "-f", "%p %o %k %s %h\n"]


def build_uringlog_command(_action: str, address: str, topic: str, _setting: str) -> list[str]:
    format_settings = ["print.partition=true", "print.offset=true", "print.value=false"]
    flags = ["--from-beginning", *(f"--property={setting}" for setting in format_settings)]
    return [
        URINGLOG,
        "consume",
        "--bootstrap-server",
        address,
        "--topic",
        topic,
        "--group",
        topic,
        *flags,
    ]


def make_command_builder(*prefix: str) -> CommandBuilder:
    return lambda *arguments: [*prefix, *arguments]


def add_config_file(command: list[str], config_file: Path) -> list[str]:
    """Returns `command` with CLIENT_PROPERTIES and KCAT_CONFIG set to `config_file`.

    The file must use Java setting names for the Java client, and librdkafka's for other clients.
    """
    return ["env", f"CLIENT_PROPERTIES={config_file}", f"KCAT_CONFIG={config_file}", *command]


PYTHON_CLIENT_COMMAND = sys.executable, str(Path(__file__).with_name("python_clients.py"))

COMMAND_BUILDERS: dict[str, CommandBuilder] = {
    "java": make_command_builder(*build_java_command("JavaClient")),
    "kcat": build_kcat_command,
    "confluent-kafka": make_command_builder(*PYTHON_CLIENT_COMMAND, "confluent-kafka"),
    "kafka-python": make_command_builder(*PYTHON_CLIENT_COMMAND, "kafka-python"),
    "franz-go": make_command_builder(str(CLIENTS_DIRECTORY / "go/franz-go")),
}

ASSIGNOR_TEMPLATE = "partition.assignment.strategy=org.apache.kafka.clients.consumer.{}Assignor"
KAFKAJS_COMMAND = (
    "env",
    f"NODE_PATH={CLIENTS_DIRECTORY}/node/node_modules",
    "node",
    str(Path(__file__).with_name("node") / "member.js"),
)

GROUP_MEMBERS: dict[str, GroupMember] = {
    "java": GroupMember(COMMAND_BUILDERS["java"], "default", "range"),
    "java-round-robin": GroupMember(
        COMMAND_BUILDERS["java"], ASSIGNOR_TEMPLATE.format("RoundRobin"), "roundrobin"
    ),
    "java-sticky": GroupMember(
        COMMAND_BUILDERS["java"], ASSIGNOR_TEMPLATE.format("Sticky"), "sticky"
    ),
    "java-cooperative": GroupMember(
        COMMAND_BUILDERS["java"],
        ASSIGNOR_TEMPLATE.format("CooperativeSticky"),
        "cooperative-sticky",
    ),
    "java-848": GroupMember(COMMAND_BUILDERS["java"], "group.protocol=consumer", "uniform"),
    "java-848-range": GroupMember(
        COMMAND_BUILDERS["java"],
        "group.protocol=consumer,group.remote.assignor=range",
        "range",
    ),
    "confluent-kafka": GroupMember(COMMAND_BUILDERS["confluent-kafka"], "default", "range"),
    "confluent-kafka-848": GroupMember(
        COMMAND_BUILDERS["confluent-kafka"], "group.protocol=consumer", "uniform"
    ),
    "kcat": GroupMember(build_kcat_command, "default", "range"),
    "kafka-python": GroupMember(COMMAND_BUILDERS["kafka-python"], "default", "range"),
    "aiokafka": GroupMember(
        make_command_builder(*PYTHON_CLIENT_COMMAND, "aiokafka"), "default", "roundrobin"
    ),
    "franz-go": GroupMember(COMMAND_BUILDERS["franz-go"], "default", "cooperative-sticky"),
    "sarama": GroupMember(
        make_command_builder(str(CLIENTS_DIRECTORY / "go/sarama")), "default", "range"
    ),
    "kafkajs": GroupMember(make_command_builder(*KAFKAJS_COMMAND), "default", "RoundRobinAssigner"),
    "uringlog": GroupMember(build_uringlog_command, "default", "range"),
}
