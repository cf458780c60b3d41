//! The join phase of a rebalance: defers JoinGroup responses until every member has rejoined, then
//! starts a generation.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use uringlog_wire::ResponseError;
use uringlog_wire::messages::join_group_response::JoinGroupResponseMember;
use uringlog_wire::messages::{JoinGroupRequest, JoinGroupResponse};

use super::{ClassicGroup, ClassicGroupState, ClassicMember, MemberMetadata};
use crate::groups::context::{GroupContext, duration_from_ms};
use crate::groups::messages::{to_owned_string, to_str_bytes};
use crate::groups::{ClientInfo, GroupResponse};

/// The first JoinGroup version in which a new member must rejoin with its assigned member id, so
/// that a lost response leaves no orphaned member.
const MEMBER_ID_REQUIRED_MIN_VERSION: i16 = 4;
const SKIP_ASSIGNMENT_MIN_VERSION: i16 = 9;

fn build_member_metadata(client: ClientInfo, request: &JoinGroupRequest) -> MemberMetadata {
    let mut protocol_names = HashSet::new();
    let distinct_protocols =
        request.protocols.iter().filter(|protocol| protocol_names.insert(&protocol.name));
    MemberMetadata {
        instance_id: to_owned_string(&request.group_instance_id),
        client,
        session_timeout_ms: request.session_timeout_ms,
        rebalance_timeout_ms: if request.rebalance_timeout_ms < 0 {
            request.session_timeout_ms
        } else {
            request.rebalance_timeout_ms
        },
        protocols: distinct_protocols
            .map(|protocol| (protocol.name.to_string(), Bytes::copy_from_slice(&protocol.metadata)))
            .collect(),
        assignment: Bytes::new(),
    }
}

impl<T: Copy> ClassicGroup<T> {
    pub(in crate::groups) fn handle_join_group(
        &mut self,
        context: &mut GroupContext<'_, T>,
        request_id: T,
        client: ClientInfo,
        version: i16,
        request: &JoinGroupRequest,
    ) -> Result<Option<GroupResponse>, ResponseError> {
        let mut member_id = request.member_id.to_string();
        let metadata = build_member_metadata(client, request);
        self.validate_protocols(&request.protocol_type, &metadata)?;
        let replaced_member_id = metadata
            .instance_id
            .as_ref()
            .and_then(|instance_id| self.static_member_ids.get(instance_id))
            .cloned();
        if member_id.is_empty() {
            if replaced_member_id.is_none()
                && self.members.len() + self.pending_member_deadlines.len()
                    >= context.config.classic_member_count_max
            {
                return Err(ResponseError::GroupMaxSizeReached);
            }
            member_id = format!(
                "{:.1000}-{}",
                metadata.instance_id.as_ref().unwrap_or(&metadata.client.id),
                context.generate_uuid()
            );
            if let Some(old_member_id) = replaced_member_id {
                return Ok(self.replace_static_member(
                    context,
                    request_id,
                    version,
                    old_member_id,
                    member_id,
                    metadata,
                ));
            } else if metadata.instance_id.is_none() && version >= MEMBER_ID_REQUIRED_MIN_VERSION {
                let response =
                    JoinGroupResponse::default().with_member_id(to_str_bytes(&member_id));
                self.pending_member_deadlines.insert(
                    member_id,
                    context.schedule_timeout_after(duration_from_ms(metadata.session_timeout_ms)),
                );
                return Ok(Some(GroupResponse::Join(
                    response.with_error_code(ResponseError::MemberIdRequired.code()),
                )));
            }
        } else if metadata.instance_id.is_some()
            || self.pending_member_deadlines.remove(&member_id).is_none()
        {
            self.validate_member(&member_id, metadata.instance_id.as_deref())?;
            let has_same_protocols =
                self.members[&member_id].metadata.protocols == metadata.protocols;
            // A JoinGroup request from the group leader is a request to recompute the assignment.
            let is_leader = self.generation.leader_id.as_ref() == Some(&member_id);
            if has_same_protocols
                && (self.state == ClassicGroupState::CompletingRebalance
                    || (self.state == ClassicGroupState::Stable && !is_leader))
            {
                return Ok(Some(GroupResponse::Join(self.build_join_response(&member_id))));
            }
        }
        self.add_joining_member(context, request_id, member_id, &request.protocol_type, metadata);
        Ok(None)
    }

