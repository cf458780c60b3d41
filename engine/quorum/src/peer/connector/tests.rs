//! Tests of the inter-node handshake against mock peers that relay it, downgrade encryption or lack the cluster secret.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::net::TcpListener;
use uringlog_wire::security::PeerTls;

use super::*;

const LOOPBACK_TLS: bool = true;
const LOOPBACK_PLAINTEXT: bool = false;
const CLUSTER_SECRET: &str = "0123456789abcdef";
const ACCEPTOR_NODE_ID: NodeId = NodeId(2);

/// Binds an ephemeral loopback port, which a test uses as the address of `ACCEPTOR_NODE_ID`.
async fn bind_listener() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").await.unwrap()
}

fn build_connector(
    node_id: i32,
    listener: &TcpListener,
    secret: &str,
    encrypts_loopback: bool,
) -> PeerConnector {
    let security = PeerSecurity::new(secret, None, &[], encrypts_loopback).unwrap();
    build_connector_with_security(node_id, listener, security)
}

fn build_connector_with_security(
    node_id: i32,
    listener: &TcpListener,
    security: PeerSecurity,
) -> PeerConnector {
    let voters = BTreeMap::from([
        (ACCEPTOR_NODE_ID, listener.local_addr().unwrap().to_string().parse().unwrap()),
        (NodeId(3), "127.0.0.1:1".parse().unwrap()),
    ]);
    let (_, image) = watch::channel(Arc::default());
    PeerConnector::new(NodeId(node_id), voters, HANDSHAKE_TIMEOUT_MAX, security, None, image)
}

async fn accept_stream(listener: &TcpListener) -> TcpStream {
    listener.accept().await.unwrap().0
}

/// Connects `dialer` to `acceptor`, and returns whether the connection uses TLS, or the dialer's error.
async fn run_handshake(
    dialer: &PeerConnector,
    acceptor: &PeerConnector,
    listener: &TcpListener,
) -> Result<bool, String> {
    let accept_future = async { acceptor.accept_handshake(accept_stream(listener).await).await };
    let (dial_result, accept_result) =
        tokio::join!(dialer.dial_node(ACCEPTOR_NODE_ID, ConnectionPurpose::Rpc), accept_future);
    assert_eq!(dial_result.is_ok(), accept_result.is_ok());
    let stream = dial_result.map_err(|error| error.to_string())?.into_reactor_stream().unwrap();
    Ok(stream.get_peer_certificate().is_some())
}

#[tokio::test]
async fn dial_succeeds_when_resolving_takes_longer_than_the_handshake_timeout() {
    let listener = bind_listener().await;
    let address = listener.local_addr().unwrap();
    let mut dialer = build_connector(1, &listener, "", LOOPBACK_PLAINTEXT);
    dialer.voters.insert(ACCEPTOR_NODE_ID, "node.invalid:1".parse().unwrap());
    dialer.handshake_timeout = HANDSHAKE_TIMEOUT_MIN;
    dialer.resolver = Resolver::new(move |_| {
        std::thread::sleep(Duration::from_millis(1200));
        Ok(vec![address])
    });
    let acceptor = build_connector(2, &listener, "", LOOPBACK_PLAINTEXT);
    let accept_future = async { acceptor.accept_handshake(accept_stream(&listener).await).await };
    tokio::try_join!(dialer.dial_node(ACCEPTOR_NODE_ID, ConnectionPurpose::Rpc), accept_future)
        .unwrap();
}

#[tokio::test]
async fn connection_has_tls_if_either_end_requires_it() {
    let listener = bind_listener().await;
    for (dialer_requires_tls, acceptor_requires_tls, has_tls) in
        [(false, false, false), (true, false, true), (false, true, true)]
    {
        let dialer = build_connector(1, &listener, "", dialer_requires_tls);
        let acceptor = build_connector(2, &listener, "", acceptor_requires_tls);
        assert_eq!(run_handshake(&dialer, &acceptor, &listener).await, Ok(has_tls));
    }
    let security = build_connector(1, &listener, "", LOOPBACK_PLAINTEXT).security;
    for (peer_ip, expected) in [
        ("192.0.2.1", Encryption::SecretTls),
        ("2001:db8::1", Encryption::SecretTls),
        ("::ffff:127.0.0.1", Encryption::Plaintext),
    ] {
        assert_eq!(security.get_required_encryption(peer_ip.parse().unwrap()), expected);
    }
}

#[tokio::test]
async fn acceptor_that_requires_tls_rejects_a_downgrade() {
    let listener = bind_listener().await;
    let acceptor = build_connector(2, &listener, "", LOOPBACK_TLS);
    let mut stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    send_message(&mut stream, &Encryption::Plaintext).await.unwrap();
    let error = acceptor.accept_handshake(accept_stream(&listener).await).await.err().unwrap();
    assert!(error.to_string().contains("requires SecretTls"), "{error}");
}

