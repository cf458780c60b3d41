//! Differential test steps that send group requests. Each group has at most one member, so no
//! response is delayed by a rebalance.

use uringlog_wire::messages::leave_group_request::MemberIdentity;
use uringlog_wire::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use uringlog_wire::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};

use super::DifferentialClient;
use crate::support::*;

/// The group id suffixes. The "simple" group has no members, and the "consumer" group uses the
/// KIP-848 protocol.
const GROUP_ID_SUFFIXES: [&str; 4] = ["simple", "dynamic", "static", "consumer"];

/// The group and member fields of a request, and their `description` for the step summary.
pub(super) struct GroupIdentity {
    pub(super) group: GroupId,
    pub(super) member_id: StrBytes,
    pub(super) instance_id: Option<StrBytes>,
    pub(super) generation: i32,
    pub(super) description: String,
}

impl DifferentialClient {
    pub(super) fn build_group_ids(&self) -> [GroupId; 4] {
        GROUP_ID_SUFFIXES.map(|group_suffix| {
            build_str_bytes(&format!("{}-{group_suffix}", self.name_prefix)).into()
        })
    }

    pub(super) fn choose_group_identity(
        &mut self,
        group_range: std::ops::Range<usize>,
        supports_instance_id: bool,
    ) -> GroupIdentity {
        let group = self.build_group_ids()[self.rng.usize(group_range)].clone();
        let (member_id, generation) =
            self.members.get(&group).cloned().unwrap_or((build_str_bytes(""), -1));
        let mutation =
            self.choose_weighted_value("none", &["unknown member", "generation", "no member"]);
        let description =
            format!("{} (member {}, mutation {mutation})", *group, !member_id.is_empty());
        let (member_id, generation) = match mutation {
            "unknown member" => (build_str_bytes("unknown"), generation.max(1)),
            "generation" => (member_id, generation + 100),
            "no member" => (build_str_bytes(""), -1),
            _ => (member_id, generation),
        };
        let instance_id =
            (supports_instance_id && group.ends_with("static") && !member_id.is_empty())
                .then(|| build_str_bytes("instance"));
        GroupIdentity { group, member_id, instance_id, generation, description }
    }

    pub(super) fn commit_offset(&mut self) -> String {
        let topic = self.choose_topic();
        let partition_index = self.choose_partition();
        let offset = self.rng.i64(0..100);
        let version = self.rng.i16(2..=10);
        let identity = self.choose_group_identity(0..4, version >= 7);
        let metadata_byte_count = self.choose_weighted_value(2, &[0, 5000]);
        let mut request = build_commit_request(&identity.group, &topic, partition_index, offset)
            .with_member_id(identity.member_id)
            .with_group_instance_id(identity.instance_id);
        let partition = &mut request.topics[0].partitions[0];
        partition.committed_metadata = Some(build_str_bytes(&"m".repeat(metadata_byte_count)));
        partition.committed_leader_epoch = self.rng.i32(-1..3);
        let response = self
            .node
            .client
            .call_with_version(
                &request.with_generation_id_or_member_epoch(identity.generation),
                version,
            )
            .unwrap();
        let error_name = self.record_error_code(response.topics[0].partitions[0].error_code);
        format!(
            "commit v{version} {} {}-{partition_index} {offset}, {metadata_byte_count} B: {error_name}",
            identity.description, *topic.name
        )
    }

    pub(super) fn fetch_offsets(&mut self) -> String {
        let topic = self.choose_topic();
        let version = self.rng.i16(1..=10);
        let identity = self.choose_group_identity(0..4, false);
        let requested_topic = (version < 2 || self.rng.bool()).then_some(topic);
        let partition_indexes = vec![0, self.rng.i32(1..10)];
        let description = format!(
            "offsets v{version} {} {:?}",
            identity.description,
            requested_topic.as_ref().map(|topic| &topic.name)
        );
        let mut committed_offsets = Vec::new();
        macro_rules! summarize_response {
            ($response:expr) => {{
                for partition in $response.topics.iter().flat_map(|topic| &topic.partitions) {
                    let offset_and_epoch =
                        (partition.committed_offset, partition.committed_leader_epoch);
                    let code = self.record_error_code(partition.error_code);
                    committed_offsets.push((
                        partition.partition_index,
                        offset_and_epoch,
                        partition.metadata.as_ref().map(|text| text.len()),
                        code,
                    ));
                }
                committed_offsets.sort();
                format!(
                    "{description}: {} {committed_offsets:?}",
                    self.record_error_code($response.error_code)
                )
            }};
        }
        if version < 8 {
            let topics = requested_topic.map(|topic| {
                vec![
                    OffsetFetchRequestTopic::default()
                        .with_name(topic.name)
                        .with_partition_indexes(partition_indexes),
                ]
            });
            let response = self
                .node
                .client
                .call_with_version(
                    &OffsetFetchRequest::default()
                        .with_group_id(identity.group)
                        .with_topics(topics),
                    version,
                )
                .unwrap();
            return summarize_response!(response);
        }
        let topics = requested_topic.map(|topic| {
            vec![
                OffsetFetchRequestTopics::default()
                    .with_name(topic.name)
                    .with_topic_id(topic.id)
                    .with_partition_indexes(partition_indexes),
            ]
        });
        let group =
            OffsetFetchRequestGroup::default().with_group_id(identity.group).with_topics(topics);
        let group = group
            .with_member_id(Some(identity.member_id).filter(|member_id| !member_id.is_empty()))
            .with_member_epoch(identity.generation);
        let response = self
            .node
            .client
            .call_with_version(&OffsetFetchRequest::default().with_groups(vec![group]), version)
            .unwrap();
        summarize_response!(response.groups[0])
    }

