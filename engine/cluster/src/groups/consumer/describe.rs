//! Read-only views of a KIP-848 group: state, subscriptions and ConsumerGroupDescribe.

use std::collections::{BTreeMap, BTreeSet};

use uringlog_wire::messages::consumer_group_describe_response::{
    self as described, Assignment, DescribedGroup, TopicPartitions,
};
use uuid::Uuid;

use super::{ConsumerGroup, ConsumerMember};
use crate::TopicLookup;
use crate::groups::assignor::TopicIdPartition;
use crate::groups::messages::to_str_bytes;

/// The `member_type` of a KIP-848 member in ConsumerGroupDescribe.
const MEMBER_TYPE: i8 = 1;

pub(super) fn group_partitions_by_topic<'a>(
    partitions: impl Iterator<Item = &'a TopicIdPartition>,
) -> impl Iterator<Item = (Uuid, Vec<i32>)> {
    let mut partitions_by_topic = BTreeMap::<_, Vec<_>>::new();
    partitions
        .for_each(|(topic, index)| partitions_by_topic.entry(*topic).or_default().push(*index));
    partitions_by_topic.into_iter()
}

fn build_assignment<'a>(
    partitions: impl Iterator<Item = &'a TopicIdPartition>,
    topic_lookup: &dyn TopicLookup,
) -> Assignment {
    let topic_partitions =
        group_partitions_by_topic(partitions).filter_map(|(topic_id, partitions)| {
            let topic =
                TopicPartitions::default().with_topic_id(topic_id).with_partitions(partitions);
            Some(
                topic.with_topic_name(to_str_bytes(topic_lookup.find_name_by_id(topic_id)?).into()),
            )
        });
    Assignment::default().with_topic_partitions(topic_partitions.collect())
}

impl ConsumerGroup {
    pub(in crate::groups) fn get_state_name(&self) -> &'static str {
        let is_reconciled = |(member_id, member): (&String, &ConsumerMember)| {
            member.epoch == self.record.epoch
                && member.revoking_partitions.is_empty()
                && member.assigned_partitions.keys().eq(self.get_target_partitions(member_id))
        };
        match &self.target_assignment {
            _ if self.members.is_empty() => "Empty",
            Some(target_assignment) if target_assignment.epoch == self.record.epoch => {
                if self.members.iter().all(is_reconciled) { "Stable" } else { "Reconciling" }
            }
            _ => "Assigning",
        }
    }

    pub(in crate::groups) fn get_subscribed_topics(&self) -> Option<BTreeSet<String>> {
        let iter_subscriptions = || self.members.values().map(|member| &member.subscription);
        let mut topic_names: BTreeSet<_> = iter_subscriptions()
            .flat_map(|subscription| subscription.topic_names.iter().cloned())
            .collect();
        if iter_subscriptions().any(|subscription| subscription.regex.is_some()) {
            topic_names.extend(self.target_assignment.as_ref()?.subscribed_topics.keys().cloned());
        }
        Some(topic_names)
    }

    pub(in crate::groups) fn describe_group(
        &self,
        topic_lookup: &dyn TopicLookup,
    ) -> DescribedGroup {
        let members = self.members.iter().map(|(member_id, member)| {
            let topic_names =
                member.subscription.topic_names.iter().map(|name| to_str_bytes(name).into());
            described::Member::default()
                .with_member_id(to_str_bytes(member_id))
                .with_instance_id(member.instance_id.as_deref().map(to_str_bytes))
                .with_rack_id(member.rack.as_deref().map(to_str_bytes))
                .with_member_epoch(member.epoch)
                .with_client_id(to_str_bytes(&member.client.id))
                .with_client_host(to_str_bytes(&member.client.host))
                .with_subscribed_topic_names(topic_names.collect())
                .with_subscribed_topic_regex(Some(to_str_bytes(
                    member.subscription.regex.as_deref().unwrap_or_default(),
                )))
                .with_assignment(build_assignment(member.assigned_partitions.keys(), topic_lookup))
                .with_target_assignment(build_assignment(
                    self.get_target_partitions(member_id).iter(),
                    topic_lookup,
                ))
                .with_member_type(MEMBER_TYPE)
        });
        let target_assignment =
            self.target_assignment.as_ref().filter(|_| !self.members.is_empty());
        DescribedGroup::default()
            .with_group_state(self.get_state_name().into())
            .with_group_epoch(self.record.epoch)
            .with_assignment_epoch(
                target_assignment
                    .map_or(self.record.epoch, |target_assignment| target_assignment.epoch),
            )
            .with_assignor_name(self.select_assignor().name().into())
            .with_members(members.collect())
    }
}
