//! [`GroupCoordinator`]: routes each request to its group, and runs the group timers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use uringlog_storage::raw::{ClockReading, ProducerId};
use uringlog_wire::ResponseError;

use super::context::GroupContext;
use super::group::{Group, GroupMembership};
use super::messages::GroupTopicOffsets;
use super::{
    GroupConfig, GroupEnvelope, GroupError, GroupOutput, GroupRecord, GroupRequest, GroupResponse,
    admin,
};
use crate::TopicLookup;
use crate::encoding::NAME_BYTES_MAX;

/// Maximum number of groups that one call of `handle_timeouts` processes.
const GROUPS_PER_TICK_MAX: usize = 256;

/// The groups of one partition of the offsets topic. `T` is the caller's request id type.
pub struct GroupCoordinator<T> {
    config: GroupConfig,
    rng: fastrand::Rng,
    groups: BTreeMap<String, Group<T>>,
    timers: BTreeSet<(Duration, String)>,
    /// The groups in which each producer's open transaction has pending offsets.
    group_ids_by_producer: BTreeMap<ProducerId, BTreeSet<String>>,
    /// The start time of the next offset expiration sweep.
    next_expiration_check_at: Duration,
    /// The ids of the groups that the current offset expiration sweep has not yet processed.
    pending_expiration_group_ids: Vec<String>,
}

impl<T: Copy> GroupCoordinator<T> {
    /// Creates a coordinator with no groups. `seed` determines the generated member ids.
    pub fn new(config: GroupConfig, seed: u64) -> Self {
        Self {
            config,
            rng: fastrand::Rng::with_seed(seed),
            groups: Default::default(),
            timers: Default::default(),
            group_ids_by_producer: Default::default(),
            next_expiration_check_at: Duration::ZERO,
            pending_expiration_group_ids: Vec::new(),
        }
    }

    /// Replays a stored record. [`start_coordinator`](Self::start_coordinator) must be called after the last record.
    pub fn replay_record(&mut self, GroupRecord { group_id, change }: GroupRecord) {
        self.groups.entry(group_id).or_default().apply_change(change);
    }

    /// Replays a stored record that belongs to the transaction of `producer_id`.
    pub fn replay_transactional_record(
        &mut self,
        producer_id: ProducerId,
        GroupRecord { group_id, change }: GroupRecord,
    ) {
        self.group_ids_by_producer.entry(producer_id).or_default().insert(group_id.clone());
        self.groups.entry(group_id).or_default().apply_transactional_change(producer_id, change);
    }

    /// Applies the commit or abort marker of `producer_id`, during replay or before the marker is
    /// appended.
    pub fn end_transaction(&mut self, producer_id: ProducerId, is_commit: bool) {
        for group_id in self.group_ids_by_producer.remove(&producer_id).unwrap_or_default() {
            if let Some(group) = self.groups.get_mut(&group_id) {
                group.end_transaction(producer_id, is_commit);
            }
        }
    }

    /// Starts the session timeout of every replayed member at `now`.
    pub fn start_coordinator(
        &mut self,
        now: ClockReading,
        topic_lookup: &dyn TopicLookup,
        output: &mut GroupOutput<T>,
    ) {
        for group_id in Vec::from_iter(self.groups.keys().cloned()) {
            self.with_group(&group_id, now, topic_lookup, output, Group::handle_timeouts);
        }
        self.handle_topic_deletion();
    }

    /// Schedules an immediate offset expiration sweep, which deletes the offsets of deleted topics.
    pub fn handle_topic_deletion(&mut self) {
        self.next_expiration_check_at = Duration::ZERO;
        self.pending_expiration_group_ids = Vec::new();
    }

    /// Returns the committed offsets of each group, by topic.
    pub fn iter_committed_offsets(&self) -> impl Iterator<Item = GroupTopicOffsets> {
        self.groups.iter().flat_map(|(group_id, group)| {
            group.committed_offsets.iter().map(|(topic, partitions)| GroupTopicOffsets {
                group_id: group_id.clone(),
                topic: topic.clone(),
                offsets: partitions
                    .iter()
                    .map(|(index, committed_offset)| (*index, committed_offset.offset))
                    .collect(),
            })
        })
    }

