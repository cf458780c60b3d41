//! The flags that select external clusters.

use std::path::PathBuf;

use anyhow::ensure;
use uringlog_client::ClientConfigFile;
use uringlog_config::parse_key_value;
use uringlog_harness::ExternalCluster;
use uringlog_wire::Address;

/// The id of the argument group that is present if an external cluster is selected.
pub(crate) const EXTERNAL_GROUP: &str = "external";
const LABEL_CHARS_MAX: usize = 20;

#[derive(Clone)]
struct LabelledCluster {
    label: String,
    bootstrap_servers: Vec<Address>,
}

fn parse_labelled_cluster(text: &str) -> Result<LabelledCluster, String> {
    let (label, server_list) = parse_key_value(text).map_err(|_| "expected LABEL=HOST:PORT")?;
    if !(1..=LABEL_CHARS_MAX).contains(&label.chars().count()) || label.contains(char::is_control) {
        return Err(format!("a label has 1 to {LABEL_CHARS_MAX} printable characters"));
    }
    let servers = server_list.split(',').map(|server| server.trim().parse::<Address>());
    let bootstrap_servers = servers.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
    Ok(LabelledCluster { label, bootstrap_servers })
}

#[derive(clap::Args)]
#[command(next_help_heading = "External clusters")]
pub(crate) struct ExternalClusterArguments {
    /// Benchmark this cluster instead of starting a broker. Existing topics are not modified
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', group = EXTERNAL_GROUP)]
    bootstrap_server: Vec<Address>,
    /// Like --bootstrap-server, with a label. Specify it twice to compare two clusters in
    /// interleaved runs
    #[arg(long, value_name = "LABEL=HOST:PORT", value_parser = parse_labelled_cluster, group = EXTERNAL_GROUP)]
    cluster: Vec<LabelledCluster>,
    /// Kafka client.properties file with the cluster's TLS and SASL settings
    #[arg(long, value_name = "FILE", requires = EXTERNAL_GROUP)]
    command_config: Option<PathBuf>,
    /// Like --command-config, for one --cluster. Repeatable
    #[arg(long, value_name = "LABEL=FILE", value_parser = parse_key_value, requires = "cluster")]
    cluster_config: Vec<(String, String)>,
}

impl ExternalClusterArguments {
    /// Returns the selected clusters, and reads their client.properties files.
    pub(crate) fn list_clusters(&self) -> anyhow::Result<Vec<ExternalCluster>> {
        let mut clusters = self.cluster.clone();
        if !self.bootstrap_server.is_empty() {
            clusters.push(LabelledCluster {
                label: "cluster".into(),
                bootstrap_servers: self.bootstrap_server.clone(),
            });
        }
        ensure!(
            clusters.len() <= 2,
            "--cluster is given {} times; a benchmark compares at most 2",
            clusters.len()
        );
        if let [first_cluster, second_cluster] = &clusters[..] {
            ensure!(
                first_cluster.label != second_cluster.label,
                "both clusters have the label '{}'",
                first_cluster.label
            );
        }
        for (label, _) in &self.cluster_config {
            ensure!(
                clusters.iter().any(|cluster| cluster.label == *label),
                "--cluster-config names '{}', but no --cluster has that label",
                label.escape_debug()
            );
        }
        let build_cluster = |LabelledCluster { label, bootstrap_servers }| {
            let cluster_config =
                self.cluster_config.iter().rfind(|(config_label, _)| *config_label == label);
            let config_path =
                cluster_config.map(|(_, path)| path.into()).or(self.command_config.clone());
            Ok(ExternalCluster {
                label,
                bootstrap_servers,
                client_config: ClientConfigFile::read(config_path)?,
            })
        };
        clusters.into_iter().map(build_cluster).collect()
    }
}
