"""Generates keys and certificates for loopback, with openssl and Java's keytool."""

import shutil
from pathlib import Path

from processes import run_command

STORE_PASSWORD = "store-secret-5d1c"
NEW_KEY_FLAGS = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
# Python's default TLS context rejects a CA certificate without the key usage extension.
CA_FLAGS = "-subj /CN=authority -addext keyUsage=critical,keyCertSign"
X509_EXTENSIONS = (
    "subjectAltName=IP:127.0.0.1,DNS:localhost\nextendedKeyUsage=serverAuth,clientAuth\n"
)


def run_in_directory(directory: Path, command: str, stdin: str = "") -> str:
    return run_command(["env", "--chdir", str(directory), *command.split()], stdin).stdout


def sign_certificate(directory: Path, ca_name: str, csr: str) -> str:
    ca_flags = f"-CA {ca_name}.pem -CAkey {ca_name}.key -CAcreateserial"
    return run_in_directory(
        directory, f"openssl x509 -req -days 30 {ca_flags} -extfile extensions", csr
    )


def generate_pem_files(directory: Path) -> None:
    """Writes ca.pem, and a key with its certificate to broker.pem, client.pem and untrusted.pem.

    untrusted.pem has the same subject as client.pem, and its CA has the same subject as ca.pem.
    Otherwise a client would not send the certificate, because its issuer would not be among the
    CA names that the broker requests.
    """
    (directory / "extensions").write_text(X509_EXTENSIONS)
    for name in ["ca", "other-ca"]:
        output_flags = f"-keyout {name}.key -out {name}.pem"
        run_in_directory(
            directory, f"openssl req -x509 -days 30 {NEW_KEY_FLAGS} {CA_FLAGS} {output_flags}"
        )
    for name, subject, ca_name in [
        ("broker", "broker", "ca"),
        ("client", "client", "ca"),
        ("untrusted", "client", "other-ca"),
    ]:
        csr = run_in_directory(
            directory, f"openssl req -new {NEW_KEY_FLAGS} -subj /CN={subject} -keyout {name}.pem"
        )
        with (directory / f"{name}.pem").open("a") as file:
            file.write(sign_certificate(directory, ca_name, csr))


def generate_java_keystores(directory: Path) -> None:
    """Writes trust.p12, broker.p12 and client.p12, following the steps in Kafka's documentation."""

    def run_keytool(store_name: str, arguments: str, stdin: str = "") -> str:
        store_flags = f"-storetype PKCS12 -keystore {store_name}.p12 -storepass {STORE_PASSWORD}"
        return run_in_directory(
            directory, f"keytool -J-XX:TieredStopAtLevel=1 {arguments} {store_flags}", stdin
        )

    run_keytool("trust", "-importcert -noprompt -alias ca -file ca.pem")
    for name in ["broker", "client"]:
        shutil.copy(directory / "trust.p12", directory / f"{name}.p12")
        run_keytool(name, f"-genkeypair -alias own -keyalg RSA -keysize 2048 -dname CN={name}")
        certificate = sign_certificate(directory, "ca", run_keytool(name, "-certreq -alias own"))
        run_keytool(name, "-importcert -alias own", certificate)
