//! The classic rebalance protocol. Members join, the leader computes the assignment, and each
//! member fetches its own assignment with SyncGroup. Assignments are opaque to the coordinator.
//!
//! A group is stored only when it is stable or empty. A restart during a rebalance restores that
//! state, and the members rejoin because their generation is unknown.

mod describe;
mod join;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use uringlog_wire::ResponseError;
use uringlog_wire::messages::{
    HeartbeatRequest, OffsetCommitRequest, SyncGroupRequest, SyncGroupResponse,
};

use super::context::{GroupContext, duration_from_ms};
use super::messages::to_str_bytes;
use super::record::{GroupChange, GroupMetadataValue};
use super::{ClientInfo, GroupResponse};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum ClassicGroupState {
    #[default]
    Empty,
    /// JoinGroup responses are deferred until every member has rejoined.
    PreparingRebalance,
    /// SyncGroup responses are deferred until the leader has sent the assignment.
    CompletingRebalance,
    Stable,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct MemberMetadata {
    instance_id: Option<String>,
    client: ClientInfo,
    session_timeout_ms: i32,
    rebalance_timeout_ms: i32,
    /// The supported protocol names with their metadata, in order of preference.
    protocols: Vec<(String, Bytes)>,
    assignment: Bytes,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Generation {
    generation_id: i32,
    protocol_type: Option<String>,
    protocol_name: Option<String>,
    leader_id: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct ClassicGroupRecord {
    generation: Generation,
    updated_at_ms: i64,
    members: Vec<(String, MemberMetadata)>,
}

struct ClassicMember<T> {
    metadata: MemberMetadata,
    join_request_id: Option<T>,
    sync_request_id: Option<T>,
    /// Whether the member has sent SyncGroup in the current generation.
    has_synced: bool,
    /// The expiry time of the member's session, or `None` after replay. It is ignored while
    /// `join_request_id` or `sync_request_id` is set.
    session_deadline: Option<Duration>,
}

pub(super) struct ClassicGroup<T> {
    state: ClassicGroupState,
    generation: Generation,
    pub(super) updated_at_ms: i64,
    members: BTreeMap<String, ClassicMember<T>>,
    /// Maps each instance id to its member id.
    static_member_ids: HashMap<String, String>,
    /// Number of members that support each protocol.
    protocol_member_counts: HashMap<String, usize>,
    pending_join_count: usize,
    /// Member ids sent with `MemberIdRequired` that have not yet joined, with their expiry times.
    pending_member_deadlines: BTreeMap<String, Duration>,
    /// The deadline of the current join or sync phase.
    rebalance_deadline: Option<Duration>,
    /// The earliest time at which the first rebalance of an empty group may complete.
    initial_delay_deadline: Duration,
}

impl<T> Default for ClassicGroup<T> {
    fn default() -> Self {
        Self {
            state: Default::default(),
            generation: Default::default(),
            updated_at_ms: 0,
            members: Default::default(),
            static_member_ids: Default::default(),
            protocol_member_counts: Default::default(),
            pending_join_count: 0,
            pending_member_deadlines: Default::default(),
            rebalance_deadline: None,
            initial_delay_deadline: Duration::ZERO,
        }
    }
}

impl<T> ClassicMember<T> {
    fn new(metadata: MemberMetadata) -> Self {
        Self {
            metadata,
            join_request_id: None,
            sync_request_id: None,
            has_synced: true,
            session_deadline: None,
        }
    }

    fn renew_session(&mut self, context: &mut GroupContext<'_, T>) {
        self.session_deadline = Some(
            context.schedule_timeout_after(duration_from_ms(self.metadata.session_timeout_ms)),
        );
    }
}

impl<T: Copy> ClassicGroup<T> {
    pub(super) fn from_record(
        ClassicGroupRecord { generation, updated_at_ms, members }: ClassicGroupRecord,
    ) -> Self {
        let state =
            if members.is_empty() { ClassicGroupState::Empty } else { ClassicGroupState::Stable };
        let mut group = Self { state, generation, updated_at_ms, ..Self::default() };
        members.into_iter().for_each(|(member_id, metadata)| {
            group.insert_member(member_id, ClassicMember::new(metadata))
        });
        group
    }

    fn append_group_record(&mut self, context: &mut GroupContext<'_, T>) {
        self.updated_at_ms = context.now.unix_ms;
        let members = self
            .members
            .iter()
            .map(|(member_id, member)| (member_id.clone(), member.metadata.clone()))
            .collect();
        let record = ClassicGroupRecord {
            generation: self.generation.clone(),
            updated_at_ms: self.updated_at_ms,
            members,
        };
        context.append_record(GroupChange::Group(Some(GroupMetadataValue::Classic(record))));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.state == ClassicGroupState::Empty
    }

    pub(super) fn has_pending_members(&self) -> bool {
        !self.pending_member_deadlines.is_empty()
    }

    pub(super) fn into_pending_requests(self) -> Vec<T> {
        self.members
            .into_values()
            .flat_map(|member| [member.join_request_id, member.sync_request_id])
            .flatten()
            .collect()
    }

    fn insert_member(&mut self, member_id: String, member: ClassicMember<T>) {
        self.static_member_ids.extend(
            member.metadata.instance_id.clone().map(|instance_id| (instance_id, member_id.clone())),
        );
        for (name, _) in &member.metadata.protocols {
            *self.protocol_member_counts.entry(name.clone()).or_default() += 1;
        }
        self.pending_join_count += usize::from(member.join_request_id.is_some());
        self.members.insert(member_id, member);
    }

    /// Removes the member `member_id`, and fails its pending JoinGroup and SyncGroup requests with
    /// `error`.
    fn remove_member(
        &mut self,
        context: &mut GroupContext<'_, T>,
        member_id: &str,
        error: ResponseError,
    ) -> Option<ClassicMember<T>> {
        let mut member = self.members.remove(member_id)?;
        member
            .metadata
            .instance_id
            .iter()
            .for_each(|instance_id| drop(self.static_member_ids.remove(instance_id)));
        for (name, _) in &member.metadata.protocols {
            if let Some(member_count) = self.protocol_member_counts.get_mut(name) {
                *member_count -= 1;
                if *member_count == 0 {
                    self.protocol_member_counts.remove(name);
                }
            }
        }
        self.pending_join_count -= usize::from(member.join_request_id.is_some());
        for request_id in
            [member.join_request_id.take(), member.sync_request_id.take()].into_iter().flatten()
        {
            context.push_response(request_id, Err(error.into()));
        }
        Some(member)
    }

    fn validate_member(
        &self,
        member_id: &str,
        instance_id: Option<&str>,
    ) -> Result<(), ResponseError> {
        match instance_id.map(|instance_id| self.static_member_ids.get(instance_id)) {
            Some(Some(static_member_id)) if static_member_id != member_id => {
                Err(ResponseError::FencedInstanceId)
            }
            Some(Some(_)) | None if self.members.contains_key(member_id) => Ok(()),
            _ => Err(ResponseError::UnknownMemberId),
        }
    }

    /// Checks that `member_id` is a member of `generation`, and renews its session.
    fn validate_and_renew_session(
        &mut self,
        context: &mut GroupContext<'_, T>,
        member_id: &str,
        instance_id: Option<&str>,
        generation: i32,
    ) -> Result<(), ResponseError> {
        self.validate_member(member_id, instance_id)?;
        (generation == self.generation.generation_id)
            .then_some(())
            .ok_or(ResponseError::IllegalGeneration)?;
        self.members
            .get_mut(member_id)
            .expect("member_id was validated above")
            .renew_session(context);
        Ok(())
    }

    pub(super) fn handle_heartbeat(
        &mut self,
        context: &mut GroupContext<'_, T>,
        request: &HeartbeatRequest,
    ) -> Result<(), ResponseError> {
        self.validate_and_renew_session(
            context,
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id,
        )?;
        (self.state != ClassicGroupState::PreparingRebalance)
            .then_some(())
            .ok_or(ResponseError::RebalanceInProgress)
    }

    pub(super) fn validate_offset_commit(
        &mut self,
        context: &mut GroupContext<'_, T>,
        request: &OffsetCommitRequest,
        is_transactional: bool,
    ) -> Result<(), ResponseError> {
        self.validate_and_renew_session(
            context,
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id_or_member_epoch,
        )?;
        (self.state != ClassicGroupState::CompletingRebalance || is_transactional)
            .then_some(())
            .ok_or(ResponseError::RebalanceInProgress)
    }

    pub(super) fn handle_sync_group(
        &mut self,
        context: &mut GroupContext<'_, T>,
        request_id: T,
        request: SyncGroupRequest,
    ) -> Result<Option<GroupResponse>, ResponseError> {
        self.validate_and_renew_session(
            context,
            &request.member_id,
            request.group_instance_id.as_deref(),
            request.generation_id,
        )?;
        let Generation { protocol_type, protocol_name, leader_id, .. } = &self.generation;
        let is_mismatch = |(requested_name, current_name): (Option<&str>, &Option<String>)| {
            requested_name
                .zip(current_name.as_deref())
                .is_some_and(|(requested_name, current_name)| requested_name != current_name)
        };
        if [
            (request.protocol_type.as_deref(), protocol_type),
            (request.protocol_name.as_deref(), protocol_name),
        ]
        .into_iter()
        .any(is_mismatch)
        {
            return Err(ResponseError::InconsistentGroupProtocol);
        } else if self.state == ClassicGroupState::PreparingRebalance {
            return Err(ResponseError::RebalanceInProgress);
        }
        let member =
            self.members.get_mut(&*request.member_id).expect("member_id was validated above");
        member.has_synced = true;
        if self.state == ClassicGroupState::Stable {
            return Ok(Some(self.generation.build_sync_response(&member.metadata)));
        }
        if let Some(previous_request_id) = member.sync_request_id.replace(request_id) {
            context
                .push_response(previous_request_id, Err(ResponseError::RebalanceInProgress.into()));
        }
        if leader_id.as_deref() == Some(&*request.member_id) {
            self.members.values_mut().for_each(|member| member.metadata.assignment.clear());
            for member_assignment in request.assignments {
                if let Some(member) = self.members.get_mut(&*member_assignment.member_id) {
                    member.metadata.assignment =
                        Bytes::copy_from_slice(&member_assignment.assignment);
                }
            }
            self.state = ClassicGroupState::Stable;
            self.append_group_record(context);
            for member in self.members.values_mut() {
                if let Some(request_id) = member.sync_request_id.take() {
                    member.renew_session(context);
                    context.push_response(
                        request_id,
                        Ok(self.generation.build_sync_response(&member.metadata)),
                    );
                }
            }
        }
        Ok(None)
    }

    /// Removes the member `member_id`. An admin client may pass an empty `member_id` with an
    /// `instance_id`. The caller must then call [`prepare_rebalance`](Self::prepare_rebalance).
    pub(super) fn handle_member_leave(
        &mut self,
        context: &mut GroupContext<'_, T>,
        member_id: &str,
        instance_id: Option<&str>,
    ) -> Result<(), ResponseError> {
        if self.pending_member_deadlines.remove(member_id).is_some() {
            return Ok(());
        }
        let static_member_id = instance_id
            .and_then(|instance_id| self.static_member_ids.get(instance_id))
            .filter(|_| member_id.is_empty());
        let member_id = static_member_id.map_or(member_id, String::as_str).to_string();
        self.validate_member(&member_id, instance_id)?;
        self.remove_member(context, &member_id, ResponseError::UnknownMemberId);
        Ok(())
    }

    /// Removes expired members, advances the rebalance if `rebalance_deadline` has passed, and
    /// schedules the next timeout check.
    pub(super) fn handle_timeouts(&mut self, context: &mut GroupContext<'_, T>) {
        let now = context.now.monotonic;
        self.pending_member_deadlines.retain(|_, deadline| *deadline > now);
        let is_rebalance_timed_out =
            self.rebalance_deadline.take_if(|deadline| *deadline <= now).is_some();
        let is_expired = |member: &ClassicMember<T>| match self.state {
            _ if member.join_request_id.is_some() || member.sync_request_id.is_some() => false,
            _ if member.session_deadline.is_some_and(|deadline| deadline <= now) => true,
            // A static member is removed only by its session timeout, not by the rebalance timeout.
            ClassicGroupState::PreparingRebalance => {
                is_rebalance_timed_out && member.metadata.instance_id.is_none()
            }
            _ => is_rebalance_timed_out && !member.has_synced,
        };
        let expired_member_ids: Vec<_> = self
            .members
            .iter()
            .filter(|(_, member)| is_expired(member))
            .map(|(member_id, _)| member_id.clone())
            .collect();
        expired_member_ids.iter().for_each(|member_id| {
            drop(self.remove_member(context, member_id, ResponseError::UnknownMemberId))
        });
        match self.state {
            ClassicGroupState::PreparingRebalance if is_rebalance_timed_out => {
                self.complete_join(context)
            }
            ClassicGroupState::PreparingRebalance => self.prepare_rebalance(context),
            _ if !expired_member_ids.is_empty() => self.prepare_rebalance(context),
            _ => {}
        }
        for member in self
            .members
            .values_mut()
            .filter(|member| member.join_request_id.is_none() && member.sync_request_id.is_none())
        {
            match member.session_deadline {
                Some(deadline) => context.schedule_timeout_at(deadline),
                None => member.renew_session(context),
            }
        }
        let group_deadlines = self
            .rebalance_deadline
            .into_iter()
            .chain(Some(self.initial_delay_deadline).filter(|deadline| *deadline > now));
        group_deadlines
            .chain(self.pending_member_deadlines.values().copied())
            .for_each(|deadline| context.schedule_timeout_at(deadline));
    }
}

impl Generation {
    fn build_sync_response(&self, metadata: &MemberMetadata) -> GroupResponse {
        let response = SyncGroupResponse::default().with_assignment(metadata.assignment.clone());
        let response = response.with_protocol_type(self.protocol_type.as_deref().map(to_str_bytes));
        GroupResponse::Sync(
            response.with_protocol_name(self.protocol_name.as_deref().map(to_str_bytes)),
        )
    }
}
