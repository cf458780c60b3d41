//! Retention of committed offsets.

use std::time::Duration;

use uringlog_cluster::groups::{GroupRequest, GroupResponse};
use uringlog_wire::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use uringlog_wire::messages::offset_fetch_request::OffsetFetchRequestGroup;

use crate::simulation::*;

const DAY: Duration = Duration::from_secs(24 * 3600);

fn setup_committed_offsets() -> Simulation {
    let mut simulation = Simulation::new(0);
    let topics = ["read", "unread"].map(|topic_name| {
        simulation.topic_catalog.add_partitions(topic_name, 1);
        let partition = OffsetCommitRequestPartition::default().with_committed_offset(5);
        OffsetCommitRequestTopic::default()
            .with_name(build_str_bytes(topic_name).into())
            .with_partitions(vec![partition])
    });
    simulation
        .call_coordinator(
            9,
            GroupRequest::CommitOffsets(
                OffsetCommitRequest::default()
                    .with_group_id(get_group_id())
                    .with_topics(topics.into()),
            ),
        )
        .unwrap();
    simulation
}

fn list_committed_topics(simulation: &mut Simulation) -> Vec<String> {
    let group_request =
        OffsetFetchRequestGroup::default().with_group_id(get_group_id()).with_topics(None);
    let Ok(GroupResponse::Fetch(topics)) =
        simulation.call_coordinator(9, GroupRequest::FetchOffsets(group_request, false))
    else {
        panic!("OffsetFetch did not return GroupResponse::Fetch")
    };
    topics.iter().map(|topic| topic.name.to_string()).collect()
}

#[test]
fn offsets_expire_seven_days_after_last_subscriber_across_restarts() {
    let simulation = &mut setup_committed_offsets();
    let join_request = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(get_group_id())
        .with_member_id(build_str_bytes("m"))
        .with_rebalance_timeout_ms(1000)
        .with_subscribed_topic_names(Some(vec![build_str_bytes("read").into()]))
        .with_topic_partitions(Some(Vec::new()));
    while simulation.now < 8 * DAY {
        simulation
            .call_coordinator(
                1,
                GroupRequest::ConsumerHeartbeat(join_request.clone(), Default::default()),
            )
            .unwrap();
        simulation.run_for_duration(Duration::from_secs(40));
    }
    assert_eq!(list_committed_topics(simulation), ["read"]);
    simulation.run_for_duration(Duration::from_secs(60));
    simulation.run_for_duration(6 * DAY);
    simulation.restart_coordinator();
    simulation.run_for_duration(STEP_DURATION);
    assert_eq!(list_committed_topics(simulation), ["read"]);
    simulation.run_for_duration(2 * DAY);
    assert_eq!(list_committed_topics(simulation), [""; 0]);
    assert_eq!(
        simulation.call_coordinator(6, GroupRequest::Describe(get_group_id())).err(),
        Some(GroupIdNotFound)
    );
}

#[test]
fn recreated_topic_does_not_inherit_committed_offsets() {
    let simulation = &mut setup_committed_offsets();
    simulation.topic_catalog.delete_topic("read");
    simulation.topic_catalog.add_partitions("read", 1);
    assert_eq!(list_committed_topics(simulation), ["unread"]);
    simulation.restart_coordinator();
    assert_eq!(list_committed_topics(simulation), ["unread"]);
}
