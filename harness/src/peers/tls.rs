//! Generates single-use TLS credentials for a locally started broker.

use std::path::{Path, PathBuf};
use std::{collections::HashMap, fs};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

/// Returns the path of client.properties in the broker's scratch `directory`.
pub(crate) fn get_client_config_path(directory: &Path) -> PathBuf {
    directory.join("client.properties")
}

/// Writes a keystore, a truststore and client.properties to `directory`. Returns the `ssl.*` broker
/// settings, which both uringlog and Kafka accept.
pub(super) fn generate_credentials(directory: &Path) -> anyhow::Result<HashMap<String, String>> {
    let mut certificate_authority = CertificateParams::default();
    let key_pair = KeyPair::generate()?;
    certificate_authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    certificate_authority.distinguished_name.push(DnType::CommonName, "uringlog-bench");
    let certificate_authority =
        CertifiedIssuer::self_signed(certificate_authority, KeyPair::generate()?)?;
    let certificate = CertificateParams::new(["127.0.0.1".into(), "localhost".into()])?
        .signed_by(&key_pair, &certificate_authority)?;
    let write_store = |store_name: &str, pem_text: String| {
        let store_path = std::path::absolute(directory.join(format!("{store_name}.pem")))?;
        fs::write(&store_path, pem_text)?;
        anyhow::Ok([
            (format!("ssl.{store_name}.type"), "PEM".into()),
            (format!("ssl.{store_name}.location"), store_path.display().to_string()),
        ])
    };
    let keystore_settings = write_store("keystore", key_pair.serialize_pem() + &certificate.pem())?;
    let truststore_settings = write_store("truststore", certificate_authority.pem())?;
    let client_settings =
        truststore_settings.iter().cloned().chain([("security.protocol".into(), "SSL".into())]);
    java_properties::write(
        fs::File::create(get_client_config_path(directory))?,
        &client_settings.collect(),
    )?;
    Ok(keystore_settings.into_iter().chain(truststore_settings).collect())
}
