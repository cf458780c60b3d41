//! Membership of a consumer group under the classic protocol, with the range assignor.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use uringlog_wire::messages::consumer_protocol_assignment::TopicPartition;
use uringlog_wire::messages::join_group_request::JoinGroupRequestProtocol;
use uringlog_wire::messages::join_group_response::JoinGroupResponseMember;
use uringlog_wire::messages::sync_group_request::SyncGroupRequestAssignment;
use uringlog_wire::messages::{
    ConsumerProtocolAssignment, ConsumerProtocolSubscription, HeartbeatRequest, JoinGroupRequest,
    LeaveGroupRequest, SyncGroupRequest,
};
use uringlog_wire::protocol::{Decodable, Encodable};
use uringlog_wire::{ResponseError, to_str_bytes};

use crate::cluster::ClusterClient;
use crate::error::{Error, check_error_code};
use crate::retry::RetryPolicy;

const SESSION_TIMEOUT_MS: i32 = 45_000;
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// The extra read timeout of JoinGroup and SyncGroup. Another member can delay a rebalance by up to its
/// `max.poll.interval.ms`, whose default in the Java client is 300 s.
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(300);

/// Decodes a subscription or an assignment as version 0. Later versions only append fields.
pub(crate) fn decode_consumer_protocol<M: Decodable>(bytes: &Bytes) -> Option<M> {
    let mut bytes = bytes.clone();
    let _version = bytes.try_get_i16().ok()?;
    M::decode(&mut bytes, 0).ok()
}

fn encode_consumer_protocol(message: &impl Encodable) -> Result<Bytes, Error> {
    let mut bytes = 0_i16.to_be_bytes().to_vec();
    message.encode(&mut bytes, 0).map_err(|error| Error::Protocol(error.to_string()))?;
    Ok(bytes.into())
}

/// The state of one group member. The caller sends heartbeats; there is no background thread.
#[derive(Debug)]
pub struct GroupMembership {
    group_id: String,
    member_id: String,
    generation_id: i32,
    last_response_time: Instant,
}

impl GroupMembership {
    /// Creates a member that has not joined `group_id` yet.
    pub fn new(group_id: &str) -> Self {
        Self {
            group_id: group_id.into(),
            member_id: String::new(),
            generation_id: -1,
            last_response_time: Instant::now(),
        }
    }

    /// Returns the group id.
    pub fn group_id(&self) -> &str {
        &self.group_id
    }

    pub(crate) fn member_id(&self) -> &str {
        &self.member_id
    }

    /// Returns the generation that the member last joined, or -1 if it has not joined.
    pub fn generation_id(&self) -> i32 {
        self.generation_id
    }

    fn handle_error_code(&mut self, error_code: i16) -> Result<(), Error> {
        if error_code == ResponseError::UnknownMemberId.code() {
            self.member_id.clear();
        }
        self.last_response_time = Instant::now();
        check_error_code(format_args!("group {}", self.group_id), error_code, None)
    }

    /// Joins the group with a subscription to `topic_name`, and returns the assigned partition
    /// indexes.
    ///
    /// After an error for which `Error::requires_rejoin` is true, the join is retried without
    /// backoff and with a new `ClientConfig::timeout`.
    pub fn join_group(
        &mut self,
        cluster: &mut ClusterClient,
        topic_name: &str,
    ) -> Result<Vec<i32>, Error> {
        let retry_policy = RetryPolicy { timeout: Duration::MAX, backoff: Duration::ZERO };
        retry_policy.run_with_retries(Error::requires_rejoin, || {
            cluster.retry_request(|cluster| self.try_join_group(cluster, topic_name))
        })
    }

