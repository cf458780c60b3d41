//! Server-side assignors. Each assigns every subscribed partition to exactly one of its
//! subscribers.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A topic id and a partition index.
pub(super) type TopicIdPartition = (Uuid, i32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Assignor {
    /// Balances the partition counts of the members, and moves as few partitions as possible.
    Uniform,
    /// Assigns each subscriber a contiguous range of each topic, so that topics with equal
    /// partition counts are co-partitioned.
    Range,
}

pub(super) struct MemberSubscription<'a> {
    /// The instance id of a static member, which is stable across restarts, or else the member id.
    pub(super) sort_key: &'a str,
    pub(super) topic_ids: BTreeSet<Uuid>,
    pub(super) current_partitions: Vec<TopicIdPartition>,
}

/// The assigned partitions by member index, for a set of topics that have the same subscribers.
type MemberPartitions = BTreeMap<usize, Vec<TopicIdPartition>>;

impl Assignor {
    pub(super) fn name(self) -> &'static str {
        ["uniform", "range"][self as usize]
    }

    pub(super) fn from_name(name: &str) -> Option<Self> {
        [Self::Uniform, Self::Range].into_iter().find(|assignor| assignor.name() == name)
    }

    /// Returns the assignment of each of `members`. `partition_counts` must contain every
    /// subscribed topic.
    pub(super) fn assign_partitions(
        self,
        members: &[MemberSubscription<'_>],
        partition_counts: &BTreeMap<Uuid, u32>,
    ) -> Vec<BTreeSet<TopicIdPartition>> {
        let mut sorted_member_indexes: Vec<_> = (0..members.len()).collect();
        sorted_member_indexes.sort_by_key(|member_index| members[*member_index].sort_key);
        let mut subscribers_by_topic = BTreeMap::<Uuid, Vec<usize>>::new();
        for member_index in sorted_member_indexes {
            members[member_index].topic_ids.iter().for_each(|topic_id| {
                subscribers_by_topic.entry(*topic_id).or_default().push(member_index)
            });
        }
        let mut assignments = vec![BTreeSet::new(); members.len()];
        if self == Self::Uniform {
            assign_partitions_uniformly(members, partition_counts, &subscribers_by_topic)
                .into_iter()
                .flatten()
                .for_each(|(member_index, assignment)| {
                    assignments[member_index].extend(assignment)
                });
            return assignments;
        }
        for (topic_id, subscribers) in subscribers_by_topic {
            let partition_count = partition_counts[&topic_id] as usize;
            let mut partition_indexes = 0..;
            for (subscriber_index, member_index) in subscribers.iter().enumerate() {
                let assigned_partition_count = partition_count / subscribers.len()
                    + usize::from(subscriber_index < partition_count % subscribers.len());
                assignments[*member_index].extend(
                    partition_indexes
                        .by_ref()
                        .take(assigned_partition_count)
                        .map(|index| (topic_id, index)),
                );
            }
        }
        assignments
    }
}

