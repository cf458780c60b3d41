//! ACL matching, precedence and persistence.

use std::os::unix::fs::PermissionsExt;

use uringlog_cluster::access::Operation::*;

use super::*;

fn can_write(client: &mut Client, topic: &TestTopic) -> bool {
    let response = take_first_partition(
        client.call(&build_produce_request(topic, 1, &[(0, &build_batch(&[b"v"]))])).unwrap(),
    );
    assert!(matches!(
        decode_error_code(response.error_code),
        None | Some(TopicAuthorizationFailed)
    ));
    response.error_code == 0
}

#[test]
fn deny_precedence_and_name_and_host_matching_follow_kafka() {
    let mut node = start_secure_node(&[]);
    let topic = node.create_topic(1, &[]);
    let mut alice_client = node.create_user_and_connect("alice");
    let build_write_acl =
        |resource_name: &str| build_allow_acl("alice", Write, ResourceType::Topic, resource_name);
    let build_literal_acl = || build_write_acl(&topic.name);
    let build_prefixed_acl = || build_write_acl(&topic.name[..5]).with_resource_pattern_type(4);
    let test_cases = [
        (vec![], false),
        (vec![build_literal_acl()], true),
        (vec![build_write_acl("*")], true),
        (vec![build_write_acl(&topic.name[..5])], false),
        (vec![build_prefixed_acl()], true),
        (vec![build_write_acl("other").with_resource_pattern_type(4)], false),
        (vec![build_literal_acl().with_operation(All as i8)], true),
        (vec![build_literal_acl().with_operation(Read as i8)], false),
        (vec![build_literal_acl().with_resource_type(ResourceType::Group as i8)], false),
        (vec![build_literal_acl().with_principal("User:*".into())], true),
        (vec![build_literal_acl().with_host("127.0.0.1".into())], true),
        (vec![build_literal_acl().with_host("127.0.0.0/8".into())], true),
        (vec![build_literal_acl().with_host("127.0.0.2".into())], false),
        (vec![build_literal_acl(), build_prefixed_acl().with_permission_type(2)], false),
        (
            vec![
                build_literal_acl(),
                build_write_acl("*").with_permission_type(2).with_principal("User:*".into()),
            ],
            false,
        ),
        (
            vec![
                build_literal_acl(),
                build_literal_acl().with_permission_type(2).with_operation(Describe as i8),
            ],
            true,
        ),
    ];
    for (case_index, (acls, expected)) in test_cases.into_iter().enumerate() {
        node.set_acls(acls);
        assert_eq!(can_write(&mut alice_client, &topic), expected, "case {case_index}");
    }
    let mut can_init_producer_id = |acls| {
        node.set_acls(acls);
        alice_client
            .call(&InitProducerIdRequest::default().with_transactional_id(None))
            .unwrap()
            .error_code
            == 0
    };
    assert!(
        can_init_producer_id(vec![build_prefixed_acl()])
            && !can_init_producer_id(vec![
                build_literal_acl(),
                build_prefixed_acl().with_permission_type(2)
            ])
    );
}

#[test]
fn allow_everyone_setting_applies_only_to_resources_without_acls() {
    let mut node = start_secure_node(&[("allow.everyone.if.no.acl.found", "true")]);
    let unrestricted_topic = node.create_topic(1, &[]);
    let restricted_topic = node.create_topic(1, &[]);
    let mut alice_client = node.create_user_and_connect("alice");
    node.set_acls(vec![build_allow_acl("bob", Read, ResourceType::Topic, &restricted_topic.name)]);
    assert!(
        can_write(&mut alice_client, &unrestricted_topic)
            && !can_write(&mut alice_client, &restricted_topic)
    );
}

