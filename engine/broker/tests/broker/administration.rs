//! Topic and configuration changes on a running broker, and compaction as observed by clients.

use crate::support::*;

on_both_backends! {
    topic_config_applies_immediately_and_persists_across_restart,
    broker_config_applies_to_topics_without_an_override,
    added_partitions_and_existing_records_persist_across_restart,
    failed_creation_releases_its_name_and_partitions: [("max.partitions", "4")],
    min_isr_is_rejected_as_a_per_node_setting,
    describe_cluster_and_describe_log_dirs_match_broker_state,
    compaction_retains_latest_record_per_key_and_removes_tombstones: [("log.retention.check.interval.ms", "10")],
}

fn topic_config_applies_immediately_and_persists_across_restart(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let large_batch = build_batch(&[&[0; 2000]]);
    assert_eq!(
        node.alter_configs(
            TOPIC_RESOURCE,
            &topic.name,
            &[("max.message.bytes", CONFIG_SET, "1000")]
        ),
        None
    );
    // An IncrementalAlterConfigs request with one invalid entry applies none of its entries.
    assert_eq!(
        node.alter_configs(
            TOPIC_RESOURCE,
            &topic.name,
            &[
                ("max.message.bytes", CONFIG_SET, "9000"),
                ("remote.storage.enable", CONFIG_SET, "true")
            ]
        ),
        Some(InvalidConfig)
    );
    for _ in 0..2 {
        assert_eq!(
            [0, 1].map(|index| node.produce_batch(&topic, index, &large_batch)),
            [Err(MessageTooLarge); 2]
        );
        node.stop_broker();
        node.restart_broker(2);
    }
    assert_eq!(
        node.alter_configs(
            TOPIC_RESOURCE,
            &topic.name,
            &[("max.message.bytes", CONFIG_DELETE, "")]
        ),
        None
    );
    assert_eq!(node.produce_batch(&topic, 1, &large_batch), Ok(0));
}

fn broker_config_applies_to_topics_without_an_override(node: &mut TestNode) {
    let default_topic = node.create_topic(1, &[]);
    let override_topic = node.create_topic(1, &[("max.message.bytes", "9000")]);
    let large_batch = build_batch(&[&[0; 2000]]);
    assert_eq!(
        node.alter_configs(BROKER_RESOURCE, "", &[("message.max.bytes", CONFIG_SET, "1000")]),
        None
    );
    for offset in 0..2 {
        let new_topic = node.create_topic(1, &[]);
        assert_eq!(
            [&default_topic, &new_topic, &override_topic].map(|topic| node.produce_batch(
                topic,
                0,
                &large_batch
            )),
            [Err(MessageTooLarge), Err(MessageTooLarge), Ok(offset)]
        );
        assert_eq!(
            node.describe_config(TOPIC_RESOURCE, &default_topic.name, "max.message.bytes"),
            Ok(("1000".into(), 3))
        );
        node.stop_broker();
        node.restart_broker(2);
    }
    assert_eq!(
        node.alter_configs(BROKER_RESOURCE, "1", &[("message.max.bytes", CONFIG_SET, "5000")]),
        None
    );
    assert_eq!(node.produce_batch(&default_topic, 0, &large_batch), Ok(0));
    assert_eq!(
        node.alter_configs(BROKER_RESOURCE, "1", &[("num.partitions", CONFIG_SET, "2")]),
        Some(InvalidRequest)
    );
    assert_eq!(node.describe_config(BROKER_RESOURCE, "1", "num.partitions"), Ok(("1".into(), 5)));
}

fn added_partitions_and_existing_records_persist_across_restart(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let small_batch = build_batch(&[b"v"]);
    node.produce_batch(&topic, 0, &small_batch).unwrap();
    assert_eq!(
        [3, 3, 2, 1_000_000]
            .map(|partition_count| node.create_partitions(&topic.name, partition_count).is_none()),
        [true, false, false, false]
    );
    assert_eq!(node.produce_batch(&topic, 2, &small_batch), Ok(0));
    node.stop_broker();
    node.restart_broker(1);
    assert_eq!(
        [0, 1, 2, 3].map(|index| node.produce_batch(&topic, index, &small_batch)),
        [Ok(1), Ok(0), Ok(1), Err(UnknownTopicOrPartition)]
    );
}

