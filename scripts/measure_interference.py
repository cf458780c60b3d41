#!/usr/bin/env python3
"""Measures a quiet producer's latency beside background work, and the writes of a compaction.

Usage: scripts/measure_interference.py URINGLOG_BINARY [SCENARIO...]

The broker runs on its default settings on the first core, in a temporary directory under target/,
and every client runs on the last core. The script prints Markdown tables, needs 4 GB of disk space,
and takes about seven minutes.
"""

import gzip
import json
import os
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

ROUND_COUNT = 5
ACKS_VALUES = ("1", "all")
WINDOW_SECONDS = 3
QUIET_RECORDS_PER_SECOND = 500
SCRAPED_PARTITION_COUNT = 2000
GZIP_CONNECTION_COUNT = 20
GZIP_BATCH_COUNT = 4
GZIP_VALUE_BYTES = 62_500_000
BACKLOG_RECORD_COUNT = 1_000_000
BACKLOG_BYTES_PER_SECOND = 100_000_000
# A hypervisor can stall the disk for this long while it reclaims the pages that an eviction frees.
PAGE_RECLAIM_SECONDS = 6
COMPACTED_KEY_COUNT = 3_000_000
COMPACTION_KEY_COUNTS = (500_000, 5_000_000)

# Makes one request, or does one unit of waiting. It is called until the window ends.
type Step = Callable[[], object]


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@dataclass
class Broker:
    binary: str
    directory: Path
    port: int
    metrics_port: int
    process_id: int

    def run_command(self, arguments: str, input_bytes: bytes | None = None) -> None:
        command = [self.binary, *arguments.split(), f"--bootstrap-server=127.0.0.1:{self.port}"]
        subprocess.run(command, input=input_bytes, stdout=subprocess.DEVNULL, check=True)

    def create_filled_topic(self, topic: str, key_count: int, value_bytes: int) -> None:
        """Creates `topic` with one record for each of `key_count` keys."""
        self.run_command(f"topics create --topic {topic} --config segment.bytes=16MiB")
        line_format = b"key-%012d\t" + b"v" * value_bytes + b"\n"
        lines = b"".join(line_format % index for index in range(key_count))
        self.run_command(f"produce --topic {topic} --property parse.key=true", lines)

    def start_compaction(self, topic: str) -> None:
        self.run_command(f"configs alter --topic {topic} --add-config cleanup.policy=compact")

    def read_process_counter(self, file_name: str, counter_name: str) -> int:
        lines = Path(f"/proc/{self.process_id}/{file_name}").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(counter_name))

    def get_cpu_seconds(self) -> float:
        tasks = Path(f"/proc/{self.process_id}/task").glob("*/schedstat")
        return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9

    def wait_until_idle(self) -> None:
        previous_seconds = -1.0
        while abs((cpu_seconds := self.get_cpu_seconds()) - previous_seconds) > 0.05:
            previous_seconds = cpu_seconds
            time.sleep(1)

    def connect(self, stack: ExitStack) -> socket.socket:
        return stack.enter_context(socket.create_connection(("127.0.0.1", self.port), timeout=120))


