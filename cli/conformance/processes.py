"""Runs commands, uringlog and Apache Kafka as subprocesses. Every server listens on loopback."""

import json
import os
import random
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
CLIENTS_DIRECTORY = REPOSITORY_ROOT / ".clients"
URINGLOG = os.environ["URINGLOG"]
TIMEOUT_S = 120
SINGLE_NODE_SETTINGS = [
    "group.initial.rebalance.delay.ms=0",
    "offsets.topic.num.partitions=4",
    "offsets.topic.replication.factor=1",
    "share.coordinator.state.topic.min.isr=1",
    "share.coordinator.state.topic.num.partitions=4",
    "share.coordinator.state.topic.replication.factor=1",
    "transaction.state.log.min.isr=1",
    "transaction.state.log.num.partitions=4",
    "transaction.state.log.replication.factor=1",
]


class CheckError(Exception):
    """An assertion of a conformance check failed."""


class CommandOutput(NamedTuple):
    stdout: str
    stderr: str


def require(condition: object, message: str) -> None:
    if not condition:
        raise CheckError(message)


def wait_until(predicate: Callable[[], object], timeout_message: str) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not predicate():
        require(time.monotonic() < deadline, f"timed out after {TIMEOUT_S} s: {timeout_message}")
        time.sleep(0.2)


def run_cli_json(address: str, arguments: str) -> Any:  # noqa: ANN401
    """Runs uringlog with `arguments` and --json against `address`. Returns the parsed stdout."""
    return json.loads(
        run_command([URINGLOG, *arguments.split(), "--json", "--bootstrap-server", address]).stdout
    )


def run_command(command: list[str], stdin: str = "", timeout_s: int = TIMEOUT_S) -> CommandOutput:
    """Runs `command` in the repository root. Raises CheckError if the exit status is not 0."""
    result = subprocess.run(
        command, input=stdin, capture_output=True, text=True, timeout=timeout_s, cwd=REPOSITORY_ROOT
    )
    require(
        result.returncode == 0,
        f"{command[:9]} exited with status {result.returncode}:\n"
        f"{result.stdout[-3000:]}{result.stderr[-3000:]}",
    )
    return CommandOutput(result.stdout, result.stderr)


def build_java_command(main_class: str) -> list[str]:
    class_path = (
        f"{CLIENTS_DIRECTORY}/classes:{CLIENTS_DIRECTORY}/kafka/libs/*"
        f":{CLIENTS_DIRECTORY}/streams/*"
    )
    return ["java", "-Xmx1g", "-XX:TieredStopAtLevel=1", "-cp", class_path, main_class]


# These ports are below Linux's ephemeral range, so no socket that binds port 0 takes one of them.
CANDIDATE_PORTS = random.sample(range(20000, 32768), 5000)


def allocate_port() -> int:
    """Removes ports from CANDIDATE_PORTS until one is unbound, and returns that port."""
    while True:
        port = CANDIDATE_PORTS.pop()
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@contextmanager
def run_uringlog(
    data_directory: Path, port: int, *flags: str, kill_on_exit: bool = False
) -> Iterator[subprocess.Popen[str]]:
    """Starts a broker, and yields its process once it is listening.

    On exit, sends SIGKILL if `kill_on_exit` is set. Otherwise sends SIGTERM and requires status 0.
    """
    command = [
        URINGLOG,
        "serve",
        "--temporary",
        "--quiet",
        "--data-dir",
        str(data_directory),
        *flags,
    ]
    command += ["--listen", f"127.0.0.1:{port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as broker:
        try:
            require(
                broker.stdout and "listening" in broker.stdout.readline(),
                f"the broker did not start listening on port {port}",
            )
            yield broker
            if not kill_on_exit:
                broker.terminate()
                require(
                    broker.wait(TIMEOUT_S) == 0,
                    f"the broker exited with status {broker.returncode} on SIGTERM, expected 0",
                )
        finally:
            broker.kill()


@contextmanager
def run_kafka(directory: Path, *extra_settings: str, port: int = 0) -> Iterator[str]:
    """Starts a single Apache Kafka node with `extra_settings`, and yields its address."""
    directory.mkdir(parents=True, exist_ok=True)
    port = port or allocate_port()
    controller_address = f"127.0.0.1:{allocate_port()}"
    config_file = directory / "server.properties"
    config_file.write_text(
        "process.roles=broker,controller\nnode.id=1\ncontroller.listener.names=CONTROLLER\n"
        f"controller.quorum.voters=1@{controller_address}\nlog.dirs={directory}/data\n"
        f"listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://{controller_address}\n"
        + "\n".join([*SINGLE_NODE_SETTINGS, *extra_settings])
    )
    cluster_id = "dXJpbmdsb2ctdGVzdGluZw"
    storage_tool = build_java_command("kafka.tools.StorageTool")
    run_command([*storage_tool, "format", "-t", cluster_id, "-c", str(config_file)])
    command = [*build_java_command("kafka.Kafka"), str(config_file)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + TIMEOUT_S
            while not is_listening(port):
                require(
                    process.poll() is None and time.monotonic() < deadline,
                    f"Kafka exited, or did not listen on port {port} within {TIMEOUT_S} s",
                )
                time.sleep(0.2)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