fn assign_partitions_uniformly(
    members: &[MemberSubscription<'_>],
    partition_counts: &BTreeMap<Uuid, u32>,
    subscribers_by_topic: &BTreeMap<Uuid, Vec<usize>>,
) -> Vec<MemberPartitions> {
    let mut owner_by_partition = HashMap::new();
    for (member_index, member) in members.iter().enumerate() {
        let subscribed_partitions = member
            .current_partitions
            .iter()
            .filter(|(topic_id, _)| member.topic_ids.contains(topic_id));
        owner_by_partition
            .extend(subscribed_partitions.map(|partition| (*partition, member_index)));
    }
    let mut partition_sets = BTreeMap::<_, (MemberPartitions, Vec<TopicIdPartition>)>::new();
    let mut assigned_partition_counts = vec![0; members.len()];
    for (topic_id, subscribers) in subscribers_by_topic {
        // The key of `partition_sets` sorts the topics by ascending subscriber count.
        let (member_partitions, unassigned_partitions) =
            partition_sets.entry((subscribers.len(), subscribers)).or_default();
        if member_partitions.is_empty() {
            member_partitions
                .extend(subscribers.iter().map(|member_index| (*member_index, Vec::new())));
        }
        for partition in (0..partition_counts[topic_id] as i32).map(|index| (*topic_id, index)) {
            match owner_by_partition.get(&partition) {
                Some(owner) => {
                    member_partitions.entry(*owner).or_default().push(partition);
                    assigned_partition_counts[*owner] += 1;
                }
                None => unassigned_partitions.push(partition),
            }
        }
    }
    let assign_remaining_partitions = |(mut member_partitions, unassigned_partitions): (
        MemberPartitions,
        Vec<TopicIdPartition>,
    )| {
        let mut target_members: BTreeSet<_> = member_partitions
            .keys()
            .map(|member_index| (assigned_partition_counts[*member_index], *member_index))
            .collect();
        for partition in unassigned_partitions {
            let (assigned_partition_count, member_index) =
                target_members.pop_first().expect("a subscribed topic has at least one subscriber");
            member_partitions.entry(member_index).or_default().push(partition);
            assigned_partition_counts[member_index] = assigned_partition_count + 1;
            target_members.insert((assigned_partition_count + 1, member_index));
        }
        member_partitions
    };
    let mut partition_sets: Vec<_> =
        partition_sets.into_values().map(assign_remaining_partitions).collect();
    // Each partition move decreases the sum of the squared `assigned_partition_counts`, so the loop terminates.
    while partition_sets
        .iter_mut()
        .map(|member_partitions| {
            balance_partitions(member_partitions, &mut assigned_partition_counts)
        })
        .sum::<usize>()
        > 0
    {}
    partition_sets
}

/// Moves partitions from the members with the highest `assigned_partition_counts` to the members with the lowest, while
/// the difference is at least 2. Returns the number of moved partitions.
fn balance_partitions(
    member_partitions: &mut MemberPartitions,
    assigned_partition_counts: &mut [usize],
) -> usize {
    let mut target_members: BTreeSet<_> = member_partitions
        .keys()
        .map(|member_index| (assigned_partition_counts[*member_index], *member_index))
        .collect();
    let mut source_members: BTreeSet<_> = target_members
        .iter()
        .copied()
        .filter(|(_, member_index)| !member_partitions[member_index].is_empty())
        .collect();
    let mut move_count = 0;
    while let (
        Some(&(max_assigned_count, source_member)),
        Some(&(min_assigned_count, target_member)),
    ) = (source_members.last(), target_members.first())
        && max_assigned_count >= min_assigned_count + 2
    {
        let partition = member_partitions.entry(source_member).or_default().pop();
        member_partitions.entry(target_member).or_default().extend(partition);
        for (member_index, assigned_partition_count) in
            [(source_member, max_assigned_count - 1), (target_member, min_assigned_count + 1)]
        {
            let old_count_and_index = (
                std::mem::replace(
                    &mut assigned_partition_counts[member_index],
                    assigned_partition_count,
                ),
                member_index,
            );
            target_members.remove(&old_count_and_index);
            source_members.remove(&old_count_and_index);
            target_members.insert((assigned_partition_count, member_index));
            source_members.extend(
                (!member_partitions[&member_index].is_empty())
                    .then_some((assigned_partition_count, member_index)),
            );
        }
        move_count += 1;
    }
    move_count
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_subscriptions<'a>(
        assignments: &[BTreeSet<TopicIdPartition>],
        get_member_topics: impl Fn(usize) -> BTreeSet<Uuid>,
    ) -> Vec<MemberSubscription<'a>> {
        let build_member = |(member_index, partitions): (usize, &BTreeSet<_>)| MemberSubscription {
            sort_key: "",
            topic_ids: get_member_topics(member_index),
            current_partitions: partitions.iter().copied().collect(),
        };
        assignments.iter().enumerate().map(build_member).collect()
    }

    #[test]
    fn uniform_assignor_stays_balanced_and_sticky_when_members_join() {
        let partition_counts: BTreeMap<_, _> = (1..=7)
            .map(|partition_count| (Uuid::from_u128(partition_count.into()), partition_count))
            .collect();
        let mut assignments = Vec::new();
        for member_count in 1..40 {
            assignments.push(BTreeSet::new());
            let new_assignments = Assignor::Uniform.assign_partitions(
                &build_subscriptions(&assignments, |_| partition_counts.keys().copied().collect()),
                &partition_counts,
            );
            assert!(new_assignments.iter().all(|assignment| {
                (28 / member_count..=28_usize.div_ceil(member_count)).contains(&assignment.len())
            }));
            assert!(
                new_assignments.iter().zip(&assignments).take(member_count - 1).all(
                    |(new_assignment, old_assignment)| new_assignment.is_subset(old_assignment)
                )
            );
            assignments = new_assignments;
        }
    }

    #[test]
    fn each_partition_is_assigned_to_exactly_one_subscriber() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut assignments = vec![BTreeSet::new(); 6];
        for assignor in [Assignor::Uniform, Assignor::Uniform, Assignor::Range].repeat(100) {
            let partition_counts: BTreeMap<_, _> = (0..5)
                .map(|topic_number| (Uuid::from_u128(topic_number), rng.u32(1..12)))
                .collect();
            let topics: Vec<BTreeSet<_>> = (0..6)
                .map(|_| partition_counts.keys().copied().filter(|_| rng.bool()).collect())
                .collect();
            assignments = assignor.assign_partitions(
                &build_subscriptions(&assignments, |member_index| topics[member_index].clone()),
                &partition_counts,
            );
            let subscribed_topics: BTreeSet<_> = topics.iter().flatten().collect();
            let assigned_partitions: BTreeSet<_> = assignments.iter().flatten().collect();
            assert_eq!(
                assigned_partitions.len(),
                subscribed_topics
                    .iter()
                    .map(|topic_id| partition_counts[*topic_id] as usize)
                    .sum::<usize>()
            );
            assert_eq!(
                assigned_partitions.len(),
                assignments.iter().map(BTreeSet::len).sum::<usize>()
            );
            for (assignment, subscription) in assignments.iter().zip(&topics) {
                assert!(assignment.iter().all(|(topic_id, index)| subscription.contains(topic_id)
                    && (*index as u32) < partition_counts[topic_id]));
                let is_underloaded_subscriber =
                    |(other_assignment, other_subscription): (&BTreeSet<_>, &BTreeSet<_>)| {
                        other_assignment.len() + 2 <= assignment.len()
                            && assignment
                                .iter()
                                .any(|(topic_id, _)| other_subscription.contains(topic_id))
                    };
                assert!(
                    assignor == Assignor::Range
                        || !assignments.iter().zip(&topics).any(is_underloaded_subscriber)
                );
            }
        }
    }
}