#[test]
fn create_acls_rejects_invalid_acls_and_requires_an_authorizer() {
    let valid_acl = build_allow_acl("alice", Read, ResourceType::Topic, "t");
    let acl_creations = vec![
        valid_acl.clone().with_host("example.org".into()),
        valid_acl.clone().with_principal("alice".into()),
        valid_acl.clone().with_operation(1),
        valid_acl,
    ];
    let create_acls = |mut node: TestNode| {
        let creation_results = node
            .client
            .call(&CreateAclsRequest::default().with_creations(acl_creations.clone()))
            .unwrap()
            .results;
        Vec::from_iter(creation_results.iter().map(|result| decode_error_code(result.error_code)))
    };
    assert_eq!(
        create_acls(start_secure_node(&[])),
        [Some(InvalidRequest), Some(InvalidRequest), Some(InvalidRequest), None]
    );
    assert_eq!(create_acls(TestNode::start(&[])), [Some(SecurityDisabled); 4]);
}

#[test]
fn offset_commit_and_fetch_access_only_authorized_topics() {
    let mut node = start_secure_node(&[]);
    let authorized_topic = node.create_topic(1, &[]);
    let unauthorized_topic = node.create_topic(1, &[]);
    let group = node.create_group_id();
    let mut alice_client = node.create_user_and_connect("alice");
    node.set_acls(vec![
        build_allow_acl("alice", Read, ResourceType::Group, &group),
        build_allow_acl("alice", Read, ResourceType::Topic, &authorized_topic.name),
    ]);
    node.commit_offset(&build_commit_request(&group, &unauthorized_topic, 0, 1));
    let mut request = build_commit_request(&group, &unauthorized_topic, 0, 7);
    request.topics.extend(build_commit_request(&group, &authorized_topic, 0, 7).topics);
    alice_client.call(&request).unwrap();
    assert_eq!(
        [&authorized_topic, &unauthorized_topic]
            .map(|topic| node.fetch_committed_offset(&group, topic, 0)),
        [7, 1]
    );
    let visible_topics = alice_client
        .call_with_version(&OffsetFetchRequest::default().with_group_id(group).with_topics(None), 7)
        .unwrap()
        .topics;
    assert_eq!(
        Vec::from_iter(visible_topics.into_iter().map(|topic| topic.name)),
        [authorized_topic.name]
    );
}

#[test]
fn regex_subscription_matches_only_authorized_topics() {
    let mut node = start_secure_node(&[]);
    let first_topic = node.create_topic(1, &[]);
    let second_topic = node.create_topic(1, &[]);
    let group = node.create_group_id();
    let mut alice_client = node.create_user_and_connect("alice");
    let mut acls = vec![build_allow_acl("alice", Read, ResourceType::Group, &group)];
    let request = ConsumerGroupHeartbeatRequest::default()
        .with_group_id(group)
        .with_member_id("m".into())
        .with_rebalance_timeout_ms(1000);
    let request = request
        .with_topic_partitions(Some(Vec::new()))
        .with_subscribed_topic_regex(Some("t.*".into()));
    for (topic, expected_count) in [(first_topic, 1), (second_topic, 2)] {
        acls.push(build_allow_acl("alice", Read, ResourceType::Topic, &topic.name));
        node.set_acls(acls.clone());
        let assignments = alice_client.call(&request).unwrap().assignment.unwrap().topic_partitions;
        assert!(
            assignments.len() == expected_count
                && assignments.iter().any(|assignment| assignment.topic_id == topic.id)
        );
    }
}

#[test]
fn users_and_acls_persist_in_an_owner_only_file() {
    let mut node = start_secure_node(&[]);
    let authorized_topic = node.create_topic(1, &[]);
    let unauthorized_topic = node.create_topic(1, &[]);
    node.create_user_and_connect("alice");
    node.set_acls(vec![build_allow_acl(
        "alice",
        Write,
        ResourceType::Topic,
        &authorized_topic.name,
    )]);
    node.stop_broker();
    assert_eq!(
        node.directory().join("access").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    node.restart_broker(1);
    let mut alice_client =
        node.connect_secure_client(&build_sasl_properties("PLAIN", "alice", PASSWORD)).unwrap();
    assert!(
        can_write(&mut alice_client, &authorized_topic)
            && !can_write(&mut alice_client, &unauthorized_topic)
    );
}
