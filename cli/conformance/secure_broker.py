"""Runs a broker with TLS and SASL listeners, and builds each client's settings to connect to it."""

import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kafka_tools import run_kafka_tool
from processes import TIMEOUT_S, URINGLOG, allocate_port, require, run_command

Settings = dict[str, str]

PASSWORDS = {"admin": "admin-secret-91be", "alice": "alice-secret-07fa"}


@dataclass(frozen=True)
class Credentials:
    """Client credentials. `protocol` is also the listener name, and `key_file` is a PEM file."""

    protocol: str
    mechanism: str = ""
    user: str = "admin"
    password: str = PASSWORDS["admin"]
    key_file: str = ""


ADMIN = Credentials("SASL_SSL", "PLAIN")
ALICE = Credentials("SASL_SSL", "SCRAM-SHA-256", "alice", PASSWORDS["alice"])
ANONYMOUS = Credentials("PLAINTEXT")


class SecureBroker:
    def __init__(self, directory: Path, listeners: Settings) -> None:
        self.directory = directory
        self.log_path = directory / "broker.log"
        self.addresses = {name: f"127.0.0.1:{allocate_port()}" for name in listeners}
        self.metrics_address = f"127.0.0.1:{allocate_port()}"
        self.pid = 0

    def write_config_file(self, settings: Settings) -> Path:
        with tempfile.NamedTemporaryFile("w", dir=self.directory, delete=False) as file:
            file.writelines(f"{name}={value}\n" for name, value in settings.items())
        return Path(file.name)

    def build_librdkafka_settings(self, credentials: Credentials) -> Settings:
        settings = {"bootstrap.servers": self.addresses[credentials.protocol]}
        settings["security.protocol"] = credentials.protocol
        if credentials.protocol.endswith("SSL"):
            settings["ssl.ca.location"] = f"{self.directory}/ca.pem"
        if credentials.key_file:
            setting_names = ["ssl.key.location", "ssl.certificate.location"]
            settings |= dict.fromkeys(setting_names, f"{self.directory}/{credentials.key_file}")
        if credentials.mechanism:
            settings["sasl.mechanism"] = credentials.mechanism
            settings |= {"sasl.username": credentials.user, "sasl.password": credentials.password}
        return settings

    def build_java_settings(self, credentials: Credentials) -> Settings:
        settings = {"security.protocol": credentials.protocol}
        if credentials.protocol.endswith("SSL"):
            settings |= build_store_settings("ssl.truststore", self.directory / "ca.pem")
        if credentials.key_file:
            settings |= build_store_settings("ssl.keystore", self.directory / credentials.key_file)
        if credentials.mechanism:
            module_prefix = "plain.Plain" if credentials.mechanism == "PLAIN" else "scram.Scram"
            settings["sasl.mechanism"] = credentials.mechanism
            settings["sasl.jaas.config"] = (
                f"org.apache.kafka.common.security.{module_prefix}LoginModule required"
                f' username="{credentials.user}" password="{credentials.password}";'
            )
        return settings

    def run_cli(self, arguments: str, stdin: str = "", credentials: Credentials = ADMIN) -> str:
        """Runs uringlog with `arguments` and `credentials`, and returns its stdout."""
        flags = ["--bootstrap-server", self.addresses[credentials.protocol]]
        flags += [
            "--command-config",
            str(self.write_config_file(self.build_java_settings(credentials))),
        ]
        return run_command([URINGLOG, *arguments.split(), *flags], stdin).stdout

    def run_kafka_tool(self, tool: str, arguments: str, *expected_patterns: str) -> str:
        """Runs the Kafka `tool` with `arguments` as ADMIN, and returns its stdout."""
        arguments += f" --command-config {self.write_config_file(self.build_java_settings(ADMIN))}"
        return run_kafka_tool(tool, self.addresses[ADMIN.protocol], arguments, *expected_patterns)

    def http_get(self, path: str) -> str:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.metrics_address}{path}", timeout=TIMEOUT_S) as response:
            return str(response.read().decode())


def build_store_settings(prefix: str, file: Path, password: str = "") -> Settings:
    """Returns the settings of a keystore or truststore: PKCS12 with a `password`, otherwise PEM."""
    settings = {f"{prefix}.type": "PKCS12" if password else "PEM", f"{prefix}.location": str(file)}
    return settings | ({f"{prefix}.password": password} if password else {})


@contextmanager
def run_secure_broker(
    directory: Path, listeners: Settings, extra_settings: Settings
) -> Iterator[SecureBroker]:
    """Starts a broker with the users in PASSWORDS, and stops it on exit.

    `listeners` maps each listener name to its security protocol. `directory` must contain the files
    from `generate_pem_files`.
    """
    broker = SecureBroker(directory, listeners)
    users_file = directory / "users"
    for user, password in PASSWORDS.items():
        run_command([URINGLOG, "users", "add", user, "--file", str(users_file)], password + "\n")
    addresses = ",".join(f"{name}://{address}" for name, address in broker.addresses.items())
    settings = dict.fromkeys(["listeners", "advertised.listeners"], addresses)
    settings["listener.security.protocol.map"] = ",".join(map(":".join, listeners.items()))
    settings["sasl.users.file"] = str(users_file)
    settings |= build_store_settings("ssl.keystore", directory / "broker.pem")
    config_file = broker.write_config_file(settings | extra_settings)
    command = [URINGLOG, "serve", "--temporary", "--config", str(config_file)]
    command += ["--data-dir", str(directory / "data"), "--metrics", broker.metrics_address]
    with (
        broker.log_path.open("w") as log_file,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log_file, text=True) as process,
    ):
        try:
            is_ready = process.stdout and "listening" in process.stdout.readline()
            require(is_ready, f"the broker did not start:\n{broker.log_path.read_text()}")
            broker.pid = process.pid
            yield broker
            process.terminate()
            require(
                process.wait(TIMEOUT_S) == 0,
                f"the broker exited with status {process.returncode} on SIGTERM, expected 0",
            )
        finally:
            if process.poll():
                print(
                    f"Tail of the broker's log:\n{broker.log_path.read_text()[-3000:]}", flush=True
                )
            process.kill()
