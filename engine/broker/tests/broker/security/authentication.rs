//! SASL authentication, and the limits on unauthenticated connections.

use std::io::{Read, Write};
use std::net::TcpStream;

use uringlog_broker::{Broker, Settings, users_file};
use uringlog_wire::messages::alter_user_scram_credentials_request::ScramCredentialDeletion;
use uringlog_wire::security::{Credential, SaslMechanism};
use uringlog_wire::{decode_response, encode_request, protocol::Request};

use super::*;

fn connect_and_send_bytes(node: &TestNode, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(node.get_secure_address().to_string()).unwrap();
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

fn encode_frame(request: &impl Request, version: i16) -> Vec<u8> {
    encode_request(request, version, 1, "test").unwrap().into()
}

fn encode_sasl_handshake(mechanism: &str, version: i16) -> Vec<u8> {
    encode_frame(
        &SaslHandshakeRequest::default().with_mechanism(build_str_bytes(mechanism)),
        version,
    )
}

fn encode_sasl_authenticate(auth_bytes: &str) -> Vec<u8> {
    encode_frame(
        &SaslAuthenticateRequest::default().with_auth_bytes(auth_bytes.to_string().into()),
        2,
    )
}

fn count_frames(mut bytes: &[u8]) -> usize {
    std::iter::from_fn(|| {
        let frame_length = u32::from_be_bytes(*bytes.first_chunk()?) as usize;
        bytes.split_off(..4 + frame_length)
    })
    .count()
}

#[test]
fn each_mechanism_verifies_the_password_and_prevents_user_enumeration() {
    let directory = tempfile::tempdir().unwrap();
    let users_path = directory.path().join("users");
    users_file::replace_credentials(
        &users_path,
        "of, a file=",
        &ScramHash::ALL.map(|scram_hash| Credential::new(scram_hash, PASSWORD.as_bytes())),
    )
    .unwrap();
    let mut node = start_secure_node(&[("sasl.users.file", users_path.to_str().unwrap())]);
    ScramHash::ALL
        .into_iter()
        .for_each(|hash| _ = node.client.call(&build_upsert_user_request("stored", hash)).unwrap());
    for (mechanism, user) in SaslMechanism::ALL
        .into_iter()
        .flat_map(|mechanism| [(mechanism.name(), "stored"), (mechanism.name(), "of, a file=")])
    {
        node.connect_secure_client(&build_sasl_properties(mechanism, user, PASSWORD)).unwrap();
        let [invalid_password_error, empty_password_error, unknown_user_error] =
            [(user, "wrong"), (user, ""), ("unknown", PASSWORD)].map(|(user, password)| {
                node.connect_secure_client(&build_sasl_properties(mechanism, user, password))
                    .unwrap_err()
                    .to_string()
            });
        assert!(
            invalid_password_error.ends_with("invalid user name or password")
                && invalid_password_error == unknown_user_error
                && invalid_password_error == empty_password_error,
            "{invalid_password_error}"
        );
    }
    assert_eq!(
        decode_error_code(
            node.client
                .call(&build_upsert_user_request("of, a file=", ScramHash::Sha256))
                .unwrap()
                .results[0]
                .error_code
        ),
        Some(InvalidRequest)
    );
    let credential_deletions = ScramHash::ALL.map(|hash| {
        ScramCredentialDeletion::default().with_name("stored".into()).with_mechanism(hash as i8)
    });
    node.client
        .call(
            &AlterUserScramCredentialsRequest::default()
                .with_deletions(credential_deletions.into()),
        )
        .unwrap();
    assert!(SaslMechanism::ALL.iter().all(|mechanism| {
        node.connect_secure_client(&build_sasl_properties(mechanism.name(), "stored", PASSWORD))
            .is_err()
    }));
}

#[test]
fn listener_accepts_only_its_jaas_users_and_enabled_mechanisms() {
    let jaas_config = r#"org.apache.kafka.common.security.plain.PlainLoginModule required username="a" password="b" user_jaas="secret";"#;
    let mut node = start_secure_node(&[
        ("listener.name.sasl_plaintext.plain.sasl.jaas.config", jaas_config),
        ("sasl.enabled.mechanisms", "PLAIN,SCRAM-SHA-256"),
    ]);
    node.create_user_and_connect("stored");
    node.connect_secure_client(&build_sasl_properties("PLAIN", "jaas", "secret")).unwrap();
    assert!(
        node.connect_secure_client(&build_sasl_properties("PLAIN", "stored", PASSWORD)).is_err()
            && node.connect_secure_client(&build_sasl_properties("PLAIN", "a", "b")).is_err()
    );
    let error_message = node
        .connect_secure_client(&build_sasl_properties("SCRAM-SHA-512", "stored", PASSWORD))
        .unwrap_err()
        .to_string();
    assert!(error_message.contains("only PLAIN, SCRAM-SHA-256"), "{error_message}");
}

#[test]
fn requests_are_rejected_until_authentication_completes() {
    let mut node = start_secure_node(&[("allow.everyone.if.no.acl.found", "true")]);
    let topic = node.create_topic(1, &[]);
    node.create_user_and_connect("alice");
    let produce_frame =
        encode_frame(&build_produce_request(&topic, 1, &[(0, &build_batch(&[b"v"]))]), 9);
    let valid_token = format!("\0alice\0{PASSWORD}");
    let preambles = [
        vec![],
        vec![encode_frame(&ApiVersionsRequest::default(), 0)],
        vec![encode_sasl_handshake("PLAIN", 1)],
        vec![encode_sasl_handshake("GSSAPI", 1)],
        vec![encode_sasl_handshake("PLAIN", 1), encode_sasl_authenticate("\0alice\0wrong")],
        vec![
            encode_sasl_handshake("PLAIN", 1),
            encode_sasl_authenticate(&format!("ANONYMOUS{valid_token}")),
        ],
        vec![
            encode_sasl_handshake("SCRAM-SHA-256", 1),
            encode_sasl_authenticate("n,,n=alice,r=nonce"),
        ],
    ];
    for preamble in preambles {
        let response_bytes = read_until_closed(connect_and_send_bytes(
            &node,
            &[
                preamble.concat(),
                produce_frame.clone(),
                encode_sasl_authenticate(&valid_token),
                produce_frame.clone(),
            ]
            .concat(),
        ));
        assert_eq!(count_frames(&response_bytes), preamble.len());
    }
    assert_eq!(
        read_until_closed(connect_and_send_bytes(
            &node,
            &[encode_sasl_authenticate(&valid_token), produce_frame.clone()].concat()
        )),
        b""
    );
    assert_eq!(node.list_offset(&topic, 0, -1).offset, 0);

    let raw_token_frame =
        [&(valid_token.len() as u32).to_be_bytes(), valid_token.as_bytes()].concat();
    for preamble in [
        [encode_sasl_handshake("PLAIN", 1), encode_sasl_authenticate(&valid_token)],
        [encode_sasl_handshake("PLAIN", 0), raw_token_frame],
    ] {
        let stream =
            connect_and_send_bytes(&node, &[preamble.concat(), produce_frame.clone()].concat());
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(count_frames(&read_until_closed(stream)), 3);
    }
    assert_eq!(node.list_offset(&topic, 0, -1).offset, 2);
}

#[test]
fn unauthenticated_connection_has_frame_size_limit_and_timeout() {
    let node = start_secure_node(&[("connection.authentication.timeout.ms", "10m")]);
    assert_eq!(read_until_closed(connect_and_send_bytes(&node, &8193_u32.to_be_bytes())), b"");
    let node = start_secure_node(&[("connection.authentication.timeout.ms", "50")]);
    for preamble in [Vec::new(), vec![0, 0], encode_sasl_handshake("PLAIN", 1)] {
        read_until_closed(connect_and_send_bytes(&node, &preamble));
    }
}

/// Reads one response frame from `stream`, without its length prefix.
fn read_frame(stream: &mut TcpStream) -> std::io::Result<Bytes> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut frame)?;
    Ok(frame.into())
}