@contextmanager
def start_broker(binary: str, core: int) -> Iterator[Broker]:
    target_directory = Path(__file__).parent.parent / "target"
    target_directory.mkdir(exist_ok=True)
    port, metrics_port = find_free_port(), find_free_port()
    with tempfile.TemporaryDirectory(dir=target_directory) as directory:
        command = ["taskset", "-c", str(core), binary, "serve", "--quiet"]
        command += [f"--data-dir={directory}/data", f"--listen=127.0.0.1:{port}"]
        command += [f"--metrics=127.0.0.1:{metrics_port}"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            try:
                broker = Broker(binary, Path(directory), port, metrics_port, process.pid)
                broker.wait_until_idle()
                yield broker
            finally:
                process.kill()


def call_api(connection: socket.socket, api_key: int, version: int, body: bytes) -> bytes:
    """Sends one request, and returns the response without its length and header."""
    header = struct.pack(">hhih", api_key, version, 0, -1)
    connection.sendall(struct.pack(">i", len(header) + len(body)) + header + body)
    with connection.makefile("rb") as reader:
        return reader.read(int.from_bytes(reader.read(4)))[4:]


def encode_topic_array(topic: str, partition_count: int) -> bytes:
    return struct.pack(f">ih{len(topic)}si", 1, len(topic), topic.encode(), partition_count)


def encode_varint(value: int) -> bytes:
    """Encodes the non-negative `value` as a zigzag varint."""
    groups = [value * 2 >> shift & 0x7F for shift in range(0, value.bit_length() + 1, 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def compute_crc32c(data: bytes) -> int:
    checksum = 0xFFFFFFFF
    for byte in data:
        checksum ^= byte
        for _ in range(8):
            checksum = checksum >> 1 ^ 0x82F63B78 * (checksum & 1)
    return checksum ^ 0xFFFFFFFF


@cache
def build_gzip_request() -> bytes:
    """Returns a Produce request of about 250 kB that decompresses to 250 MB."""
    record = b"\0\0\0\1" + encode_varint(GZIP_VALUE_BYTES) + bytes(GZIP_VALUE_BYTES + 1)
    now_ms = time.time_ns() // 1_000_000
    fields = struct.pack(">hiqqqhii", 1, 0, now_ms, now_ms, -1, -1, -1, 1)
    fields += gzip.compress(encode_varint(len(record)) + record)
    batch = struct.pack(">qiibI", 0, len(fields) + 9, -1, 2, compute_crc32c(fields)) + fields
    request = struct.pack(">hhi", -1, 1, 60_000) + encode_topic_array("gzip", GZIP_BATCH_COUNT)
    for partition in range(GZIP_BATCH_COUNT):
        request += struct.pack(">ii", partition, len(batch)) + batch
    return request


def prepare_gzip(broker: Broker, stack: ExitStack) -> list[Step]:
    broker.run_command(
        f"topics create --if-not-exists --topic gzip --partitions {GZIP_BATCH_COUNT}"
    )
    request = build_gzip_request()
    error_position = len(encode_topic_array("gzip", 0)) + 4

    def produce_request(connection: socket.socket) -> None:
        (error_code,) = struct.unpack_from(
            ">h", call_api(connection, 0, 3, request), error_position
        )
        if error_code != 0:
            raise RuntimeError(f"the gzip produce failed with error code {error_code}")

    return [partial(produce_request, broker.connect(stack)) for _ in range(GZIP_CONNECTION_COUNT)]


def prepare_scrape(broker: Broker, stack: ExitStack) -> list[Step]:
    broker.run_command(
        f"topics create --if-not-exists --topic wide --partitions {SCRAPED_PARTITION_COUNT}"
    )

    def scrape_metrics() -> None:
        with urllib.request.urlopen(f"http://127.0.0.1:{broker.metrics_port}/metrics") as response:
            response.read()
        time.sleep(1)

    return [scrape_metrics]


def prepare_backlog(broker: Broker, stack: ExitStack) -> list[Step]:
    partition_directory = broker.directory / "data/backlog-0"
    if not partition_directory.exists():
        broker.create_filled_topic("backlog", BACKLOG_RECORD_COUNT, 1000)
        # Records are read without verification for a few seconds after they are written.
        time.sleep(10)
    for path in partition_directory.glob("*.log"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    time.sleep(PAGE_RECLAIM_SECONDS)
    connection = broker.connect(stack)
    topic_array = encode_topic_array("backlog", 1)
    fetch_offset = 0

    def fetch_records() -> None:
        nonlocal fetch_offset
        start_time = time.monotonic()
        request = struct.pack(">iiiib", -1, 500, 1, 50 << 20, 0) + topic_array
        response = call_api(
            connection, 1, 4, request + struct.pack(">iqi", 0, fetch_offset, 1 << 20)
        )
        position = 4 + len(topic_array) + 30
        if position >= len(response):
            raise RuntimeError(f"the fetch at offset {fetch_offset} returned no records")
        while position < len(response):
            base_offset, length, last_delta = struct.unpack_from(">qi11xi", response, position)
            fetch_offset = base_offset + last_delta + 1
            position += 12 + length
        time.sleep(max(0, start_time + len(response) / BACKLOG_BYTES_PER_SECOND - time.monotonic()))

    return [fetch_records]


def prepare_compaction(broker: Broker, stack: ExitStack) -> list[Step]:
    broker.create_filled_topic("compacted", COMPACTED_KEY_COUNT, 100)
    # On a file system with the `discard` option, a deletion delays syncs for several seconds.
    stack.callback(time.sleep, 10)
    stack.callback(broker.run_command, "topics delete --topic compacted")

    def compact_topic() -> None:
        time.sleep(0.3)
        broker.start_compaction("compacted")
        time.sleep(WINDOW_SECONDS)

    return [compact_topic]


SCENARIOS: dict[str, Callable[[Broker, ExitStack], list[Step]]] = {
    "alone": lambda broker, stack: [],
    "backlog": prepare_backlog,
    "compaction": prepare_compaction,
    "scrape": prepare_scrape,
    "gzip": prepare_gzip,
}


def measure_latencies(broker: Broker, scenario: str) -> list[dict[str, float]]:
    """Returns the acknowledgement latency of a quiet producer for each of `ACKS_VALUES`."""
    is_finished = threading.Event()

    def repeat_step(step: Step) -> None:
        while not is_finished.is_set():
            step()

    with ExitStack() as stack, ThreadPoolExecutor(GZIP_CONNECTION_COUNT) as executor:
        steps = SCENARIOS[scenario](broker, stack)
        os.sync()
        broker.wait_until_idle()
        output_directory = stack.enter_context(tempfile.TemporaryDirectory(dir=broker.directory))
        suite_path = broker.directory / "quiet.toml"
        suite_path.write_text(
            f"record-size = 100\nrate = {QUIET_RECORDS_PER_SECOND}\nfan-out = 0\n"
            f'repeats = 1\nwarmup = "300ms"\nduration = "{WINDOW_SECONDS}s"\n'
            + "".join(f'[[load]]\nname = "acks {acks}"\nacks = "{acks}"\n' for acks in ACKS_VALUES)
        )
        futures = [executor.submit(repeat_step, step) for step in steps]
        try:
            broker.run_command(f"suite {suite_path} --out {output_directory}")
        finally:
            is_finished.set()
        for future in futures:
            future.result()
        (cell,) = json.loads(Path(output_directory, "result.json").read_text())["cells"]
        run = (cell.get("disturbed_runs", []) + cell["runs"])[0]
        return [load["ack_latency_us"] for load in run["concurrent_loads"]]


def print_latencies(binary: str, core: int, scenarios: list[str]) -> None:
    latencies: dict[tuple[str, str], list[dict[str, float]]] = defaultdict(list)
    with start_broker(binary, core) as broker:
        for _ in range(ROUND_COUNT):
            for scenario in scenarios:
                for acks, latency in zip(
                    ACKS_VALUES, measure_latencies(broker, scenario), strict=True
                ):
                    latencies[acks, scenario].append(latency)
    print("| acks | Background work | p50, µs | p99, µs | Maximum, µs |\n|---|---|--:|--:|--:|")
    for labels, runs in sorted(latencies.items()):
        columns = [[run[statistic] for run in runs] for statistic in ("p50", "p99", "max")]
        cells = [
            f"{statistics.median(values):,.0f} ({min(values):,.0f}–{max(values):,.0f})"
            for values in columns
        ]
        print("|", " | ".join([*labels, *cells]), "|")
    print(f"\nEach value is the median and the range of {ROUND_COUNT} interleaved runs.\n")


def print_compaction_writes(binary: str, core: int) -> None:
    print("| Distinct keys | Written by compaction, MB | Peak memory, MiB |\n|--:|--:|--:|")
    for key_count in COMPACTION_KEY_COUNTS:
        with start_broker(binary, core) as broker:
            broker.create_filled_topic("compacted", key_count, 100)
            # Compaction waits for the checkpoint of the last segment.
            time.sleep(6)
            start_bytes = broker.read_process_counter("io", "write_bytes")
            broker.start_compaction("compacted")
            broker.wait_until_idle()
            written_bytes = broker.read_process_counter("io", "write_bytes") - start_bytes
            peak_mebibytes = broker.read_process_counter("status", "VmHWM") >> 10
        print(f"| {key_count:,} | {written_bytes / 1e6:,.0f} | {peak_mebibytes} |")


def main() -> None:
    known_names = [*SCENARIOS, "writes"]
    names = sys.argv[2:] or known_names
    if len(sys.argv) < 2 or not set(names) <= set(known_names):
        sys.exit(f"{__doc__}\nThe scenarios are {', '.join(known_names)}.")
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[-1:])
    if scenarios := [name for name in names if name in SCENARIOS]:
        print_latencies(sys.argv[1], cores[0], scenarios)
    if "writes" in names:
        print_compaction_writes(sys.argv[1], cores[0])


if __name__ == "__main__":
    main()
