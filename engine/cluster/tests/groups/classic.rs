//! Simulation of the classic group protocol. The members of a generation must hold the assignments
//! that its leader computed, and must converge on one generation once fault injection stops.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use uringlog_cluster::groups::{GroupRequest, GroupResponse, GroupResult};
use uringlog_wire::messages::join_group_request::JoinGroupRequestProtocol;
use uringlog_wire::messages::sync_group_request::SyncGroupRequestAssignment;
use uringlog_wire::protocol::StrBytes;

use crate::simulation::*;

const PARTITION_COUNT: u8 = 24;

#[derive(Default)]
enum NextRequest {
    #[default]
    Join,
    Sync(Vec<SyncGroupRequestAssignment>),
    Heartbeat(Duration),
}

#[derive(Default)]
struct ClassicMember {
    member_id: StrBytes,
    instance_id: Option<StrBytes>,
    version: i16,
    generation_id: i32,
    /// The assigned partition indexes, one byte each, or `None` while the member has no assignment.
    assignment: Option<Bytes>,
    next_request: NextRequest,
    in_flight_request_id: Option<u64>,
    stall_end_time: Duration,
}

impl ClassicMember {
    fn build_request(&self) -> GroupRequest {
        let id = self.member_id.clone();
        let instance_id = self.instance_id.clone();
        match &self.next_request {
            NextRequest::Join => {
                let join_request = JoinGroupRequest::default()
                    .with_group_id(get_group_id())
                    .with_member_id(id)
                    .with_group_instance_id(instance_id);
                let join_request = join_request
                    .with_session_timeout_ms(10_000)
                    .with_rebalance_timeout_ms(20_000)
                    .with_protocol_type("test".into());
                GroupRequest::Join(join_request.with_protocols(vec![
                    JoinGroupRequestProtocol::default().with_name("roundrobin".into()),
                ]))
            }
            NextRequest::Sync(assignments) => {
                let sync_request = SyncGroupRequest::default()
                    .with_group_id(get_group_id())
                    .with_member_id(id)
                    .with_group_instance_id(instance_id);
                GroupRequest::Sync(
                    sync_request
                        .with_generation_id(self.generation_id)
                        .with_assignments(assignments.clone()),
                )
            }
            NextRequest::Heartbeat(_) => {
                let heartbeat_request = HeartbeatRequest::default()
                    .with_group_id(get_group_id())
                    .with_member_id(id)
                    .with_group_instance_id(instance_id);
                GroupRequest::Heartbeat(heartbeat_request.with_generation_id(self.generation_id))
            }
        }
    }

    fn handle_response(&mut self, now: Duration, result: GroupResult) {
        let next_heartbeat = NextRequest::Heartbeat(now + Duration::from_secs(2));
        match result.map_err(|error| error.code) {
            Ok(GroupResponse::Join(join_response))
                if join_response.error_code == MemberIdRequired.code() =>
            {
                self.member_id = join_response.member_id
            }
            Ok(GroupResponse::Join(join_response)) => {
                let member_count =
                    if join_response.skip_assignment { 0 } else { join_response.members.len() };
                let assignments =
                    join_response.members.into_iter().take(member_count).zip(0..).map(
                        |(member, first_partition)| {
                            let assignment =
                                (first_partition..PARTITION_COUNT).step_by(member_count).collect();
                            SyncGroupRequestAssignment::default()
                                .with_member_id(member.member_id)
                                .with_assignment(assignment)
                        },
                    );
                self.member_id = join_response.member_id;
                self.generation_id = join_response.generation_id;
                self.next_request = NextRequest::Sync(assignments.collect());
            }
            Ok(GroupResponse::Sync(sync_response)) => {
                self.assignment = Some(sync_response.assignment);
                self.next_request = next_heartbeat;
            }
            Ok(GroupResponse::Success) => self.next_request = next_heartbeat,
            Err(NotCoordinator) if self.assignment.is_some() => {}
            Err(NotCoordinator | RebalanceInProgress | IllegalGeneration) => {
                self.assignment = Default::default();
                self.next_request = Default::default();
            }
            Err(UnknownMemberId | FencedInstanceId) => {
                self.member_id = Default::default();
                self.assignment = Default::default();
                self.next_request = Default::default();
            }
            unexpected_response => {
                panic!("unexpected response to a classic member: {unexpected_response:?}")
            }
        }
    }