    pub(super) fn delete_offsets(&mut self) -> String {
        let topic = self.choose_topic();
        let index = self.choose_partition();
        let identity = self.choose_group_identity(0..4, false);
        let partitions = vec![OffsetDeleteRequestPartition::default().with_partition_index(index)];
        let topics = vec![
            OffsetDeleteRequestTopic::default()
                .with_name(topic.name.clone())
                .with_partitions(partitions),
        ];
        let response = self
            .node
            .client
            .call(&OffsetDeleteRequest::default().with_group_id(identity.group).with_topics(topics))
            .unwrap();
        let partition_error = response
            .topics
            .first()
            .map(|topic| self.record_error_code(topic.partitions[0].error_code));
        format!(
            "delete offset {} {}-{index}: {} {partition_error:?}",
            identity.description,
            *topic.name,
            self.record_error_code(response.error_code)
        )
    }

    pub(super) fn join_group(&mut self) -> String {
        let identity = self.choose_group_identity(1..3, true);
        let mutation =
            self.choose_weighted_value("none", &["session", "type", "protocols", "name"]);
        let is_static = identity.group.ends_with("static");
        let version = self.rng.i16(if is_static { 5 } else { 0 }..=9);
        let mut request = build_join_request(&identity.group)
            .with_member_id(identity.member_id)
            .with_group_instance_id(is_static.then(|| build_str_bytes("instance")));
        match mutation {
            "session" => request.session_timeout_ms = 1,
            "type" => request.protocol_type = build_str_bytes(""),
            "protocols" => request.protocols.clear(),
            "name" => request.group_id = build_str_bytes("").into(),
            _ if !is_static
                && request.member_id.is_empty()
                && self.members.contains_key(&identity.group) =>
            {
                return "skipped: the group already has a member".into();
            }
            _ => {}
        }
        let mut response = self.node.client.call_with_version(&request, version).unwrap();
        let first_error_name = self.record_error_code(response.error_code);
        if decode_error_code(response.error_code) == Some(MemberIdRequired) {
            response = self
                .node
                .client
                .call_with_version(&request.with_member_id(response.member_id), version)
                .unwrap();
        }
        if response.error_code == 0 {
            self.members
                .insert(identity.group, (response.member_id.clone(), response.generation_id));
        }
        let error_name = self.record_error_code(response.error_code);
        let is_leader = response.leader == response.member_id && response.error_code == 0;
        let response_summary = (
            response.generation_id,
            response.protocol_type,
            response.protocol_name,
            is_leader,
            response.skip_assignment,
            response.members.len(),
        );
        format!(
            "join v{version} {}, mutation {mutation}: {first_error_name} {error_name} {response_summary:?}",
            identity.description
        )
    }

    pub(super) fn sync_group(&mut self) -> String {
        let version = self.rng.i16(0..=5);
        let assignment = Bytes::from(vec![self.rng.u8(..)]);
        let identity = self.choose_group_identity(0..3, version >= 3);
        let protocol = self.choose_weighted_value("range", &["other"]);
        let assignments = vec![
            sync_group_request::SyncGroupRequestAssignment::default()
                .with_member_id(identity.member_id.clone())
                .with_assignment(assignment),
        ];
        let request = SyncGroupRequest::default()
            .with_group_id(identity.group)
            .with_member_id(identity.member_id)
            .with_group_instance_id(identity.instance_id);
        let request = request
            .with_protocol_type(Some("consumer".into()))
            .with_protocol_name(Some(protocol.into()));
        let response = self
            .node
            .client
            .call_with_version(
                &request.with_generation_id(identity.generation).with_assignments(assignments),
                version,
            )
            .unwrap();
        format!(
            "sync v{version} {} {protocol}: {} {:?}",
            identity.description,
            self.record_error_code(response.error_code),
            response.assignment
        )
    }

    pub(super) fn send_heartbeat(&mut self) -> String {
        let version = self.rng.i16(0..=4);
        let identity = self.choose_group_identity(0..3, version >= 3);
        let request = HeartbeatRequest::default()
            .with_group_id(identity.group)
            .with_member_id(identity.member_id)
            .with_group_instance_id(identity.instance_id);
        let code = self
            .node
            .client
            .call_with_version(&request.with_generation_id(identity.generation), version)
            .unwrap()
            .error_code;
        format!("heartbeat v{version} {}: {}", identity.description, self.record_error_code(code))
    }

