"""Runs real clients and Kafka's tools against uringlog. Invoked by scripts/conformance."""

import os
import random
import re
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import access_control
import benchmark_drivers
import client_suites
import cluster_operations
import exactly_once
import kafka_tools
import security
from clients import COMMAND_BUILDERS, GROUP_MEMBERS
from consumer_groups import check_group_rebalance
from crash_recovery import KILL_COUNT, check_commits_survive_kills, check_records_survive_kills
from processes import (
    URINGLOG,
    CheckError,
    allocate_port,
    build_java_command,
    require,
    run_command,
    run_kafka,
    run_uringlog,
)

# Cargo would rebuild aws-lc-sys and its dependents under the PKG_CONFIG_PATH of .clients/env.
CARGO_TEST_COMMAND = ["env", "--unset=PKG_CONFIG_PATH", "cargo", "test", "--workspace"]
CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
PARTITION_COUNT = 3
RECORDS_PER_ROUND = 3000
TOPICS = {f"{client}-{codec}": (client, codec) for client in COMMAND_BUILDERS for codec in CODECS}

check_results: list[bool] = []


def run_check(description: str, check: Callable[[], object]) -> None:
    try:
        check()
    except Exception as error:
        print(f"FAILED {description}: {type(error).__name__}: {error}", flush=True)
        check_results.append(False)
    else:
        print(f"ok     {description}", flush=True)
        check_results.append(True)


def check_each_topic(description: str, check: Callable[[str], None]) -> None:
    with ThreadPoolExecutor(3) as pool:
        list(
            pool.map(
                lambda topic: run_check(f"{description}: {topic}", partial(check, topic)), TOPICS
            )
        )


def generate_value(key: int) -> str:
    rng = random.Random(key)
    return rng.randbytes(rng.randrange(1, 300)).hex() + "x" * 300


def produce_records(address: str, first_key: int, topic: str) -> None:
    client, codec = TOPICS[topic]
    lines = (
        f"{key} {generate_value(key)}\n" for key in range(first_key, first_key + RECORDS_PER_ROUND)
    )
    run_command(COMMAND_BUILDERS[client]("produce", address, topic, codec), "".join(lines))


def verify_records(address: str, record_count: int, topic: str) -> None:
    client, codec = TOPICS[topic]
    output = run_command(
        COMMAND_BUILDERS[client]("consume", address, topic, str(record_count))
    ).stdout
    keys_by_partition: dict[str, list[int]] = defaultdict(list)
    for line in output.splitlines():
        partition, offset, key, *value_and_headers = line.split()
        expected_offset = len(keys_by_partition[partition])
        require(
            int(offset) == expected_offset,
            f"partition {partition} returned offset {offset}, expected {expected_offset}",
        )
        require(
            value_and_headers == [generate_value(int(key)), f"codec={codec}"],
            f"the value or header of record {key} differs from what was produced",
        )
        keys_by_partition[partition].append(int(key))
    require(
        len(keys_by_partition) == PARTITION_COUNT,
        f"{len(keys_by_partition)} partitions have records, expected {PARTITION_COUNT}",
    )
    require(
        all(keys == sorted(keys) for keys in keys_by_partition.values()),
        f"a partition of {topic} has records out of produce order",
    )
    require(
        sorted(sum(keys_by_partition.values(), [])) == list(range(record_count)),
        f"{topic} has lost or duplicated records: expected keys 0 to {record_count - 1} once each",
    )


def run_dump_log_segments(files: list[Path], *flags: str) -> str:
    """Runs DumpLogSegments on `files`, and returns its stdout. Fails if it reports corruption."""
    command = build_java_command("org.apache.kafka.tools.DumpLogSegments")
    stdout, stderr = run_command([*command, *flags, "--files", ",".join(map(str, files))])
    # DumpLogSegments prints a "Non-consecutive" warning for every uncompressed segment whose base
    # offset is not 0, including segments written by Kafka.
    stderr = re.sub(r"(?m)^Non-consecutive .*/0*(\d+)\.log\n  -1 is followed by \1$", "", stderr)
    error_lines = [line for line in stderr.splitlines() if not re.match("SLF4J|WARNING|$", line)]
    error_lines += re.findall(r".*(?:isvalid: false|invalid bytes).*", stdout)
    require(not error_lines, "\n".join(error_lines[:10]))
    return stdout


