//! Group membership under the classic protocol and KIP-848.

use uringlog_wire::messages::consumer_group_heartbeat_request::TopicPartitions;

use crate::support::*;

on_both_backends! {
    new_member_join_is_delayed_until_existing_members_rejoin,
    member_that_misses_the_rebalance_timeout_is_removed,
    static_member_rejoins_without_rebalance_and_fences_old_member_id,
    partition_is_reassigned_only_after_its_owner_revokes_it,
    regex_subscription_includes_new_topics_and_partitions,
}

fn join_group_as_only_member(
    node: &mut TestNode,
    join_group_request: &JoinGroupRequest,
) -> JoinGroupResponse {
    let join_response = node.client.call(join_group_request).unwrap();
    assert_eq!((join_response.error_code, &join_response.leader), (0, &join_response.member_id));
    assert_eq!(
        node.client
            .call(&build_sync_request(&join_group_request.group_id, &join_response))
            .unwrap()
            .error_code,
        0
    );
    join_response
}

fn new_member_join_is_delayed_until_existing_members_rejoin(node: &mut TestNode) {
    let group = node.create_group_id();
    let topic = node.create_topic(1, &[]);
    let mut second_client = node.create_client();
    let join_group_request = node.prepare_join_request(&group);
    let first_response = join_group_as_only_member(node, &join_group_request);
    let correlation_id = second_client.send_request(&node.prepare_join_request(&group), 9).unwrap();
    wait_until!(node.send_heartbeat(&group, &first_response) == Some(RebalanceInProgress));
    let build_member_commit_request = |join_response: &JoinGroupResponse| {
        let request = build_commit_request(&group, &topic, 0, join_response.generation_id.into())
            .with_member_id(join_response.member_id.clone());
        request.with_generation_id_or_member_epoch(join_response.generation_id)
    };
    assert_eq!(node.commit_offset(&build_member_commit_request(&first_response)), None);

    let leader_response = node.client.call(&join_group_request).unwrap();
    let follower_response =
        second_client.receive_response::<JoinGroupRequest>(9, correlation_id).unwrap();
    assert_eq!(
        [leader_response.generation_id, follower_response.generation_id],
        [first_response.generation_id + 1; 2]
    );
    assert_eq!(
        (leader_response.members.len(), follower_response.members.len(), &follower_response.leader),
        (2, 0, &leader_response.member_id)
    );
    assert_eq!(
        (
            node.send_heartbeat(&group, &leader_response),
            node.commit_offset(&build_member_commit_request(&leader_response))
        ),
        (None, Some(RebalanceInProgress))
    );

    let correlation_id =
        second_client.send_request(&build_sync_request(&group, &follower_response), 5).unwrap();
    assert_eq!(
        node.client.call(&build_sync_request(&group, &leader_response)).unwrap().assignment,
        leader_response.member_id.as_bytes()
    );
    assert_eq!(
        second_client.receive_response::<SyncGroupRequest>(5, correlation_id).unwrap().assignment,
        follower_response.member_id.as_bytes()
    );
    assert_eq!(
        (
            node.commit_offset(&build_member_commit_request(&first_response)),
            node.commit_offset(&build_member_commit_request(&follower_response))
        ),
        (Some(IllegalGeneration), None)
    );
    assert_eq!(
        node.fetch_committed_offset(&group, &topic, 0),
        i64::from(follower_response.generation_id)
    );
}

fn member_that_misses_the_rebalance_timeout_is_removed(node: &mut TestNode) {
    let group = node.create_group_id();
    let join_group_request = node.prepare_join_request(&group).with_rebalance_timeout_ms(1000);
    let first_response = join_group_as_only_member(node, &join_group_request);
    let join_group_request = node.prepare_join_request(&group).with_rebalance_timeout_ms(1000);
    assert_eq!(join_group_as_only_member(node, &join_group_request).members.len(), 1);
    assert_eq!(node.send_heartbeat(&group, &first_response), Some(UnknownMemberId));
}

