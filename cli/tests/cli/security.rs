//! Tests of the client commands and `bench` against a broker and a cluster with SASL_SSL and ACLs.

use std::fs;
use std::path::Path;

use rcgen::generate_simple_self_signed;

use crate::support::*;
use crate::test_cluster::TestCluster;

const ADMIN_PASSWORD: &str = "pass-of-admin";
const ALICE_PASSWORD: &str = "pass-of-alice";

/// Writes the broker's properties, a users file that contains only `admin`, and client properties
/// for `admin` and `alice`.
fn write_security_files(directory: &Path, host: &str) {
    let certified_key = generate_simple_self_signed([host.into()]).unwrap();
    let write_file = |file_name: &str, file_contents: String| {
        fs::write(directory.join(file_name), file_contents).unwrap()
    };
    write_file(
        "keystore.pem",
        certified_key.signing_key.serialize_pem() + &certified_key.cert.pem(),
    );
    write_file("trusted.pem", certified_key.cert.pem());
    write_file("secret", "0123456789abcdef".into());
    write_file("server", "listeners=SASL_SSL://127.0.0.1:0\nssl.keystore.type=PEM\nssl.keystore.location=keystore.pem\nsasl.users.file=users\ncluster.secret.file=secret\nsuper.users=User:admin".into());
    for (user, password, mechanism) in
        [("admin", ADMIN_PASSWORD, "SCRAM-SHA-512"), ("alice", ALICE_PASSWORD, "PLAIN")]
    {
        let jaas_config = format!(
            "org.apache.kafka.common.security.scram.ScramLoginModule required username=\"{user}\" password=\"{password}\";"
        );
        write_file(
            user,
            format!(
                "security.protocol=SASL_SSL\nssl.truststore.type=PEM\nssl.truststore.location=trusted.pem\nsasl.mechanism={mechanism}\nsasl.jaas.config={jaas_config}"
            ),
        );
    }
    assert_eq!(
        run_cli(directory, "users add admin --file users", &format!("{ADMIN_PASSWORD}\r\n")).0,
        0
    );
}

fn contains_password(path: &Path) -> bool {
    list_directory(path).iter().any(|child_path| contains_password(child_path))
        || String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).contains("pass-of-")
}

#[test]
fn clients_authenticate_from_config_file_without_leaking_passwords() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    write_security_files(path, "127.0.0.1");
    let (broker, address) = ChildProcess::start_broker(path, "--config server --data-dir data");
    let run_as_user = |user: &str, command: &str, input: &str| {
        run_cli(
            path,
            &format!("{command} --bootstrap-server {address} --command-config {user}"),
            input,
        )
    };
    let run_as_admin = |command: &str, input: &str| {
        let (exit_code, output) = run_as_user("admin", command, input);
        assert_eq!(exit_code, 0, "{output}");
        output
    };
    let assert_rejected = |command: &str, expected_message: &str| {
        let (exit_code, output) = run_as_user("alice", command, "v\n");
        assert!(exit_code == 1 && output.contains(expected_message), "{command}: {output}");
    };

    assert_rejected("topics list", "invalid user name or password");
    run_as_admin("users add alice", ALICE_PASSWORD);
    assert_eq!(run_as_admin("users list", "").matches("alice").count(), 2);
    assert_rejected("produce --topic shop.orders", "no ACL allows");
    assert_rejected("bench --duration 100ms", "uringlog-bench-");
    let acl_flags = "--allow-principal User:alice --producer --consumer --topic shop. --group shop. --resource-pattern-type prefixed";
    run_as_admin(&format!("acls add {acl_flags}"), "");
    assert_eq!(run_as_admin("acls list --principal User:alice", "").lines().count(), 6);
    assert_eq!(run_as_user("alice", "produce --topic shop.orders", "v\n").0, 0);
    assert_eq!(
        run_as_user(
            "alice",
            "consume --topic shop.orders --group shop.g --from-beginning --until-end",
            ""
        ),
        (0, "v\n".into())
    );
    run_as_admin(&format!("acls remove {acl_flags}"), "");
    assert_rejected("consume --topic shop.orders --until-end", "no ACL allows");
    run_as_admin("quotas set --user alice --client-defaults --producer-byte-rate 2MB/s", "");
    assert_eq!(
        Vec::from_iter(run_as_admin("quotas list", "").split_whitespace().skip(4)),
        ["alice", "<default>", "2000000", "-"]
    );
    run_as_admin("quotas delete --user alice --client-defaults", "");
    assert_eq!(run_as_admin("quotas list --json", ""), "[]\n");
    run_as_admin("users delete alice", "");
    assert_rejected("topics list", "invalid user name or password");

    let bench_flags = "--warmup 0s --duration 200ms --latency-rate 1000 --partitions 2";
    assert!(
        run_as_admin(&format!("bench {bench_flags} --batch-size 512KiB --out out"), "")
            .contains("0 lost, 0 duplicated")
    );
    assert!(
        run_as_admin(
            &format!("bench {bench_flags} --acks all --batch-size 1KiB --transaction-size 10"),
            ""
        )
        .contains("0 lost, 0 duplicated")
    );
    assert!(!decode_utf8(&broker.signal_and_wait(Signal::SIGTERM).stderr).contains("pass-of-"));
    assert!(
        contains_password(&path.join("admin"))
            && !["data", "out", "users"]
                .iter()
                .any(|entry_name| contains_password(&path.join(entry_name)))
    );
    assert_eq!(run_cli(path, "verify data", "").0, 0);
    fs::write(path.join("data/access"), "corrupt").unwrap();
    assert!(
        run_cli(path, "verify data", "").1.contains("ACLs")
            && run_cli(path, "serve --config server --data-dir data", "").0 == 1
    );
}

