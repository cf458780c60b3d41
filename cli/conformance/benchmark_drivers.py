"""Runs a benchmark suite through the drivers of the Java client and librdkafka."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from processes import CLIENTS_DIRECTORY, URINGLOG, require, run_command
from secure_broker import ADMIN, SecureBroker

KEYED_SUITE = """
rate = 1000
warmup = "0s"
duration = "500ms"
repeats = 1
partitions = 4
[[load]]
partitioning = "key"
key-size = "4-30"
headers = "0-3"
record-size = "64-256:3+1KiB:1"
fan-out = 2
"""
TRANSACTIONAL_LOAD = """
[[load]]
transaction-size = 50
abort-share = 0.4
payload = "json"
compression = "lz4"
batch-size = "16KiB"
"""


def check_suite(suite: str, client: str, expected_received_count: int, *target_flags: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        suite_path = Path(directory, "suite.toml")
        suite_path.write_text(f'client = "{client}"{suite}')
        flags = ["--out", directory, "--kafka-home", str(CLIENTS_DIRECTORY / "kafka")]
        run_command([URINGLOG, "suite", str(suite_path), *flags, *target_flags], timeout_s=300)
        cell = json.loads(Path(directory, "result.json").read_text())["cells"][0]
    counts = [cell["received"], cell["e2e_latency_us"]["count"], cell["ack_latency_us"]["count"]]
    expected_counts = [expected_received_count, expected_received_count, cell["sent"]]
    require(counts == expected_counts, f"expected counts {expected_counts}, but found {counts}")


def check_driver(address: str, client: str) -> None:
    """Checks keys, headers, two groups, compression and aborted transactions."""
    check_suite(KEYED_SUITE + TRANSACTIONAL_LOAD, client, 1500, "--bootstrap-server", address)


def check_librdkafka_driver_with_sasl(broker: SecureBroker) -> None:
    credentials = replace(ADMIN, protocol="SASL_PLAINTEXT")
    config_path = broker.write_config_file(broker.build_java_settings(credentials))
    flags = ["--bootstrap-server", broker.addresses[credentials.protocol]]
    check_suite(KEYED_SUITE, "librdkafka", 1000, *flags, "--command-config", str(config_path))