    /// Handles the request in `envelope`. Exactly one response for `request_id` is pushed to
    /// `output`, during this call or a later call.
    pub fn handle_request(
        &mut self,
        now: ClockReading,
        topic_lookup: &dyn TopicLookup,
        request_id: T,
        envelope: GroupEnvelope,
        output: &mut GroupOutput<T>,
    ) {
        let group_id = match &envelope.request {
            GroupRequest::List(request) => {
                let listed_groups = self.groups.iter().filter_map(|(group_id, group)| {
                    admin::build_listed_group(group_id, group, request)
                });
                return output
                    .responses
                    .push((request_id, Ok(GroupResponse::List(listed_groups.collect()))));
            }
            request => {
                request.group_id().expect("every request except List has a group id").clone()
            }
        };
        let may_create_group = matches!(
            envelope.request,
            GroupRequest::Join(_)
                | GroupRequest::ConsumerHeartbeat(..)
                | GroupRequest::CommitOffsets(_)
                | GroupRequest::TxnCommitOffsets(..)
        );
        if group_id.len() > NAME_BYTES_MAX {
            return output.responses.push((request_id, Err(ResponseError::InvalidGroupId.into())));
        } else if may_create_group
            && self.groups.len() >= self.config.group_count_max
            && !self.groups.contains_key(&**group_id)
        {
            let message = format_args!(
                "cannot create group {:.1000}: its coordinator has reached the limit of {} groups",
                group_id.as_str(),
                self.config.group_count_max
            );
            let error = GroupError::new(ResponseError::PolicyViolation, message);
            return output.responses.push((request_id, Err(error)));
        }
        let producer_id = if let GroupRequest::TxnCommitOffsets(producer_id, _) = envelope.request {
            Some(producer_id)
        } else {
            None
        };
        self.with_group(&group_id, now, topic_lookup, output, |group, context| {
            if let Some(result) = dispatch_request(group, context, request_id, envelope).transpose()
            {
                context.push_response(request_id, result);
            }
        });
        if let Some(producer_id) = producer_id
            && self.groups.get(&**group_id).is_some_and(|group| !group.pending_offsets.is_empty())
        {
            self.group_ids_by_producer.entry(producer_id).or_default().insert(group_id.to_string());
        }
    }

    /// Handles expired timers and continues the expiration sweep, for at most `GROUPS_PER_TICK_MAX`
    /// groups.
    pub fn handle_timeouts(
        &mut self,
        now: ClockReading,
        topic_lookup: &dyn TopicLookup,
        output: &mut GroupOutput<T>,
    ) {
        for _ in 0..GROUPS_PER_TICK_MAX {
            if self.timers.first().is_some_and(|(deadline, _)| *deadline <= now.monotonic)
                && let Some((_, group_id)) = self.timers.pop_first()
            {
                self.with_group(&group_id, now, topic_lookup, output, |group, context| {
                    group.next_deadline = None;
                    group.handle_timeouts(context);
                });
            } else if let Some(group_id) = self.pending_expiration_group_ids.pop() {
                self.with_group(&group_id, now, topic_lookup, output, Group::expire_offsets);
            } else if self.next_expiration_check_at <= now.monotonic {
                self.next_expiration_check_at =
                    now.monotonic + self.config.retention_check_interval;
                self.pending_expiration_group_ids = self.groups.keys().cloned().collect();
            } else {
                break;
            }
        }
    }

    /// Returns the monotonic time at which [`handle_timeouts`](Self::handle_timeouts) must next be
    /// called.
    pub fn next_deadline(&self) -> Option<Duration> {
        let expiration_deadline = if self.pending_expiration_group_ids.is_empty() {
            self.next_expiration_check_at
        } else {
            Duration::ZERO
        };
        let timer_deadline = self.timers.first().map(|(deadline, _)| *deadline);
        timer_deadline
            .into_iter()
            .chain((!self.groups.is_empty()).then_some(expiration_deadline))
            .min()
    }

    /// Consumes the coordinator, and returns the ids of its pending JoinGroup and SyncGroup
    /// requests.
    pub fn into_pending_requests(self) -> Vec<T> {
        let take_pending_requests = |group: Group<T>| match group.membership {
            GroupMembership::Classic(group) => group.into_pending_requests(),
            GroupMembership::Consumer(_) => Vec::new(),
        };
        self.groups.into_values().flat_map(take_pending_requests).collect()
    }

