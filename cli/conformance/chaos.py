"""Kills, pauses and partitions three nodes under real clients, and checks the same invariants as
the replication simulation.

The script creates network interfaces, so it needs its own network namespace:

    unshare -rn python chaos.py DIR SEED ROUNDS
"""

import random
import re
import secrets
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from chaos_clients import ChaosWorkload
from local_cluster import NODE_IDS, Cluster, Host, run_cluster
from processes import URINGLOG, require, run_cli_json, run_command, wait_until

PARTITION_COUNT = 6


def run_ip_command(arguments: str, command_prefix: list[str] | None = None) -> None:
    run_command([*(command_prefix or []), "ip", *arguments.split()])


@contextmanager
def create_network() -> Iterator[dict[int, Host]]:
    """Creates a bridge in the clients' network namespace, and attaches one namespace per node."""
    require(
        not run_command(["ip", "route"]).stdout,
        "the routing table is not empty: run chaos.py in a new network namespace (unshare -rn)",
    )
    for arguments in [
        "link set lo up",
        "link add hub up type bridge",
        "address add 10.0.0.254/24 dev hub",
    ]:
        run_ip_command(arguments)
    with ExitStack() as exit_stack:
        hosts = {}
        for node_id in NODE_IDS:
            # `process` holds the network namespace open until its stdin is closed.
            process = subprocess.Popen(
                ["unshare", "-n", "sh", "-c", "echo; exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            require(
                exit_stack.enter_context(process).stdout
                and process.stdout
                and process.stdout.readline(),
                f"unshare did not create a network namespace for node {node_id}",
            )
            command_prefix = ["nsenter", f"--net=/proc/{process.pid}/ns/net"]
            hosts[node_id] = Host(f"10.0.0.{node_id}", command_prefix)
            run_ip_command(
                f"link add port{node_id} up master hub type veth peer name wire netns {process.pid}"
            )
            for arguments in [
                "link set lo up",
                "link set wire up",
                f"address add 10.0.0.{node_id}/24 dev wire",
            ]:
                run_ip_command(arguments, command_prefix)
        yield hosts


@contextmanager
def drop_packets(hosts: dict[int, Host], links: list[tuple[int, int]]) -> Iterator[None]:
    """Drops packets for each (source, destination) in `links`. Client traffic is unaffected."""
    for source, destination in links:
        run_ip_command(
            f"neighbour replace {hosts[destination].ip_address} lladdr 02:00:00:00:00:99 dev wire",
            hosts[source].command_prefix,
        )
    yield
    for source, destination in links:
        run_ip_command(
            f"neighbour delete {hosts[destination].ip_address} dev wire",
            hosts[source].command_prefix,
        )


def inject_fault(cluster: Cluster, fault_type: int, rng: random.Random) -> None:
    """Injects one fault at a random node, and reverts the fault within 8 s.

    `fault_type` 0 kills the node, 1 stops it with SIGTERM, 2 kills all nodes, 3 pauses the node,
    4 drops its packets to one peer, and 5 drops its packets to both peers.
    """
    node_id, *peer_ids = rng.sample(NODE_IDS, len(NODE_IDS))
    duration_s = rng.uniform(1, 5)
    if fault_type < 3:
        target_ids = NODE_IDS if fault_type == 2 else (node_id,)
        for target_id in target_ids:
            cluster.stop_node(target_id, signal.SIGTERM if fault_type == 1 else signal.SIGKILL)
        time.sleep(duration_s / len(target_ids))
        for target_id in target_ids:
            cluster.start_node(target_id)
    elif fault_type == 3:
        cluster.processes[node_id].send_signal(signal.SIGSTOP)
        time.sleep(duration_s)
        cluster.processes[node_id].send_signal(signal.SIGCONT)
    else:
        with drop_packets(
            cluster.hosts, [(node_id, peer_id) for peer_id in peer_ids[: fault_type - 3]]
        ):
            time.sleep(duration_s + 3)


def read_topic(
    address: str, topic: str, isolation: str = "committed"
) -> dict[tuple[int, int], int]:
    """Consumes `topic`, and returns each record's integer value, keyed by partition and offset."""
    command = [
        "kcat",
        "-b",
        address,
        "-t",
        topic,
        "-C",
        "-e",
        "-q",
        "-f",
        "%p %o %s\n",
        f"-Xisolation.level=read_{isolation}",
    ]
    rows = (map(int, line.split()) for line in run_command(command).stdout.splitlines())
    return {(partition, offset): value for partition, offset, value in rows}


def verify_invariants(cluster: Cluster, workload: ChaosWorkload) -> None:
    record_counts: list[int] = []

    def has_caught_up() -> bool:
        require(not workload.failures, "\n".join(workload.failures[:5]))
        copied_count = sum(
            row["current_offset"] or 0
            for row in run_cli_json(cluster.bootstrap_servers, "groups describe --group copier")
        )
        acknowledged_count = len(workload.acknowledged) + len(workload.acknowledged_without_offset)
        consumed_count = len(workload.consumed)
        record_counts[:] = acknowledged_count, consumed_count, copied_count
        return record_counts == [workload.sent_count] * 3

    workload.stop_producing.set()
    cluster.wait_for_full_isr()
    try:
        wait_until(has_caught_up, "not every record was acknowledged, consumed and copied")
    finally:
        print(
            f"of {workload.sent_count} records, acknowledged, consumed and copied: {record_counts}"
        )
    workload.stop_consuming.set()
    for thread in workload.threads:
        thread.join()
    input_records = read_topic(cluster.bootstrap_servers, "in")
    output_records = read_topic(cluster.bootstrap_servers, "out")
    require(
        input_records.items() >= workload.acknowledged.items()
        and sorted(input_records.values()) == list(range(workload.sent_count)),
        "topic 'in' lost or duplicated an acknowledged record, or changed its offset: "
        f"{len(input_records)} stored, {workload.sent_count} sent",
    )
    require(
        {position: {value} for position, value in input_records.items()} == workload.consumed,
        "the values that group 'reader' consumed differ from those now stored at the same offsets",
    )
    require(
        Counter(output_records.values()) == Counter(range(workload.sent_count)),
        "topic 'out' lost or duplicated a record: "
        f"{len(output_records)} stored, {workload.sent_count} sent",
    )
    require(
        len(read_topic(cluster.bootstrap_servers, "out", "uncommitted")) > len(output_records),
        "topic 'out' has no aborted records, so aborts were not tested",
    )
    stored_offsets = {
        row["partition"]: row["current_offset"]
        for row in run_cli_json(cluster.bootstrap_servers, "groups describe --group reader")
    }
    require(
        all(
            stored_offsets[partition] >= offset
            for partition, offset in workload.committed_offsets.items()
        ),
        f"group 'reader' committed {workload.committed_offsets}, but has offsets {stored_offsets}",
    )
    for node_id in NODE_IDS:
        cluster.stop_node(node_id, signal.SIGTERM)
        run_command([URINGLOG, "verify", str(cluster.directory / str(node_id))])
    for partition_name in (
        f"{topic}-{partition}" for topic in ["in", "out"] for partition in range(PARTITION_COUNT)
    ):
        distinct_logs = {
            b"".join(
                path.read_bytes()
                for path in sorted(cluster.directory.glob(f"{node_id}/{partition_name}/*.log"))
            )
            for node_id in NODE_IDS
        }
        require(len(distinct_logs) == 1, f"the replicas of {partition_name} differ")
    node_logs = "".join(path.read_text() for path in cluster.directory.glob("?.log"))
    fencing_count = len(re.findall("is fenced", node_logs))
    truncation_count = len(re.findall("is truncated from", node_logs))
    print(
        f"{workload.sent_count} records, {fencing_count} fencings, {truncation_count} truncations"
    )


def main() -> None:
    directory = Path(sys.argv[1])
    rng = random.Random(sys.argv[2])
    round_count = int(sys.argv[3])
    directory.mkdir(parents=True)
    secret_file = directory / "secret"
    secret_file.write_text(secrets.token_hex())
    flags = [
        "--allow-anonymous",
        f"--set=cluster.secret.file={secret_file}",
        "--set=log.segment.bytes=1MiB",
    ]
    flags += [
        "--set=leader.imbalance.check.interval.seconds=1",
        "--set=group.initial.rebalance.delay.ms=0",
    ]
    with create_network() as hosts, run_cluster(directory, *flags, hosts=hosts) as cluster:
        for topic in ["in", "out"]:
            run_cli_json(
                cluster.bootstrap_servers,
                f"topics create --topic {topic} --partitions {PARTITION_COUNT}",
            )
        workload = ChaosWorkload(cluster.bootstrap_servers)
        for round_index in range(round_count):
            time.sleep(rng.uniform(0.5, 4))
            inject_fault(cluster, round_index % 6, rng)
        verify_invariants(cluster, workload)


if __name__ == "__main__":
    main()
