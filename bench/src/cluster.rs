//! The blocking, untimed admin requests that set up and tear down a benchmark run.
//!
//! Each operation opens its own connections, so threads can share a [`ClusterAdmin`], and no
//! connection outlives a broker's restart.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use uringlog_client::{
    ClientConfig, ClusterClient, CoordinatorType, LATEST_TIMESTAMP, ProducerIdAndEpoch,
    RetryPolicy, check_error_code, find_coordinator, init_producer_id, list_leader_offsets,
};
use uringlog_storage::batch::BatchProducer;
use uringlog_storage::raw::ProducerId;
use uringlog_wire::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use uringlog_wire::messages::delete_topics_request::DeleteTopicState;
use uringlog_wire::messages::*;
use uringlog_wire::protocol::{Message, VersionRange};
use uringlog_wire::{Address, Client, ResponseError, produce, to_str_bytes};

use crate::connection::Endpoint;
use crate::{CellConfig, Error};

/// The maximum partitions per CreateTopics request. Kafka writes at most 10,000 metadata records
/// per request.
const PARTITIONS_PER_REQUEST_MAX: u32 = 2000;
pub(crate) const RETRY_BACKOFF: Duration = Duration::from_millis(20);
const BROKER_RESOURCE_TYPE: i8 = 4;
/// The Fetch versions that identify topics by name.
const FETCH_VERSIONS: VersionRange = VersionRange { min: 4, max: 12 };
/// Kafka's default `transaction.max.timeout.ms`.
const TRANSACTION_TIMEOUT_MS_MAX: u128 = 900_000;
/// Kafka's default `max.message.bytes`.
const DEFAULT_BATCH_BYTES_MAX: usize = 1_048_588;

/// A broker that leads at least one partition, with the negotiated API versions.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LeaderNode {
    pub(crate) endpoint: Endpoint,
    pub(crate) produce_version: i16,
    pub(crate) fetch_version: i16,
}

/// The leader of each partition of a run.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RoutingTable {
    pub(crate) leader_nodes: Vec<LeaderNode>,
    /// For each partition of each topic, an index into `leader_nodes`.
    pub(crate) leader_indexes: Vec<usize>,
}

/// The id and epoch of an idempotent producer, and its `TransactionalIdentity` if it is
/// transactional.
#[derive(Clone, Debug)]
pub(crate) struct ProducerIdentity {
    pub(crate) producer: BatchProducer,
    pub(crate) transactional_identity: Option<TransactionalIdentity>,
}

#[derive(Clone, Debug)]
pub(crate) struct TransactionalIdentity {
    pub(crate) transactional_id: String,
    pub(crate) uses_kip_890: bool,
    /// The transaction coordinator's endpoint. `ClusterAdmin::refresh_coordinators` updates the
    /// endpoint on each routing table refresh.
    pub(crate) coordinator_endpoint: Arc<Mutex<Endpoint>>,
}

/// Manages the topics, settings and producer ids that a benchmark needs on a cluster.
#[derive(Clone, Debug)]
pub struct ClusterAdmin {
    config: ClientConfig,
}

fn build_topic_name(topic_name: &str) -> TopicName {
    to_str_bytes(topic_name).into()
}

fn build_batch_producer(ProducerIdAndEpoch { id, epoch }: ProducerIdAndEpoch) -> BatchProducer {
    BatchProducer { id: ProducerId(id), epoch, base_sequence: 0 }
}

/// Returns whether the cluster has finalized `transaction.version` 2, which enables KIP-890.
fn supports_kip_890(client: &mut Client) -> Result<bool, Error> {
    let request = ApiVersionsRequest::default()
        .with_client_software_name("uringlog".into())
        .with_client_software_version(env!("CARGO_PKG_VERSION").into());
    let features = client.call_with_max_version(&request, 3)?.finalized_features;
    Ok(features
        .iter()
        .any(|feature| &*feature.name == "transaction.version" && feature.max_version_level >= 2))
}

impl ClusterAdmin {
    /// Creates a `ClusterAdmin` without connecting. `config.timeout` also bounds each wait for
    /// metadata propagation.
    pub fn new(config: ClientConfig) -> Self {
        Self { config }
    }

    /// Returns a copy whose requests and retries time out after at most `timeout`.
    pub(crate) fn with_max_timeout(&self, timeout: Duration) -> Self {
        Self::new(ClientConfig { timeout: timeout.min(self.config.timeout), ..self.config.clone() })
    }