def verify_segments(data_directory: Path) -> None:
    """Checks the record count and codec of each of TOPICS in the segments of `data_directory`."""
    output = run_dump_log_segments(sorted(data_directory.glob("[!_]*/*.log")), "--deep-iteration")
    record_counts: dict[str, int] = defaultdict(int)
    codecs: dict[str, set[str]] = defaultdict(set)
    for section in output.split("Dumping ")[1:]:
        topic = Path(section.split("\n", 1)[0]).parent.name.rsplit("-", 1)[0]
        record_counts[topic] += section.count("| offset:")
        codecs[topic].update(re.findall(r"compresscodec: (\w+)", section))
    require(
        record_counts == dict.fromkeys(TOPICS, 2 * RECORDS_PER_ROUND),
        f"DumpLogSegments counted {record_counts}, expected {2 * RECORDS_PER_ROUND} per topic",
    )
    for topic, (_, codec) in TOPICS.items():
        # A client may send a batch uncompressed if compression does not reduce its size.
        require(
            {codec} <= codecs[topic] <= {codec, "none"},
            f"{topic} has batches with codecs {codecs[topic]}, expected {codec}",
        )


def verify_indexes(data_directory: Path) -> None:
    segments = list(data_directory.glob("[!_]*/*.log"))
    indexes = sorted(data_directory.glob("[!_]*/*index"))
    require(
        len(segments) > len(TOPICS) * PARTITION_COUNT,
        f"no segment has rolled: {len(TOPICS)} topics have {len(segments)} segments",
    )
    require(
        len(indexes) == 2 * len(segments),
        f"{len(segments)} segments have {len(indexes)} index files, expected 2 per segment",
    )
    output = run_dump_log_segments(indexes, "--max-message-size", str(2 << 20))
    require(
        output.count("position:") > 100 and output.count("timestamp:") > 20,
        "expected more than 100 offset index entries and more than 20 time index entries",
    )
    run_dump_log_segments(indexes, "--index-sanity-check")

    # Negative control: DumpLogSegments must detect a corrupt index entry.
    largest_index = max(data_directory.glob("[!_]*/*.index"), key=lambda path: path.stat().st_size)
    corrupt_index = (
        Path(shutil.copytree(largest_index.parent, data_directory.with_name("copy")))
        / largest_index.name
    )
    corrupt_index.write_bytes((2**30).to_bytes(4) + largest_index.read_bytes()[4:])
    try:
        run_dump_log_segments([corrupt_index], "--verify-index-only")
    except CheckError:
        return
    raise CheckError(f"DumpLogSegments did not detect the corrupt entry in {corrupt_index}")


def check_clients_across_restart(temp_directory: Path, backend: str) -> None:
    cores = sorted(os.sched_getaffinity(0))[:2]
    require(len(cores) == 2, f"this check needs 2 cores, but the CPU affinity is {cores}")
    flags = ["--cores", f"{cores[0]},{cores[1]}", f"--set=io.backend={backend}"]
    flags += [f"--set=num.partitions={PARTITION_COUNT}", "--set=log.segment.bytes=1MiB"]
    data_directory = temp_directory / backend / "data"
    port = allocate_port()
    address = f"127.0.0.1:{port}"
    with run_uringlog(data_directory, port, *flags):
        check_each_topic(f"{backend}, produce", partial(produce_records, address, 0))
    with run_uringlog(data_directory, port, *flags):
        produce_second_round = partial(produce_records, address, RECORDS_PER_ROUND)
        check_each_topic(f"{backend}, produce after a restart", produce_second_round)
        verify_both_rounds = partial(verify_records, address, 2 * RECORDS_PER_ROUND)
        check_each_topic(f"{backend}, consume", verify_both_rounds)
    run_check(
        f"{backend}, DumpLogSegments reads the segments", partial(verify_segments, data_directory)
    )
    run_check(
        f"{backend}, DumpLogSegments verifies the indexes", partial(verify_indexes, data_directory)
    )


