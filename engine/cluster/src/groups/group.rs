//! The state of one group: its classic or KIP-848 members, and its committed offsets.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use uringlog_wire::ResponseError;

use super::classic::ClassicGroup;
use super::consumer::ConsumerGroup;
use super::context::GroupContext;
use super::pending_offsets::PendingOffsets;
use super::record::{CommittedOffset, GroupChange, GroupMetadataValue, GroupRecord};

/// A group's members under the classic or KIP-848 protocol. An empty group adopts the protocol of
/// the next member to join.
pub(super) enum GroupMembership<T> {
    Classic(ClassicGroup<T>),
    Consumer(ConsumerGroup),
}

pub(super) struct Group<T> {
    pub(super) membership: GroupMembership<T>,
    /// Committed offsets, by topic name and partition index.
    pub(super) committed_offsets: BTreeMap<String, BTreeMap<i32, CommittedOffset>>,
    pub(super) pending_offsets: PendingOffsets,
    /// The deadline of this group's entry in the coordinator's timers.
    pub(super) next_deadline: Option<Duration>,
    /// Whether the group exists. False for the placeholder of an unknown or deleted group, which
    /// the coordinator drops after handling a request.
    pub(super) exists: bool,
    /// The Unix time of the last offset commit, or 0 if there has been no commit since the
    /// coordinator was loaded.
    pub(super) last_commit_at_ms: i64,
}

impl<T> Default for Group<T> {
    fn default() -> Self {
        Self {
            membership: GroupMembership::Classic(ClassicGroup::default()),
            committed_offsets: BTreeMap::new(),
            pending_offsets: PendingOffsets::default(),
            next_deadline: None,
            exists: false,
            last_commit_at_ms: 0,
        }
    }
}

impl<T> GroupContext<'_, T> {
    pub(super) fn append_record(&mut self, change: GroupChange) {
        self.output.records.push(GroupRecord { group_id: self.group_id.into(), change });
    }
}

impl<T: Copy> Group<T> {
    /// Appends the record for `change` to `context`, and applies `change` in memory.
    pub(super) fn write_change(&mut self, context: &mut GroupContext<'_, T>, change: GroupChange) {
        context.append_record(change.clone());
        self.apply_change(change);
    }

    /// Applies `change` in memory. Compaction keeps only the last record of each key, so a member
    /// record may be replayed before its group record.
    pub(super) fn apply_change(&mut self, change: GroupChange) {
        match change {
            GroupChange::Offset(topic, partition, Some(committed_offset)) => {
                self.pending_offsets.supersede_commits(&topic, partition, false);
                self.committed_offsets
                    .entry(topic)
                    .or_default()
                    .insert(partition, committed_offset);
                self.exists = true;
            }
            GroupChange::Offset(topic, partition, None) => {
                self.pending_offsets.supersede_commits(&topic, partition, true);
                if let Some(offsets) = self.committed_offsets.get_mut(&topic) {
                    offsets.remove(&partition);
                    if offsets.is_empty() {
                        self.committed_offsets.remove(&topic);
                    }
                }
            }
            GroupChange::Group(None) => {
                self.membership = GroupMembership::Classic(ClassicGroup::default());
                self.exists =
                    !(self.committed_offsets.is_empty() && self.pending_offsets.is_empty());
            }
            GroupChange::Group(Some(GroupMetadataValue::Classic(record))) => {
                self.membership = GroupMembership::Classic(ClassicGroup::from_record(record));
                self.exists = true;
            }
            GroupChange::Group(Some(GroupMetadataValue::Consumer(record))) => {
                self.convert_to_consumer_group().record = record
            }
            GroupChange::Member(member_id, Some(member)) => {
                self.convert_to_consumer_group().apply_member_record(&member_id, Some(*member))
            }
            GroupChange::Member(member_id, None) => {
                if let GroupMembership::Consumer(group) = &mut self.membership {
                    group.apply_member_record(&member_id, None);
                }
            }
        }
    }

    fn convert_to_consumer_group(&mut self) -> &mut ConsumerGroup {
        self.exists = true;
        if let GroupMembership::Classic(_) = self.membership {
            self.membership = GroupMembership::Consumer(ConsumerGroup::default());
        }
        let GroupMembership::Consumer(group) = &mut self.membership else {
            unreachable!("membership was converted to Consumer above")
        };
        group
    }

    pub(super) fn is_empty(&self) -> bool {
        match &self.membership {
            GroupMembership::Classic(group) => group.is_empty(),
            GroupMembership::Consumer(group) => group.members.is_empty(),
        }
    }

    /// Returns the classic membership. If `is_joining`, an empty KIP-848 group is converted first.
    pub(super) fn get_classic_group(
        &mut self,
        is_joining: bool,
    ) -> Result<&mut ClassicGroup<T>, ResponseError> {
        if is_joining && self.is_empty() && matches!(self.membership, GroupMembership::Consumer(_))
        {
            self.membership = GroupMembership::Classic(ClassicGroup::default());
        }
        self.exists |= is_joining;
        match &mut self.membership {
            GroupMembership::Classic(group) if self.exists => Ok(group),
            GroupMembership::Consumer(_) if is_joining => {
                Err(ResponseError::InconsistentGroupProtocol)
            }
            _ => Err(ResponseError::UnknownMemberId),
        }
    }

    /// Returns the KIP-848 membership. If `is_joining`, an empty classic group is converted first.
    pub(super) fn get_consumer_group(&mut self, is_joining: bool) -> Option<&mut ConsumerGroup> {
        (matches!(self.membership, GroupMembership::Consumer(_)) || (is_joining && self.is_empty()))
            .then(|| self.convert_to_consumer_group())
    }

    /// Returns the topics that the members subscribe to, or `None` if they cannot be determined.
    pub(super) fn get_subscribed_topics(&self) -> Option<BTreeSet<String>> {
        match &self.membership {
            GroupMembership::Classic(group) => group.get_subscribed_topics(),
            GroupMembership::Consumer(group) => group.get_subscribed_topics(),
        }
    }

    /// Returns the Unix time in milliseconds at which the group became empty, or `None` if it has
    /// members.
    pub(super) fn get_empty_since_ms(&self) -> Option<i64> {
        self.is_empty().then_some(match &self.membership {
            GroupMembership::Classic(group) => group.updated_at_ms,
            GroupMembership::Consumer(group) => group.record.updated_at_ms,
        })
    }

    /// Handles the group's expired session and rebalance deadlines, and schedules the next
    /// deadline.
    pub(super) fn handle_timeouts(&mut self, context: &mut GroupContext<'_, T>) {
        match &mut self.membership {
            GroupMembership::Classic(group) => group.handle_timeouts(context),
            GroupMembership::Consumer(group) => group.handle_timeouts(context),
        }
    }
}
