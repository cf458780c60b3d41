//! The KIP-848 protocol. The coordinator computes a *target assignment*, and reconciles each member
//! with it on that member's heartbeats. A partition is assigned only when no other member owns it
//! or is revoking it.
//!
//! Only the current assignments are stored. After a restart, the target assignment is recomputed
//! from the current assignments.

mod describe;
mod heartbeat;
mod target_assignment;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uringlog_wire::ResponseError;

pub(super) use self::heartbeat::handle_consumer_group_heartbeat;
use self::target_assignment::TargetAssignment;
use super::ClientInfo;
use super::assignor::{Assignor, TopicIdPartition};
use super::context::{GroupContext, duration_from_ms};
use super::record::{GroupChange, GroupMetadataValue};
use crate::access::Authorizer;

/// The epoch of a static member that has left temporarily and keeps its partitions.
const LEAVE_GROUP_STATIC_MEMBER_EPOCH: i32 = -2;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct ConsumerGroupRecord {
    /// The group epoch, incremented whenever the target assignment must be recomputed.
    epoch: i32,
    pub(super) updated_at_ms: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Subscription {
    topic_names: BTreeSet<String>,
    regex: Option<String>,
    assignor: Option<Assignor>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct ConsumerMember {
    instance_id: Option<String>,
    rack: Option<String>,
    client: ClientInfo,
    rebalance_timeout_ms: i32,
    subscription: Subscription,
    pub(super) epoch: i32,
    previous_epoch: i32,
    /// The partitions assigned to the member, each with the epoch in which it was assigned.
    assigned_partitions: BTreeMap<TopicIdPartition, i32>,
    /// The partitions whose revocation the member has not yet acknowledged, with their assignment
    /// epochs.
    revoking_partitions: BTreeMap<TopicIdPartition, i32>,
}

impl ConsumerMember {
    fn iter_owned_partitions(&self) -> impl Iterator<Item = &TopicIdPartition> {
        self.assigned_partitions.keys().chain(self.revoking_partitions.keys())
    }

    /// Accepts a commit whose `epoch` is the member's current epoch, or an earlier epoch since
    /// which the member has owned all `partitions`.
    pub(super) fn validate_offset_commit(
        &self,
        epoch: i32,
        mut partitions: impl Iterator<Item = TopicIdPartition>,
    ) -> Result<(), ResponseError> {
        let get_assignment_epoch = |partition| {
            self.assigned_partitions.get(&partition).or(self.revoking_partitions.get(&partition))
        };
        let is_owned_since_epoch = epoch < self.epoch
            && partitions.all(|partition| {
                get_assignment_epoch(partition)
                    .is_some_and(|assignment_epoch| *assignment_epoch <= epoch)
            });
        (epoch == self.epoch || is_owned_since_epoch)
            .then_some(())
            .ok_or(ResponseError::StaleMemberEpoch)
    }
}

/// The deadlines of a member's session and of its pending partition revocation.
#[derive(Clone, Copy)]
struct MemberDeadlines {
    session_deadline: Duration,
    revocation_deadline: Option<Duration>,
}

#[derive(Default)]
pub(super) struct ConsumerGroup {
    pub(super) record: ConsumerGroupRecord,
    pub(super) members: BTreeMap<String, ConsumerMember>,
    /// Maps each instance id to its member id.
    static_member_ids: HashMap<String, String>,
    /// Number of members that own each partition. It can exceed 1 only during replay.
    partition_owner_counts: HashMap<TopicIdPartition, usize>,
    member_deadlines: HashMap<String, MemberDeadlines>,
    target_assignment: Option<TargetAssignment>,
    /// The restricted authorizer of each regex subscriber that has sent a heartbeat since the
    /// coordinator was loaded, by member id.
    authorizers: HashMap<String, Authorizer>,
}

impl ConsumerGroup {
    pub(super) fn apply_member_record(&mut self, member_id: &str, member: Option<ConsumerMember>) {
        if let Some(previous_member) = self.members.remove(member_id) {
            if let Some(instance_id) = previous_member.instance_id.as_ref().filter(|instance_id| {
                self.static_member_ids
                    .get(*instance_id)
                    .is_some_and(|static_member_id| static_member_id == member_id)
            }) {
                self.static_member_ids.remove(instance_id);
            }
            for partition in previous_member.iter_owned_partitions() {
                if let Some(owner_count) = self.partition_owner_counts.get_mut(partition) {
                    *owner_count -= 1;
                    if *owner_count == 0 {
                        self.partition_owner_counts.remove(partition);
                    }
                }
            }
        }
        let Some(member) = member else {
            self.member_deadlines.remove(member_id);
            self.authorizers.remove(member_id);
            return;
        };
        self.static_member_ids
            .extend(member.instance_id.clone().map(|instance_id| (instance_id, member_id.into())));
        member
            .iter_owned_partitions()
            .for_each(|partition| *self.partition_owner_counts.entry(*partition).or_default() += 1);
        self.members.insert(member_id.into(), member);
    }

    fn write_member_record<T>(
        &mut self,
        context: &mut GroupContext<'_, T>,
        member_id: &str,
        member: Option<ConsumerMember>,
    ) {
        if self.members.get(member_id) != member.as_ref() {
            context
                .append_record(GroupChange::Member(member_id.into(), member.clone().map(Box::new)));
            self.apply_member_record(member_id, member);
        }
    }

    fn bump_epoch<T>(&mut self, context: &mut GroupContext<'_, T>) {
        self.record = ConsumerGroupRecord {
            epoch: self.record.epoch.saturating_add(1),
            updated_at_ms: context.now.unix_ms,
        };
        context.append_record(GroupChange::Group(Some(GroupMetadataValue::Consumer(self.record))));
    }

    fn remove_member<T>(&mut self, context: &mut GroupContext<'_, T>, member_id: &str) {
        self.write_member_record(context, member_id, None);
        self.bump_epoch(context);
    }

    /// Returns the member `member_id`. If `instance_id` is `Some`, it must map to that member.
    fn find_member(
        &self,
        member_id: &str,
        instance_id: Option<&str>,
    ) -> Result<&ConsumerMember, ResponseError> {
        match instance_id.map(|instance_id| self.static_member_ids.get(instance_id)) {
            Some(None) => Err(ResponseError::UnknownMemberId),
            Some(Some(static_member_id)) if static_member_id != member_id => {
                Err(ResponseError::FencedInstanceId)
            }
            _ => self.members.get(member_id).ok_or(ResponseError::UnknownMemberId),
        }
    }

    /// Removes the member `member_id` for an admin client, which may instead pass an empty
    /// `member_id` with an `instance_id`.
    pub(super) fn handle_member_leave<T>(
        &mut self,
        context: &mut GroupContext<'_, T>,
        member_id: &str,
        instance_id: Option<&str>,
    ) -> Result<(), ResponseError> {
        let static_member_id = instance_id
            .and_then(|instance_id| self.static_member_ids.get(instance_id))
            .filter(|_| member_id.is_empty());
        let member_id = static_member_id.map_or(member_id, String::as_str).to_string();
        self.find_member(&member_id, instance_id)?;
        self.remove_member(context, &member_id);
        Ok(())
    }

    /// Restarts the session timeout of `member_id`, and starts its revocation timeout if it has
    /// `revoking_partitions` and no revocation deadline.
    fn renew_session<T>(&mut self, context: &mut GroupContext<'_, T>, member_id: &str) {
        let member = &self.members[member_id];
        let current_deadline = self
            .member_deadlines
            .get(member_id)
            .and_then(|deadlines| deadlines.revocation_deadline);
        let revocation_deadline = (!member.revoking_partitions.is_empty()).then(|| {
            current_deadline.unwrap_or_else(|| {
                context.schedule_timeout_after(duration_from_ms(member.rebalance_timeout_ms))
            })
        });
        self.member_deadlines.insert(
            member_id.into(),
            MemberDeadlines {
                session_deadline: context
                    .schedule_timeout_after(context.config.consumer_session_timeout),
                revocation_deadline,
            },
        );
    }

    /// Removes each member whose `session_deadline` or `revocation_deadline` has passed, and
    /// schedules the next timeout check.
    pub(super) fn handle_timeouts<T>(&mut self, context: &mut GroupContext<'_, T>) {
        for member_id in Vec::from_iter(self.members.keys().cloned()) {
            match self.member_deadlines.get(&member_id).map(|deadlines| {
                deadlines.revocation_deadline.map_or(deadlines.session_deadline, |deadline| {
                    deadline.min(deadlines.session_deadline)
                })
            }) {
                None => self.renew_session(context, &member_id),
                Some(deadline) if deadline <= context.now.monotonic => {
                    self.remove_member(context, &member_id)
                }
                Some(deadline) => context.schedule_timeout_at(deadline),
            }
        }
    }

    /// Revokes and assigns the partitions of `member` according to its target assignment and the
    /// `owned_partitions` that it reported. Returns whether its assignment equals the target.
    fn reconcile_assignment(
        &self,
        member_id: &str,
        member: &mut ConsumerMember,
        owned_partitions: Option<&HashSet<TopicIdPartition>>,
        is_joining: bool,
    ) -> bool {
        let may_own_partition = |partition: &TopicIdPartition| {
            owned_partitions.is_none_or(|owned_partitions| owned_partitions.contains(partition))
        };
        if member.revoking_partitions.keys().any(may_own_partition) {
            return false;
        }
        let target_partitions = self.get_target_partitions(member_id);
        let previous_member = self.members.get(member_id);
        (member.assigned_partitions, member.revoking_partitions) =
            std::mem::take(&mut member.assigned_partitions)
                .into_iter()
                .partition(|(partition, _)| target_partitions.contains(partition));
        // An assignment may still be in flight to the member, so even an unreported partition needs
        // an acknowledged revocation, unless the member is joining.
        if !member.revoking_partitions.is_empty() && !is_joining {
            return false;
        }
        member.revoking_partitions.clear();
        if member.epoch != self.record.epoch {
            member.previous_epoch = member.epoch;
            member.epoch = self.record.epoch;
        }
        let was_revoking = |partition: &TopicIdPartition| {
            previous_member.is_some_and(|previous_member| {
                previous_member.revoking_partitions.contains_key(partition)
            })
        };
        for partition in target_partitions.iter().filter(|partition| {
            !self.partition_owner_counts.contains_key(partition) || was_revoking(partition)
        }) {
            member.assigned_partitions.insert(*partition, member.epoch);
        }
        member.assigned_partitions.len() == target_partitions.len()
    }
}
