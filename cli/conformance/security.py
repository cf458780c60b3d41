"""Checks that real clients authenticate with each mechanism, and fail with invalid credentials."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from access_control import CAROL
from certificates import STORE_PASSWORD, generate_java_keystores, generate_pem_files
from clients import COMMAND_BUILDERS, add_config_file
from consumer_groups import run_group_member
from processes import CLIENTS_DIRECTORY, URINGLOG, require, run_command, wait_until
from secure_broker import (
    ADMIN,
    ANONYMOUS,
    PASSWORDS,
    Credentials,
    SecureBroker,
    Settings,
    build_store_settings,
    run_secure_broker,
)


class RejectionCase(NamedTuple):
    credentials: Credentials
    listener: str
    # The regex that the client's stderr must match, to distinguish a rejection from other errors.
    error_pattern: str


CLIENT_NAMES = ["java", "kcat", "confluent-kafka", "franz-go"]
LISTENERS = {name: name for name in ["SASL_SSL", "SASL_PLAINTEXT", "SSL", "PLAINTEXT"]}
AUTH_METHODS = {
    "tls-plain": Credentials("SASL_SSL", "PLAIN"),
    "tls-scram-256": Credentials("SASL_SSL", "SCRAM-SHA-256"),
    "tls-scram-512": Credentials("SASL_SSL", "SCRAM-SHA-512"),
    "mutual-tls": Credentials("SSL", key_file="client.pem"),
    "sasl-plaintext": Credentials("SASL_PLAINTEXT", "SCRAM-SHA-256"),
}
WRONG_PASSWORD = "wrong-secret-c3e8"
SASL_ERROR_PATTERN = (
    "SaslAuthenticationException|SASL authentication error|SASL_AUTHENTICATION_FAILED"
)
REJECTION_CASES = {
    "a wrong PLAIN password": RejectionCase(
        replace(ADMIN, password=WRONG_PASSWORD), "SASL_SSL", SASL_ERROR_PATTERN
    ),
    "a wrong SCRAM password": RejectionCase(
        replace(AUTH_METHODS["tls-scram-512"], password=WRONG_PASSWORD),
        "SASL_SSL",
        SASL_ERROR_PATTERN,
    ),
    "an untrusted certificate": RejectionCase(
        Credentials("SSL", key_file="untrusted.pem"),
        "SSL",
        "SslAuthenticationException|alert|remote error: tls",
    ),
    "no SASL handshake": RejectionCase(
        ANONYMOUS,
        "SASL_PLAINTEXT",
        "TimeoutException|Disconnected|is SASL missing",
    ),
}
# The Java client reports a closed connection only when the timeouts in SHORT_TIMEOUTS expire.
SHORT_TIMEOUTS = dict.fromkeys(
    ["max.block.ms", "default.api.timeout.ms", "request.timeout.ms"], "4000"
)
# INPUT_LINES totals about 240 kB, so it spans multiple 16 KiB TLS records.
INPUT_LINES = [f"{key} {str(key) * 300}" for key in range(300)]
PROTECTED_TOPIC = "guarded"


@contextmanager
def run_broker_with_all_listeners(directory: Path) -> Iterator[SecureBroker]:
    generate_pem_files(directory)
    generate_java_keystores(directory)
    settings = {"super.users": "User:admin;User:CN=client", "quota.window.num": "2"}
    settings |= build_store_settings("ssl.truststore", directory / "ca.pem")
    settings |= {f"listener.name.{name}.ssl.client.auth": "required" for name in ["ssl", "stores"]}
    settings |= build_pkcs12_settings(directory, "broker", "listener.name.stores.")
    with run_secure_broker(directory, LISTENERS | {"STORES": "SSL"}, settings) as broker:
        broker.run_cli(f"produce --topic {PROTECTED_TOPIC} --header codec=none", "kept\n")
        yield broker


def build_pkcs12_settings(directory: Path, keystore_name: str, prefix: str = "") -> Settings:
    keystore_settings = build_store_settings(
        f"{prefix}ssl.keystore", directory / f"{keystore_name}.p12", STORE_PASSWORD
    )
    return keystore_settings | build_store_settings(
        f"{prefix}ssl.truststore", directory / "trust.p12", STORE_PASSWORD
    )


def check_round_trip(client: str, auth_method: str, broker: SecureBroker) -> None:
    credentials = AUTH_METHODS[auth_method]
    topic = f"{client}-{auth_method}"
    config_file = broker.write_config_file(
        broker.build_java_settings(credentials)
        if client == "java"
        else broker.build_librdkafka_settings(credentials)
    )

    def build_command(action: str, argument: str) -> list[str]:
        return add_config_file(
            COMMAND_BUILDERS[client](
                action, broker.addresses[credentials.protocol], topic, argument
            ),
            config_file,
        )

    run_command(build_command("produce", "none"), "".join(f"{line}\n" for line in INPUT_LINES))
    actual = run_command(build_command("consume", str(len(INPUT_LINES)))).stdout.splitlines()
    expected = [f"0 {offset} {line} codec=none" for offset, line in enumerate(INPUT_LINES)]
    require(
        actual == expected,
        f"the {len(actual)} records consumed from {topic} differ from the {len(expected)} produced",
    )
    if auth_method == "tls-scram-512":
        with run_group_member(build_command("group", "default")) as consumed:
            wait_until(
                lambda: len(consumed) == len(INPUT_LINES),
                f"group {topic} did not consume all {len(INPUT_LINES)} records",
            )
        offsets = broker.run_cli(f"groups describe --group {topic} --json")
        require(
            re.search(r'"lag":\s*0\b', offsets),
            f"group {topic} has offsets {offsets}, expected lag 0",
        )


def require_rejection(command: list[str], error_pattern: str) -> None:
    """Requires `command` to fail, with empty stdout and with `error_pattern` in its stderr.

    Some clients retry indefinitely, so the process is killed 1 s after it prints the error.
    """
    with (
        tempfile.NamedTemporaryFile() as stderr_file,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr_file, text=True
        ) as process,
    ):
        read_stderr = Path(stderr_file.name).read_text
        try:
            with suppress(subprocess.TimeoutExpired):
                process.communicate("0 intruder\n", 0.1)
            wait_until(
                lambda: process.poll() is not None or re.search(error_pattern, read_stderr()),
                f"the client neither exited nor printed an error matching {error_pattern}",
            )
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
        finally:
            process.kill()
        stdout, _ = process.communicate()
        require(
            process.returncode != 0 and not stdout,
            f"the client was not rejected: exit status {process.returncode}, stdout {stdout!r}",
        )
        require(
            re.search(error_pattern, read_stderr()),
            f"the client's stderr does not match {error_pattern}:\n{read_stderr()[-2000:]}",
        )


def check_client_rejected(client: str, case_name: str, broker: SecureBroker) -> None:
    credentials, listener, error_pattern = REJECTION_CASES[case_name]
    address = broker.addresses[listener]
    settings = (
        broker.build_java_settings(credentials)
        if client == "java"
        else broker.build_librdkafka_settings(credentials)
    )
    # Apply SHORT_TIMEOUTS only if a timeout is the expected error. On a loaded host, they could
    # expire before an authentication error is received.
    if client == "java" and "TimeoutException" in error_pattern:
        settings |= SHORT_TIMEOUTS
    config_file = broker.write_config_file(settings | {"bootstrap.servers": address})
    for action, argument in [("produce", "none"), ("consume", "1")]:
        # With -q, kcat would not print the error.
        command = [
            token
            for token in COMMAND_BUILDERS[client](action, address, PROTECTED_TOPIC, argument)
            if token != "-q"
        ]
        require_rejection(add_config_file(command, config_file), error_pattern)


def check_pkcs12_keystores(broker: SecureBroker) -> None:
    address = broker.addresses["STORES"]
    config_file = broker.write_config_file(
        {"security.protocol": "SSL"} | build_pkcs12_settings(broker.directory, "client")
    )
    run_command(
        add_config_file(
            COMMAND_BUILDERS["java"]("produce", address, "stores", "none"), config_file
        ),
        "key value\n",
    )
    flags = f"--topic stores --from-beginning --until-end --bootstrap-server {address}"
    output = run_command(
        [URINGLOG, "consume", *flags.split(), "--command-config", str(config_file)]
    ).stdout
    require(output == "value\n", f"uringlog consume printed {output!r}, expected 'value\\n'")


def check_rejected_records_not_stored(broker: SecureBroker) -> None:
    output = broker.run_cli(f"consume --topic {PROTECTED_TOPIC} --from-beginning --until-end")
    require(output == "kept\n", f"topic '{PROTECTED_TOPIC}' has {output!r}, expected 'kept\\n'")


def check_metrics(broker: SecureBroker) -> None:
    for path in ["/healthz", "/readyz"]:
        broker.http_get(path)
    metrics_text = broker.http_get("/metrics")
    for pattern in [r"uringlog_\S+", "process_resident_memory_bytes", "process_open_fds"]:
        require(
            re.search(rf"(?m)^{pattern} [1-9]", metrics_text),
            f"no metric matching {pattern} has a value of at least 1",
        )
    run_command(
        [str(CLIENTS_DIRECTORY / "promtool/usr/bin/promtool"), "check", "metrics"], metrics_text
    )


def check_no_plaintext_passwords(broker: SecureBroker) -> None:
    passwords = [*PASSWORDS.values(), CAROL.password, WRONG_PASSWORD, STORE_PASSWORD]
    data_files = [path for path in (broker.directory / "data").rglob("*") if path.is_file()]
    require(
        data_files and broker.log_path.stat().st_size,
        f"the data directory or the broker's log in {broker.directory} is empty",
    )
    for path in [broker.log_path, broker.directory / "users", *data_files]:
        content = path.read_bytes()
        leaked_passwords = [password for password in passwords if password.encode() in content]
        require(not leaked_passwords, f"{path} contains the passwords {leaked_passwords}")


CHECKS: dict[str, Callable[[SecureBroker], None]] = {
    **{
        f"{client} produces and consumes with {auth_method}": partial(
            check_round_trip, client, auth_method
        )
        for auth_method in AUTH_METHODS
        for client in CLIENT_NAMES
    },
    **{
        f"{client} with {case_name} is rejected": partial(check_client_rejected, client, case_name)
        for case_name in REJECTION_CASES
        for client in CLIENT_NAMES
    },
    "the broker and uringlog consume load keytool's PKCS12 stores": check_pkcs12_keystores,
}
