//! TLS 1.3 between the nodes of a cluster, each of which is both a client and a server.

use std::sync::Arc;

use aws_lc_rs::signature::Ed25519KeyPair;
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{ClientConfig, DigitallySignedStruct, Error, ServerConfig, SignatureScheme};

use super::tls::{ClientAuth, build_client_config, build_server_config};
use super::{SettingLookup, parse_subject, stores};

/// The TLS configurations for a node's outbound and inbound connections to other nodes.
#[derive(Debug)]
pub struct PeerTls {
    /// The TLS configuration for outbound connections to other nodes.
    pub client_config: Arc<ClientConfig>,
    /// The TLS configuration for inbound connections from other nodes.
    pub server_config: Arc<ServerConfig>,
    /// The subject of this node's certificate, if it has one.
    pub subject: Option<String>,
}

impl PeerTls {
    /// Builds mutual TLS from the keystore and the truststore in the `ssl.*` settings.
    pub fn from_certificates(lookup: SettingLookup<'_>) -> Result<Self, String> {
        let has_tls13_suite =
            |suites: &&str| suites.contains("TLS_AES_") || suites.contains("TLS_CHACHA20_");
        let tls13_lookup = |setting_name: &str| match setting_name {
            "ssl.enabled.protocols" => Some("TLSv1.3"),
            "ssl.cipher.suites" => lookup(setting_name).filter(has_tls13_suite),
            _ => lookup(setting_name),
        };
        if stores::load_trusted_certificates(lookup)?.is_none() {
            return Err(
                "nodes verify each other's certificates; set ssl.truststore.location".into()
            );
        }
        let server_config = build_server_config(&tls13_lookup, ClientAuth::Required)?;
        let subject =
            stores::load_identity(lookup)?.and_then(|(chain, _)| parse_subject(&chain[0]));
        Ok(Self::new(build_client_config(&tls13_lookup)?, server_config, subject))
    }

    /// Builds TLS with a new raw public key (RFC 7250), which authenticates neither end. The caller must
    /// authenticate both ends with a proof that covers the session's exported keying material.
    pub fn with_ephemeral_key() -> Result<Self, Error> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let pkcs8_document = Ed25519KeyPair::generate_pkcs8(&aws_lc_rs::rand::SystemRandom::new())
            .map_err(|_| Error::FailedToGetRandomBytes)?;
        let private_key = PrivatePkcs8KeyDer::from(pkcs8_document.as_ref().to_vec());
        let signing_key = provider.key_provider.load_private_key(private_key.into())?;
        let public_key =
            signing_key.public_key().expect("an Ed25519 key has a public key").to_vec();
        let certified_key = Arc::new(CertifiedKey::new(vec![public_key.into()], signing_key));
        let verifier = Arc::new(AnyRawKeyVerifier(provider.signature_verification_algorithms));
        let server_config = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(certified_key)));
        let client_config = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(verifier)
            .with_no_client_auth();
        Ok(Self::new(client_config, server_config, None))
    }

    /// Wraps `client_config` and `server_config` with session resumption disabled, so that each connection verifies its peer.
    fn new(
        mut client_config: ClientConfig,
        mut server_config: ServerConfig,
        subject: Option<String>,
    ) -> Self {
        client_config.resumption = Resumption::disabled();
        server_config.send_tls13_tickets = 0;
        Self { client_config: client_config.into(), server_config: server_config.into(), subject }
    }
}

/// Accepts any raw public key that has signed the handshake.
#[derive(Debug)]
struct AnyRawKeyVerifier(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyRawKeyVerifier {
    fn verify_server_cert(
        &self,
        _public_key: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _server_name: &ServerName<'_>,
        _ocsp_response: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _message: &[u8],
        _public_key: &CertificateDer<'_>,
        _signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(Error::General("nodes do not use TLS 1.2".into()))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        public_key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature_with_raw_key(message, &public_key[..].into(), signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