#[test]
fn standalone_users_and_acls_apply_cluster_wide_after_migration() {
    let mut cluster = TestCluster::new("--config server");
    let path = cluster.path().to_owned();
    let host = cluster.get_address(1).replace(":19001", "");
    write_security_files(&path, &host);
    let run_as_user = |user: &str, address: &str, command: &str, input: &str| {
        run_cli(
            &path,
            &format!("{command} --bootstrap-server {address} --command-config {user}"),
            input,
        )
        .0
    };
    let acl_flags = "--allow-principal User:alice --producer --topic t";
    let addresses = [1, 2, 3].map(|node| cluster.get_address(node));
    let mut standalone_broker = ChildProcess::start(
        &path,
        &format!("serve --config server --data-dir 1 --listen {}", addresses[0]),
    );
    standalone_broker.read_first_line();
    assert_eq!(
        [
            run_as_user("admin", &addresses[0], "users add alice", ALICE_PASSWORD),
            run_as_user("admin", &addresses[0], &format!("acls add {acl_flags}"), "")
        ],
        [0, 0]
    );
    standalone_broker.signal_and_wait(Signal::SIGTERM);

    (1..=3).for_each(|node| cluster.start_node(node));
    let produce_to_each_node = || {
        addresses
            .each_ref()
            .map(|address| run_as_user("alice", address, "produce --topic t", "v\n"))
    };
    assert_eq!(produce_to_each_node(), [0; 3]);
    assert_eq!(run_as_user("admin", &addresses[2], &format!("acls remove {acl_flags}"), ""), 0);
    assert_eq!(produce_to_each_node(), [1; 3]);
    (1..=3).for_each(|node| cluster.stop_node(node, Signal::SIGKILL));
    (1..=3).for_each(|node| cluster.start_node(node));
    assert_eq!(
        (produce_to_each_node(), run_as_user("alice", &addresses[1], "topics list", "")),
        ([1; 3], 0)
    );
}

#[test]
fn users_file_preserves_other_lines_and_rejects_plaintext_password() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    let users_path = directory.path().join("users");
    fs::write(&users_path, "\u{feff}# kept\r\r\n").unwrap();
    for (command, exit_code) in
        [("add a", 0), ("add b", 0), ("add a", 0), ("delete b", 0), ("delete b", 1), ("add", 2)]
    {
        assert_eq!(
            run_cli(path, &format!("users {command} --file users"), "secret").0,
            exit_code,
            "{command}"
        );
    }
    assert!(
        fs::read_to_string(&users_path).unwrap().starts_with("# kept\n")
            && run_cli(path, "users list --file users", "").1.lines().count() == 3
    );
    fs::write(&users_path, "a hunter2").unwrap();
    let (exit_code, message) = run_cli(path, "serve --set sasl.users.file=users", "");
    assert!(
        exit_code == 1 && message.contains("line 1") && !message.contains("hunter2"),
        "{message}"
    );
}
