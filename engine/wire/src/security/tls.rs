//! Builds rustls configurations from Kafka's `ssl.*` settings.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::version::{TLS12, TLS13};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, ServerConfig,
    SignatureScheme, SupportedProtocolVersion,
};

use super::SettingLookup;
use super::stores::{self, Certificates};

/// The settings that [`build_server_config`] reads.
pub const TLS_SETTINGS: [&str; 12] = [
    "ssl.cipher.suites",
    "ssl.enabled.protocols",
    "ssl.key.password",
    "ssl.keystore.certificate.chain",
    "ssl.keystore.key",
    "ssl.keystore.location",
    "ssl.keystore.password",
    "ssl.keystore.type",
    "ssl.truststore.certificates",
    "ssl.truststore.location",
    "ssl.truststore.password",
    "ssl.truststore.type",
];

/// A value of `ssl.client.auth`: whether a server requests or requires a client certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ClientAuth {
    None,
    Requested,
    Required,
}

/// Returns the supported cipher suites and TLS versions that `ssl.cipher.suites` and `ssl.enabled.protocols` enable.
fn select_suites_and_versions(
    lookup: SettingLookup<'_>,
) -> Result<(Arc<CryptoProvider>, Vec<&'static SupportedProtocolVersion>), String> {
    let is_enabled = |setting_name, name: &str| {
        lookup(setting_name).is_none_or(|enabled_names| {
            enabled_names.split(',').any(|enabled_name| enabled_name.trim() == name)
        })
    };
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    provider.cipher_suites.retain(|suite| {
        is_enabled("ssl.cipher.suites", &format!("{:?}", suite.suite()).replace("TLS13", "TLS"))
    });
    let protocol_versions =
        Vec::from_iter([("TLSv1.3", &TLS13), ("TLSv1.2", &TLS12)].into_iter().filter_map(
            |(name, version)| is_enabled("ssl.enabled.protocols", name).then_some(version),
        ));
    if !provider.cipher_suites.iter().any(|suite| protocol_versions.contains(&suite.version())) {
        return Err("ssl.enabled.protocols and ssl.cipher.suites must allow TLSv1.3, or TLSv1.2 with ECDHE, and AES-GCM or ChaCha20".into());
    }
    Ok((provider.into(), protocol_versions))
}

fn build_root_store(certificates: Certificates) -> Arc<RootCertStore> {
    let mut root_store = RootCertStore::empty();
    root_store.add_parsable_certificates(certificates);
    root_store.into()
}

fn format_store_error(error: impl std::fmt::Display) -> String {
    format!("the keystore or the truststore cannot be used: {error}")
}

/// Formats `error` with a troubleshooting hint. rustls distinguishes some errors only by their text.
pub fn describe_tls_error(error: &Error) -> String {
    let error_message = error.to_string();
    let hints = [
        (
            "UnsupportedCertVersion",
            "reissue the certificate as X.509 version 3, with a subjectAltName",
        ),
        ("CaUsedAsEndEntity", "it is a CA certificate; issue one with basicConstraints=CA:FALSE"),
        ("UnknownIssuer", "the certificate's CA is not trusted; check ssl.truststore.location"),
        ("BadSignature", "the truststore may have a different CA with the same name"),
        ("KeyMismatch", "the keystore's first certificate does not match its private key"),
        (
            "not valid for",
            "connect with a name in the certificate's subjectAltName, or set ssl.endpoint.identification.algorithm to an empty value",
        ),
        (
            "CertificateRequired",
            "the broker requires a client certificate; set ssl.keystore.location",
        ),
        ("UnknownCA", "the peer does not trust the CA of the local certificate"),
        ("InvalidContentType", "the peer does not use TLS; check security.protocol"),
    ];
    hints
        .iter()
        .find(|(pattern, _)| error_message.contains(pattern))
        .map_or(error_message.clone(), |(_, hint)| format!("{error_message}: {hint}"))
}

/// Builds a server configuration from the [`TLS_SETTINGS`].
pub fn build_server_config(
    lookup: SettingLookup<'_>,
    client_auth: ClientAuth,
) -> Result<ServerConfig, String> {
    let (provider, protocol_versions) = select_suites_and_versions(lookup)?;
    let (chain, key) = stores::load_identity(lookup)?
        .ok_or("TLS needs a key and a certificate; set ssl.keystore.location")?;
    let verifier = if client_auth == ClientAuth::None {
        WebPkiClientVerifier::no_client_auth()
    } else {
        // Unlike in Kafka, the system's CAs are not a fallback, since a public CA issues certificates to anyone.
        let trusted_certificates = stores::load_trusted_certificates(lookup)?.ok_or(
            "ssl.client.auth needs the clients' CA certificate; set ssl.truststore.location",
        )?;
        let builder = WebPkiClientVerifier::builder_with_provider(
            build_root_store(trusted_certificates),
            provider.clone(),
        );
        if client_auth == ClientAuth::Required { builder } else { builder.allow_unauthenticated() }
            .build()
            .map_err(format_store_error)?
    };
    let builder = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&protocol_versions)
        .map_err(format_store_error)?;
    builder
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key)
        .map_err(|error| format_store_error(describe_tls_error(&error)))
}

/// Builds a client configuration. Without a truststore, it trusts the system's CAs.
pub(super) fn build_client_config(lookup: SettingLookup<'_>) -> Result<ClientConfig, String> {
    let (provider, protocol_versions) = select_suites_and_versions(lookup)?;
    let trusted_certificates = stores::load_trusted_certificates(lookup)?
        .unwrap_or_else(|| rustls_native_certs::load_native_certs().certs);
    let webpki_verifier = WebPkiServerVerifier::builder_with_provider(
        build_root_store(trusted_certificates.clone()),
        provider.clone(),
    )
    .build()
    .map_err(format_store_error)?;
    let verifies_hostname =
        !matches!(lookup("ssl.endpoint.identification.algorithm"), Some("" | "none"));
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&protocol_versions)
        .map_err(format_store_error)?;
    let builder =
        builder.dangerous().with_custom_certificate_verifier(Arc::new(JavaCompatibleVerifier {
            webpki_verifier,
            trusted_certificates,
            verifies_hostname,
        }));
    match stores::load_identity(lookup)? {
        Some((chain, key)) => builder
            .with_client_auth_cert(chain, key)
            .map_err(|error| format_store_error(describe_tls_error(&error))),
        None => Ok(builder.with_no_client_auth()),
    }
}

/// Verifies a server as rustls does, with two exceptions that Java allows: hostname verification can
/// be disabled, and a certificate in the truststore may be a CA certificate, as `openssl req -x509`
/// creates.
#[derive(Debug)]
struct JavaCompatibleVerifier {
    webpki_verifier: Arc<WebPkiServerVerifier>,
    trusted_certificates: Certificates,
    verifies_hostname: bool,
}

impl ServerCertVerifier for JavaCompatibleVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        let is_unexpired = || {
            x509_parser::parse_x509_certificate(end_entity)
                .is_ok_and(|(_, certificate)| certificate.validity().is_valid())
        };
        let result = if self.trusted_certificates.contains(end_entity) && is_unexpired() {
            verify_server_name(&end_entity.try_into()?, server_name)
        } else {
            // webpki verifies the server name last, so a name error implies that the certificate chain is valid.
            self.webpki_verifier
                .verify_server_cert(end_entity, chain, server_name, ocsp_response, now)
                .map(drop)
        };
        match result {
            Err(Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
                if !self.verifies_hostname =>
            {
                Ok(())
            }
            result => result,
        }
        .map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki_verifier.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki_verifier.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki_verifier.supported_verify_schemes()
    }
}
