//! The brokers that a benchmark can target, and the assignment of cores to broker and generator.

mod clients;
mod kafka;
mod tls;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::ensure;
use uringlog_bench::{Acks, CellConfig, LocalBroker, create_scratch_directory};
use uringlog_client::{ClientConfig, ClientConfigFile, ClusterClient};
use uringlog_io::cores;
use uringlog_wire::Address;

pub use self::clients::{LibrdkafkaInstallation, PeerPackage};
pub use self::kafka::KafkaInstallation;
use crate::{BenchmarkCase, BrokerInfo, CoreAssignment, CoreLayout, Durability};

/// The node count, failure detection and TLS options of a locally started cluster.
#[derive(Clone, Copy)]
pub(crate) struct ClusterTopology {
    pub(crate) node_count: usize,
    /// Whether the nodes must detect the failure of a peer.
    pub(crate) has_failover: bool,
    pub(crate) has_tls: bool,
}

impl ClusterTopology {
    pub(crate) const SINGLE_NODE: Self =
        Self { node_count: 1, has_failover: false, has_tls: false };

    /// Returns the listener's security protocol and `ssl.*` settings. If `has_tls`, generates the
    /// keystore and truststore in `directory`.
    fn prepare_security_settings(
        self,
        directory: &Path,
    ) -> anyhow::Result<(&'static str, HashMap<String, String>)> {
        ensure!(
            !self.has_tls || self.node_count == 1,
            "tls=true requires nodes=1, not {}: between nodes on loopback, uringlog would use \
             plaintext and Kafka would use TLS",
            self.node_count
        );
        Ok(if self.has_tls {
            ("SSL", tls::generate_credentials(directory)?)
        } else {
            ("PLAINTEXT", HashMap::new())
        })
    }

    /// Reserves a client port and a peer port for each node, until the listeners are dropped.
    fn reserve_ports(self) -> io::Result<Vec<[TcpListener; 2]>> {
        (0..self.node_count)
            .map(|_| Ok([TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?]))
            .collect()
    }
}

/// Returns the addresses of `port_reservations`, and a voter list of the first three nodes.
fn resolve_node_addresses(
    port_reservations: &[[TcpListener; 2]],
) -> io::Result<(Vec<[SocketAddr; 2]>, String)> {
    let addresses: Vec<_> = port_reservations
        .iter()
        .map(|[client_listener, peer_listener]| {
            Ok([client_listener.local_addr()?, peer_listener.local_addr()?])
        })
        .collect::<io::Result<_>>()?;
    let voters = Vec::from_iter(
        (1..=3)
            .zip(&addresses)
            .map(|(node_id, [_, peer_address])| format!("{node_id}@{peer_address}")),
    )
    .join(",");
    Ok((addresses, voters))
}

/// A running cluster that the benchmark did not start.
#[derive(Clone, Debug)]
pub struct ExternalCluster {
    /// The cluster's name in results and reports.
    pub label: String,
    /// The brokers that clients first connect to.
    pub bootstrap_servers: Vec<Address>,
    /// The TLS and SASL settings.
    pub client_config: ClientConfigFile,
}

impl ExternalCluster {
    pub(crate) fn build_client_config(&self, client_id: &str, timeout: Duration) -> ClientConfig {
        ClientConfig::new(self.bootstrap_servers.clone(), client_id, timeout)
            .with_security(self.client_config.security.clone())
    }

    /// Connects to the cluster, and returns its description and its node count.
    pub fn describe_cluster(
        &self,
        client_id: &str,
        timeout: Duration,
    ) -> anyhow::Result<(BrokerInfo, usize)> {
        let node_count =
            ClusterClient::connect(self.build_client_config(client_id, timeout))?.nodes().len();
        let broker_info = BrokerInfo {
            version: Vec::from_iter(self.bootstrap_servers.iter().map(Address::to_string))
                .join(","),
            runtime: format!("nodes: {node_count}, {}", self.client_config.security.get_protocol()),
            ..BrokerInfo::default()
        };
        Ok((broker_info, node_count))
    }
}

/// A broker to measure.
#[derive(Clone, Debug)]
pub enum BrokerUnderTest {
    /// uringlog, with the path of its executable.
    Uringlog(PathBuf),
    /// Apache Kafka, with the installation to start it from.
    Kafka(KafkaInstallation),
    /// A running cluster.
    ExternalCluster(ExternalCluster),
}

