//! Tests of the ListOffsets and OffsetForLeaderEpoch APIs.

use uringlog_wire::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};

use crate::support::*;

on_both_backends! {
    time_lookup_finds_the_record_inside_a_compressed_batch,
    empty_partition_has_start_and_end_offsets_but_no_timestamps,
    unsupported_or_duplicate_offset_query_is_rejected,
    current_epoch_ends_at_the_log_end_offset,
}

fn time_lookup_finds_the_record_inside_a_compressed_batch(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let base_timestamp_ms = get_unix_time_ms();
    for (codec, timestamp_deltas) in [
        (Codec::Gzip, [10, 30, 20]),
        (Codec::None, [5, 6, 7]),
        (Codec::Zstd, [40, 90, 90]),
        (Codec::Lz4, [50, 60, 70]),
    ] {
        node.produce_batch(
            &topic,
            0,
            &build_timestamped_batch(
                codec,
                None,
                &timestamp_deltas.map(|delta_ms| (base_timestamp_ms + delta_ms, &b"v"[..])),
            ),
        )
        .unwrap();
    }
    for version in 1..=11 {
        for (delta_ms, expected) in [
            (0, (0, 10)),
            (11, (1, 30)),
            (31, (6, 40)),
            (50, (7, 90)),
            (91, (-1, -1 - base_timestamp_ms)),
        ] {
            let response = node
                .client
                .call_with_version(
                    &build_list_offsets_request(&topic, 0, base_timestamp_ms + delta_ms),
                    version,
                )
                .unwrap();
            let partition = &response.topics[0].partitions[0];
            assert_eq!(
                (partition.error_code, (partition.offset, partition.timestamp - base_timestamp_ms)),
                (0, expected)
            );
        }
    }
    let sentinel_responses =
        [-1, -2, -3, -4, -5, -6].map(|timestamp| node.list_offset(&topic, 0, timestamp));
    assert!(sentinel_responses.iter().all(|partition| partition.error_code == 0));
    assert_eq!(
        sentinel_responses.each_ref().map(|partition| partition.offset),
        [12, 0, 7, 0, -1, -1]
    );
    assert_eq!(
        sentinel_responses.each_ref().map(|partition| partition.timestamp),
        [-1, -1, base_timestamp_ms + 90, -1, -1, -1]
    );
    assert_eq!(
        sentinel_responses.each_ref().map(|partition| partition.leader_epoch),
        [0, 0, 0, 0, -1, -1]
    );
}

fn empty_partition_has_start_and_end_offsets_but_no_timestamps(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    assert_eq!(
        [-1, -2, -3, 0].map(|timestamp| node.list_offset(&topic, 0, timestamp).offset),
        [0, 0, -1, -1]
    );
}

fn unsupported_or_duplicate_offset_query_is_rejected(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let mut duplicate_request = build_list_offsets_request(&topic, 0, -1);
    let duplicate_partition = duplicate_request.topics[0].partitions[0].clone();
    duplicate_request.topics[0].partitions.push(duplicate_partition);
    for (request, version, expected) in [
        (build_list_offsets_request(&topic, 0, -3), 6, UnsupportedVersion),
        (build_list_offsets_request(&topic, 0, -77), 11, UnsupportedVersion),
        (build_list_offsets_request(&topic, 1, -1), 11, UnknownTopicOrPartition),
        (duplicate_request, 11, InvalidRequest),
    ] {
        let response = node.client.call_with_version(&request, version).unwrap();
        assert_eq!(decode_error_code(response.topics[0].partitions[0].error_code), Some(expected));
    }
}

fn current_epoch_ends_at_the_log_end_offset(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    node.produce_batch(&topic, 0, &build_batch(&[b"a", b"b"])).unwrap();
    for version in 2..=4 {
        for (epoch, expected) in [(0, (0, 2)), (1, (-1, -1)), (-1, (-1, -1))] {
            let request_partition = OffsetForLeaderPartition::default().with_leader_epoch(epoch);
            let request_topic = OffsetForLeaderTopic::default()
                .with_topic(topic.name.clone())
                .with_partitions(vec![request_partition]);
            let response = node
                .client
                .call_with_version(
                    &OffsetForLeaderEpochRequest::default().with_topics(vec![request_topic]),
                    version,
                )
                .unwrap();
            let epoch_end = &response.topics[0].partitions[0];
            assert_eq!(
                (epoch_end.error_code, (epoch_end.leader_epoch, epoch_end.end_offset)),
                (0, expected)
            );
        }
    }
}
