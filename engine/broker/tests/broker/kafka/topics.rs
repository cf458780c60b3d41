//! Tests of the ApiVersions, Metadata, CreateTopics and DeleteTopics APIs.

use std::io::{Read, Write};

use uringlog_wire::messages::create_topics_request::CreatableReplicaAssignment;
use uringlog_wire::messages::delete_topics_request::DeleteTopicState;
use uringlog_wire::messages::metadata_request::MetadataRequestTopic;

use crate::support::*;

fn delete_topic(
    node: &mut TestNode,
    version: i16,
    topic_state: DeleteTopicState,
) -> Option<ResponseError> {
    let request = match version {
        ..6 => DeleteTopicsRequest::default().with_topic_names(vec![topic_state.name.unwrap()]),
        _ => DeleteTopicsRequest::default().with_topics(vec![topic_state]),
    };
    decode_error_code(
        node.client.call_with_version(&request.with_timeout_ms(30_000), version).unwrap().responses
            [0]
        .error_code,
    )
}

on_both_backends! {
    unsupported_api_versions_request_gets_v0_response_without_disconnect,
    each_api_advertises_kafkas_full_version_range,
    every_metadata_version_describes_a_topic,
    metadata_auto_creates_topic_only_if_allowed_and_name_is_valid,
    invalid_topic_is_rejected_with_an_error_message,
    created_topic_reports_its_settings_and_their_sources,
    recreated_topic_is_empty_and_has_a_new_id,
}

fn unsupported_api_versions_request_gets_v0_response_without_disconnect(node: &mut TestNode) {
    let mut stream = node.open_tcp_stream();
    for _ in 0..2 {
        stream.write_all(&[0, 0, 0, 12, 0, 18, 0, 99, 0, 0, 0, 7, 0xff, 0xff, 0, 0]).unwrap();
        let mut length_prefix = [0; 4];
        stream.read_exact(&mut length_prefix).unwrap();
        let mut frame = vec![0; u32::from_be_bytes(length_prefix) as usize];
        stream.read_exact(&mut frame).unwrap();
        let (correlation_id, response) =
            uringlog_wire::decode_response::<ApiVersionsResponse>(frame.into(), 0).unwrap();
        assert_eq!(
            (correlation_id, decode_error_code(response.error_code)),
            (7, Some(UnsupportedVersion))
        );
        assert!(
            response
                .api_keys
                .iter()
                .any(|api_version| (api_version.api_key, api_version.max_version) == (18, 5))
        );
    }
}

fn each_api_advertises_kafkas_full_version_range(node: &mut TestNode) {
    let request = ApiVersionsRequest::default()
        .with_client_software_name("t".into())
        .with_client_software_version("1".into());
    for version in 0..=5 {
        let supported_apis = node.client.call_with_version(&request, version).unwrap().api_keys;
        for expected_version_range in [
            (0, 0, 13),
            (1, 4, 18),
            (2, 1, 11),
            (3, 0, 13),
            (10, 0, 6),
            (18, 0, 5),
            (19, 2, 7),
            (20, 1, 6),
            (22, 0, 5),
            (23, 2, 4),
            (8, 2, 10),
            (9, 1, 10),
            (11, 0, 9),
            (12, 0, 4),
            (13, 0, 5),
            (14, 0, 5),
            (15, 0, 6),
            (16, 0, 5),
            (21, 0, 2),
            (32, 1, 4),
            (33, 0, 2),
            (35, 1, 5),
            (37, 0, 3),
            (42, 0, 3),
            (44, 0, 1),
            (47, 0, 0),
            (60, 0, 2),
            (68, 0, 1),
            (69, 0, 1),
        ] {
            assert!(
                supported_apis
                    .iter()
                    .any(|api| (api.api_key, api.min_version, api.max_version)
                        == expected_version_range),
                "{expected_version_range:?}"
            );
        }
    }
    let misrouted_request = request.with_cluster_id(Some("another".into()));
    assert_eq!(
        decode_error_code(node.client.call_with_version(&misrouted_request, 5).unwrap().error_code),
        Some(InvalidRequest)
    );
    assert_eq!(
        decode_error_code(
            node.client
                .call_with_version(&misrouted_request.with_node_id(1), 5)
                .unwrap()
                .error_code
        ),
        Some(RebootstrapRequired)
    );
}

