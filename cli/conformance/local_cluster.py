"""Runs a cluster of three uringlog nodes, on loopback or each in its own network namespace."""

import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from processes import TIMEOUT_S, URINGLOG, allocate_port, require, run_cli_json, wait_until

NODE_IDS = (1, 2, 3)


class Host(NamedTuple):
    ip_address: str
    # The command that enters the node's network namespace. Empty for a node on loopback.
    command_prefix: list[str]


class Cluster:
    def __init__(self, directory: Path, flags: list[str], hosts: dict[int, Host]) -> None:
        self.directory = directory
        self.flags = flags
        self.hosts = hosts
        self.addresses = {
            node_id: f"{hosts[node_id].ip_address}:{allocate_port()}" for node_id in NODE_IDS
        }
        self.voters = ",".join(
            f"{node_id}@{hosts[node_id].ip_address}:{allocate_port()}" for node_id in NODE_IDS
        )
        self.bootstrap_servers = ",".join(self.addresses.values())
        self.processes: dict[int, subprocess.Popen[str]] = {}
        directory.mkdir(parents=True, exist_ok=True)

    def start_node(self, node_id: int) -> None:
        command = [
            *self.hosts[node_id].command_prefix,
            URINGLOG,
            "serve",
            "--temporary",
            f"--node-id={node_id}",
            f"--voters={self.voters}",
        ]
        command += [
            f"--listen={self.addresses[node_id]}",
            f"--data-dir={self.directory / str(node_id)}",
            *self.flags,
        ]
        with (self.directory / f"{node_id}.log").open("a") as log_file:
            process = self.processes[node_id] = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=log_file, text=True
            )
        require(
            process.stdout and "listening" in process.stdout.readline(),
            f"node {node_id} did not start:\n{self.read_log_tails()}",
        )

    def stop_node(self, node_id: int, stop_signal: signal.Signals) -> None:
        process = self.processes.pop(node_id)
        require(
            process.poll() is None,
            f"node {node_id} exited unexpectedly with status {process.returncode}:\n"
            f"{self.read_log_tails()}",
        )
        process.send_signal(stop_signal)
        process.communicate(timeout=TIMEOUT_S)
        require(
            stop_signal == signal.SIGKILL or process.returncode == 0,
            f"node {node_id} exited with status {process.returncode} on {stop_signal.name}:\n"
            f"{self.read_log_tails()}",
        )

    def read_log_tails(self) -> str:
        return "".join(path.read_text()[-2000:] for path in sorted(self.directory.glob("?.log")))

    def wait_for_full_isr(self) -> None:
        def is_every_isr_full() -> bool:
            return all(
                len(row["isr"]) == len(NODE_IDS)
                for row in run_cli_json(self.bootstrap_servers, "topics describe")
            )

        wait_until(is_every_isr_full, f"a partition's ISR has fewer than {len(NODE_IDS)} replicas")


@contextmanager
def run_cluster(
    directory: Path, *flags: str, hosts: dict[int, Host] | None = None
) -> Iterator[Cluster]:
    cluster = Cluster(
        directory, list(flags), hosts or dict.fromkeys(NODE_IDS, Host("127.0.0.1", []))
    )
    try:
        for node_id in NODE_IDS:
            cluster.start_node(node_id)
        cluster.wait_for_full_isr()
        yield cluster
    finally:
        for process in cluster.processes.values():
            process.kill()
            process.communicate()