    pub(crate) fn create_cluster_client(&self) -> ClusterClient {
        ClusterClient::new(self.config.clone())
    }

    pub(crate) fn connect_to_leader(&self, leader_node: &LeaderNode) -> Result<Client, Error> {
        let Endpoint { host, address, .. } = &leader_node.endpoint;
        Ok(self.config.connect(&Address { host: host.clone(), port: address.port() })?)
    }

    fn build_endpoint(&self, host: String, address: SocketAddr) -> Endpoint {
        Endpoint { address, host, security: self.config.security.clone() }
    }

    fn get_retry_policy(&self) -> RetryPolicy {
        RetryPolicy { timeout: self.config.timeout, backoff: RETRY_BACKOFF }
    }

    /// Sets the cluster-wide default of the broker setting `config_name`, or deletes the default if
    /// `value` is `None`.
    pub fn set_cluster_default(&self, config_name: &str, value: Option<&str>) -> Result<(), Error> {
        use incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
        let config_operation = i8::from(value.is_none());
        let config = AlterableConfig::default()
            .with_name(config_name.to_string().into())
            .with_config_operation(config_operation);
        let config = config.with_value(value.map(|value| value.to_string().into()));
        let resource = AlterConfigsResource::default()
            .with_resource_type(BROKER_RESOURCE_TYPE)
            .with_configs(vec![config]);
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        let mut cluster = ClusterClient::connect(self.config.clone())?;
        for result in cluster.get_controller_client()?.call(&request)?.responses {
            check_error_code(
                format_args!("setting {config_name}"),
                result.error_code,
                result.error_message.as_deref(),
            )?;
        }
        Ok(())
    }

    /// Creates `topic_names` with the partition count, replication factor and settings of `cell`.
    pub(crate) fn create_topics(
        &self,
        topic_names: &[String],
        cell: &CellConfig,
        max_record_bytes: usize,
    ) -> Result<(), Error> {
        let mut topic_settings = BTreeMap::new();
        // Add 1% to `max_batch_bytes`, because compression can expand random bytes.
        let max_batch_bytes = cell.producer.batch_size.max(max_record_bytes + 128) * 101 / 100;
        if max_batch_bytes > DEFAULT_BATCH_BYTES_MAX {
            topic_settings.insert("max.message.bytes".to_string(), max_batch_bytes.to_string());
        }
        topic_settings.extend(cell.topic_config.clone());
        let build_topic_config = |(name, value): (String, String)| {
            CreatableTopicConfig::default().with_name(name.into()).with_value(Some(value.into()))
        };
        let topic_template = CreatableTopic::default()
            .with_num_partitions(cell.partitions as i32)
            .with_replication_factor(cell.replication_factor.unwrap_or(-1))
            .with_configs(topic_settings.into_iter().map(build_topic_config).collect());
        self.create_from_template(topic_names, &topic_template)
    }

    /// Creates `topic_names` with the other fields of `topic_template`.
    pub(crate) fn create_from_template(
        &self,
        topic_names: &[String],
        topic_template: &CreatableTopic,
    ) -> Result<(), Error> {
        let mut cluster = ClusterClient::connect(self.config.clone())?;
        let client = cluster.get_controller_client()?;
        for topic_chunk in
            topic_names
                .chunks((PARTITIONS_PER_REQUEST_MAX / topic_template.num_partitions as u32).max(1)
                    as usize)
        {
            let request_topics = topic_chunk
                .iter()
                .map(|topic| topic_template.clone().with_name(build_topic_name(topic)));
            let request = CreateTopicsRequest::default()
                .with_topics(request_topics.collect())
                .with_timeout_ms(self.config.timeout_ms());
            for result in client.call(&request)?.topics {
                check_error_code(
                    format_args!("topic {}", *result.name),
                    result.error_code,
                    result.error_message.as_deref(),
                )?;
            }
        }
        Ok(())
    }