fn failed_creation_releases_its_name_and_partitions(node: &mut TestNode) {
    let topic_name = build_topic_name("orders");
    let conflicting_directory = node.directory().join("orders-2");
    std::fs::create_dir(&conflicting_directory).unwrap();
    for (partition_count, expected) in [(4, Some(KafkaStorageError)), (2, None)] {
        let result = node.send_create_topic_request(build_creatable_topic(
            &topic_name,
            partition_count,
            &[],
        ));
        assert_eq!(decode_error_code(result.error_code), expected);
    }
    assert_eq!(node.create_partitions(&topic_name, 4), Some(KafkaStorageError));
    assert_eq!(node.fetch_metadata(&topic_name, false).partitions.len(), 2);
    std::fs::remove_dir(&conflicting_directory).unwrap();
    assert_eq!(node.create_partitions(&topic_name, 4), None);
    assert_eq!(node.create_partitions(&topic_name, 5), Some(PolicyViolation));
}

fn min_isr_is_rejected_as_a_per_node_setting(node: &mut TestNode) {
    let operations = [("min.insync.replicas", CONFIG_SET, "1")];
    assert_eq!(node.alter_configs(BROKER_RESOURCE, "1", &operations), Some(InvalidConfig));
    assert_eq!(node.alter_configs(BROKER_RESOURCE, "", &operations), None);
}

fn describe_cluster_and_describe_log_dirs_match_broker_state(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let small_batch = build_batch(&[b"v"]);
    node.produce_batch(&topic, 1, &small_batch).unwrap();
    let cluster_response = node.client.call(&DescribeClusterRequest::default()).unwrap();
    assert_eq!(
        Some(cluster_response.cluster_id),
        node.client.call(&MetadataRequest::default()).unwrap().cluster_id
    );
    assert_eq!(cluster_response.brokers[0].port, i32::from(node.address.port));
    let log_directory = node
        .client
        .call(&DescribeLogDirsRequest::default().with_topics(None))
        .unwrap()
        .results
        .remove(0);
    assert_eq!(std::path::Path::new(&*log_directory.log_dir), node.directory());
    assert!((1..=log_directory.total_bytes).contains(&log_directory.usable_bytes));
    assert!(
        log_directory.topics[0]
            .partitions
            .iter()
            .map(|partition| partition.partition_size)
            .eq([0, small_batch.len() as i64])
    );
}

fn compaction_retains_latest_record_per_key_and_removes_tombstones(node: &mut TestNode) {
    let settings = [
        ("cleanup.policy", "compact"),
        ("internal.segment.bytes", "300"),
        ("min.cleanable.dirty.ratio", "0"),
        ("delete.retention.ms", "0"),
    ];
    let topic = node.create_topic(1, &settings);
    for (batch_index, codec) in Codec::ALL.into_iter().cycle().take(20).enumerate() {
        let mut builder = BatchBuilder::default();
        builder.push(get_unix_time_ms(), Some(b"reuse"), Some(&[batch_index as u8; 100]), &[]);
        builder.push(
            get_unix_time_ms(),
            Some(&[batch_index as u8 % 10]),
            (batch_index != 13).then_some(b"v"),
            &[(b"h", None)],
        );
        node.produce_batch(&topic, 0, &builder.finish(codec, None).into()).unwrap();
    }
    let mut last_batch = BatchBuilder::default();
    last_batch.push(get_unix_time_ms(), Some(b"last"), Some(&[0; 200]), &[]);
    node.produce_batch(&topic, 0, &last_batch.finish(Codec::None, None).into()).unwrap();
    let expected_offsets = [21, 23, 25, 29, 31, 33, 35, 37, 38, 39, 40];
    wait_until!(
        node.read_all_records(&topic, 0).iter().map(|record| record.offset).eq(expected_offsets)
    );
    let records_before_restart = node.read_all_records(&topic, 0);
    assert_eq!(
        (&records_before_restart[0].key, &records_before_restart[0].headers),
        (&Some(vec![0]), &vec![(b"h".into(), None)])
    );
    assert_eq!(
        decode_offsets(&node.fetch_partitions(&build_fetch_request(&topic, &[(0, 26)]))[0])
            .into_iter()
            .find(|offset| *offset >= 26),
        Some(29)
    );
    node.stop_broker();
    node.restart_broker(1);
    assert_eq!(node.read_all_records(&topic, 0), records_before_restart);
}