    fn with_group(
        &mut self,
        group_id: &str,
        now: ClockReading,
        topic_lookup: &dyn TopicLookup,
        output: &mut GroupOutput<T>,
        action: impl FnOnce(&mut Group<T>, &mut GroupContext<'_, T>),
    ) {
        let group = match self.groups.get_mut(group_id) {
            Some(group) => group,
            None => self.groups.entry(group_id.into()).or_default(),
        };
        let config = &self.config;
        let rng = &mut self.rng;
        let mut context =
            GroupContext { now, group_id, topic_lookup, config, rng, output, next_deadline: None };
        action(group, &mut context);
        // A group's timer is only rescheduled to an earlier deadline, so a heartbeat does not
        // update `timers`. If the timer fires early, `handle_timeouts` schedules the actual
        // deadline.
        let earlier_deadline = context.next_deadline.filter(|deadline| {
            group.exists
                && group
                    .next_deadline
                    .is_none_or(|scheduled_deadline| *deadline < scheduled_deadline)
        });
        if earlier_deadline.is_some() || !group.exists {
            if let Some(scheduled_deadline) =
                std::mem::replace(&mut group.next_deadline, earlier_deadline)
            {
                self.timers.remove(&(scheduled_deadline, group_id.into()));
            }
            self.timers.extend(earlier_deadline.map(|deadline| (deadline, group_id.into())));
        }
        if !group.exists {
            self.groups.remove(group_id);
        }
    }
}

/// Passes `request` to its handler in `group`. Returns `Ok(None)` if the response is deferred.
fn dispatch_request<T: Copy>(
    group: &mut Group<T>,
    context: &mut GroupContext<'_, T>,
    request_id: T,
    GroupEnvelope { client, version, request }: GroupEnvelope,
) -> Result<Option<GroupResponse>, GroupError> {
    use GroupRequest::*;
    if context.group_id.is_empty()
        && matches!(
            request,
            Join(_) | Sync(_) | Heartbeat(_) | Leave(_) | DeleteOffsets(_) | DescribeConsumer(_)
        )
    {
        return Err(ResponseError::InvalidGroupId.into());
    }
    Ok(Some(match request {
        Join(request)
            if !context.config.session_timeout_range_ms.contains(&request.session_timeout_ms) =>
        {
            return Err(ResponseError::InvalidSessionTimeout.into());
        }
        Join(request) => {
            let is_joining = request.member_id.is_empty() || group.exists;
            return Ok(group
                .get_classic_group(is_joining)?
                .handle_join_group(context, request_id, client, version, &request)?);
        }
        Sync(request) => {
            return Ok(group
                .get_classic_group(false)?
                .handle_sync_group(context, request_id, request)?);
        }
        Heartbeat(request) => group
            .get_classic_group(false)?
            .handle_heartbeat(context, &request)
            .map(|()| GroupResponse::Success)?,
        Leave(request) => {
            GroupResponse::Leave(admin::handle_leave_group(group, context, request.members))
        }
        ConsumerHeartbeat(request, authorizer) => {
            GroupResponse::ConsumerHeartbeat(super::consumer::handle_consumer_group_heartbeat(
                group, context, client, version, &request, authorizer,
            )?)
        }
        CommitOffsets(request) => {
            GroupResponse::Commit(group.handle_offset_commit(context, version, request, None))
        }
        TxnCommitOffsets(producer_id, request) => GroupResponse::Commit(
            group.handle_offset_commit(context, version, request, Some(producer_id)),
        ),
        FetchOffsets(request, requires_stable) => GroupResponse::Fetch(group.handle_offset_fetch(
            context,
            version,
            request,
            requires_stable,
        )?),
        DeleteOffsets(request) => {
            GroupResponse::DeleteOffsets(group.handle_offset_delete(context, request)?)
        }
        Describe(_) => GroupResponse::Describe(admin::handle_describe_groups(group, context)?),
        DescribeConsumer(_) => {
            GroupResponse::DescribeConsumer(admin::handle_consumer_group_describe(group, context)?)
        }
        Delete(_) => {
            admin::handle_delete_groups(group, context).map(|()| GroupResponse::Success)?
        }
        List(_) => unreachable!("GroupCoordinator::handle_request handles List"),
    }))
}
