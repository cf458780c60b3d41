//! A client's TLS and SASL configuration, built from `client.properties` settings.

use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use rustls::{ClientConfig, ClientConnection};

use super::login::SaslAccount;
use super::{JaasConfig, SaslLogin, SecurityProtocol, SettingLookup, tls};

/// A client's TLS and SASL configuration. The default is plaintext without authentication.
#[derive(Clone, Default)]
pub struct ClientSecurity {
    tls_config: Option<Arc<ClientConfig>>,
    account: Option<Arc<SaslAccount>>,
}

impl ClientSecurity {
    /// Builds the configuration from `security.protocol`, and from the `ssl.*` and `sasl.*` settings in `lookup` that
    /// the protocol requires. Reads any keystore and truststore files.
    pub fn new(lookup: SettingLookup<'_>) -> Result<Self, String> {
        let protocol: SecurityProtocol = lookup("security.protocol")
            .map_or(Ok(SecurityProtocol::default()), str::parse)
            .map_err(|error| format!("security.protocol: {error}"))?;
        let tls_config = protocol.has_tls.then(|| tls::build_client_config(lookup)).transpose()?;
        let account = protocol.has_sasl.then(|| parse_account(lookup)).transpose()?;
        Ok(Self { tls_config: tls_config.map(Arc::new), account: account.map(Arc::new) })
    }

    /// Returns the effective `security.protocol`.
    pub fn get_protocol(&self) -> SecurityProtocol {
        SecurityProtocol { has_tls: self.tls_config.is_some(), has_sasl: self.account.is_some() }
    }

    /// Creates the TLS session for a new connection to `host`, or returns `None` without TLS.
    pub fn create_tls_session(&self, host: &str) -> io::Result<Option<ClientConnection>> {
        let Some(config) = &self.tls_config else { return Ok(None) };
        let server_name = host.to_owned().try_into().map_err(io::Error::other)?;
        ClientConnection::new(config.clone(), server_name).map(Some).map_err(io::Error::other)
    }

    /// Starts a SASL exchange, and returns it with its first frame, or `None` without SASL.
    pub fn start_login(&self) -> Option<(SaslLogin, Bytes)> {
        self.account.clone().map(SaslLogin::new)
    }
}

impl fmt::Debug for ClientSecurity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.get_protocol(), formatter)
    }
}

/// Reads the SASL mechanism and credentials, under the Java client's or librdkafka's setting names.
fn parse_account(lookup: SettingLookup<'_>) -> Result<SaslAccount, String> {
    let mechanism = lookup("sasl.mechanism")
        .or(lookup("sasl.mechanisms"))
        .ok_or("sasl.mechanism is not set; set it to PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512")?;
    let mechanism = mechanism.parse().map_err(|error| format!("sasl.mechanism: {error}"))?;
    let jaas_config = lookup("sasl.jaas.config")
        .map(JaasConfig::parse)
        .transpose()
        .map_err(|error| format!("sasl.jaas.config: {error}"))?;
    let get_option = |option_name: &str| {
        let jaas_value =
            jaas_config.as_ref().and_then(|jaas_config| jaas_config.0.get(option_name).cloned());
        jaas_value
            .or(lookup(&format!("sasl.{option_name}")).map(String::from))
            .ok_or(format!("sasl.jaas.config has no {option_name} option"))
    };
    Ok(SaslAccount { mechanism, user: get_option("username")?, password: get_option("password")? })
}