    /// Deletes `topic_names`, ignoring any that do not exist.
    pub(crate) fn delete_topics(&self, topic_names: &[String]) -> Result<(), Error> {
        let mut cluster = ClusterClient::connect(self.config.clone())?;
        let client = cluster.get_controller_client()?;
        let version =
            client.negotiate_version(ApiKey::DeleteTopics, DeleteTopicsRequest::VERSIONS)?;
        for topic_chunk in topic_names.chunks(PARTITIONS_PER_REQUEST_MAX as usize) {
            let request = DeleteTopicsRequest::default().with_timeout_ms(self.config.timeout_ms());
            let topic_names = topic_chunk.iter().map(|topic| build_topic_name(topic));
            let request = match version {
                ..6 => request.with_topic_names(topic_names.collect()),
                _ => request.with_topics(
                    topic_names
                        .map(|name| DeleteTopicState::default().with_name(Some(name)))
                        .collect(),
                ),
            };
            for result in client.call_with_version(&request, version)?.responses {
                if result.error_code != ResponseError::UnknownTopicOrPartition.code() {
                    check_error_code(
                        "DeleteTopics",
                        result.error_code,
                        result.error_message.as_deref(),
                    )?;
                }
            }
        }
        Ok(())
    }

    /// Deletes the groups in `group_ids`. A failure is ignored, because the cluster also expires a
    /// group that has no members and no offsets.
    pub(crate) fn delete_groups<'a>(&self, group_ids: impl Iterator<Item = &'a str>) {
        let mut cluster = self.create_cluster_client();
        for group_id in group_ids {
            let request = DeleteGroupsRequest::default()
                .with_groups_names(vec![to_str_bytes(group_id).into()]);
            let Ok(client) = cluster.get_coordinator_client(group_id) else { return };
            if client.call(&request).is_err() {
                return;
            }
        }
    }

    /// Waits until every partition of `topic_names` has a leader that serves ListOffsets, and
    /// returns the `RoutingTable`.
    pub(crate) fn wait_for_routes(
        &self,
        topic_names: &[String],
        partition_count: u32,
    ) -> Result<RoutingTable, Error> {
        self.get_retry_policy().run_with_retries(Error::is_rejection, || {
            let routes = self.fetch_routes(topic_names, partition_count)?;
            self.fetch_end_offsets(topic_names, &routes).map(|_| routes)
        })
    }

    pub(crate) fn fetch_routes(
        &self,
        topic_names: &[String],
        partitions_per_topic: u32,
    ) -> Result<RoutingTable, Error> {
        let mut cluster = self.create_cluster_client();
        let borrowed_topic_names = Vec::from_iter(topic_names.iter().map(String::as_str));
        let mut metadata_by_topic: HashMap<_, _> = cluster
            .fetch_metadata(Some(&borrowed_topic_names), false)?
            .into_iter()
            .map(|metadata| (metadata.name.clone(), metadata))
            .collect();
        let mut partitions = Vec::new();
        for topic in topic_names {
            let metadata =
                metadata_by_topic.remove(&Some(build_topic_name(topic))).unwrap_or_default();
            check_error_code(format_args!("topic {topic}"), metadata.error_code, None)?;
            if metadata.partitions.len() != partitions_per_topic as usize {
                return Err(Error::RequestRejected(format!(
                    "the metadata of topic {topic} lists {} of {partitions_per_topic} partitions",
                    metadata.partitions.len()
                )));
            }
            partitions.extend(metadata.partitions);
        }
        let mut leader_ids = Vec::new();
        let mut routes = RoutingTable { leader_nodes: Vec::new(), leader_indexes: Vec::new() };
        for partition in partitions {
            if !leader_ids.contains(&partition.leader_id) {
                let client = cluster.get_node_client(partition.leader_id.0)?;
                leader_ids.push(partition.leader_id);
                routes.leader_nodes.push(LeaderNode {
                    endpoint: self
                        .build_endpoint(client.address().host.clone(), client.get_peer_address()?),
                    produce_version: client
                        .negotiate_version(ApiKey::Produce, produce::CLIENT_VERSIONS)?,
                    fetch_version: client.negotiate_version(ApiKey::Fetch, FETCH_VERSIONS)?,
                });
            }
            routes
                .leader_indexes
                .extend(leader_ids.iter().position(|id| *id == partition.leader_id));
        }
        Ok(routes)
    }

    /// Returns the high watermark of each partition, in the order of `routes.leader_indexes`.
    pub(crate) fn fetch_end_offsets(
        &self,
        topic_names: &[String],
        routes: &RoutingTable,
    ) -> Result<Vec<i64>, Error> {
        let partitions_per_topic = routes.leader_indexes.len() / topic_names.len();
        let partitions = Vec::from_iter(topic_names.iter().flat_map(|topic| {
            (0..partitions_per_topic as i32).map(move |index| (topic.as_str(), index))
        }));
        let mut end_offsets = BTreeMap::new();
        for (node_index, leader_node) in routes.leader_nodes.iter().enumerate() {
            let leader_partitions: Vec<_> = partitions
                .iter()
                .zip(&routes.leader_indexes)
                .filter(|(_, leader_index)| **leader_index == node_index)
                .map(|(partition, _)| *partition)
                .collect();
            let mut client = self.connect_to_leader(leader_node)?;
            end_offsets.extend(list_leader_offsets(
                &mut client,
                &leader_partitions,
                LATEST_TIMESTAMP,
                0,
            )?);
        }
        let get_end_offset = |(topic, index): (&str, i32)| {
            end_offsets.get(&(topic.to_string(), index)).copied().unwrap_or(0)
        };
        Ok(partitions.into_iter().map(get_end_offset).collect())
    }

    /// Allocates an identity for each producer of `cell`. Returns an empty list if idempotence is
    /// disabled.
    ///
    /// Transactional ids start with `transactional_id_prefix`.
    pub(crate) fn init_producers(
        &self,
        cell: &CellConfig,
        transactional_id_prefix: &str,
    ) -> Result<Vec<ProducerIdentity>, Error> {
        let mut cluster = self.create_cluster_client();
        let client = cluster.get_bootstrap_client()?;
        let Some(transaction_settings) = cell.producer.transactions else {
            let producer_count = if cell.producer.idempotence { cell.producer_count() } else { 0 };
            let mut init_idempotent_identity = || {
                let producer = build_batch_producer(init_producer_id(client, None, 0)?);
                Ok(ProducerIdentity { producer, transactional_identity: None })
            };
            return (0..producer_count)
                .map(|_| {
                    self.get_retry_policy()
                        .run_with_retries(Error::is_rejection, &mut init_idempotent_identity)
                })
                .collect();
        };
        let is_kip_890_supported = supports_kip_890(client)?;
        let uses_kip_890 = transaction_settings.kip_890.unwrap_or(is_kip_890_supported);
        if uses_kip_890 && !is_kip_890_supported {
            let message =
                "the cluster does not support KIP-890: its transaction.version is below 2";
            return Err(Error::InvalidSettings(message.into()));
        }
        let timeout_ms =
            cell.producer.delivery_timeout.as_millis().min(TRANSACTION_TIMEOUT_MS_MAX) as i32;
        let init_transactional_identity = |producer_index| {
            self.get_retry_policy().run_with_retries(Error::is_rejection, || {
                let id = format!("{transactional_id_prefix}-p{producer_index}");
                let address = find_coordinator(client, CoordinatorType::Transaction, &id)?;
                let mut coordinator_client = self.config.connect(&address)?;
                let producer = init_producer_id(&mut coordinator_client, Some(&id), timeout_ms)?;
                let endpoint =
                    self.build_endpoint(address.host, coordinator_client.get_peer_address()?);
                let coordinator_endpoint = Arc::new(Mutex::new(endpoint));
                Ok(ProducerIdentity {
                    producer: build_batch_producer(producer),
                    transactional_identity: Some(TransactionalIdentity {
                        transactional_id: id,
                        uses_kip_890,
                        coordinator_endpoint,
                    }),
                })
            })
        };
        (0..cell.producer_count()).map(init_transactional_identity).collect()
    }

    /// Looks up the current coordinator of each transactional producer in `identities`.
    pub(crate) fn refresh_coordinators(
        &self,
        identities: &[ProducerIdentity],
    ) -> Result<(), Error> {
        let mut cluster = self.create_cluster_client();
        let client = cluster.get_bootstrap_client()?;
        for transactional_identity in
            identities.iter().flat_map(|identity| &identity.transactional_identity)
        {
            let address = find_coordinator(
                client,
                CoordinatorType::Transaction,
                &transactional_identity.transactional_id,
            )?;
            let endpoint =
                self.build_endpoint(address.host.clone(), address.resolve_socket_addresses()?[0]);
            *transactional_identity
                .coordinator_endpoint
                .lock()
                .expect("the lock is never poisoned") = endpoint;
        }
        Ok(())
    }
}