def check_responses_match_kafka(address: str) -> None:
    command = [*CARGO_TEST_COMMAND, "--test", "broker", "--", "kafka::", "--skip=::plain"]
    command += ["differential::", "--include-ignored"]
    output = run_command(["env", f"URINGLOG_TEST_KAFKA={address}", *command], timeout_s=900).stdout
    require(re.search(r"ok\. [1-9]\d+ passed", output), f"{command} ran fewer than 10 tests")


def check_authorization_matches_kafka(temp_directory: Path) -> None:
    port = allocate_port()
    controller_address = f"127.0.0.1:{allocate_port()}"
    plaintext_address = f"127.0.0.1:{port}"
    sasl_address = f"127.0.0.1:{allocate_port()}"
    login_module = "org.apache.kafka.common.security.scram.ScramLoginModule"
    settings = [
        f"listeners=PLAINTEXT://{plaintext_address},SASL_PLAINTEXT://{sasl_address},"
        f"CONTROLLER://{controller_address}",
        f"controller.quorum.voters=1@{controller_address}",
        "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,"
        "SASL_PLAINTEXT:SASL_PLAINTEXT",
        "super.users=User:ANONYMOUS",
        "sasl.enabled.mechanisms=SCRAM-SHA-256",
        f"listener.name.sasl_plaintext.scram-sha-256.sasl.jaas.config={login_module} required;",
    ]
    environment = [
        f"URINGLOG_TEST_KAFKA={plaintext_address}",
        f"URINGLOG_TEST_KAFKA_SASL={sasl_address}",
    ]
    command = [*CARGO_TEST_COMMAND, "--test", "broker", "--", "security::authorization::"]
    with run_kafka(temp_directory / "authorization", *settings, port=port):
        output = run_command(["env", *environment, *command], timeout_s=900).stdout
    require("ok. 1 passed" in output, f"{command} did not run exactly 1 test")


def check_cli_against_kafka(address: str) -> None:
    command = [*CARGO_TEST_COMMAND, "--test", "cli", "--", "client::"]
    output = run_command(["env", f"URINGLOG_TEST_KAFKA={address}", *command], timeout_s=900).stdout
    require(re.search(r"ok\. [1-9]\d* passed", output), f"{command} ran no tests")


def run_group_and_tool_checks(temp_directory: Path) -> None:
    port = allocate_port()
    address = f"127.0.0.1:{port}"
    with run_uringlog(temp_directory / "groups", port), ThreadPoolExecutor(5) as pool:
        for client in GROUP_MEMBERS:
            pool.submit(
                run_check,
                f"a group of {client} consumers rebalances",
                partial(check_group_rebalance, address, client),
            )
        for check in kafka_tools.CHECKS:
            pool.submit(run_check, f"Kafka's tools: {check.__name__}", partial(check, address))


def run_driver_checks(temp_directory: Path) -> None:
    port = allocate_port()
    with run_uringlog(temp_directory / "drivers", port), ThreadPoolExecutor(2) as pool:
        for client in ["java", "librdkafka"]:
            pool.submit(
                run_check,
                f"a benchmark suite runs through the {client} driver",
                partial(benchmark_drivers.check_driver, f"127.0.0.1:{port}", client),
            )


def run_kafka_checks(temp_directory: Path) -> None:
    run_check(
        "Kafka requires the same ACLs", partial(check_authorization_matches_kafka, temp_directory)
    )
    # Kafka's periodic expiration of idle groups would change its responses during the tests.
    with run_kafka(
        temp_directory / "kafka", "offsets.retention.check.interval.ms=86400000"
    ) as address:
        run_check("Kafka returns the same responses", partial(check_responses_match_kafka, address))
        run_check(
            "uringlog's client commands work against Kafka",
            partial(check_cli_against_kafka, address),
        )
        bench_command = [URINGLOG, "bench", "--bootstrap-server", address, "--duration=100ms"]
        bench_command += ["--warmup=0s", "--batch-size=16KiB", "--partitions=3"]
        flag_sets = ["--acks=0,1", "--acks=all --compression=" + ",".join(CODECS)]
        for flags in [*flag_sets, "--transaction-size=50 --abort-share=0.3"]:
            run_check(
                f"uringlog bench runs against Kafka: {flags}",
                partial(run_command, [*bench_command, *flags.split()]),
            )


