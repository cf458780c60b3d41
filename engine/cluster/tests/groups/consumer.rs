//! Simulation of the KIP-848 group protocol. No partition may have two owners, and each subscribed
//! partition must have exactly one once fault injection stops.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use uringlog_cluster::groups::{GroupRequest, GroupResponse, GroupResult};
use uringlog_wire::messages::consumer_group_heartbeat_request::TopicPartitions;

use crate::simulation::*;

const TOPIC_NAMES: [&str; 4] = ["a1", "a2", "b1", "b2"];
const REBALANCE_TIMEOUT_MS: i32 = 20_000;

type PartitionSet = BTreeSet<(Uuid, i32)>;

#[derive(Default)]
struct ConsumerMember {
    member_id: String,
    instance_id: Option<String>,
    /// The name prefix of the subscribed topics. `uses_regex` selects a regex or a list of names.
    topic_prefix: &'static str,
    uses_regex: bool,
    assignor_name: Option<&'static str>,
    epoch: i32,
    /// The partitions that the member is consuming: `assigned_partitions`, after a random delay.
    owned_partitions: PartitionSet,
    assigned_partitions: PartitionSet,
    /// The `owned_partitions` last sent to the coordinator. If `None`, the next heartbeat includes
    /// all subscription fields.
    reported_partitions: Option<PartitionSet>,
    in_flight_request_id: Option<u64>,
    next_heartbeat_time: Duration,
    stall_end_time: Duration,
}

impl ConsumerMember {
    fn new(simulation: &mut Simulation, instance_id: Option<String>) -> Self {
        let mut member = Self {
            member_id: format!("m{}", simulation.rng.u64(..)),
            instance_id,
            ..Self::default()
        };
        member.randomize_subscription(simulation);
        member
    }

    fn randomize_subscription(&mut self, simulation: &mut Simulation) {
        self.topic_prefix = ["", "", "a", "b", "a1"][simulation.rng.usize(..5)];
        self.uses_regex = simulation.rng.bool();
        self.assignor_name = [None, Some("uniform"), Some("range")][simulation.rng.usize(..3)];
        self.reported_partitions = None;
    }

    fn build_request(&self) -> ConsumerGroupHeartbeatRequest {
        let mut request = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(get_group_id())
            .with_member_id(build_str_bytes(&self.member_id))
            .with_member_epoch(self.epoch)
            .with_instance_id(self.instance_id.as_deref().map(build_str_bytes));
        if self.reported_partitions.is_none() {
            let topic_names = TOPIC_NAMES
                .into_iter()
                .filter(|name| !self.uses_regex && name.starts_with(self.topic_prefix));
            request.subscribed_topic_names =
                Some(topic_names.map(|name| build_str_bytes(name).into()).collect());
            request.subscribed_topic_regex = Some(build_str_bytes(&if self.uses_regex {
                format!("{}.*", self.topic_prefix)
            } else {
                String::new()
            }));
            request.rebalance_timeout_ms = REBALANCE_TIMEOUT_MS;
            request.server_assignor = self.assignor_name.map(build_str_bytes);
        }
        if self.reported_partitions.as_ref() != Some(&self.owned_partitions) {
            let build_topic_partitions = |(id, index): &(Uuid, i32)| {
                TopicPartitions::default().with_topic_id(*id).with_partitions(vec![*index])
            };
            request.topic_partitions =
                Some(self.owned_partitions.iter().map(build_topic_partitions).collect());
        }
        request
    }

    fn handle_response(&mut self, now: Duration, result: GroupResult) {
        match result.map_err(|error| error.code) {
            Ok(GroupResponse::ConsumerHeartbeat(response)) => {
                self.epoch = response.member_epoch;
                self.next_heartbeat_time =
                    now + Duration::from_millis(response.heartbeat_interval_ms as u64);
                if let Some(assignment) = response.assignment {
                    let topics = assignment.topic_partitions.iter();
                    self.assigned_partitions = topics
                        .flat_map(|topic| {
                            topic.partitions.iter().map(|index| (topic.topic_id, *index))
                        })
                        .collect();
                }
            }
            Err(UnknownMemberId | FencedMemberEpoch | FencedInstanceId | GroupIdNotFound) => {
                self.epoch = Default::default();
                self.owned_partitions = Default::default();
                self.assigned_partitions = Default::default();
                self.reported_partitions = Default::default();
            }
            Err(NotCoordinator | UnreleasedInstanceId) => self.reported_partitions = None,
            unexpected_response => panic!("unexpected heartbeat response: {unexpected_response:?}"),
        }
    }

    fn run_iteration(&mut self, simulation: &mut Simulation, is_fault_injection_enabled: bool) {
        if self.stall_end_time > simulation.now {
            return;
        }
        if let Some(request_id) = self.in_flight_request_id.take() {
            let result = simulation
                .take_response(request_id)
                .expect("a heartbeat response is never deferred");
            self.handle_response(
                simulation.now,
                if is_fault_injection_enabled && simulation.sample_one_in(8) {
                    Err(NotCoordinator.into())
                } else {
                    result
                },
            );
        }
        // Applies `assigned_partitions` with probability 1/4 per iteration, to simulate a delay.
        if self.owned_partitions != self.assigned_partitions && simulation.sample_one_in(4) {
            self.owned_partitions = self.assigned_partitions.clone();
            self.next_heartbeat_time = simulation.now;
        }
        if self.next_heartbeat_time <= simulation.now {
            self.in_flight_request_id = Some(simulation.send_request(
                1,
                GroupRequest::ConsumerHeartbeat(self.build_request(), Default::default()),
            ));
            self.reported_partitions = Some(self.owned_partitions.clone());
        }
    }
}