fn every_metadata_version_describes_a_topic(node: &mut TestNode) {
    let topic = node.create_topic(3, &[]);
    let request_topic = MetadataRequestTopic::default().with_name(Some(topic.name.clone()));
    for version in 0..=13 {
        let request = MetadataRequest::default()
            .with_topics(Some(vec![request_topic.clone(), request_topic.clone()]));
        let response = node.client.call_with_version(&request, version).unwrap();
        let broker = &response.brokers[0];
        let [topic_metadata] = &response.topics[..] else {
            panic!("expected exactly one topic, got {:?}", response.topics)
        };
        assert_eq!(format!("{}:{}", broker.host, broker.port), node.address.to_string());
        assert_eq!((topic_metadata.error_code, topic_metadata.partitions.len()), (0, 3));
        assert!(
            topic_metadata
                .partitions
                .iter()
                .all(|partition_metadata| partition_metadata.leader_id == broker.node_id
                    && partition_metadata.isr_nodes == [broker.node_id])
        );
        assert_eq!(topic_metadata.topic_id, if version >= 10 { topic.id } else { Uuid::nil() });
        let all_topics_request =
            MetadataRequest::default().with_topics((version == 0).then(Vec::new));
        assert!(
            node.client
                .call_with_version(&all_topics_request, version)
                .unwrap()
                .topics
                .iter()
                .any(|entry| entry.name.as_ref() == Some(&topic.name))
        );
    }
    let build_request_by_id = |topic_id| {
        MetadataRequest::default().with_topics(Some(vec![
            MetadataRequestTopic::default().with_name(None).with_topic_id(topic_id),
        ]))
    };
    assert_eq!(
        node.client.call(&build_request_by_id(topic.id)).unwrap().topics[0].name,
        Some(topic.name)
    );
    assert_eq!(
        decode_error_code(
            node.client.call(&build_request_by_id(Uuid::new_v4())).unwrap().topics[0].error_code
        ),
        Some(UnknownTopicId)
    );
    let operations_request = MetadataRequest::default()
        .with_topics(Some(vec![request_topic]))
        .with_include_topic_authorized_operations(true);
    let operations_response = node
        .client
        .call_with_version(&operations_request.with_include_cluster_authorized_operations(true), 10)
        .unwrap();
    assert_eq!(
        (
            operations_response.topics[0].topic_authorized_operations,
            operations_response.cluster_authorized_operations
        ),
        (3576, 8096)
    );
}

fn metadata_auto_creates_topic_only_if_allowed_and_name_is_valid(node: &mut TestNode) {
    let new_name = generate_topic_name();
    assert_eq!(
        decode_error_code(node.fetch_metadata(&new_name, false).error_code),
        Some(UnknownTopicOrPartition)
    );
    assert_eq!(
        decode_error_code(node.fetch_metadata(&build_topic_name("../escape"), true).error_code),
        Some(InvalidTopicException)
    );
    assert_eq!(
        decode_error_code(node.fetch_metadata(&build_topic_name("bad name"), false).error_code),
        Some(InvalidTopicException)
    );
    wait_until!(node.fetch_metadata(&new_name, true).partitions.len() == 1);
}

