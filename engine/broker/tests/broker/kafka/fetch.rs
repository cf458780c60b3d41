//! Tests of Fetch versions, byte limits and long polling.

use crate::support::*;

fn apply_byte_limits(
    mut request: FetchRequest,
    partition_max_bytes: i32,
    response_max_bytes: i32,
) -> FetchRequest {
    request.topics[0]
        .partitions
        .iter_mut()
        .for_each(|partition| partition.partition_max_bytes = partition_max_bytes);
    request.with_max_bytes(response_max_bytes)
}

on_both_backends! {
    every_version_returns_the_batch_containing_the_fetch_offset,
    only_first_batch_of_a_response_may_exceed_byte_limits,
    partition_error_completes_a_pending_fetch,
    append_on_either_core_completes_a_pending_fetch,
    fetch_waits_until_min_bytes_is_met_over_all_partitions,
    fetch_below_min_bytes_completes_after_max_wait,
    pending_fetch_accumulates_many_small_appends,
    duplicate_partition_appears_once_in_the_response,
    newer_leader_epoch_and_unknown_session_are_rejected,
    read_committed_fetch_returns_empty_aborted_transaction_list,
}

fn every_version_returns_the_batch_containing_the_fetch_offset(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    for _ in 0..3 {
        node.produce_batch(&topic, 1, &build_batch(&[b"a", b"b", b"c"])).unwrap();
    }
    for version in 4..=18 {
        let partitions = collect_partitions(
            node.client
                .call_with_version(&build_fetch_request(&topic, &[(1, 4), (0, 0)]), version)
                .unwrap(),
        );
        assert_eq!(decode_offsets(&partitions[0]), [3, 4, 5, 6, 7, 8], "version {version}");
        assert_eq!((partitions[0].high_watermark, partitions[0].last_stable_offset), (9, 9));
        assert_eq!(partitions[0].log_start_offset, if version >= 5 { 0 } else { -1 });
        assert_eq!(
            (
                partitions[1].partition_index,
                partitions[1].high_watermark,
                decode_offsets(&partitions[1])
            ),
            (0, 0, vec![])
        );
    }
}

fn only_first_batch_of_a_response_may_exceed_byte_limits(node: &mut TestNode) {
    let topic = node.create_topic(3, &[]);
    let record_batch = build_batch(&[&[0; 5000]]);
    for partition in [1, 2, 1, 2, 1, 2] {
        node.produce_batch(&topic, partition, &record_batch).unwrap();
    }
    let request = build_fetch_request(&topic, &[(0, 0), (1, 0), (2, 0)]);
    let batch_bytes = record_batch.len() as i32;
    for (partition_bytes, total_bytes, expected) in [
        (1, i32::MAX, [0, 1, 0]),
        (i32::MAX, 1, [0, 1, 0]),
        (2 * batch_bytes + 10, i32::MAX, [0, 2, 2]),
        (2 * batch_bytes, 3 * batch_bytes, [0, 2, 1]),
        (i32::MAX, 3 * batch_bytes + 10, [0, 3, 0]),
    ] {
        let partitions = node.fetch_partitions(&apply_byte_limits(
            request.clone(),
            partition_bytes,
            total_bytes,
        ));
        let record_counts: Vec<_> =
            partitions.iter().map(|partition| decode_offsets(partition).len()).collect();
        assert_eq!(
            record_counts, expected,
            "partition_max_bytes={partition_bytes}, max_bytes={total_bytes}"
        );
    }
}

fn partition_error_completes_a_pending_fetch(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    node.produce_batch(&topic, 1, &build_batch(&[b"v"])).unwrap();
    for (fetch_position, expected) in [((1, 2), OffsetOutOfRange), ((1, -1), OffsetOutOfRange)] {
        let mut partitions =
            node.fetch_partitions(&build_long_poll_request(&topic, &[(0, 0), fetch_position]));
        partitions.sort_by_key(|partition| partition.partition_index);
        assert_eq!(
            [
                decode_error_code(partitions[0].error_code),
                decode_error_code(partitions[1].error_code)
            ],
            [None, Some(expected)]
        );
    }
    assert_eq!(
        decode_error_code(
            node.fetch_partitions(&build_long_poll_request(&topic, &[(7, 0)]))[0].error_code
        ),
        Some(UnknownTopicOrPartition)
    );
    let unknown_topic = TestTopic { name: generate_topic_name(), id: Uuid::new_v4() };
    assert_eq!(
        decode_error_code(
            node.fetch_partitions(&build_long_poll_request(&unknown_topic, &[(0, 0)]))[0]
                .error_code
        ),
        Some(UnknownTopicId)
    );
}