impl BrokerUnderTest {
    /// Returns the broker's key in `BenchmarkResults::brokers`.
    pub fn name(&self) -> &str {
        match self {
            Self::Uringlog(_) => "uringlog",
            Self::Kafka(_) => "kafka",
            Self::ExternalCluster(cluster) => &cluster.label,
        }
    }

    /// Returns the durability of acks=all with the broker's default settings.
    pub(crate) fn get_default_durability(&self) -> Durability {
        match self {
            Self::Uringlog(_) => Durability::Synced,
            Self::Kafka(_) => Durability::PageCache,
            Self::ExternalCluster(_) => Durability::Unknown,
        }
    }

    /// Clears `case.uringlog_settings` unless the broker is uringlog. For an external cluster, also
    /// overrides `tls`, `layout`, `broker_cores`, `nodes`, `broker_settings` and `durability`.
    pub(crate) fn adapt_case(&self, mut case: BenchmarkCase) -> BenchmarkCase {
        if !matches!(self, Self::Uringlog(_)) {
            case.uringlog_settings.clear();
        }
        if let Self::ExternalCluster(cluster) = self {
            case.tls = cluster.client_config.security.get_protocol().has_tls;
            case.layout = CoreLayout::Separate;
            case.broker_cores = None;
            case.nodes = 1;
            case.broker_settings = BTreeMap::new();
            case.durability = if case.cell.producer.acks == Acks::None {
                Durability::None
            } else {
                Durability::Unknown
            };
        }
        case
    }

    /// Adjusts `cell.topic_config` to provide `case.durability` on this broker.
    pub(crate) fn apply_durability(&self, cell: &mut CellConfig, case: &BenchmarkCase) {
        let durability = case.durability;
        let has_acks_all_load = case.iter_cells().any(|cell| cell.producer.acks == Acks::All);
        match self {
            Self::Uringlog(_)
                if durability == Durability::PageCache && cell.producer.acks == Acks::All =>
            {
                cell.topic_config.insert("sync.before.ack".into(), "false".into());
            }
            Self::Kafka(_) => {
                cell.topic_config
                    .retain(|name, _| !["sync.before.ack", "journal.enable"].contains(&&**name));
                // uringlog syncs only acks=all before its acknowledgement, so exempt the other loads of a
                // mix from Kafka's broker-wide flush.
                if durability == Durability::Synced
                    && cell.producer.acks != Acks::All
                    && has_acks_all_load
                {
                    cell.topic_config
                        .entry("flush.messages".into())
                        .or_insert(i64::MAX.to_string());
                }
            }
            _ => {}
        }
    }

    /// Returns the bootstrap servers and the client configuration for `case`.
    pub(crate) fn resolve_bootstrap_config(
        &self,
        case: &BenchmarkCase,
        local_broker: Option<&LocalBroker>,
    ) -> anyhow::Result<(Vec<Address>, ClientConfigFile)> {
        if let Self::ExternalCluster(cluster) = self {
            return Ok((cluster.bootstrap_servers.clone(), cluster.client_config.clone()));
        }
        let client_config = local_broker
            .filter(|_| case.tls)
            .map(|broker| tls::get_client_config_path(broker.directory()));
        Ok((
            local_broker.map_or(&[][..], LocalBroker::addresses).into(),
            ClientConfigFile::read(client_config)?,
        ))
    }

