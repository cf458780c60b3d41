//! Tests of inter-node encryption. A TCP proxy records the traffic to each node's peer port.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::test_cluster::TestCluster;

/// `TOPIC` is sent in Raft RPCs, and `VALUE` on the replication connections.
const TOPIC: &str = "confidential-topic";
const VALUE: &str = "confidential-value";
const SECRET_FLAG: &str = "--set cluster.secret.file=secret";

/// The bytes that the proxies forwarded, with one buffer per connection and direction.
type CapturedStreams = Arc<Mutex<Vec<Vec<u8>>>>;

fn forward_and_capture_stream(
    mut source: TcpStream,
    mut target: TcpStream,
    captured_streams: &CapturedStreams,
) {
    let stream_index = {
        let mut streams = captured_streams.lock().unwrap();
        streams.push(Vec::new());
        streams.len() - 1
    };
    let mut buffer = vec![0; 64 << 10];
    target.set_nodelay(true).unwrap();
    while let Ok(length @ 1..) = source.read(&mut buffer) {
        captured_streams.lock().unwrap()[stream_index].extend_from_slice(&buffer[..length]);
        if target.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    let _ = target.shutdown(Shutdown::Both);
}

fn start_proxy(listen_address: &str, target_address: String, captured_streams: CapturedStreams) {
    let listener = TcpListener::bind(listen_address).unwrap();
    thread::spawn(move || {
        for inbound_stream in listener.incoming().flatten() {
            let Ok(outbound_stream) = TcpStream::connect(&target_address) else { continue };
            for (source, target) in
                [(&inbound_stream, &outbound_stream), (&outbound_stream, &inbound_stream)]
            {
                let source = source.try_clone().unwrap();
                let target = target.try_clone().unwrap();
                let captured_streams = captured_streams.clone();
                thread::spawn(move || {
                    forward_and_capture_stream(source, target, &captured_streams)
                });
            }
        }
    });
}

/// Replicates records through the proxies, and returns which of `TOPIC` and `VALUE` were sent
/// in cleartext.
fn find_cleartext_strings(mut cluster: TestCluster, flags: &str) -> Vec<&'static str> {
    fs::write(cluster.path().join("secret"), "0123456789abcdef").unwrap();
    let captured_streams = CapturedStreams::default();
    for node in 1..=3 {
        let peer_address = cluster.get_address(200 + node);
        start_proxy(
            &cluster.get_address(100 + node),
            peer_address.clone(),
            captured_streams.clone(),
        );
        cluster.flags = format!("{flags} --set cluster.listener={peer_address}");
        cluster.start_node(node);
    }
    cluster.run_client(&format!("produce --topic {TOPIC}"), &format!("{VALUE}\n"));
    // A peer connection encrypts a file slice in chunks, and `large_value` spans multiple chunks.
    let large_value = VALUE.repeat(40_000);
    wait_until!(cluster.produce(cluster.get_leader(TOPIC), TOPIC, -1, &large_value).is_ok());
    let read_segment = |node| {
        fs::read(cluster.path().join(format!("{node}/{TOPIC}-0/00000000000000000000.log"))).ok()
    };
    wait_until!((2..=3).all(|node| read_segment(node) == read_segment(1)));

    let streams = captured_streams.lock().unwrap();
    assert!(streams.iter().map(Vec::len).sum::<usize>() > 2 * large_value.len());
    let is_captured = |search_string: &&str| {
        streams.iter().any(|bytes| {
            bytes.windows(search_string.len()).any(|window| window == search_string.as_bytes())
        })
    };
    [TOPIC, VALUE].into_iter().filter(is_captured).collect()
}

#[test]
fn loopback_is_plaintext_by_default() {
    assert_eq!(find_cleartext_strings(TestCluster::new(""), SECRET_FLAG), [TOPIC, VALUE]);
}

#[test]
fn cluster_secret_encrypts_rpcs_and_records_without_certificates() {
    let flags = format!("{SECRET_FLAG} --set cluster.encrypt.loopback=true");
    assert_eq!(find_cleartext_strings(TestCluster::new(""), &flags), [""; 0]);
}

#[test]
fn inter_broker_certificates_encrypt_rpcs_and_records() {
    let cluster = TestCluster::new("");
    let mut ca_parameters = CertificateParams::default();
    ca_parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let certificate_authority =
        CertifiedIssuer::self_signed(ca_parameters, KeyPair::generate().unwrap()).unwrap();
    let host = cluster.get_address(1).split_once(':').unwrap().0.to_string();
    let key_pair = KeyPair::generate().unwrap();
    let mut certificate_parameters = CertificateParams::new([host]).unwrap();
    certificate_parameters.distinguished_name.push(DnType::CommonName, "broker");
    let certificate = certificate_parameters.signed_by(&key_pair, &certificate_authority).unwrap();
    fs::write(cluster.path().join("key.pem"), key_pair.serialize_pem() + &certificate.pem())
        .unwrap();
    fs::write(cluster.path().join("ca.pem"), certificate_authority.pem()).unwrap();
    let flags = [
        "controller.listener.names=CONTROLLER",
        "listener.security.protocol.map=CONTROLLER:SSL",
        "listener.name.controller.ssl.keystore.location=key.pem",
        "ssl.keystore.type=PEM",
        "ssl.truststore.location=ca.pem",
        "ssl.truststore.type=PEM",
    ]
    .map(|setting| format!("--set {setting}"));
    assert_eq!(find_cleartext_strings(cluster, &flags.join(" ")), [""; 0]);
}
