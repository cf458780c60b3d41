"""Runs franz-go's and librdkafka's test suites. A test that passes against Kafka must also pass
against uringlog."""

import json
import os
import re
import shlex
import subprocess
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from local_cluster import run_cluster
from processes import (
    CLIENTS_DIRECTORY,
    allocate_port,
    build_java_command,
    require,
    run_kafka,
    run_uringlog,
)

# Maps each feature that uringlog lacks to a pattern for the names of the tests that need it.
UNSUPPORTED_FEATURES = {
    "share groups": "Share",
    "group configs": "do_test_DescribeConfigs",
    "Kerberos settings": "do_test_(Incremental)?AlterConfigs",
}
QUICK_FRANZ_GO_PATTERN = (
    "^Test(Consume|Group[^E]|Issue|Pause|Produce|Purge|SetOffset|Add|Direct|Txn)"
)
# SOURCE_DEPENDENT_TEST reads franz-go's source tree, so it also fails against Kafka.
SOURCE_DEPENDENT_TEST = "TestOptValuesCoversEveryOption"
QUICK_EXCLUDE_PATTERN = "Share|TooOld"
QUICK_LIBRDKAFKA_TESTS = "0001 0005 0008 0011 0012 0018 0020 0029 0031 0042 0054 0060 0073 0089"
QUICK_LIBRDKAFKA_TESTS += " 0099 0102 0129"
# The ids of the librdkafka tests that require an OIDC server.
OIDC_TESTS = ["0126"]
BROKER_SETTINGS = ["num.partitions=4", "group.min.session.timeout.ms=1000"]
BROKER_SETTINGS += ["group.initial.rebalance.delay.ms=0"]
GROUP_PROTOCOLS = ["classic", "consumer"]
LIBRDKAFKA_DIRECTORY = CLIENTS_DIRECTORY / "librdkafka"
LOG_DIRECTORY = CLIENTS_DIRECTORY / "logs"
TIMEOUT_S = 900

# Maps each test name to "pass", "fail" or "skip".
TestResults = dict[str, str]


def capture_output(
    log_name: str, command: list[str], directory: Path, environment: dict[str, str]
) -> str:
    """Runs `command`, and returns its output for any exit status. Also logs to LOG_DIRECTORY."""
    LOG_DIRECTORY.mkdir(exist_ok=True)
    log_path = LOG_DIRECTORY / f"{log_name}.log"
    with log_path.open("w") as log_file:
        timeout_prefix = ["timeout", "--signal=KILL", str(TIMEOUT_S)]
        subprocess.run(
            [*timeout_prefix, *command],
            cwd=directory,
            env=os.environ | environment,
            stdout=log_file,
            stderr=log_file,
            check=False,
        )
    return log_path.read_text(errors="replace")


def run_franz_go_tests(
    broker_label: str, address: str, pattern: str, replication_factor: int = 1
) -> TestResults:
    """Runs each franz-go test that matches `pattern` in its own process, to isolate panics."""
    test_binary = str(CLIENTS_DIRECTORY / "go/kgo.test")
    environment = {
        "KGO_SEEDS": address,
        "KGO_TEST_RF": str(replication_factor),
        "KGO_TEST_RECORDS": "10000",
    }

    def run_test(name: str) -> TestResults:
        command = [test_binary, "-test.v", "-test.timeout=3m", f"-test.run=^{name}$"]
        output = capture_output(f"{broker_label}-{name}", command, CLIENTS_DIRECTORY, environment)
        status_match = re.search(rf"(?m)^--- (PASS|SKIP): {name} ", output)
        return {f"franz-go {name}": status_match[1].lower() if status_match else "fail"}

    test_names = capture_output(
        f"{broker_label}-list",
        [test_binary, f"-test.list={pattern}"],
        CLIENTS_DIRECTORY,
        environment,
    ).split()
    test_names = [
        name
        for name in test_names
        if name.startswith("Test")
        and (pattern == "." or not re.search(QUICK_EXCLUDE_PATTERN, name))
    ]
    return run_in_parallel(4, [partial(run_test, name) for name in test_names])


def run_librdkafka_tests(
    broker_label: str, address: str, temp_directory: Path, test_ids: list[str]
) -> TestResults:
    """Runs `test_ids` (NUMBER or NUMBER:SUBTEST) in quick mode, once per group protocol."""
    config_file = temp_directory / f"{broker_label}.conf"
    config_file.write_text(
        f"metadata.broker.list={address}\ntest.timeout.multiplier=2\ntest.topic.random=true\n"
    )
    # The inherited LD_LIBRARY_PATH would load kcat's librdkafka instead of the one under test.
    environment = {
        "RDKAFKA_TEST_CONF": str(config_file),
        "TEST_KAFKA_VERSION": "4.4.0",
        "LD_LIBRARY_PATH": "",
    }
    environment |= {"KAFKA_PATH": str(temp_directory), "BROKERS": address}
    topics_script = temp_directory / "bin/kafka-topics.sh"
    topics_script.parent.mkdir(exist_ok=True)
    topic_command = build_java_command("org.apache.kafka.tools.TopicCommand")
    topics_script.write_text(f'#!/bin/sh\nexec {shlex.join(topic_command)} "$@"\n')
    topics_script.chmod(0o755)

    def run_test(protocol: str, test_id: str) -> TestResults:
        test_number, _, subtest = test_id.partition(":")
        test_environment = {"TESTS": test_number, "TEST_CONSUMER_GROUP_PROTOCOL": protocol} | (
            {"SUBTESTS": subtest} if subtest else {}
        )
        command = [str(LIBRDKAFKA_DIRECTORY / "build/tests/test-runner"), "-L", "-K", "-Q", "-p1"]
        output = capture_output(
            f"{broker_label}-{protocol}-{test_id}",
            command,
            LIBRDKAFKA_DIRECTORY / "source/tests",
            environment | test_environment,
        )
        statuses = re.findall(
            rf"(?m)^\|\S* {test_number}\w+ +\|.*?(PASSED|FAILED|SKIPPED|RUNNING)", output
        )
        has_succeeded = "ALL TESTS PASSED" in output
        return {
            f"librdkafka {protocol} {test_id}": "fail"
            if not has_succeeded
            else "pass"
            if "PASSED" in statuses
            else "skip"
        }

    # The protocols run sequentially, because both runs of a test use the same group id.
    classic_results, consumer_results = (
        run_in_parallel(8, [partial(run_test, protocol, test_id) for test_id in test_ids])
        for protocol in GROUP_PROTOCOLS
    )
    return classic_results | consumer_results