fn invalid_topic_is_rejected_with_an_error_message(node: &mut TestNode) {
    let existing_name = node.create_topic(1, &[]).name;
    let new_name = generate_topic_name();
    node.send_create_topic_request(build_creatable_topic(
        &build_topic_name(&format!("{}.x", new_name.0)),
        1,
        &[],
    ));
    let build_assigned_topic = |index, broker_id: i32| {
        let entry = CreatableReplicaAssignment::default()
            .with_partition_index(index)
            .with_broker_ids(vec![broker_id.into()]);
        build_creatable_topic(&new_name, -1, &[])
            .with_replication_factor(-1)
            .with_assignments(vec![entry])
    };
    for (topic, expected) in [
        (build_creatable_topic(&existing_name, 1, &[]), TopicAlreadyExists),
        (
            build_creatable_topic(&build_topic_name(&format!("{}_x", new_name.0)), 1, &[]),
            InvalidTopicException,
        ),
        (build_creatable_topic(&build_topic_name(".."), 1, &[]), InvalidTopicException),
        (build_creatable_topic(&build_topic_name(&"x".repeat(250)), 1, &[]), InvalidTopicException),
        (build_creatable_topic(&new_name, 0, &[]), InvalidPartitions),
        (build_creatable_topic(&new_name, i32::MAX, &[]), PolicyViolation),
        (
            build_creatable_topic(&new_name, 1, &[]).with_replication_factor(3),
            InvalidReplicationFactor,
        ),
        (build_creatable_topic(&new_name, 1, &[("retention.msec", "1")]), InvalidConfig),
        (build_creatable_topic(&new_name, 1, &[("segment.bytes", "5")]), InvalidConfig),
        (build_assigned_topic(1, 1), InvalidReplicaAssignment),
        (build_assigned_topic(0, 9), InvalidReplicaAssignment),
        (build_assigned_topic(0, 1).with_num_partitions(1), InvalidRequest),
    ] {
        let result = node.send_create_topic_request(topic.clone());
        assert_eq!(decode_error_code(result.error_code), Some(expected), "{topic:?}");
        assert!(result.error_message.is_some_and(|message| !message.is_empty()));
    }
    let validate_only_request = CreateTopicsRequest::default()
        .with_topics(vec![build_assigned_topic(0, 1)])
        .with_validate_only(true);
    assert_eq!(node.client.call(&validate_only_request).unwrap().topics[0].error_code, 0);
    assert_eq!(node.send_create_topic_request(build_assigned_topic(0, 1)).num_partitions, 1);
}

fn created_topic_reports_its_settings_and_their_sources(node: &mut TestNode) {
    let result = node.send_create_topic_request(build_creatable_topic(
        &generate_topic_name(),
        -1,
        &[("retention.ms", "5000")],
    ));
    let configs = result.configs.unwrap();
    let find_config = |name: &str| {
        configs
            .iter()
            .find(|entry| *entry.name == *name)
            .map(|entry| (entry.value.as_deref().unwrap(), entry.config_source))
    };
    assert_eq!(
        (find_config("retention.ms"), find_config("max.message.bytes")),
        (Some(("5000", 1)), Some(("1048588", 5)))
    );
}

fn recreated_topic_is_empty_and_has_a_new_id(node: &mut TestNode) {
    let mut topic = node.create_topic(2, &[]);
    for version in 1..=6 {
        wait_until!({
            node.produce_batch(&topic, 1, &build_batch(&[b"v"])).is_ok_and(|offset| offset == 0)
        });
        let topic_state = match version {
            6 => DeleteTopicState::default().with_name(None).with_topic_id(topic.id),
            _ => DeleteTopicState::default().with_name(Some(topic.name.clone())),
        };
        assert_eq!(delete_topic(node, version, topic_state.clone()), None);
        assert_eq!(
            delete_topic(node, version, topic_state),
            Some(if version == 6 { UnknownTopicId } else { UnknownTopicOrPartition })
        );
        let recreate_request = CreateTopicsRequest::default()
            .with_topics(vec![build_creatable_topic(&topic.name, 2, &[])]);
        assert_eq!(
            node.client
                .call_with_version(&recreate_request.with_timeout_ms(30_000), version + 1)
                .unwrap()
                .topics[0]
                .error_code,
            0
        );
        let old_topic_id = topic.id;
        wait_until!({
            topic.id = node.fetch_metadata(&topic.name, false).topic_id;
            !topic.id.is_nil() && topic.id != old_topic_id
        });
    }
}