fn append_on_either_core_completes_a_pending_fetch(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let mut consumer = node.create_client();
    for partition in 0..2 {
        let correlation_id =
            consumer.send_request(&build_long_poll_request(&topic, &[(partition, 0)]), 12).unwrap();
        node.produce_batch(&topic, partition, &build_batch(&[b"v"])).unwrap();
        assert_eq!(
            decode_offsets(
                &collect_partitions(
                    consumer.receive_response::<FetchRequest>(12, correlation_id).unwrap()
                )[0]
            ),
            [0]
        );
    }
}

fn fetch_waits_until_min_bytes_is_met_over_all_partitions(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let mut consumer = node.create_client();
    let record_batch = build_batch(&[&[0; 100]]);
    let request = build_long_poll_request(&topic, &[(0, 0), (1, 0)])
        .with_min_bytes(5 * record_batch.len() as i32);
    let correlation_id = consumer.send_request(&request, 12).unwrap();
    for partition in [0, 1, 0, 1, 0] {
        node.produce_batch(&topic, partition, &record_batch).unwrap();
    }
    let partitions =
        collect_partitions(consumer.receive_response::<FetchRequest>(12, correlation_id).unwrap());
    assert_eq!(
        [decode_offsets(&partitions[0]), decode_offsets(&partitions[1])],
        [vec![0, 1, 2], vec![0, 1]]
    );
}

fn fetch_below_min_bytes_completes_after_max_wait(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    node.produce_batch(&topic, 0, &build_batch(&[b"v"])).unwrap();
    let start_time = std::time::Instant::now();
    let partitions = node.fetch_partitions(
        &build_fetch_request(&topic, &[(0, 0)]).with_min_bytes(1 << 20).with_max_wait_ms(50),
    );
    assert!(start_time.elapsed().as_millis() >= 49);
    assert_eq!(decode_offsets(&partitions[0]), [0]);
}

fn newer_leader_epoch_and_unknown_session_are_rejected(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let mut request = build_fetch_request(&topic, &[(0, 0)]);
    request.topics[0].partitions[0].current_leader_epoch = 1;
    assert_eq!(
        decode_error_code(node.fetch_partitions(&request)[0].error_code),
        Some(UnknownLeaderEpoch)
    );
    let response = node.client.call(&request.with_session_id(77).with_session_epoch(3)).unwrap();
    assert_eq!(
        (decode_error_code(response.error_code), response.responses.len()),
        (Some(FetchSessionIdNotFound), 0)
    );
}

fn read_committed_fetch_returns_empty_aborted_transaction_list(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    node.produce_batch(&topic, 0, &build_batch(&[b"v"])).unwrap();
    let partition = node
        .fetch_partitions(&build_fetch_request(&topic, &[(0, 0)]).with_isolation_level(1))
        .remove(0);
    assert_eq!(
        (decode_offsets(&partition), partition.aborted_transactions),
        (vec![0], Some(Vec::new()))
    );
}

fn pending_fetch_accumulates_many_small_appends(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let record_batch = build_batch(&[b"v"]);
    let mut consumer = node.create_client();
    node.produce_batch(&topic, 0, &record_batch).unwrap();
    let request =
        build_long_poll_request(&topic, &[(0, 1)]).with_min_bytes(400 * record_batch.len() as i32);
    let correlation_id = consumer.send_request(&request, 12).unwrap();
    for _ in 0..400 {
        node.produce_batch(&topic, 0, &record_batch).unwrap();
    }
    assert_eq!(
        decode_offsets(
            &collect_partitions(
                consumer.receive_response::<FetchRequest>(12, correlation_id).unwrap()
            )[0]
        )
        .len(),
        400
    );
}

fn duplicate_partition_appears_once_in_the_response(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let request =
        build_long_poll_request(&topic, &[(0, 0), (1, 0)].repeat(20_000)).with_max_wait_ms(10);
    assert_eq!(node.fetch_partitions(&request).len(), 2);
}