def list_librdkafka_tests() -> list[str]:
    """Lists the ids of the librdkafka tests that require a broker.

    The admin test, 0081, is split into its subtests, because one failure would skip the rest.
    """
    runner_source = (LIBRDKAFKA_DIRECTORY / "source/tests/test.c").read_text()
    declarations = re.findall(r"_TEST\((\d{4})_(\w+,\s*[^,)]+)", runner_source)
    # The share consumer tests are excluded: in quick mode nearly all pass without running anything.
    test_numbers = {
        test_number
        for test_number, name_and_flags in declarations
        if not re.search("LOCAL|MANUAL|share_consumer", name_and_flags)
    }
    subtests = re.findall(
        r"(?m)^(?:static void )?(do_test_[A-Z]\w+)\(",
        (LIBRDKAFKA_DIRECTORY / "source/tests/0081-admin.c").read_text(),
    )
    return sorted(test_numbers - {"0081", *OIDC_TESTS}) + [
        f"0081:{subtest}" for subtest in subtests
    ]


def run_in_parallel(thread_count: int, tests: list[Callable[[], TestResults]]) -> TestResults:
    with ThreadPoolExecutor(thread_count) as pool:
        return {
            name: status
            for results in pool.map(lambda test: test(), tests)
            for name, status in results.items()
        }


def run_against_uringlog(
    temp_directory: Path, franz_go_pattern: str, librdkafka_tests: list[str]
) -> TestResults:
    port = allocate_port()
    with run_uringlog(
        temp_directory / "data", port, *(f"--set={setting}" for setting in BROKER_SETTINGS)
    ):
        address = f"127.0.0.1:{port}"
        franz_go_results = run_franz_go_tests("ours", address, franz_go_pattern)
        return franz_go_results | run_librdkafka_tests(
            "ours", address, temp_directory, librdkafka_tests
        )


def run_quick_suites(temp_directory: Path) -> None:
    results = run_against_uringlog(
        temp_directory, QUICK_FRANZ_GO_PATTERN, QUICK_LIBRDKAFKA_TESTS.split()
    )
    failed_tests = [name for name, status in results.items() if status != "pass"]
    require(
        len(results) > 20 and not failed_tests,
        f"{len(results)} tests ran (expected more than 20), and these did not pass"
        f" (see {LOG_DIRECTORY}): {failed_tests}",
    )


def run_replicated_suite(temp_directory: Path, pattern: str) -> None:
    """Runs the franz-go tests that match `pattern` on a cluster, with replication factor 3."""
    with run_cluster(
        temp_directory / "nodes", *(f"--set={setting}" for setting in BROKER_SETTINGS)
    ) as cluster:
        results = run_franz_go_tests("replicated", cluster.bootstrap_servers, pattern, 3)
    print("franz-go with three replicas", sorted(Counter(results.values()).items()))
    failed_tests = [
        name
        for name, status in results.items()
        if status == "fail" and SOURCE_DEPENDENT_TEST not in name
    ]
    require(
        len(results) > 10 and not failed_tests,
        f"{len(results)} tests ran (expected more than 10), and these failed"
        f" (see {LOG_DIRECTORY}): {failed_tests}",
    )


def run_full_suites(temp_directory: Path) -> None:
    """Runs the franz-go and librdkafka suites on Kafka and uringlog, and prints result counts."""
    test_ids = list_librdkafka_tests()
    with run_kafka(temp_directory / "kafka", *BROKER_SETTINGS) as address:
        kafka_results = run_franz_go_tests("kafka", address, ".") | run_librdkafka_tests(
            "kafka", address, temp_directory, test_ids
        )
    uringlog_results = run_against_uringlog(temp_directory, ".", test_ids)
    (LOG_DIRECTORY / "results.json").write_text(
        json.dumps({"kafka": kafka_results, "uringlog": uringlog_results}, indent=1)
    )
    for broker_label, results in [("Kafka", kafka_results), ("uringlog", uringlog_results)]:
        print(
            broker_label,
            sorted(
                Counter(
                    (name.rsplit(" ", 1)[0], status) for name, status in results.items()
                ).items()
            ),
        )
    kafka_only_passes = {
        name
        for name, status in kafka_results.items()
        if status == "pass" and uringlog_results[name] != "pass"
    }
    for feature, pattern in UNSUPPORTED_FEATURES.items():
        expected_failures = {name for name in kafka_only_passes if re.search(pattern, name)}
        print(f"{len(expected_failures)} tests need {feature}")
        kafka_only_passes -= expected_failures
    require(
        not kafka_only_passes,
        f"these tests pass only against Kafka (see {LOG_DIRECTORY}): {sorted(kafka_only_passes)}",
    )
