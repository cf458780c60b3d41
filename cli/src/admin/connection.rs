//! The connection flags that all admin commands share.

use std::path::PathBuf;
use std::time::Duration;

use uringlog_client::{ClientConfig, ClientConfigFile, ClusterClient};
use uringlog_config::parse_duration;
use uringlog_wire::{Address, ResponseError};

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub(super) struct ConnectionArguments {
    /// Comma-separated addresses of one or more of the cluster's brokers
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', default_value = "127.0.0.1:9092")]
    bootstrap_server: Vec<Address>,
    /// Kafka client.properties file with the TLS and SASL settings
    #[arg(long, value_name = "FILE", aliases = ["producer.config", "consumer.config"])]
    command_config: Option<PathBuf>,
    /// Timeout for each request, and for retrying a transient error
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "30s")]
    request_timeout: Duration,
}

impl ConnectionArguments {
    pub(super) fn connect(&self) -> anyhow::Result<ClusterClient> {
        let security = ClientConfigFile::read(self.command_config.clone())?.security;
        let config =
            ClientConfig::new(self.bootstrap_server.clone(), "uringlog", self.request_timeout);
        Ok(ClusterClient::connect(config.with_security(security))?)
    }
}

/// Returns the Kafka error code, if `error` is a request that the cluster rejected.
pub(super) fn get_error_code(error: &anyhow::Error) -> Option<ResponseError> {
    error.downcast_ref::<uringlog_client::Error>()?.code()
}
