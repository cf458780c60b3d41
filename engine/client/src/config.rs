//! A client's connection settings, and the `client.properties` file that holds its TLS and SASL settings.

use std::path::PathBuf;
use std::time::Duration;

use uringlog_config::{FileError, read_properties};
use uringlog_wire::security::ClientSecurity;
use uringlog_wire::{Address, Client, ClientError};

/// The settings for connecting to a cluster.
#[derive(Clone, Debug)]
pub struct ClientConfig {
    /// The brokers to try, in order, for a request that any broker can handle.
    pub bootstrap_servers: Vec<Address>,
    /// The `client.id` in each request header.
    pub client_id: String,
    /// The timeout for each connect, read and write, and for the retries of one operation.
    pub timeout: Duration,
    /// The TLS and SASL settings.
    pub security: ClientSecurity,
}

impl ClientConfig {
    /// Creates a configuration with the default `security`: plaintext without SASL.
    pub fn new(bootstrap_servers: Vec<Address>, client_id: &str, timeout: Duration) -> Self {
        let security = ClientSecurity::default();
        Self { bootstrap_servers, client_id: client_id.into(), timeout, security }
    }

    /// Returns this configuration with its TLS and SASL settings replaced by `security`.
    pub fn with_security(self, security: ClientSecurity) -> Self {
        Self { security, ..self }
    }

    /// Returns `timeout` as the value for a request's `timeout_ms` field.
    pub fn timeout_ms(&self) -> i32 {
        self.timeout.as_millis().try_into().unwrap_or(i32::MAX)
    }

    /// Opens and authenticates a new connection to the broker at `address`.
    pub fn connect(&self, address: &Address) -> Result<Client, ClientError> {
        Client::connect_with_security(&self.security, address, &self.client_id, self.timeout)
    }
}

/// An error from reading a `client.properties` file.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ConfigFileError {
    /// The file is unreadable, or is not a properties file.
    #[error(transparent)]
    File(#[from] FileError),
    /// A TLS or SASL setting is invalid.
    #[error("{}: {reason}", .path.display())]
    Security { path: PathBuf, reason: String },
}

/// An optional `client.properties` file. The default has no file and uses plaintext.
#[derive(Clone, Debug, Default)]
pub struct ClientConfigFile {
    /// The path of the `client.properties` file, to pass to other Kafka clients.
    pub path: Option<PathBuf>,
    /// The TLS and SASL settings from the file at `path`. Other settings in the file are ignored.
    pub security: ClientSecurity,
}

impl ClientConfigFile {
    /// Reads the file at `path`, and any keystores that it names.
    pub fn read(path: Option<PathBuf>) -> Result<Self, ConfigFileError> {
        let Some(path) = path else { return Ok(Self::default()) };
        let properties = read_properties(&path)?;
        let get_value = |name: &str| {
            let last_property = properties.iter().rfind(|property| property.name == name);
            last_property.map(|property| property.value.trim())
        };
        match ClientSecurity::new(&get_value) {
            Ok(security) => Ok(Self { path: Some(path), security }),
            Err(reason) => Err(ConfigFileError::Security { path, reason }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn last_value_takes_precedence_and_unrelated_settings_are_ignored() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read_config = |text: &str| {
            std::fs::write(file.path(), text).unwrap();
            ClientConfigFile::read(Some(file.path().into()))
        };
        let config = read_config("security.protocol=x\nacks=x\nsecurity.protocol=plaintext \n");
        assert_eq!(config.unwrap().security.get_protocol().to_string(), "PLAINTEXT");
        let error_message = read_config("security.protocol=x").unwrap_err().to_string();
        assert!(
            error_message.starts_with(&format!("{}: security.protocol", file.path().display()))
        );
    }
}
