"""Closes raw sockets at each protocol stage, which client libraries cannot do."""

import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress

from processes import TIMEOUT_S, require
from secure_broker import ALICE, SecureBroker

# Kafka API keys.
FETCH = 1
METADATA = 3
SASL_HANDSHAKE = 17
SASL_AUTHENTICATE = 36
# A Kafka error code.
SASL_AUTHENTICATION_FAILED = 58


def encode_string(text: str) -> bytes:
    return len(text).to_bytes(2) + text.encode()


def add_length_prefix(body: bytes) -> bytes:
    return len(body).to_bytes(4) + body


class DisconnectInjector:
    """Runs `scenarios`, each of which disconnects during a handshake or a request.

    Each connection uses a new client id.
    """

    def __init__(self, broker: SecureBroker) -> None:
        self.broker = broker
        self.connection_count = 0
        self.tls_context = ssl.create_default_context(cafile=broker.directory / "ca.pem")
        self.scenarios: list[Callable[[], socket.socket]] = [
            self.send_partial_frame,
            self.start_plaintext_fetch,
            self.start_tls_handshake,
            self.send_sasl_handshake,
            self.send_wrong_password,
            self.pipeline_metadata_requests,
            self.start_authenticated_fetch,
        ]

    def drop_connection(self) -> None:
        self.connection_count += 1
        with (
            self.scenarios[self.connection_count % len(self.scenarios)]() as connection,
            suppress(OSError),
        ):
            # SO_LINGER with a timeout of 0 resets every second connection. The number of scenarios
            # is odd, so each scenario alternates between a reset and a normal close.
            linger = struct.pack("ii", self.connection_count % 2, 0)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)

    def open_connection(self, listener: str) -> socket.socket:
        host, port = self.broker.addresses[listener].split(":")
        return socket.create_connection((host, int(port)), TIMEOUT_S)

    def encode_request(self, api_key: int, version: int, body: bytes) -> bytes:
        return add_length_prefix(
            struct.pack(">hhi", api_key, version, 0)
            + encode_string(f"dropped-{self.connection_count}")
            + body
        )

    def send_sasl_request(self, connection: socket.socket, request: bytes) -> int:
        """Sends the SASL `request` on `connection`, and returns the response's error code."""
        connection.sendall(request)
        with connection.makefile("rb") as reader:
            response = reader.read(int.from_bytes(reader.read(4)))
        require(response, "the broker closed the connection without responding to a SASL request")
        return int.from_bytes(response[4:6])

    def authenticate_connection(self, password: str, expected_code: int) -> socket.socket:
        connection = self.send_sasl_handshake()
        token = add_length_prefix(f"\0{ALICE.user}\0{password}".encode())
        error_code = self.send_sasl_request(
            connection, self.encode_request(SASL_AUTHENTICATE, 1, token)
        )
        require(
            error_code == expected_code,
            f"SaslAuthenticate returned error code {error_code}, expected {expected_code}",
        )
        return connection

    def send_long_poll_fetch(self, connection: socket.socket) -> socket.socket:
        """Sends a Fetch for the empty topic `idle`, with a maximum wait of one hour."""
        fetch_fields = struct.pack(">iiiibi", -1, 3_600_000, 1, 1 << 20, 0, 1)
        topic_fields = encode_string("idle") + struct.pack(">iiqi", 1, 0, 0, 1 << 20)
        connection.sendall(self.encode_request(FETCH, 4, fetch_fields + topic_fields))
        return connection

    def send_partial_frame(self) -> socket.socket:
        connection = self.open_connection("PLAINTEXT")
        connection.sendall(self.encode_request(METADATA, 1, bytes(20_000))[:10_000])
        return connection

    def start_plaintext_fetch(self) -> socket.socket:
        return self.send_long_poll_fetch(self.open_connection("PLAINTEXT"))

    def start_tls_handshake(self) -> socket.socket:
        connection = self.open_connection("SASL_SSL")
        client_hello = ssl.MemoryBIO()
        with suppress(ssl.SSLWantReadError):
            self.tls_context.wrap_bio(
                ssl.MemoryBIO(), client_hello, False, "127.0.0.1"
            ).do_handshake()
        connection.sendall(client_hello.read())
        require(connection.recv(1), "the broker closed the connection after the TLS ClientHello")
        return connection

    def send_sasl_handshake(self) -> socket.socket:
        connection = self.tls_context.wrap_socket(
            self.open_connection("SASL_SSL"), server_hostname="127.0.0.1"
        )
        error_code = self.send_sasl_request(
            connection, self.encode_request(SASL_HANDSHAKE, 1, encode_string("PLAIN"))
        )
        require(error_code == 0, f"SaslHandshake returned error code {error_code}, expected 0")
        return connection

    def send_wrong_password(self) -> socket.socket:
        return self.authenticate_connection("wrong", SASL_AUTHENTICATION_FAILED)

    def pipeline_metadata_requests(self) -> socket.socket:
        """Sends 20 Metadata requests, and reads none of the responses."""
        connection = self.authenticate_connection(ALICE.password, 0)
        connection.sendall(self.encode_request(METADATA, 1, struct.pack(">i", -1)) * 20)
        return connection

    def start_authenticated_fetch(self) -> socket.socket:
        return self.send_long_poll_fetch(self.authenticate_connection(ALICE.password, 0))
