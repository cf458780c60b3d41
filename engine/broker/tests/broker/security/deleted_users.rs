//! Deleting a user closes that user's connections.

use uringlog_broker::{Broker, Settings};
use uringlog_wire::messages::alter_user_scram_credentials_request::ScramCredentialDeletion;

use super::*;

const ALLOW_IF_NO_ACL_SETTING: (&str, &str) = ("allow.everyone.if.no.acl.found", "true");

fn delete_credential(client: &mut Client, user: &str, hash: ScramHash) {
    let credential_deletion = ScramCredentialDeletion::default()
        .with_name(build_str_bytes(user))
        .with_mechanism(hash as i8);
    let request =
        AlterUserScramCredentialsRequest::default().with_deletions(vec![credential_deletion]);
    assert_eq!(decode_error_code(client.call(&request).unwrap().results[0].error_code), None);
}

/// Asserts that the broker closes the connection of `client` within half of `TEST_TIMEOUT`. Sends
/// no request.
fn assert_connection_closed(client: &mut Client) {
    let start_time = std::time::Instant::now();
    assert!(client.receive_response::<MetadataRequest>(12, i32::MAX).is_err());
    assert!(
        start_time.elapsed() < TEST_TIMEOUT / 2,
        "the connection stayed open until the read timed out"
    );
}

#[test]
fn user_deletion_closes_only_that_users_idle_and_fetching_connections() {
    let mut node = start_secure_node(&[ALLOW_IF_NO_ACL_SETTING]);
    let topic = node.create_topic(1, &[]);
    let mut unaffected_client = node.create_user_and_connect("bob");
    let mut fetching_client = node.create_user_and_connect("alice");
    let mut idle_clients = Vec::from_iter(["PLAIN", "SCRAM-SHA-256", "PLAIN"].map(|mechanism| {
        node.connect_secure_client(&build_sasl_properties(mechanism, "alice", PASSWORD)).unwrap()
    }));
    fetching_client.send_request(&build_long_poll_request(&topic, &[(0, 0)]), 12).unwrap();

    delete_credential(&mut node.client, "alice", ScramHash::Sha256);
    idle_clients.iter_mut().chain([&mut fetching_client]).for_each(assert_connection_closed);
    unaffected_client.call(&MetadataRequest::default()).unwrap();
}

#[test]
fn deleting_last_credential_responds_then_closes_the_connection() {
    let mut node = start_secure_node(&[ALLOW_IF_NO_ACL_SETTING]);
    let mut client = node.create_user_and_connect("alice");
    client.call(&build_upsert_user_request("alice", ScramHash::Sha512)).unwrap();
    delete_credential(&mut client, "alice", ScramHash::Sha256);
    delete_credential(&mut client, "alice", ScramHash::Sha512);
    assert_connection_closed(&mut client);
}

#[test]
fn jaas_user_stays_connected_when_same_named_scram_user_is_deleted() {
    let jaas_config =
        r#"org.apache.kafka.common.security.plain.PlainLoginModule required user_alice="secret";"#;
    let mut node = start_secure_node(&[ALLOW_IF_NO_ACL_SETTING, ("sasl.jaas.config", jaas_config)]);
    let mut scram_client = node.create_user_and_connect("alice");
    let mut jaas_client =
        node.connect_secure_client(&build_sasl_properties("PLAIN", "alice", "secret")).unwrap();
    delete_credential(&mut node.client, "alice", ScramHash::Sha256);
    assert_connection_closed(&mut scram_client);
    jaas_client.call(&MetadataRequest::default()).unwrap();
}

#[test]
fn connections_are_closed_on_every_node_of_a_cluster() {
    let directory = tempfile::tempdir().unwrap();
    let secret_path = directory.path().join("secret");
    std::fs::write(&secret_path, "0123456789abcdef").unwrap();
    let voters = format!("1@127.{}.{}.2:19093", fastrand::u8(1..), fastrand::u8(..));
    let brokers = ["1", "2"].map(|node_id| {
        let mut settings = Settings::new([
            ("listeners", "127.0.0.1:0,SASL_PLAINTEXT://127.0.0.1:0"),
            ("super.users", "User:ANONYMOUS"),
            ("node.id", node_id),
            ("controller.quorum.voters", &voters),
            ("cluster.secret.file", secret_path.to_str().unwrap()),
        ])
        .unwrap();
        settings.data_directory = directory.path().join(node_id);
        settings.temporary = true;
        Broker::start(settings).unwrap()
    });
    let mut admin_client =
        Client::connect(&brokers[1].address().into(), "test", TEST_TIMEOUT).unwrap();
    wait_until!({
        admin_client.call(&build_upsert_user_request("alice", ScramHash::Sha256)).unwrap().results
            [0]
        .error_code
            == 0
    });
    let client_security =
        build_client_security(&build_sasl_properties("SCRAM-SHA-256", "alice", PASSWORD));
    let mut clients = Vec::new();
    for broker in &brokers {
        let address = broker.addresses()[1].into();
        wait_until!({
            let client =
                Client::connect_with_security(&client_security, &address, "test", TEST_TIMEOUT);
            client.map(|client| clients.push(client)).is_ok()
        });
    }
    delete_credential(&mut admin_client, "alice", ScramHash::Sha256);
    clients.iter_mut().for_each(assert_connection_closed);
}