/// The relay terminates TLS on both sides, and forwards the dialer's valid proof unchanged.
#[tokio::test]
async fn relay_is_rejected_and_receives_no_proof_from_the_acceptor() {
    let listener = bind_listener().await;
    let dialer = build_connector(1, &listener, CLUSTER_SECRET, LOOPBACK_TLS);
    let acceptor = build_connector(2, &listener, CLUSTER_SECRET, LOOPBACK_PLAINTEXT);
    let relay_security = build_connector(3, &listener, "", LOOPBACK_PLAINTEXT).security;
    let acceptor_listener = bind_listener().await;
    let relay_future = async {
        let mut inbound_stream = accept_stream(&listener).await;
        let mut outbound_stream = TcpStream::connect(acceptor_listener.local_addr()?).await?;
        send_message(
            &mut inbound_stream,
            &receive_handshake::<(String, Uuid)>(&mut outbound_stream).await?,
        )
        .await?;
        send_message(
            &mut inbound_stream,
            &receive_handshake::<Encryption>(&mut outbound_stream).await?,
        )
        .await?;
        send_message(
            &mut outbound_stream,
            &receive_handshake::<Encryption>(&mut inbound_stream).await?,
        )
        .await?;
        let mut inbound_stream = relay_security.accept_tls(inbound_stream).await?.stream;
        let mut outbound_stream = relay_security.connect_tls(outbound_stream, "").await?.stream;
        send_message(
            &mut outbound_stream,
            &receive_handshake::<(HelloMessage, Vec<u8>)>(&mut inbound_stream).await?,
        )
        .await?;
        let (_, proof): (HandshakeResult, Vec<u8>) =
            receive_handshake(&mut outbound_stream).await?;
        send_message(&mut inbound_stream, &(HandshakeResult::Ok(()), &proof)).await?;
        io::Result::Ok(proof)
    };
    let accept_future =
        async { acceptor.accept_handshake(accept_stream(&acceptor_listener).await).await };
    let (dial_result, accept_result, proof) = tokio::join!(
        dialer.dial_node(ACCEPTOR_NODE_ID, ConnectionPurpose::Rpc),
        accept_future,
        relay_future
    );
    assert_eq!(proof.unwrap(), [0_u8; 0]);
    assert_eq!(dial_result.err().unwrap().kind(), io::ErrorKind::PermissionDenied);
    assert_eq!(accept_result.err().unwrap().kind(), io::ErrorKind::PermissionDenied);
    assert_eq!(run_handshake(&dialer, &acceptor, &listener).await, Ok(true));
}

#[tokio::test]
async fn certificate_must_be_trusted_and_belong_to_a_node() {
    let [certificate_authority, untrusted_authority] = [(); 2].map(|()| {
        let mut certificate_parameters = CertificateParams::default();
        certificate_parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        CertifiedIssuer::self_signed(certificate_parameters, KeyPair::generate().unwrap()).unwrap()
    });
    let listener = bind_listener().await;
    let build_certificate_connector =
        |node, common_name: &str, issuer: &CertifiedIssuer<'_, KeyPair>| {
            let key_pair = KeyPair::generate().unwrap();
            let mut certificate_parameters = CertificateParams::new(["127.0.0.1".into()]).unwrap();
            certificate_parameters.distinguished_name.push(DnType::CommonName, common_name);
            let keystore = key_pair.serialize_pem()
                + &certificate_parameters.signed_by(&key_pair, issuer).unwrap().pem();
            let truststore = certificate_authority.pem();
            let certificates = PeerTls::from_certificates(&|setting_name| match setting_name {
                "ssl.keystore.key" => Some(&keystore),
                "ssl.truststore.certificates" => Some(&truststore),
                _ => None,
            });
            let super_users = ["User:CN=one".into(), "User:CN=two".into()];
            let security = PeerSecurity::new("", Some(certificates.unwrap()), &super_users, false);
            build_connector_with_security(node, &listener, security.unwrap())
        };
    let acceptor = build_certificate_connector(2, "two", &certificate_authority);
    let dialer = build_certificate_connector(1, "one", &certificate_authority);
    assert_eq!(run_handshake(&dialer, &acceptor, &listener).await, Ok(true));

    let client = build_certificate_connector(1, "client", &certificate_authority);
    let error = run_handshake(&client, &acceptor, &listener).await.unwrap_err();
    assert!(error.contains("User:CN=client is not authorized as a node"), "{error}");
    let unauthorized_acceptor = build_certificate_connector(2, "client", &certificate_authority);
    run_handshake(&dialer, &unauthorized_acceptor, &listener).await.unwrap_err();
    let untrusted_dialer = build_certificate_connector(1, "one", &untrusted_authority);
    run_handshake(&untrusted_dialer, &acceptor, &listener).await.unwrap_err();

    let dialer_without_certificate = build_connector(1, &listener, "", LOOPBACK_TLS);
    let error = run_handshake(&dialer_without_certificate, &acceptor, &listener).await.unwrap_err();
    assert!(error.contains("only one of the two nodes has certificates"), "{error}");
}
