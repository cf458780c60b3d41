//! TLS and SASL for clients and servers, configured with Kafka's settings.
//!
//! No error message or `Debug` output includes a password or a key.

mod client;
mod jaas;
mod login;
mod peer_tls;
mod scram;
mod stores;
mod subject;
mod tls;

use std::fmt;
use std::str::FromStr;

pub use client::ClientSecurity;
pub use jaas::JaasConfig;
pub use login::SaslLogin;
pub use peer_tls::PeerTls;
pub use scram::{Credential, ITERATION_RANGE, ScramChallenge, ScramHash};
pub use subject::parse_subject;
pub use tls::{ClientAuth, TLS_SETTINGS, build_server_config, describe_tls_error};

/// A function that returns the value of a setting by its Kafka name, or `None` if the setting is unset.
pub type SettingLookup<'a> = &'a dyn Fn(&str) -> Option<&'a str>;

/// Returns whether the value of setting `setting_name` must not appear in messages or process arguments.
pub fn is_secret(setting_name: &str) -> bool {
    ["password", "passphrase", "jaas.config", ".key", ".key.pem", "secret", "user.info"]
        .iter()
        .any(|suffix| setting_name.trim().ends_with(suffix))
}

/// A value of `security.protocol`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct SecurityProtocol {
    pub has_tls: bool,
    pub has_sasl: bool,
}

const PROTOCOL_NAMES: [&str; 4] = ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"];

fn find_name_index(valid_names: &[&str], requested_name: &str) -> Result<usize, String> {
    let index = valid_names
        .iter()
        .position(|valid_name| valid_name.eq_ignore_ascii_case(requested_name.trim()));
    index.ok_or_else(|| {
        format!(
            "{:.40} is not supported, only {}",
            requested_name.trim().replace(char::is_control, " "),
            valid_names.join(", ")
        )
    })
}

impl FromStr for SecurityProtocol {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        find_name_index(&PROTOCOL_NAMES, text)
            .map(|index| Self { has_tls: index % 2 == 1, has_sasl: index > 1 })
    }
}

impl fmt::Display for SecurityProtocol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .write_str(PROTOCOL_NAMES[usize::from(self.has_tls) + 2 * usize::from(self.has_sasl)])
    }
}

/// A supported SASL mechanism.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum SaslMechanism {
    Plain,
    Scram(ScramHash),
}

impl SaslMechanism {
    /// All supported mechanisms.
    pub const ALL: [Self; 3] =
        [Self::Plain, Self::Scram(ScramHash::Sha256), Self::Scram(ScramHash::Sha512)];

    /// Returns the mechanism's registered SASL name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::Scram(ScramHash::Sha256) => "SCRAM-SHA-256",
            Self::Scram(ScramHash::Sha512) => "SCRAM-SHA-512",
        }
    }
}

impl FromStr for SaslMechanism {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        find_name_index(&Self::ALL.map(Self::name), text).map(|index| Self::ALL[index])
    }
}