fn describe_group(simulation: &mut Simulation) -> consumer_group_describe_response::DescribedGroup {
    match simulation.call_coordinator(1, GroupRequest::DescribeConsumer(get_group_id())) {
        Ok(GroupResponse::DescribeConsumer(description)) => description,
        unexpected_response => {
            assert!(matches!(unexpected_response, Err(GroupIdNotFound)));
            Default::default()
        }
    }
}

/// Asserts that no partition has two owners among the `members` that are still in the group, and
/// returns the owner of each (topic id, partition).
fn check_unique_owners<'a>(
    simulation: &mut Simulation,
    members: &'a [ConsumerMember],
) -> BTreeMap<(Uuid, i32), &'a ConsumerMember> {
    let description = describe_group(simulation);
    let mut owner_by_partition = BTreeMap::new();
    for member in members.iter().filter(|member| {
        description
            .members
            .iter()
            .any(|described_member| *described_member.member_id == *member.member_id)
    }) {
        for partition in member.owned_partitions.union(&member.assigned_partitions) {
            assert!(
                owner_by_partition.insert(*partition, member).is_none(),
                "{partition:?} is owned twice"
            );
        }
    }
    owner_by_partition
}

fn inject_random_event(simulation: &mut Simulation, members: &mut Vec<ConsumerMember>) {
    let member_index = simulation.rng.usize(..members.len().max(1));
    let topic = TOPIC_NAMES[simulation.rng.usize(..4)];
    match simulation.rng.u32(..400) {
        0..6 if members.len() < 8 => {
            let instance_id =
                simulation.sample_one_in(3).then(|| format!("i{}", simulation.rng.u64(..)));
            members.push(ConsumerMember::new(simulation, instance_id));
        }
        6..8 => simulation.topic_catalog.add_partitions(topic, simulation.rng.u32(1..6)),
        8 if simulation.sample_one_in(3) => simulation.topic_catalog.delete_topic(topic),
        9 => simulation.restart_coordinator(),
        _ if members.is_empty() => {}
        10 => {
            members[member_index].stall_end_time =
                simulation.now + Duration::from_secs(simulation.rng.u64(1..70))
        }
        11 => members[member_index].randomize_subscription(simulation),
        // Crashes the member at `member_index`, and restarts it if it has an `instance_id`.
        12 => {
            let instance_id = members.swap_remove(member_index).instance_id;
            members.extend(
                instance_id.map(|instance_id| ConsumerMember::new(simulation, Some(instance_id))),
            );
        }
        13..15 => {
            let member = members.swap_remove(member_index);
            let epoch = if member.instance_id.is_some() { -2 } else { -1 };
            simulation.send_request(
                1,
                GroupRequest::ConsumerHeartbeat(
                    member.build_request().with_member_epoch(epoch),
                    Default::default(),
                ),
            );
            members.extend(
                member
                    .instance_id
                    .map(|instance_id| ConsumerMember::new(simulation, Some(instance_id))),
            );
        }
        _ => {}
    }
}

#[test]
fn partition_ownership_is_exclusive_and_group_converges() {
    let mut assigned_partition_count = 0;
    for seed in get_seeds() {
        println!("seed {seed}");
        let simulation = &mut Simulation::new(seed);
        let mut members = Vec::<ConsumerMember>::new();
        simulation.topic_catalog.add_partitions("a1", 7);
        for step_index in 0..4500 {
            let is_fault_injection_enabled = step_index < 3000;
            members
                .iter_mut()
                .for_each(|member| member.run_iteration(simulation, is_fault_injection_enabled));
            if is_fault_injection_enabled {
                inject_random_event(simulation, &mut members);
            }
            simulation.run_for_duration(STEP_DURATION);
            check_unique_owners(simulation, &members);
        }
        let owners = check_unique_owners(simulation, &members);
        let description = describe_group(simulation);
        let record_count = simulation.record_count();
        assert_eq!(description.members.len(), members.len());
        assert!(members.is_empty() || &*description.group_state == "Stable", "{description:?}");
        for (name, (id, partition_count)) in &simulation.topic_catalog.topics {
            for index in 0..*partition_count as i32 {
                let is_subscribed = |member: &ConsumerMember| name.starts_with(member.topic_prefix);
                assert_eq!(
                    owners.get(&(*id, index)).map(|owner| is_subscribed(owner)),
                    members.iter().any(is_subscribed).then_some(true)
                );
            }
        }
        assigned_partition_count += owners.len();
        // Heartbeats in a stable group must append no records to the coordinator's log.
        for _ in 0..600 {
            members.iter_mut().for_each(|member| member.run_iteration(simulation, false));
            simulation.run_for_duration(STEP_DURATION);
        }
        assert!(members.is_empty() || simulation.record_count() == record_count);
    }
    assert!(assigned_partition_count > 0);
}
