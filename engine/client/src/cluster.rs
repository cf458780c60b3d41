//! Bootstrap, metadata and request routing.
//!
//! A [`ClusterClient`] keeps at most one connection per broker address. Before each retry it
//! discards the cached coordinators, and after an I/O error its connections too, so that a late
//! response is never read as the response to a later request.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use uringlog_wire::messages::MetadataRequest;
use uringlog_wire::messages::metadata_request::MetadataRequestTopic;
use uringlog_wire::messages::metadata_response::MetadataResponseTopic;
use uringlog_wire::protocol::Request;
use uringlog_wire::{Address, Client, ClientError, ResponseError, to_str_bytes};

use crate::config::ClientConfig;
use crate::coordinator::{CoordinatorType, find_coordinator};
use crate::error::{Error, check_error_code};
use crate::retry::RetryPolicy;

/// Kafka's default `retry.backoff.ms`.
const RETRY_BACKOFF: Duration = Duration::from_millis(100);
const NODE_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Connections to the brokers of one cluster, with cached node and coordinator addresses.
#[derive(Debug)]
pub struct ClusterClient {
    config: ClientConfig,
    nodes: BTreeMap<i32, Address>,
    controller_id: i32,
    clients: BTreeMap<Address, Client>,
    group_coordinators: BTreeMap<String, Address>,
}

impl ClusterClient {
    /// Creates a client that connects on demand. `nodes` is empty until the first metadata response.
    pub fn new(config: ClientConfig) -> Self {
        Self {
            config,
            nodes: BTreeMap::new(),
            controller_id: -1,
            clients: BTreeMap::new(),
            group_coordinators: BTreeMap::new(),
        }
    }

    /// Connects to a bootstrap server, and fetches the list of nodes.
    pub fn connect(config: ClientConfig) -> Result<Self, Error> {
        let mut cluster_client = Self::new(config);
        cluster_client.fetch_metadata(Some(&[]), false)?;
        Ok(cluster_client)
    }

    /// Returns the `ClientConfig` that was passed to `new` or `connect`.
    pub fn config(&self) -> &ClientConfig {
        &self.config
    }

    /// Returns the address of each node in the last metadata response, by node id.
    pub fn nodes(&self) -> &BTreeMap<i32, Address> {
        &self.nodes
    }

