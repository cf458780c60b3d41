"""Checks a cluster with no injected faults: a rolling restart, maximum load, and Kafka's tools."""

import json
import re
import signal
import subprocess
from pathlib import Path

import confluent_kafka

from kafka_tools import run_kafka_tool
from local_cluster import NODE_IDS, Cluster, run_cluster
from processes import (
    TIMEOUT_S,
    URINGLOG,
    build_java_command,
    require,
    run_cli_json,
    run_command,
    wait_until,
)


def check_rolling_restart(directory: Path) -> None:
    """Restarts each node while Java produces with acks=all and librdkafka with acks=1.

    Records sent with acks=1 can be lost unless a leader transfers leadership before it exits.
    """
    with run_cluster(directory) as cluster, (directory / "sent").open("w+") as event_file:
        for topic in ["all", "one"]:
            run_cli_json(cluster.bootstrap_servers, f"topics create --topic {topic} --partitions 6")
        flags = f"--topic all --throughput 2000 --bootstrap-server {cluster.bootstrap_servers}"
        # VerifiableProducer disables retries, so `config_file` restores the Java client's default.
        config_file = directory / "producer.properties"
        config_file.write_text("retries=2147483647")
        flags += f" --command-config {config_file}"
        delivery_results: list[object] = []
        librdkafka_producer = confluent_kafka.Producer(
            {"bootstrap.servers": cluster.bootstrap_servers, "acks": 1, "log_level": 0}
        )
        with subprocess.Popen(
            [*build_java_command("org.apache.kafka.tools.VerifiableProducer"), *flags.split()],
            stdout=event_file,
            stderr=subprocess.DEVNULL,
        ) as java_producer:
            try:
                wait_until(
                    lambda: event_file.tell() > 10_000,
                    "VerifiableProducer printed at most 10,000 bytes of events",
                )
                for node_id in NODE_IDS:
                    for value in range(len(delivery_results), len(delivery_results) + 20_000):
                        librdkafka_producer.produce(
                            "one",
                            str(value),
                            on_delivery=lambda error, _: delivery_results.append(error),
                        )
                    cluster.stop_node(node_id, signal.SIGTERM)
                    cluster.start_node(node_id)
                    cluster.wait_for_full_isr()
                    librdkafka_producer.flush(TIMEOUT_S)
            finally:
                java_producer.terminate()
        event_file.seek(0)
        events = [json.loads(line) for line in event_file]
        require(
            all(event["name"] != "producer_send_error" for event in events)
            and not any(delivery_results),
            "VerifiableProducer or librdkafka reported a send error during the rolling restart",
        )
        java_values = {
            event["value"] for event in events if event["name"] == "producer_send_success"
        }
        for topic, acknowledged in [
            ("all", java_values),
            ("one", set(map(str, range(len(delivery_results))))),
        ]:
            stored = run_command(
                ["kcat", "-b", cluster.bootstrap_servers, "-t", topic, "-C", "-e", "-q"]
            ).stdout.split()
            require(
                acknowledged and acknowledged <= set(stored),
                f"topic '{topic}' lost records, or none were acknowledged:"
                f" {len(stored)} stored, {len(acknowledged)} acknowledged",
            )


def check_stability_under_load(directory: Path) -> None:
    with run_cluster(directory) as cluster:
        run_cli_json(cluster.bootstrap_servers, "topics create --topic bystander --partitions 6")
        flags = "--acks 1,all --batch-size 1B,256KiB --partitions 12 --producers 16"
        flags += " --rate max --duration 2s --max-disk 1GB"
        run_command(
            [URINGLOG, "bench", "--bootstrap-server", cluster.bootstrap_servers, *flags.split()]
        )
        node_logs = "".join(path.read_text() for path in directory.glob("?.log"))
        require(
            len(re.findall("is the controller", node_logs)) == len(NODE_IDS),
            f"expected each node to log exactly one controller election:\n{node_logs}",
        )
        require("fenced" not in node_logs, f"a node was fenced under load:\n{node_logs}")


def get_leaders(cluster: Cluster) -> list[int]:
    return [
        row["leader"]
        for row in run_cli_json(cluster.bootstrap_servers, "topics describe --topic moved")
    ]


def check_reassignment_tools(directory: Path) -> None:
    with run_cluster(directory, "--set=auto.leader.rebalance.enable=false") as cluster:
        address = cluster.bootstrap_servers
        plan_file = directory / "plan.json"
        run_kafka_tool(
            "TopicCommand", address, "--create --topic moved --replica-assignment 1:2,2:3"
        )
        run_command(["kcat", "-b", address, "-t", "moved", "-p", "0", "-P"], "kept\n")
        reassignments = [
            {"topic": "moved", "partition": partition, "replicas": replicas}
            for partition, replicas in enumerate([[3, 2, 1], [1]])
        ]
        plan_file.write_text(json.dumps({"version": 1, "partitions": reassignments}))
        reassign_tool = "reassign.ReassignPartitionsCommand"
        plan_flag = f"--reassignment-json-file {plan_file}"
        run_kafka_tool(reassign_tool, address, f"--execute {plan_flag}", "Successfully started")
        wait_until(
            lambda: get_leaders(cluster)[1] == 1,
            "node 1 does not lead moved-1 after becoming its only replica",
        )
        wait_until(
            lambda: (
                "No partition reassignments" in run_kafka_tool(reassign_tool, address, "--list")
            ),
            "a reassignment is still in progress",
        )
        run_kafka_tool(
            reassign_tool,
            address,
            f"--verify {plan_flag}",
            "moved-0 is completed",
            "moved-1 is completed",
            "Clearing broker-level",
        )
        leaders = get_leaders(cluster)
        require(
            leaders == [1, 1], f"the leaders are {leaders} before any election, expected [1, 1]"
        )
        run_kafka_tool(
            "LeaderElectionCommand",
            address,
            "--election-type preferred --all-topic-partitions",
            "Successfully.*moved-0",
        )
        leaders = get_leaders(cluster)
        require(
            leaders == [3, 1],
            f"the leaders are {leaders} after the preferred leader election, expected [3, 1]",
        )
        require(
            run_command(["kcat", "-b", address, "-t", "moved", "-C", "-e", "-q"]).stdout
            == "kept\n",
            "topic 'moved' does not contain exactly the record produced before the reassignment",
        )
        run_kafka_tool(
            "LogDirsCommand", address, "--describe --topic-list moved", '"broker":3.*moved-0'
        )


CHECKS = [check_rolling_restart, check_stability_under_load, check_reassignment_tools]
