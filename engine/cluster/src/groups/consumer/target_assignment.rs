//! Computes the target assignment from the current subscriptions and topics.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use uuid::Uuid;

use super::ConsumerGroup;
use crate::TopicLookup;
use crate::access::{Authorizer, Operation, ResourceType};
use crate::groups::assignor::{Assignor, MemberSubscription, TopicIdPartition};
use crate::groups::context::GroupContext;
use crate::pattern::compile_topic_pattern;

static EMPTY_ASSIGNMENT: BTreeSet<TopicIdPartition> = BTreeSet::new();

pub(super) struct TargetAssignment {
    /// The group epoch for which the assignment was computed.
    pub(super) epoch: i32,
    assignments: HashMap<String, BTreeSet<TopicIdPartition>>,
    /// The id and partition count of each subscribed topic, by name, as of `topics_version`.
    pub(super) subscribed_topics: BTreeMap<String, (Uuid, u32)>,
    topics_version: u64,
}

impl TargetAssignment {
    pub(super) fn transfer_assignment(&mut self, old_member_id: &str, new_member_id: &str) {
        let assignment = self.assignments.remove(old_member_id);
        self.assignments.extend(assignment.map(|assignment| (new_member_id.into(), assignment)));
    }
}

fn can_describe_topic(authorizer: Option<&Authorizer>, topic_name: &str) -> bool {
    authorizer.is_none_or(|authorizer| {
        authorizer.is_authorized(Operation::Describe, ResourceType::Topic, topic_name)
    })
}

impl ConsumerGroup {
    pub(super) fn get_target_partitions(&self, member_id: &str) -> &BTreeSet<TopicIdPartition> {
        self.target_assignment
            .as_ref()
            .and_then(|target_assignment| target_assignment.assignments.get(member_id))
            .unwrap_or(&EMPTY_ASSIGNMENT)
    }

    /// Returns the assignor that the most members request, or `Uniform` on a tie.
    pub(super) fn select_assignor(&self) -> Assignor {
        let count_votes = |assignor| {
            self.members
                .values()
                .filter(|member| member.subscription.assignor == Some(assignor))
                .count()
        };
        if count_votes(Assignor::Range) > count_votes(Assignor::Uniform) {
            Assignor::Range
        } else {
            Assignor::Uniform
        }
    }

    /// Returns the subscribed topic names of each member, in the order of `members`.
    fn resolve_subscriptions<'a>(&'a self, topic_lookup: &'a dyn TopicLookup) -> Vec<Vec<&'a str>> {
        let mut regex_matches = HashMap::<&str, Vec<&str>>::new();
        let topic_names =
            self.members.iter().map(|(member_id, member)| {
                let matched_topics = member.subscription.regex.as_deref().map(|regex| {
                    regex_matches.entry(regex).or_insert_with(|| {
                        compile_topic_pattern(regex).map_or(Vec::new(), |regex| {
                            topic_lookup
                                .iter_names()
                                .filter(|topic_name| regex.is_match(topic_name))
                                .collect()
                        })
                    })
                });
                member
                    .subscription
                    .topic_names
                    .iter()
                    .map(String::as_str)
                    .chain(
                        matched_topics.into_iter().flatten().map(|name| *name).filter(|name| {
                            can_describe_topic(self.authorizers.get(member_id), name)
                        }),
                    )
                    .collect()
            });
        topic_names.collect()
    }

    /// Stores the `authorizer` of `member_id`, and increments the group epoch if the member's
    /// access to any topic that matches its regex has changed.
    pub(super) fn update_authorizer<T>(
        &mut self,
        context: &mut GroupContext<'_, T>,
        member_id: &str,
        authorizer: Authorizer,
    ) {
        let Some(regex) = &self.members[member_id].subscription.regex else { return };
        let new_authorizer = Some(authorizer).filter(|authorizer| !authorizer.is_unrestricted());
        let old_authorizer = self.authorizers.remove(member_id);
        let has_access_changed = |topic_name: &str| {
            can_describe_topic(old_authorizer.as_ref(), topic_name)
                != can_describe_topic(new_authorizer.as_ref(), topic_name)
        };
        if old_authorizer != new_authorizer
            && compile_topic_pattern(regex).is_ok_and(|regex| {
                context
                    .topic_lookup
                    .iter_names()
                    .any(|name| has_access_changed(name) && regex.is_match(name))
            })
        {
            self.bump_epoch(context);
        }
        self.authorizers.extend(new_authorizer.map(|authorizer| (member_id.into(), authorizer)));
    }

    /// Recomputes `target_assignment` if the group epoch or `subscribed_topics` has changed.
    pub(super) fn update_target_assignment<T>(&mut self, context: &mut GroupContext<'_, T>) {
        let topics = context.topic_lookup;
        let is_epoch_current = self
            .target_assignment
            .as_ref()
            .map(|target_assignment| target_assignment.epoch == self.record.epoch);
        if is_epoch_current == Some(true)
            && self.target_assignment.as_ref().is_some_and(|target_assignment| {
                target_assignment.topics_version == topics.version()
            })
        {
            return;
        }
        let topic_names = self.resolve_subscriptions(topics);
        let distinct_topic_names: BTreeSet<_> = topic_names.iter().flatten().collect();
        let subscribed_topics: BTreeMap<_, _> = distinct_topic_names
            .into_iter()
            .filter_map(|name| Some((name.to_string(), topics.find_id_and_partition_count(name)?)))
            .collect();
        if is_epoch_current == Some(true)
            && self.target_assignment.as_ref().is_some_and(|target_assignment| {
                target_assignment.subscribed_topics == subscribed_topics
            })
        {
            return self
                .target_assignment
                .iter_mut()
                .for_each(|target_assignment| target_assignment.topics_version = topics.version());
        }
        let subscriptions =
            self.members.iter().zip(topic_names).map(|((member_id, member), topic_names)| {
                MemberSubscription {
                    sort_key: member.instance_id.as_ref().unwrap_or(member_id),
                    topic_ids: topic_names
                        .into_iter()
                        .filter_map(|name| subscribed_topics.get(name))
                        .map(|(topic_id, _)| *topic_id)
                        .collect(),
                    current_partitions: match self.target_assignment {
                        Some(_) => self.get_target_partitions(member_id).iter().copied().collect(),
                        None => member.assigned_partitions.keys().copied().collect(),
                    },
                }
            });
        let assignments = self.select_assignor().assign_partitions(
            &subscriptions.collect::<Vec<_>>(),
            &subscribed_topics.values().copied().collect(),
        );
        let assignments = self.members.keys().cloned().zip(assignments).collect();
        // A member's target assignment must not change within its current epoch.
        if self.members.values().any(|member| member.epoch == self.record.epoch) {
            self.bump_epoch(context);
        }
        self.target_assignment = Some(TargetAssignment {
            epoch: self.record.epoch,
            assignments,
            subscribed_topics,
            topics_version: topics.version(),
        });
    }
}
