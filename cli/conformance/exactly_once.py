"""Checks that Kafka's TransactionalMessageCopier and a Streams application process each record
exactly once while the application and the broker are repeatedly killed."""

import random
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from processes import (
    TIMEOUT_S,
    URINGLOG,
    allocate_port,
    build_java_command,
    require,
    run_cli_json,
    run_command,
    run_uringlog,
)

COPIER_RECORD_COUNT = 1_000_000
STREAMS_RECORD_COUNT = 120_000
KILL_COUNT = 12
BROKER_FLAGS = ["--set=log.segment.bytes=1MiB", "--set=log.retention.check.interval.ms=100"]


def produce_lines(address: str, topic: str, lines: list[str]) -> None:
    run_command(["kcat", "-b", address, "-t", topic, "-P"], "".join(f"{line}\n" for line in lines))


def read_topic(address: str, topic: str, isolation: str = "committed") -> list[str]:
    command = ["kcat", "-b", address, "-t", topic, "-C", "-e", "-q", "-f", "%k %s\n"]
    return run_command([*command, f"-Xisolation.level=read_{isolation}"]).stdout.splitlines()


class Supervisor:
    """Runs a broker and the process from `build_command`, and restarts that process on exit."""

    def __init__(self, directory: Path, build_command: Callable[[str], list[str]]) -> None:
        self.directory = directory
        self.port = allocate_port()
        self.rng = random.Random(3)
        self.address = f"127.0.0.1:{self.port}"
        self.command = build_command(self.address)
        self.broker_context = ExitStack()
        self.application: subprocess.Popen[bytes] | None = None
        directory.mkdir()

    def restart_broker(self) -> None:
        self.broker_context.close()
        flags = [f"--set=io.backend={self.rng.choice(['io_uring', 'plain'])}", *BROKER_FLAGS]
        flags += [f"--set=sync.before.ack={self.rng.choice(['true', 'false'])}"]
        self.broker_context.enter_context(
            run_uringlog(self.directory / "data", self.port, *flags, kill_on_exit=True)
        )

    def kill_application(self) -> None:
        if self.application:
            self.application.kill()
            self.application.wait()

    def run_until(self, get_progress: Callable[[], int], target: int) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        log_path = self.directory / "application.log"
        while get_progress() < target:
            if self.application is None or self.application.poll() is not None:
                with log_path.open("a") as log_file:
                    self.application = subprocess.Popen(
                        self.command, stdout=log_file, stderr=log_file
                    )
            require(
                time.monotonic() < deadline,
                f"the application's progress did not reach {target} within {TIMEOUT_S} s:\n"
                f"{log_path.read_text()[-3000:]}",
            )
            time.sleep(0.02)

    def inject_crash(self, round_index: int) -> None:
        """Kills the broker (`round_index` % 4 is 0 or 1), the application (2), or both (3)."""
        if round_index % 4 >= 2:
            self.kill_application()
        if round_index % 4 != 2:
            self.restart_broker()

    def close(self) -> None:
        self.kill_application()
        self.broker_context.close()


def check_message_copier(directory: Path) -> None:
    flags = "--input-topic in --input-partition 0 --output-topic out --consumer-group copier"
    flags += " --transactional-id copier --transaction-size 500 --enable-random-aborts"
    # A restarted TransactionalMessageCopier fetches its committed offsets before it fences the
    # previous producer, so it blocks until the open transaction times out.
    flags += " --transaction-timeout 2000"
    command = build_java_command("org.apache.kafka.tools.TransactionalMessageCopier")
    supervisor = Supervisor(
        directory, lambda address: [*command, *flags.split(), "--broker-list", address]
    )

    def get_copied_count() -> int:
        rows = run_cli_json(supervisor.address, "groups describe --all-groups")
        return sum(row["current_offset"] or 0 for row in rows)

    try:
        supervisor.restart_broker()
        run_cli_json(supervisor.address, "topics create --topic out --partitions 4")
        produce_lines(
            supervisor.address, "in", [str(value) for value in range(COPIER_RECORD_COUNT)]
        )
        for round_index in range(2 * KILL_COUNT):
            target_count = get_copied_count() + supervisor.rng.randrange(
                COPIER_RECORD_COUNT // KILL_COUNT // 3
            )
            require(
                target_count < COPIER_RECORD_COUNT,
                f"the copier would finish before kill {round_index + 1} of {2 * KILL_COUNT}",
            )
            supervisor.run_until(get_copied_count, target_count + 1)
            supervisor.inject_crash(round_index)
        supervisor.run_until(get_copied_count, COPIER_RECORD_COUNT)
        value_counts = Counter(int(line) for line in read_topic(supervisor.address, "out"))
        require(
            value_counts == Counter(range(COPIER_RECORD_COUNT)),
            f"topic 'out' lost or duplicated records: {value_counts.total()} stored,"
            f" {len(value_counts)} distinct, expected {COPIER_RECORD_COUNT}",
        )
        require(
            len(read_topic(supervisor.address, "out", "uncommitted")) > COPIER_RECORD_COUNT,
            "topic 'out' has no aborted records, so aborts were not tested",
        )
    finally:
        supervisor.close()
    run_command([URINGLOG, "verify", str(directory / "data")])


def check_streams_counter(directory: Path) -> None:
    """Checks a Kafka Streams counter's output. Produces records before each injected crash."""
    state_directory = str(directory / "state")
    supervisor = Supervisor(
        directory,
        lambda address: [
            *build_java_command("StreamsCounter"),
            address,
            state_directory,
            "words",
            "counts",
        ],
    )
    words = [f"word-{supervisor.rng.randrange(500)}" for _ in range(STREAMS_RECORD_COUNT)]

    def get_output_bytes() -> int:
        return sum(path.stat().st_size for path in directory.glob("data/counts-*/*.log"))

    try:
        supervisor.restart_broker()
        for topic in ["words", "counts"]:
            run_cli_json(supervisor.address, f"topics create --topic {topic} --partitions 3")
        for round_index in range(KILL_COUNT):
            target_bytes = get_output_bytes() + supervisor.rng.randrange(
                STREAMS_RECORD_COUNT // KILL_COUNT * 10
            )
            produce_lines(supervisor.address, "words", words[round_index::KILL_COUNT])
            supervisor.run_until(get_output_bytes, target_bytes + 1)
            supervisor.inject_crash(round_index)
        supervisor.run_until(
            lambda: len(read_topic(supervisor.address, "counts")), STREAMS_RECORD_COUNT
        )
        counts_by_word: dict[str, list[int]] = defaultdict(list)
        for word, count in map(str.split, read_topic(supervisor.address, "counts")):
            counts_by_word[word].append(int(count))
        expected = {word: list(range(1, count + 1)) for word, count in Counter(words).items()}
        require(
            counts_by_word == expected,
            "topic 'counts' lost or duplicated an update: expected 1, 2, 3, ... for each word",
        )
        require(
            len(read_topic(supervisor.address, "counts", "uncommitted")) > len(words),
            "topic 'counts' has no aborted records, so aborts were not tested",
        )
    finally:
        supervisor.close()
    run_command([URINGLOG, "verify", str(directory / "data")])