fn static_member_rejoins_without_rebalance_and_fences_old_member_id(node: &mut TestNode) {
    let group = node.create_group_id();
    let join_group_request = build_join_request(&group).with_group_instance_id(Some("one".into()));
    let old_response = join_group_as_only_member(node, &join_group_request);
    let new_response = node.client.call(&join_group_request).unwrap();
    assert_eq!(
        (new_response.generation_id, new_response.skip_assignment),
        (old_response.generation_id, true)
    );
    let sync_response = node
        .client
        .call(&build_sync_request(&group, &new_response).with_assignments(Vec::new()))
        .unwrap();
    assert_eq!(sync_response.assignment, old_response.member_id.as_bytes());
    assert_eq!(
        decode_error_code(
            node.client
                .call(&join_group_request.with_member_id(old_response.member_id))
                .unwrap()
                .error_code
        ),
        Some(FencedInstanceId)
    );
}

/// A group member that uses the KIP-848 protocol.
struct ConsumerGroupMember {
    request: ConsumerGroupHeartbeatRequest,
    assignment: Vec<TopicPartitions>,
}

impl ConsumerGroupMember {
    fn new(request: ConsumerGroupHeartbeatRequest) -> Self {
        Self { request, assignment: Vec::new() }
    }

    /// Sends a heartbeat and returns the number of partitions assigned to this member.
    fn send_heartbeat(&mut self, node: &mut TestNode) -> usize {
        let response = node.client.call(&self.request).unwrap();
        assert_eq!(decode_error_code(response.error_code), None);
        self.request.member_epoch = response.member_epoch;
        if let Some(assignment) = response.assignment {
            let topics = assignment.topic_partitions.into_iter();
            self.assignment = topics
                .map(|topic| {
                    TopicPartitions::default()
                        .with_topic_id(topic.topic_id)
                        .with_partitions(topic.partitions)
                })
                .collect();
        }
        self.assignment.iter().map(|topic| topic.partitions.len()).sum()
    }

    fn acknowledge_assignment(&mut self) -> &mut Self {
        self.request.topic_partitions = Some(self.assignment.clone());
        self
    }
}

fn partition_is_reassigned_only_after_its_owner_revokes_it(node: &mut TestNode) {
    let group = node.create_group_id();
    let topic = node.create_topic(4, &[]);
    let [mut first_member, mut second_member] = ["a", "b"].map(|member_id| {
        ConsumerGroupMember::new(build_consumer_join_request(&group, member_id, &topic.name))
    });
    wait_until!(first_member.send_heartbeat(node) == 4);
    first_member.acknowledge_assignment().send_heartbeat(node);
    assert_eq!(second_member.send_heartbeat(node), 0);
    wait_until!(first_member.send_heartbeat(node) == 2);
    assert_eq!((first_member.send_heartbeat(node), second_member.send_heartbeat(node)), (2, 0));
    first_member.acknowledge_assignment().send_heartbeat(node);
    assert_eq!(second_member.send_heartbeat(node), 2);
    assert!(
        first_member.assignment[0]
            .partitions
            .iter()
            .all(|index| !second_member.assignment[0].partitions.contains(index))
    );
    assert_eq!(
        node.client.call(&first_member.request.with_member_epoch(-1)).unwrap().error_code,
        0
    );
    wait_until!(second_member.acknowledge_assignment().send_heartbeat(node) == 4);
}

fn regex_subscription_includes_new_topics_and_partitions(node: &mut TestNode) {
    let group = node.create_group_id();
    let topic = node.create_topic(1, &[]);
    let join_group_request = build_consumer_join_request(&group, "a", &topic.name)
        .with_subscribed_topic_names(Some(Vec::new()));
    let invalid_request = join_group_request.clone().with_subscribed_topic_regex(Some("[".into()));
    assert_eq!(
        decode_error_code(node.client.call(&invalid_request).unwrap().error_code),
        Some(InvalidRegularExpression)
    );
    let mut member = ConsumerGroupMember::new(
        join_group_request
            .with_subscribed_topic_regex(Some(build_str_bytes(&format!("{}(-a)?", *topic.name)))),
    );
    wait_until!(member.acknowledge_assignment().send_heartbeat(node) == 1);
    for (suffix, partition_count) in [("-ab", 8), ("-a", 2)] {
        assert_eq!(
            node.send_create_topic_request(build_creatable_topic(
                &build_topic_name(&format!("{}{suffix}", *topic.name)),
                partition_count,
                &[]
            ))
            .error_code,
            0
        );
    }
    assert_eq!(node.create_partitions(&topic.name, 2), None);
    wait_until!(member.acknowledge_assignment().send_heartbeat(node) == 4);
}