#[test]
fn incomplete_handshakes_do_not_delay_authentication() {
    let mut node = start_secure_node(&[]);
    node.create_user_and_connect("alice");
    // With one reactor, the response order across connections shows whether a login was deferred.
    node.stop_broker();
    node.restart_broker(1);
    let handshake_frame = encode_sasl_handshake("PLAIN", 1);
    for _ in 0..6000 {
        read_frame(&mut connect_and_send_bytes(&node, &handshake_frame)).unwrap();
    }
    // The PLAIN rate limiter has a burst size of 25 logins. The 6,000 SaslHandshake requests
    // without SaslAuthenticate must not consume any of that capacity.
    for login_index in 0..20 {
        let mut stream = connect_and_send_bytes(&node, &handshake_frame);
        read_frame(&mut stream).unwrap();
        stream.write_all(&encode_sasl_authenticate(&format!("\0alice\0{PASSWORD}"))).unwrap();
        // Each ApiVersions round trip takes at least one event loop iteration.
        for _ in 0..10 {
            node.client.call_with_version(&ApiVersionsRequest::default(), 0).unwrap();
        }
        stream.set_nonblocking(true).unwrap();
        let frame = read_frame(&mut stream).unwrap_or_else(|error| {
            panic!("login {login_index} did not complete before 10 later requests: {error}")
        });
        let (_, response) = decode_response::<SaslAuthenticateResponse>(frame, 2).unwrap();
        assert_eq!(decode_error_code(response.error_code), None);
    }
    // PLAIN logins that exceed the burst size of 25 are delayed by the rate limiter, but succeed.
    for _ in 0..60 {
        node.connect_secure_client(&build_sasl_properties("PLAIN", "alice", PASSWORD)).unwrap();
    }
}