    /// Starts the broker on `cores`, or returns `None` for an external cluster. Kafka ignores
    /// `uringlog_settings`.
    pub(crate) fn start_broker(
        &self,
        common_settings: &BTreeMap<String, String>,
        uringlog_settings: &BTreeMap<String, String>,
        parent_directory: Option<&Path>,
        cores: &[usize],
        topology: ClusterTopology,
    ) -> anyhow::Result<Option<(LocalBroker, BrokerInfo)>> {
        let program = match self {
            Self::ExternalCluster(..) => return Ok(None),
            Self::Kafka(kafka) => {
                return kafka
                    .start_broker(
                        common_settings,
                        create_scratch_directory(parent_directory)?,
                        cores,
                        topology,
                    )
                    .map(Some);
            }
            Self::Uringlog(program) => program,
        };
        let settings = BTreeMap::from(
            [("max.connections", "1000000"), kafka::INITIAL_REBALANCE_DELAY_SETTING]
                .map(|(name, value)| (name.to_string(), value.to_string())),
        );
        let directory = create_scratch_directory(parent_directory)?;
        let (addresses, voters) = resolve_node_addresses(&topology.reserve_ports()?)?;
        let (protocol, security_settings) = topology.prepare_security_settings(directory.path())?;
        let build_node_command = |(node_id, [client_address, _]): (usize, [SocketAddr; 2])| {
            let mut command = Command::new(program);
            command
                .args(["serve", "--quiet", "--supervised", "--data-dir"])
                .arg(LocalBroker::get_data_directory(directory.path(), node_id));
            match topology.node_count {
                1 => command
                    .arg("--listen=127.0.0.1:0")
                    .arg(format!("--set=listeners={protocol}://127.0.0.1:0")),
                _ => command.args([
                    format!("--listen={client_address}"),
                    format!("--node-id={node_id}"),
                    format!("--voters={voters}"),
                ]),
            };
            command.args(
                settings
                    .iter()
                    .chain(&security_settings)
                    .chain(common_settings)
                    .chain(uringlog_settings)
                    .map(|(name, value)| format!("--set={name}={value}")),
            );
            command
        };
        let broker = LocalBroker::start(
            (1..).zip(addresses).map(build_node_command).collect(),
            directory,
            cores,
        )?;
        let broker_info = BrokerInfo {
            version: env!("CARGO_PKG_VERSION").into(),
            runtime: broker.runtime_info().into(),
            startups: Vec::new(),
            settings,
        };
        Ok(Some((broker, broker_info)))
    }
}

/// The cores that the user selected for the broker and the load generator. By default, the broker
/// is assigned the lower half of the allowed cores.
#[derive(Clone, Debug, Default)]
pub struct CorePlacement {
    /// The cores selected for the broker.
    pub broker_cores: Option<Vec<usize>>,
    /// The cores selected for the generator.
    pub generator_cores: Option<Vec<usize>>,
}

impl CorePlacement {
    /// Returns the broker's cores and the generator's cores for `case` on `broker_under_test`.
    pub fn assign_cores(
        &self,
        case: &BenchmarkCase,
        broker_under_test: &BrokerUnderTest,
    ) -> anyhow::Result<CoreAssignment> {
        let allowed_cores = cores::get_allowed_cores()?;
        let get_remaining_cores = |assigned_cores: &[usize]| {
            let free_cores: Vec<_> = allowed_cores
                .iter()
                .copied()
                .filter(|core| !assigned_cores.contains(core))
                .collect();
            if free_cores.is_empty() { allowed_cores.clone() } else { free_cores }
        };
        for core in self.broker_cores.iter().chain(&self.generator_cores).flatten() {
            ensure!(
                allowed_cores.contains(core),
                "core {core} is not available to this process, which may use {allowed_cores:?}"
            );
        }
        let core_count = case.broker_cores.map(usize::from);
        ensure!(
            core_count.is_none_or(|core_count| core_count <= allowed_cores.len()),
            "broker-cores is {}, but this process may use only {} cores",
            core_count.unwrap_or_default(),
            allowed_cores.len()
        );
        let broker_cores = match (&self.broker_cores, &self.generator_cores) {
            _ if matches!(broker_under_test, BrokerUnderTest::ExternalCluster(..)) => Vec::new(),
            _ if case.layout == CoreLayout::Shared => {
                return Ok(CoreAssignment {
                    broker: allowed_cores[..core_count.unwrap_or(allowed_cores.len())].into(),
                    generator: allowed_cores,
                });
            }
            (Some(cores), _) if core_count.is_none() => cores.clone(),
            (None, Some(generator_cores)) if core_count.is_none() => {
                get_remaining_cores(generator_cores)
            }
            _ => allowed_cores[..core_count.unwrap_or(allowed_cores.len().div_ceil(2))].into(),
        };
        let generator_cores =
            self.generator_cores.clone().unwrap_or_else(|| get_remaining_cores(&broker_cores));
        Ok(CoreAssignment { broker: broker_cores, generator: generator_cores })
    }
}