    fn run_iteration(&mut self, simulation: &mut Simulation, is_fault_injection_enabled: bool) {
        if self.stall_end_time > simulation.now {
            return;
        }
        if let Some(result) =
            self.in_flight_request_id.and_then(|request_id| simulation.take_response(request_id))
        {
            self.in_flight_request_id = None;
            self.handle_response(
                simulation.now,
                if is_fault_injection_enabled && simulation.sample_one_in(12) {
                    Err(NotCoordinator.into())
                } else {
                    result
                },
            );
        }
        if self.in_flight_request_id.is_none()
            && !matches!(self.next_request, NextRequest::Heartbeat(deadline) if deadline > simulation.now)
        {
            self.in_flight_request_id =
                Some(simulation.send_request(self.version, self.build_request()));
        }
    }
}

fn inject_random_event(simulation: &mut Simulation, members: &mut Vec<ClassicMember>) {
    let member_index = simulation.rng.usize(..members.len().max(1));
    match simulation.rng.u32(..500) {
        0..5 if members.len() < 8 => {
            let version = simulation.rng.i16(2..=9);
            let instance_id = (version >= 5 && simulation.rng.bool())
                .then(|| build_str_bytes(&format!("i{}", simulation.rng.u64(..))));
            members.push(ClassicMember { instance_id, version, ..ClassicMember::default() });
        }
        5 => simulation.restart_coordinator(),
        _ if members.is_empty() => {}
        6 => {
            members[member_index].stall_end_time =
                simulation.now + Duration::from_secs(simulation.rng.u64(1..30))
        }
        // Crashes the member at `member_index`, and restarts it if it has an `instance_id`.
        7..9 => {
            let ClassicMember { instance_id, version, .. } = members.swap_remove(member_index);
            members.extend(instance_id.is_some().then(|| ClassicMember {
                instance_id,
                version,
                ..ClassicMember::default()
            }));
        }
        9..11 => {
            let ClassicMember { member_id, instance_id, .. } = members.swap_remove(member_index);
            let leaving_member = leave_group_request::MemberIdentity::default()
                .with_member_id(member_id)
                .with_group_instance_id(instance_id);
            simulation.send_request(
                5,
                GroupRequest::Leave(
                    LeaveGroupRequest::default()
                        .with_group_id(get_group_id())
                        .with_members(vec![leaving_member]),
                ),
            );
        }
        _ => {}
    }
}

/// Asserts that no partition has two owners in one generation, and returns each owner's member id,
/// keyed by (generation, partition).
fn check_unique_owners(members: &[ClassicMember]) -> BTreeMap<(i32, u8), &StrBytes> {
    let mut owner_by_partition = BTreeMap::new();
    for member in members {
        for partition in member.assignment.iter().flatten() {
            assert_eq!(
                owner_by_partition.insert((member.generation_id, *partition), &member.member_id),
                None
            );
        }
    }
    owner_by_partition
}

#[test]
fn each_generation_assigns_partitions_once_and_group_converges() {
    for seed in get_seeds() {
        println!("seed {seed}");
        let simulation = &mut Simulation::new(seed);
        let mut members = Vec::<ClassicMember>::new();
        let mut stable_generation = None;
        for step_index in 0..4500 {
            members
                .iter_mut()
                .for_each(|member| member.run_iteration(simulation, step_index < 3000));
            if step_index < 3000 {
                inject_random_event(simulation, &mut members);
            }
            simulation.run_for_duration(STEP_DURATION);
            let owners = check_unique_owners(&members);
            if step_index >= 4000 && !members.is_empty() {
                let generation = *stable_generation.get_or_insert(members[0].generation_id);
                assert!(
                    owners
                        .into_keys()
                        .eq((0..PARTITION_COUNT).map(|partition| (generation, partition)))
                );
                assert!(members.iter().all(|member| {
                    member.assignment.as_ref().is_some_and(|assignment| !assignment.is_empty())
                }));
            }
        }
        assert!(simulation.has_no_pending_requests());
    }
}
