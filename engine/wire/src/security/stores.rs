//! Loads keystores and truststores in PEM or PKCS #12 format.

use std::fs::File;
use std::io::Read;

use p12_keystore::{KeyStore, KeyStoreEntry, Pkcs12ImportPolicy};
use pem::Pem;
use pkcs8::EncryptedPrivateKeyInfoRef;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::SettingLookup;

const FILE_BYTES_MAX: u64 = 16 << 20;

pub(super) type Certificates = Vec<CertificateDer<'static>>;

enum CertificateStore {
    Pem(Vec<Pem>),
    Pkcs12(KeyStore),
}

fn read_store_file(setting_name: &str, path: &str) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("{setting_name}: cannot read {path}: {error}"))?;
    (bytes.len() as u64 <= FILE_BYTES_MAX)
        .then_some(bytes)
        .ok_or(format!("{setting_name}: {path} is larger than 16 MiB"))
}

/// Loads the store of type `store_kind`, which is `keystore` or `truststore`.
///
/// If `ssl.KIND.location` is unset, reads PEM from the values of `inline_settings`, and from the files that
/// `librdkafka_settings` name.
fn load_store(
    lookup: SettingLookup<'_>,
    store_kind: &str,
    inline_settings: &[&str],
    librdkafka_settings: &[&str],
) -> Result<Option<CertificateStore>, String> {
    let [location, format, password] =
        ["location", "type", "password"].map(|suffix| format!("ssl.{store_kind}.{suffix}"));
    let parse_pem = |pem_bytes: &[u8]| {
        pem::parse_many(pem_bytes)
            .map(|blocks| Some(CertificateStore::Pem(blocks)))
            .map_err(|_| format!("the {store_kind} is not valid PEM"))
    };
    let Some(path) = lookup(&location) else {
        let inline_contents = inline_settings
            .iter()
            .filter_map(|setting_name| Some(Ok(lookup(setting_name)?.into())));
        let file_contents = librdkafka_settings
            .iter()
            .filter_map(|setting_name| Some(read_store_file(setting_name, lookup(setting_name)?)));
        let pem_contents: Vec<Vec<u8>> =
            inline_contents.chain(file_contents).collect::<Result<_, _>>()?;
        return if pem_contents.is_empty() {
            Ok(None)
        } else {
            parse_pem(&pem_contents.join(&b'\n'))
        };
    };
    let bytes = read_store_file(&location, path)?;
    match &*lookup(&format).unwrap_or("JKS").to_ascii_uppercase() {
        "PEM" => parse_pem(&bytes),
        // Since Java 9, keytool writes PKCS #12, which Java accepts as store type `PKCS12` or `JKS`.
        "PKCS12" | "JKS" => {
            let import_policy = if store_kind == "keystore" {
                Pkcs12ImportPolicy::Strict
            } else {
                Pkcs12ImportPolicy::Raw
            };
            let store =
                KeyStore::from_pkcs12(&bytes, lookup(&password).unwrap_or(""), import_policy);
            store.map(|store| Some(CertificateStore::Pkcs12(store))).map_err(|error| {
                format!("{location}: cannot open {path} as PKCS #12 ({error}). Check {password}; for PEM, set {format}=PEM; \
                 and convert the old JKS format with keytool -importkeystore -srckeystore OLD -destkeystore NEW -deststoretype pkcs12")
            })
        }
        _ => Err(format!("{format} must be PEM, PKCS12 or JKS")),
    }
}

fn extract_certificates(blocks: &[Pem]) -> Certificates {
    blocks
        .iter()
        .filter(|block| block.tag() == "CERTIFICATE")
        .map(|block| block.contents().to_vec().into())
        .collect()
}

fn decode_private_key(block: &Pem, password: Option<&str>) -> Result<Vec<u8>, String> {
    if block.headers().get("DEK-Info").is_some() {
        return Err("the private key uses OpenSSL's legacy PEM encryption; convert it with openssl pkcs8 -topk8".into());
    } else if block.tag() != "ENCRYPTED PRIVATE KEY" {
        return Ok(block.contents().into());
    }
    let password = password.ok_or("the private key is encrypted; set ssl.key.password")?;
    let key = EncryptedPrivateKeyInfoRef::try_from(block.contents())
        .and_then(|key| key.decrypt(password));
    Ok(key.or(Err("cannot decrypt the private key; check ssl.key.password, and that the key uses PBES2 with AES"))?.as_bytes().into())
}

/// Loads the local certificate chain and private key, or returns `None` if no keystore is configured.
pub(super) fn load_identity(
    lookup: SettingLookup<'_>,
) -> Result<Option<(Certificates, PrivateKeyDer<'static>)>, String> {
    let incomplete_keystore_error = "the keystore must have both a private key and its certificate; check ssl.keystore.location and ssl.keystore.type";
    let (chain, key) = match load_store(
        lookup,
        "keystore",
        &["ssl.keystore.key", "ssl.keystore.certificate.chain"],
        &["ssl.key.location", "ssl.certificate.location"],
    )? {
        None => return Ok(None),
        Some(CertificateStore::Pem(blocks)) => {
            let key = blocks
                .iter()
                .find(|block| block.tag().ends_with("PRIVATE KEY"))
                .ok_or(incomplete_keystore_error)?;
            (extract_certificates(&blocks), decode_private_key(key, lookup("ssl.key.password"))?)
        }
        Some(CertificateStore::Pkcs12(store)) => {
            let (_, entry) = store.private_key_chain().ok_or(incomplete_keystore_error)?;
            (
                entry
                    .certs()
                    .iter()
                    .map(|certificate| certificate.as_der().to_vec().into())
                    .collect(),
                entry.key().as_der().into(),
            )
        }
    };
    let key = key.try_into().or(Err("the keystore's private key cannot be read"))?;
    (!chain.is_empty()).then_some(Some((chain, key))).ok_or(incomplete_keystore_error.into())
}

/// Loads the trusted CA certificates, or returns `None` if no truststore is configured.
pub(super) fn load_trusted_certificates(
    lookup: SettingLookup<'_>,
) -> Result<Option<Certificates>, String> {
    let certificates =
        load_store(lookup, "truststore", &["ssl.truststore.certificates"], &["ssl.ca.location"])?
            .map(|store| match store {
                CertificateStore::Pem(blocks) => extract_certificates(&blocks),
                CertificateStore::Pkcs12(store) => {
                    Iterator::collect(store.entries().filter_map(|(_, entry)| match entry {
                        KeyStoreEntry::Certificate(certificate) => {
                            Some(certificate.as_der().to_vec().into())
                        }
                        _ => None,
                    }))
                }
            });
    if certificates.as_ref().is_some_and(Vec::is_empty) {
        Err("the truststore has no certificate; check ssl.truststore.location and ssl.truststore.type".into())
    } else {
        Ok(certificates)
    }
}