    /// Checks that `protocol_type` matches the group's, and that `metadata` lists a protocol that
    /// all members support.
    fn validate_protocols(
        &self,
        protocol_type: &str,
        metadata: &MemberMetadata,
    ) -> Result<(), ResponseError> {
        let is_supported_by_all = |(name, _): &(String, _)| {
            self.protocol_member_counts.get(name).unwrap_or(&0) == &self.members.len()
        };
        let is_compatible_type =
            self.is_empty() || self.generation.protocol_type.as_deref() == Some(protocol_type);
        if protocol_type.is_empty()
            || !is_compatible_type
            || !metadata.protocols.iter().any(is_supported_by_all)
        {
            return Err(ResponseError::InconsistentGroupProtocol);
        }
        Ok(())
    }

    /// Inserts or replaces the member `member_id`, with `request_id` as its pending JoinGroup
    /// request, and starts a rebalance.
    fn add_joining_member(
        &mut self,
        context: &mut GroupContext<'_, T>,
        request_id: T,
        member_id: String,
        protocol_type: &str,
        metadata: MemberMetadata,
    ) {
        if self.is_empty() {
            self.generation.protocol_type = Some(protocol_type.to_string());
        }
        let previous_member = self
            .remove_member(context, &member_id, ResponseError::RebalanceInProgress)
            .map(|previous_member| previous_member.metadata);
        let (instance_id, assignment) = previous_member
            .map_or((metadata.instance_id, Bytes::new()), |previous_member| {
                (previous_member.instance_id, previous_member.assignment)
            });
        self.generation.leader_id.get_or_insert(member_id.clone());
        self.insert_member(
            member_id,
            ClassicMember {
                join_request_id: Some(request_id),
                ..ClassicMember::new(MemberMetadata { instance_id, assignment, ..metadata })
            },
        );
        self.prepare_rebalance(context);
    }

    /// Replaces the restarted static member `old_member_id` with `member_id`, which inherits its
    /// assignment. No rebalance starts if the group is `Stable` and its protocol is unchanged.
    fn replace_static_member(
        &mut self,
        context: &mut GroupContext<'_, T>,
        request_id: T,
        version: i16,
        old_member_id: String,
        member_id: String,
        metadata: MemberMetadata,
    ) -> Option<GroupResponse> {
        let assignment = self
            .remove_member(context, &old_member_id, ResponseError::FencedInstanceId)
            .expect("static_members refers only to existing members")
            .metadata
            .assignment;
        let mut member = ClassicMember::new(MemberMetadata { assignment, ..metadata });
        member.renew_session(context);
        self.insert_member(member_id.clone(), member);
        let was_leader =
            self.generation.leader_id.take_if(|leader_id| *leader_id == old_member_id).is_some();
        self.generation.leader_id.get_or_insert(member_id.clone());
        if self.state != ClassicGroupState::Stable
            || self.select_protocol() != self.generation.protocol_name
        {
            self.members
                .get_mut(&member_id)
                .expect("member_id was inserted above")
                .join_request_id = Some(request_id);
            self.pending_join_count += 1;
            self.prepare_rebalance(context);
            return None;
        }
        self.append_group_record(context);
        Some(GroupResponse::Join(match (was_leader, self.build_join_response(&member_id)) {
            (true, response) if version >= SKIP_ASSIGNMENT_MIN_VERSION => {
                response.with_skip_assignment(true)
            }
            // A client below `SKIP_ASSIGNMENT_MIN_VERSION` would compute a new assignment if the
            // response named it as the leader.
            (true, response) => {
                response.with_leader(to_str_bytes(&old_member_id)).with_members(Vec::new())
            }
            (false, response) => response,
        }))
    }

    /// Starts a rebalance unless one is in progress, and completes the join phase if every member
    /// has rejoined.
    pub(in crate::groups) fn prepare_rebalance(&mut self, context: &mut GroupContext<'_, T>) {
        if self.is_empty() && self.members.is_empty() {
            return;
        }
        if self.state != ClassicGroupState::PreparingRebalance {
            for member in self.members.values_mut() {
                if self.state == ClassicGroupState::CompletingRebalance {
                    member.metadata.assignment.clear();
                }
                if let Some(request_id) = member.sync_request_id.take() {
                    member.renew_session(context);
                    context
                        .push_response(request_id, Err(ResponseError::RebalanceInProgress.into()));
                }
            }
            self.reset_rebalance_deadline(context);
            if self.is_empty() && !context.config.initial_rebalance_delay.is_zero() {
                self.initial_delay_deadline =
                    context.schedule_timeout_after(context.config.initial_rebalance_delay);
            }
            self.state = ClassicGroupState::PreparingRebalance;
        }
        if self.pending_join_count == self.members.len()
            && self.pending_member_deadlines.is_empty()
            && self.initial_delay_deadline <= context.now.monotonic
        {
            self.complete_join(context);
        }
    }

