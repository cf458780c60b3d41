//! Consumer groups across broker restarts, and the `__consumer_offsets` topic.

use crate::support::*;

on_both_backends! {
    members_and_offsets_persist_across_restart_with_different_core_count,
    compacted_offsets_topic_restores_all_committed_offsets: [("offsets.topic.num.partitions", "1"), ("log.retention.check.interval.ms", "10")],
    offsets_topic_rejects_destructive_client_requests,
    shutdown_completes_a_pending_join,
    offset_commits_succeed_when_disk_space_is_low,
}

const OFFSETS_TOPIC: &str = "__consumer_offsets";

fn members_and_offsets_persist_across_restart_with_different_core_count(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let group_ids = Vec::from_iter((0..20).map(|_| node.create_group_id()));
    for (group, offset) in group_ids.iter().zip(0..) {
        assert_eq!(node.commit_offset(&build_commit_request(group, &topic, 1, offset)), None);
    }
    let request = node.prepare_join_request(&group_ids[0]);
    let join_response = node.client.call(&request).unwrap();
    node.client.call(&build_sync_request(&group_ids[0], &join_response)).unwrap();
    let mut heartbeat_request = build_consumer_join_request(&group_ids[1], "m", &topic.name);
    heartbeat_request.member_epoch = node.client.call(&heartbeat_request).unwrap().member_epoch;
    heartbeat_request.topic_partitions = None;
    assert_eq!(
        node.client
            .call(&DeleteGroupsRequest::default().with_groups_names(vec![group_ids[19].clone()]))
            .unwrap()
            .results[0]
            .error_code,
        0
    );
    node.stop_broker();
    node.restart_broker(3);
    let committed_offsets: Vec<_> =
        group_ids.iter().map(|group| node.fetch_committed_offset(group, &topic, 1)).collect();
    assert_eq!(committed_offsets, Vec::from_iter((0..19).chain([-1])));
    assert_eq!(
        (
            node.send_heartbeat(&group_ids[0], &join_response),
            node.client.call(&heartbeat_request).unwrap().error_code
        ),
        (None, 0)
    );
    assert_eq!(node.client.call(&ListGroupsRequest::default()).unwrap().groups.len(), 19);
}

fn compacted_offsets_topic_restores_all_committed_offsets(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let idle_group = node.create_group_id();
    let active_group = node.create_group_id();
    assert_eq!(
        node.alter_configs(
            TOPIC_RESOURCE,
            OFFSETS_TOPIC,
            &[("internal.segment.bytes", CONFIG_SET, "2000")]
        ),
        None
    );
    node.commit_offset(&build_commit_request(&idle_group, &topic, 0, 7));
    for offset in 0..300 {
        assert_eq!(
            node.commit_offset(&build_commit_request(
                &active_group,
                &topic,
                offset as i32 % 2,
                offset
            )),
            None
        );
    }
    let offsets_topic = TestTopic {
        name: build_topic_name(OFFSETS_TOPIC),
        id: node.fetch_metadata(&build_topic_name(OFFSETS_TOPIC), false).topic_id,
    };
    wait_until!(node.read_all_records(&offsets_topic, 0).len() < 50);
    node.stop_broker();
    node.restart_broker(1);
    assert_eq!(
        [(&idle_group, 0), (&active_group, 0), (&active_group, 1)]
            .map(|(group, index)| node.fetch_committed_offset(group, &topic, index)),
        [7, 298, 299]
    );
}

fn offsets_topic_rejects_destructive_client_requests(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let group = node.create_group_id();
    node.commit_offset(&build_commit_request(&group, &topic, 0, 7));
    let metadata = node.fetch_metadata(&build_topic_name(OFFSETS_TOPIC), false);
    let offsets_topic = TestTopic { name: build_topic_name(OFFSETS_TOPIC), id: metadata.topic_id };
    assert!(metadata.is_internal);
    assert_eq!(
        node.produce_batch(&offsets_topic, 0, &build_batch(&[b"v"])),
        Err(InvalidTopicException)
    );
    assert!(node.delete_records(&offsets_topic, -1, 2).is_err());
    assert!(
        node.delete_topic(&offsets_topic.name).is_some()
            && node.create_partitions(&offsets_topic.name, 99).is_some()
    );
    assert_eq!(
        node.alter_configs(
            TOPIC_RESOURCE,
            OFFSETS_TOPIC,
            &[("cleanup.policy", CONFIG_SET, "delete")]
        ),
        Some(InvalidConfig)
    );
    // The broker-wide `message.max.bytes` and `log.message.timestamp.after.max.ms` do not apply to
    // `__consumer_offsets`, where they would reject offset commits.
    assert_eq!(
        node.alter_configs(
            BROKER_RESOURCE,
            "",
            &[
                ("message.max.bytes", CONFIG_SET, "10"),
                ("log.message.timestamp.after.max.ms", CONFIG_SET, "0")
            ]
        ),
        None
    );
    assert_eq!(node.commit_offset(&build_commit_request(&group, &topic, 0, 8)), None);
    assert_eq!(node.fetch_committed_offset(&group, &topic, 0), 8);
}

fn shutdown_completes_a_pending_join(node: &mut TestNode) {
    let group = node.create_group_id();
    let mut second_client = node.create_client();
    let request = node.prepare_join_request(&group);
    let first_response = node.client.call(&request).unwrap();
    let correlation_id = second_client.send_request(&node.prepare_join_request(&group), 9).unwrap();
    wait_until!(node.send_heartbeat(&group, &first_response) == Some(RebalanceInProgress));
    node.stop_broker();
    assert_eq!(
        decode_error_code(
            second_client
                .receive_response::<JoinGroupRequest>(9, correlation_id)
                .unwrap()
                .error_code
        ),
        Some(NotCoordinator)
    );
}

fn offset_commits_succeed_when_disk_space_is_low(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let group = node.create_group_id();
    node.stop_broker();
    node.replace_settings("log.min.free.bytes", "1000000TB");
    node.restart_broker(2);
    assert_eq!(node.produce_batch(&topic, 0, &build_batch(&[b"v"])), Err(KafkaStorageError));
    assert_eq!(node.commit_offset(&build_commit_request(&group, &topic, 0, 7)), None);
}