def run_client_checks(temp_directory: Path) -> None:
    for backend in ["io_uring", "plain"]:
        run_check(
            f"{backend}, the broker starts and stops",
            partial(check_clients_across_restart, temp_directory, backend),
        )


def run_crash_recovery_checks(temp_directory: Path) -> None:
    run_check(
        f"{KILL_COUNT} broker kills lose or duplicate no record",
        partial(check_records_survive_kills, temp_directory / "kills"),
    )
    run_check(
        "broker kills lose no committed offset",
        partial(check_commits_survive_kills, temp_directory / "commits"),
    )


def run_transaction_checks(temp_directory: Path) -> None:
    for check in [exactly_once.check_message_copier, exactly_once.check_streams_counter]:
        name = check.__name__
        run_check(f"exactly-once across kills: {name}", partial(check, temp_directory / name))


def run_cluster_checks(temp_directory: Path) -> None:
    for check in cluster_operations.CHECKS:
        run_check(f"cluster: {check.__name__}", partial(check, temp_directory / check.__name__))
    run_check(
        "franz-go's quick tests with three replicas",
        partial(
            client_suites.run_replicated_suite, temp_directory, client_suites.QUICK_FRANZ_GO_PATTERN
        ),
    )


def run_security_checks(temp_directory: Path) -> None:
    with security.run_broker_with_all_listeners(temp_directory) as broker:
        with ThreadPoolExecutor(6) as pool:
            for description, check in (access_control.CHECKS | security.CHECKS).items():
                pool.submit(run_check, description, partial(check, broker))
            pool.submit(
                run_check,
                "the librdkafka driver accepts a Java client.properties",
                partial(benchmark_drivers.check_librdkafka_driver_with_sasl, broker),
            )
        run_check(
            "rejected clients stored no records",
            partial(security.check_rejected_records_not_stored, broker),
        )
        run_check("promtool accepts the metrics", partial(security.check_metrics, broker))
    run_check(
        "no broker file contains a plaintext password",
        partial(security.check_no_plaintext_passwords, broker),
    )


def run_chaos_checks(temp_directory: Path, seed_count: int = 1, round_count: int = 6) -> None:
    command = [
        "unshare",
        "--map-root-user",
        "--net",
        sys.executable,
        str(Path(__file__).with_name("chaos.py")),
    ]
    for seed in map(str, range(seed_count)):
        arguments = [str(temp_directory / seed), seed, str(round_count)]
        print(run_command([*command, *arguments], timeout_s=900).stdout, end="")


DEFAULT_PARTS: dict[str, Callable[[Path], None]] = {
    "clients": run_client_checks,
    "kills": run_crash_recovery_checks,
    "groups": run_group_and_tool_checks,
    "drivers": run_driver_checks,
    "transactions": run_transaction_checks,
    "security": run_security_checks,
    "kafka": run_kafka_checks,
    "quick-suites": client_suites.run_quick_suites,
    "cluster": run_cluster_checks,
    "chaos": run_chaos_checks,
}
# The entries of LONG_PARTS run only when they are named on the command line.
LONG_PARTS: dict[str, Callable[[Path], None]] = {
    "suites": client_suites.run_full_suites,
    "replicated-suite": partial(client_suites.run_replicated_suite, pattern="."),
    "long-chaos": partial(run_chaos_checks, seed_count=3, round_count=18),
}


def main() -> int:
    selected_parts = sys.argv[1:] or list(DEFAULT_PARTS)
    all_parts = DEFAULT_PARTS | LONG_PARTS
    if not set(selected_parts) <= set(all_parts):
        sys.exit(f"error: unknown part in {selected_parts}; the parts are {', '.join(all_parts)}")
    for name in selected_parts:
        start_time = time.monotonic()
        with tempfile.TemporaryDirectory() as temp_directory:
            run_check(name, partial(all_parts[name], Path(temp_directory)))
        print(f"part {name} took {time.monotonic() - start_time:.0f} s", flush=True)
    print(f"{check_results.count(True)} passed, {check_results.count(False)} failed")
    return 0 if all(check_results) else 1


if __name__ == "__main__":
    sys.exit(main())