#[test]
fn max_connections_per_ip_is_enforced() {
    let node = start_secure_node(&[("max.connections.per.ip", "2")]);
    let mut second_stream =
        connect_and_send_bytes(&node, &encode_frame(&ApiVersionsRequest::default(), 0));
    second_stream.read_exact(&mut [0]).unwrap();
    assert_eq!(read_until_closed(connect_and_send_bytes(&node, b"")), b"");
    drop(second_stream);
    wait_until!(Client::connect(&node.address, "test", TEST_TIMEOUT).is_ok());
}

#[test]
fn non_loopback_listener_requires_authentication() {
    let start_broker = |listeners| {
        let directory = tempfile::tempdir().unwrap();
        let jaas_setting = (
            "sasl.jaas.config",
            r#"org.apache.kafka.common.security.plain.PlainLoginModule required user_admin="secret";"#,
        );
        let properties = [("listeners", listeners), ("super.users", "User:admin"), jaas_setting];
        let mut settings = Settings::new(properties).unwrap();
        settings.temporary = true;
        settings.data_directory = directory.path().into();
        Broker::start(settings).map(drop).map_err(|error| error.to_string())
    };
    let message = start_broker("SASL_PLAINTEXT://127.0.0.1:0,PLAINTEXT://:0").unwrap_err();
    assert!(message.contains("SASL_SSL") && message.contains("--allow-anonymous"), "{message}");
    assert_eq!(start_broker("SASL_PLAINTEXT://:0"), Ok(()));
}

#[test]
fn users_file_update_cannot_exceed_the_read_size_limit() {
    let directory = tempfile::tempdir().unwrap();
    let users_path = directory.path().join("users");
    std::fs::write(&users_path, "#".repeat((1 << 20) - 10)).unwrap();
    let credentials = ScramHash::ALL.map(|hash| Credential::new(hash, PASSWORD.as_bytes()));
    assert!(users_file::replace_credentials(&users_path, "user", &credentials).is_err());
    assert!(users_file::read_credentials(&users_path).unwrap().is_empty());
}