    fn reset_rebalance_deadline(&mut self, context: &mut GroupContext<'_, T>) {
        let max_timeout_ms =
            self.members.values().map(|member| member.metadata.rebalance_timeout_ms).max();
        self.rebalance_deadline = Some(
            context.schedule_timeout_after(duration_from_ms(max_timeout_ms.unwrap_or(0).max(1))),
        );
    }

    pub(super) fn complete_join(&mut self, context: &mut GroupContext<'_, T>) {
        let has_rejoined = |member_id: &&String| {
            self.members.get(*member_id).is_some_and(|member| member.join_request_id.is_some())
        };
        let leader =
            self.generation.leader_id.iter().chain(self.members.keys()).find(has_rejoined).cloned();
        if leader.is_none() && !self.members.is_empty() {
            // Only static members remain, and none has rejoined.
            return self.reset_rebalance_deadline(context);
        }
        self.generation.generation_id = self.generation.generation_id.wrapping_add(1) & i32::MAX;
        self.generation.leader_id = leader;
        self.generation.protocol_name = self.select_protocol();
        if self.members.is_empty() {
            self.state = ClassicGroupState::Empty;
            self.rebalance_deadline = None;
            return self.append_group_record(context);
        }
        self.state = ClassicGroupState::CompletingRebalance;
        self.pending_join_count = 0;
        self.reset_rebalance_deadline(context);
        let mut pending_joins = Vec::new();
        for (member_id, member) in &mut self.members {
            member.has_synced = false;
            member.renew_session(context);
            pending_joins.extend(
                member.join_request_id.take().map(|request_id| (request_id, member_id.clone())),
            );
        }
        pending_joins.into_iter().for_each(|(request_id, member_id)| {
            context.push_response(
                request_id,
                Ok(GroupResponse::Join(self.build_join_response(&member_id))),
            )
        });
    }

    /// Selects a protocol by vote. Each member votes for its first protocol that all members
    /// support.
    fn select_protocol(&self) -> Option<String> {
        let mut vote_counts = HashMap::<&String, usize>::new();
        for member in self.members.values() {
            let mut protocol_names =
                member.metadata.protocols.iter().map(|(protocol_name, _)| protocol_name);
            protocol_names
                .find(|protocol_name| {
                    self.protocol_member_counts[*protocol_name] == self.members.len()
                })
                .into_iter()
                .for_each(|protocol_name| *vote_counts.entry(protocol_name).or_default() += 1);
        }
        vote_counts
            .into_iter()
            .max_by_key(|(protocol_name, vote_count)| (*vote_count, *protocol_name))
            .map(|(protocol_name, _)| protocol_name.clone())
    }

    /// Builds the JoinGroup response to `member_id` for the current generation. The `members` field
    /// is empty unless `member_id` is the leader.
    fn build_join_response(&self, member_id: &str) -> JoinGroupResponse {
        let generation = &self.generation;
        let listed_members = self
            .members
            .iter()
            .take(if generation.leader_id.as_deref() == Some(member_id) { usize::MAX } else { 0 });
        let members = listed_members.map(|(member_id, ClassicMember { metadata, .. })| {
            let member = JoinGroupResponseMember::default()
                .with_member_id(to_str_bytes(member_id))
                .with_metadata(self.get_protocol_metadata(metadata));
            member.with_group_instance_id(metadata.instance_id.as_deref().map(to_str_bytes))
        });
        JoinGroupResponse::default()
            .with_generation_id(generation.generation_id)
            .with_protocol_type(generation.protocol_type.as_deref().map(to_str_bytes))
            .with_protocol_name(generation.protocol_name.as_deref().map(to_str_bytes))
            .with_leader(to_str_bytes(generation.leader_id.as_deref().unwrap_or_default()))
            .with_member_id(to_str_bytes(member_id))
            .with_members(members.collect())
    }
}