    fn try_join_group(
        &mut self,
        cluster: &mut ClusterClient,
        topic_name: &str,
    ) -> Result<Vec<i32>, Error> {
        let subscription =
            ConsumerProtocolSubscription::default().with_topics(vec![to_str_bytes(topic_name)]);
        let protocol = JoinGroupRequestProtocol::default()
            .with_name("range".into())
            .with_metadata(encode_consumer_protocol(&subscription)?);
        let join_request = JoinGroupRequest::default()
            .with_group_id(to_str_bytes(&self.group_id).into())
            .with_member_id(to_str_bytes(&self.member_id))
            .with_session_timeout_ms(SESSION_TIMEOUT_MS)
            .with_rebalance_timeout_ms(SESSION_TIMEOUT_MS)
            .with_protocol_type("consumer".into())
            .with_protocols(vec![protocol]);
        let join_response = cluster
            .get_coordinator_client(&self.group_id)?
            .with_extended_timeout(REBALANCE_TIMEOUT, |client| {
                client.call_with_max_version(&join_request, 5)
            })?;
        if !join_response.member_id.is_empty() {
            self.member_id = join_response.member_id.to_string();
        }
        self.handle_error_code(join_response.error_code)?;
        self.generation_id = join_response.generation_id;

        let sync_request = SyncGroupRequest::default()
            .with_group_id(join_request.group_id)
            .with_member_id(join_response.member_id)
            .with_generation_id(self.generation_id)
            .with_assignments(assign_ranges(cluster, join_response.members)?);
        let sync_response = cluster
            .get_coordinator_client(&self.group_id)?
            .with_extended_timeout(REBALANCE_TIMEOUT, |client| {
                client.call_with_max_version(&sync_request, 3)
            })?;
        self.handle_error_code(sync_response.error_code)?;
        let assignment: ConsumerProtocolAssignment =
            decode_consumer_protocol(&sync_response.assignment).unwrap_or_default();
        Ok(assignment
            .assigned_partitions
            .into_iter()
            .filter(|topic_assignment| **topic_assignment.topic == *topic_name)
            .flat_map(|topic_assignment| topic_assignment.partitions)
            .collect())
    }

    /// Returns whether `HEARTBEAT_INTERVAL` (1 s) has elapsed since the coordinator's last response.
    pub fn is_heartbeat_due(&self) -> bool {
        self.last_response_time.elapsed() >= HEARTBEAT_INTERVAL
    }

    /// Sends a heartbeat. A rebalance is reported as an error that [requires a
    /// rejoin](Error::requires_rejoin).
    pub fn send_heartbeat(&mut self, cluster: &mut ClusterClient) -> Result<(), Error> {
        let request = HeartbeatRequest::default()
            .with_group_id(to_str_bytes(&self.group_id).into())
            .with_member_id(to_str_bytes(&self.member_id))
            .with_generation_id(self.generation_id);
        cluster.retry_request(|cluster| {
            let response = cluster.get_coordinator_client(&self.group_id)?.call(&request)?;
            self.handle_error_code(response.error_code)
        })
    }

    /// Sends LeaveGroup. Errors are ignored, since the coordinator also removes the member when its
    /// session expires.
    pub fn leave_group(self, cluster: &mut ClusterClient) {
        let request = LeaveGroupRequest::default()
            .with_group_id(to_str_bytes(&self.group_id).into())
            .with_member_id(to_str_bytes(&self.member_id));
        if let Ok(client) = cluster.get_coordinator_client(&self.group_id) {
            let _ = client.call_with_max_version(&request, 2);
        }
    }
}

/// Assigns each subscriber of a topic a contiguous range of its partitions.
///
/// `members` is empty unless this member is the group leader.
fn assign_ranges(
    cluster: &mut ClusterClient,
    mut members: Vec<JoinGroupResponseMember>,
) -> Result<Vec<SyncGroupRequestAssignment>, Error> {
    members.sort_by(|a, b| a.member_id.cmp(&b.member_id));
    let mut subscribers_by_topic = BTreeMap::<_, Vec<_>>::new();
    for (member_index, member) in members.iter().enumerate() {
        let subscription: ConsumerProtocolSubscription =
            decode_consumer_protocol(&member.metadata).unwrap_or_default();
        for topic in subscription.topics {
            subscribers_by_topic.entry(topic).or_default().push(member_index);
        }
    }
    let mut assignments = vec![ConsumerProtocolAssignment::default(); members.len()];
    for (topic, subscribers) in subscribers_by_topic {
        let metadata = cluster.fetch_metadata(Some(&[&topic]), false)?;
        let partition_count = metadata.first().map_or(0, |metadata| metadata.partitions.len());
        let compute_range_start = |subscriber_index: usize| {
            (partition_count * subscriber_index).div_ceil(subscribers.len()) as i32
        };
        for (subscriber_index, member_index) in subscribers.iter().enumerate() {
            let partition_range =
                compute_range_start(subscriber_index)..compute_range_start(subscriber_index + 1);
            let topic_assignment = TopicPartition::default()
                .with_topic(topic.clone().into())
                .with_partitions(partition_range.collect());
            assignments[*member_index].assigned_partitions.push(topic_assignment);
        }
    }
    let member_assignments = members.into_iter().zip(assignments).map(|(member, assignment)| {
        Ok(SyncGroupRequestAssignment::default()
            .with_member_id(member.member_id)
            .with_assignment(encode_consumer_protocol(&assignment)?))
    });
    member_assignments.collect()
}