    pub(super) fn leave_group(&mut self) -> String {
        let version = self.rng.i16(0..=5);
        let identity = self.choose_group_identity(0..3, version >= 3);
        let request = LeaveGroupRequest::default().with_group_id(identity.group.clone());
        let request = match version {
            ..3 => request.with_member_id(identity.member_id),
            _ => request.with_members(vec![
                MemberIdentity::default()
                    .with_member_id(identity.member_id)
                    .with_group_instance_id(identity.instance_id),
            ]),
        };
        let response = self.node.client.call_with_version(&request, version).unwrap();
        let member_error_code = response.members.first().map_or(0, |member| member.error_code);
        if (response.error_code, member_error_code) == (0, 0) {
            self.members.remove(&identity.group);
        }
        format!(
            "leave v{version} {}: {} {}",
            identity.description,
            self.record_error_code(response.error_code),
            self.record_error_code(member_error_code)
        )
    }

    /// Sends a random ConsumerGroupHeartbeat and returns its summary. The summary omits member
    /// epochs and assignments, whose values and timing differ between Kafka and uringlog.
    pub(super) fn send_consumer_heartbeat(&mut self) -> String {
        let identity = self.choose_group_identity(3..4, false);
        let topic = build_topic_name(&format!("{}-0", self.name_prefix));
        let version = self.rng.i16(0..=1);
        let mut request = build_consumer_join_request(&identity.group, "member", &topic);
        let member_action = self.choose_random_value(&[
            "join",
            "join",
            "heartbeat",
            "heartbeat",
            "heartbeat",
            "leave",
            "assignor",
            "timeout",
            "topics",
            "static leave",
        ]);
        match member_action {
            "heartbeat" | "leave" => {
                let member_epoch =
                    if member_action == "heartbeat" { identity.generation.max(1) } else { -1 };
                request = ConsumerGroupHeartbeatRequest::default()
                    .with_group_id(request.group_id)
                    .with_member_id(identity.member_id)
                    .with_member_epoch(member_epoch);
            }
            "assignor" => request.server_assignor = Some("best".into()),
            "timeout" => request.rebalance_timeout_ms = -1,
            "topics" => request.subscribed_topic_names = None,
            "static leave" => request.member_epoch = -2,
            _ => {}
        }
        let response = self.node.client.call_with_version(&request, version).unwrap();
        match (response.error_code, response.member_epoch) {
            (0, -1) => drop(self.members.remove(&identity.group)),
            (0, epoch) => drop(self.members.insert(identity.group, (request.member_id, epoch))),
            _ => {}
        }
        format!(
            "consumer heartbeat v{version} {} {member_action}: {}",
            identity.description,
            self.record_error_code(response.error_code)
        )
    }

    pub(super) fn describe_group(&mut self) -> String {
        let GroupIdentity { group, description, .. } = self.choose_group_identity(0..4, false);
        let version = self.rng.i16(0..=6);
        let classic_group = self
            .node
            .client
            .call_with_version(
                &DescribeGroupsRequest::default().with_groups(vec![group.clone()]),
                version,
            )
            .unwrap()
            .groups
            .remove(0);
        let members = classic_group.members.iter().map(|member| {
            (
                &member.group_instance_id,
                &member.client_id,
                &member.client_host,
                &member.member_assignment,
            )
        });
        let summary = (
            &classic_group.group_state,
            &classic_group.protocol_type,
            &classic_group.protocol_data,
            members.collect::<Vec<_>>(),
        );
        let consumer_group = self
            .node
            .client
            .call(&ConsumerGroupDescribeRequest::default().with_group_ids(vec![group.clone()]))
            .unwrap()
            .groups
            .remove(0);
        let group_listing = self
            .node
            .client
            .call(&ListGroupsRequest::default())
            .unwrap()
            .groups
            .into_iter()
            .find(|group_listing| group_listing.group_id == group);
        let group_listing = group_listing.map(|group_listing| {
            (
                group_listing.group_type,
                group_listing.protocol_type,
                &*group_listing.group_state == "Empty",
            )
        });
        let error_names = (
            self.record_error_code(classic_group.error_code),
            self.record_error_code(consumer_group.error_code),
        );
        format!(
            "describe v{version} {description}: {error_names:?} {summary:?} {} {group_listing:?}",
            consumer_group.members.len()
        )
    }

    pub(super) fn delete_group(&mut self) -> String {
        let identity = self.choose_group_identity(0..4, false);
        let code = self
            .node
            .client
            .call(&DeleteGroupsRequest::default().with_groups_names(vec![identity.group]))
            .unwrap()
            .results[0]
            .error_code;
        format!("delete {}: {}", identity.description, self.record_error_code(code))
    }
}