    fn get_client(&mut self, address: &Address) -> Result<&mut Client, ClientError> {
        Ok(match self.clients.entry(address.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.config.connect(address)?),
        })
    }

    /// Returns a connection to the first reachable bootstrap server, or the first server's error.
    pub fn get_bootstrap_client(&mut self) -> Result<&mut Client, Error> {
        let mut first_error = None;
        for address in self.config.bootstrap_servers.clone() {
            match self.get_client(&address) {
                Ok(_) => return Ok(self.get_client(&address)?),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        Err(first_error.map_or(Error::NoBootstrapServers, Error::Connection))
    }

    /// Returns a connection to node `node_id`. An unknown id, such as -1, is a retriable error.
    pub fn get_node_client(&mut self, node_id: i32) -> Result<&mut Client, Error> {
        let address = self.nodes.get(&node_id).cloned().ok_or_else(|| Error::Rejected {
            code: ResponseError::LeaderNotAvailable,
            message: match node_id {
                -1 => "a partition or the controller quorum has no leader".into(),
                _ => format!("node {node_id} is not in the cluster's metadata"),
            },
        })?;
        self.get_client(&address).map_err(|error| Error::NodeConnection { node_id, error })
    }

    /// Returns a connection to the controller that the last metadata response names.
    pub fn get_controller_client(&mut self) -> Result<&mut Client, Error> {
        self.get_node_client(self.controller_id)
    }

    /// Returns a connection to the coordinator of `group_id`.
    pub fn get_coordinator_client(&mut self, group_id: &str) -> Result<&mut Client, Error> {
        if !self.group_coordinators.contains_key(group_id) {
            let client = self.get_bootstrap_client()?;
            let address = find_coordinator(client, CoordinatorType::Group, group_id)?;
            self.group_coordinators.insert(group_id.into(), address);
        }
        Ok(self.get_client(&self.group_coordinators[group_id].clone())?)
    }

    /// Sends `request` to a bootstrap server without retries, at the highest API version that both
    /// sides support.
    pub fn send_request<R: Request>(&mut self, request: &R) -> Result<R::Response, Error> {
        Ok(self.get_bootstrap_client()?.call(request)?)
    }

    /// Retries `send_attempt` after I/O errors and retriable error codes other than
    /// `UnknownTopicOrPartition`.
    pub fn retry_request<T>(
        &mut self,
        send_attempt: impl FnMut(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let is_retriable = |error: &Error| {
            error.is_retriable() && error.code() != Some(ResponseError::UnknownTopicOrPartition)
        };
        self.retry_request_if(is_retriable, send_attempt)
    }

    /// Like [`Self::retry_request`], but also retries `UnknownTopicOrPartition`, which a broker returns until it has
    /// applied a topic's creation.
    pub fn retry_until_topic_exists<T>(
        &mut self,
        send_attempt: impl FnMut(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.retry_request_if(Error::is_retriable, send_attempt)
    }

    fn retry_request_if<T>(
        &mut self,
        is_retriable: impl Fn(&Error) -> bool,
        mut send_attempt: impl FnMut(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let retry_policy = RetryPolicy { timeout: self.config.timeout, backoff: RETRY_BACKOFF };
        retry_policy.run_with_retries(&is_retriable, || {
            send_attempt(self).inspect_err(|error| {
                if is_retriable(error) {
                    self.group_coordinators.clear();
                }
                if error.is_disconnect() {
                    self.clients.clear();
                }
            })
        })
    }

    /// Fetches the metadata of `topic_names`, or of all topics if it is `None`, and refreshes the nodes.
    ///
    /// Topics are sorted by name and partitions by index. The caller checks each `error_code`.
    pub fn fetch_metadata(
        &mut self,
        topic_names: Option<&[&str]>,
        allows_auto_creation: bool,
    ) -> Result<Vec<MetadataResponseTopic>, Error> {
        let build_topic = |name: &&str| {
            MetadataRequestTopic::default().with_name(Some(to_str_bytes(name).into()))
        };
        let request = MetadataRequest::default()
            .with_topics(
                topic_names.map(|topic_names| topic_names.iter().map(build_topic).collect()),
            )
            .with_allow_auto_topic_creation(allows_auto_creation);
        let mut response = self.send_request(&request)?;
        let nodes = response.brokers.iter().map(|node| {
            (node.node_id.0, Address { host: node.host.to_string(), port: node.port as u16 })
        });
        self.nodes = nodes.collect();
        self.controller_id = response.controller_id.0;
        response.topics.sort_by(|a, b| a.name.cmp(&b.name));
        for topic in &mut response.topics {
            topic.partitions.sort_by_key(|partition| partition.partition_index);
        }
        Ok(response.topics)
    }

    /// Returns the leader id of each partition of `topic`, or -1 for a partition without a leader.
    pub fn fetch_leaders(
        &mut self,
        topic: &str,
        allows_auto_creation: bool,
    ) -> Result<Vec<i32>, Error> {
        let metadata = self
            .fetch_metadata(Some(&[topic]), allows_auto_creation)?
            .pop()
            .ok_or_else(|| Error::Protocol(format!("the Metadata response omits topic {topic}")))?;
        check_error_code(format_args!("topic {topic}"), metadata.error_code, None)?;
        Ok(metadata.partitions.iter().map(|partition| partition.leader_id.0).collect())
    }
}

/// Waits until every bootstrap server lists at least `expected_count` nodes.
pub fn wait_for_nodes(config: &ClientConfig, expected_count: usize) -> Result<(), Error> {
    let policy = RetryPolicy { timeout: config.timeout, backoff: NODE_POLL_INTERVAL };
    for address in &config.bootstrap_servers {
        let config = ClientConfig { bootstrap_servers: vec![address.clone()], ..config.clone() };
        let check_node_count = || {
            let node_count = ClusterClient::connect(config.clone())?.nodes.len();
            if node_count < expected_count {
                let address = address.clone();
                return Err(Error::MissingNodes { address, node_count, expected_count });
            }
            Ok(())
        };
        policy.run_with_retries(
            |error| matches!(error, Error::MissingNodes { .. }),
            check_node_count,
        )?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_unconnected_client() -> ClusterClient {
        ClusterClient::new(ClientConfig::new(Vec::new(), "test", Duration::from_secs(60)))
    }

    /// Returns a closure that fails with `code` on its first call, and succeeds on later calls.
    fn build_single_failure_attempt(
        code: ResponseError,
    ) -> impl FnMut(&mut ClusterClient) -> Result<(), Error> {
        let mut error_code = code.code();
        move |_| check_error_code("t-0", std::mem::take(&mut error_code), None)
    }

    #[test]
    fn unknown_topic_is_retried_only_on_request() {
        let mut cluster = create_unconnected_client();
        let code = ResponseError::UnknownTopicOrPartition;
        assert_eq!(
            cluster.retry_request(build_single_failure_attempt(code)).unwrap_err().code(),
            Some(code)
        );
        cluster.retry_until_topic_exists(build_single_failure_attempt(code)).unwrap();
    }

    #[test]
    fn retry_discards_cached_coordinators() {
        let mut cluster = create_unconnected_client();
        cluster.group_coordinators.insert("g".into(), "stale:9092".parse().unwrap());
        cluster.retry_request(build_single_failure_attempt(ResponseError::NotCoordinator)).unwrap();
        assert!(cluster.group_coordinators.is_empty());
    }

    #[test]
    fn empty_bootstrap_list_is_an_error() {
        let result = create_unconnected_client().fetch_leaders("t", false);
        assert!(matches!(result, Err(Error::NoBootstrapServers)), "{result:?}");
    }
}
