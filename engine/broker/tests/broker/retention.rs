//! Retention, compaction, low disk space and a corrupt partition, as observed by clients.

use std::io::Write;

use crate::support::*;

on_both_backends! {
    retention_deletes_expired_records_and_log_start_offset_persists: [("log.retention.check.interval.ms", "10")],
    large_compressed_batches_are_searched_and_compacted: [("log.retention.check.interval.ms", "10")],
    in_flight_response_completes_after_segment_deletion,
    low_disk_space_rejects_produce_but_allows_reads_and_deletions,
    corrupt_partition_is_offline_and_others_remain_available,
}

fn retention_deletes_expired_records_and_log_start_offset_persists(node: &mut TestNode) {
    let topic = node.create_topic(1, &[("internal.segment.bytes", "100")]);
    let hour_ms = 3_600_000;
    for age_ms in [170 * hour_ms, 169 * hour_ms, 167 * hour_ms, 0] {
        node.produce_batch(
            &topic,
            0,
            &build_timestamped_batch(Codec::None, None, &[(get_unix_time_ms() - age_ms, b"v")]),
        )
        .unwrap();
    }
    wait_until!(node.list_offset(&topic, 0, -2).offset == 2);
    node.stop_broker();
    node.restart_broker(1);
    assert_eq!([-2, -1].map(|timestamp| node.list_offset(&topic, 0, timestamp).offset), [2, 4]);
}

/// Each batch decompresses to more than a reactor processes on its own thread.
fn large_compressed_batches_are_searched_and_compacted(node: &mut TestNode) {
    let topic = node.create_topic(1, &[("internal.segment.bytes", "100000")]);
    let start_time_ms = get_unix_time_ms();
    let value = vec![0; 400_000];
    for (index, codec) in (0..).zip([Codec::Gzip, Codec::Lz4, Codec::Zstd]) {
        let mut builder = BatchBuilder::default();
        builder.push(start_time_ms + 2 * index, Some(b"repeated"), Some(&value), &[]);
        builder.push(start_time_ms + 2 * index + 1, Some(&[index as u8]), Some(&value), &[]);
        node.produce_batch(&topic, 0, &builder.finish(codec, None).into()).unwrap();
    }
    for offset in 0..6 {
        assert_eq!(node.list_offset(&topic, 0, start_time_ms + offset).offset, offset);
    }
    let changes =
        [("cleanup.policy", CONFIG_SET, "compact"), ("max.compaction.lag.ms", CONFIG_SET, "1")];
    assert_eq!(node.alter_configs(TOPIC_RESOURCE, &topic.name, &changes), None);
    wait_until!(node.read_all_records(&topic, 0).len() < 6);
    let records = node.read_all_records(&topic, 0);
    assert_eq!(Vec::from_iter(records.iter().map(|record| record.offset)), [1, 3, 4, 5]);
    assert!(records.iter().all(|record| record.value.as_ref() == Some(&value)));
}

fn in_flight_response_completes_after_segment_deletion(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let large_batch = build_batch(&[&[7; 900_000]]);
    for _ in 0..30 {
        node.produce_batch(&topic, 0, &large_batch).unwrap();
    }
    let mut request = build_fetch_request(&topic, &[(0, 0)]);
    request.topics[0].partitions[0].partition_max_bytes = i32::MAX;
    let mut stream = node.open_tcp_stream();
    stream.write_all(&uringlog_wire::encode_request(&request, 12, 1, "t").unwrap()).unwrap();
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    stream.peek(&mut [0]).unwrap();
    assert_eq!(node.delete_records(&topic, -1, 2), Ok(30));
    let first_segment_path = node.directory().join(format!("{}-0/{:020}.log", topic.name.0, 0));
    wait_until!(!first_segment_path.exists());
    let response = Bytes::from(read_until_closed(stream)).slice(4..);
    assert_eq!(
        decode_records(
            &collect_partitions(uringlog_wire::decode_response(response, 12).unwrap().1)[0]
        )
        .len(),
        30
    );
}

fn low_disk_space_rejects_produce_but_allows_reads_and_deletions(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let small_batch = build_batch(&[b"v"]);
    node.produce_batch(&topic, 0, &small_batch).unwrap();
    node.stop_broker();
    node.replace_settings("log.min.free.bytes", "1000PB");
    node.restart_broker(2);
    wait_until!(node.produce_batch(&topic, 0, &small_batch) == Err(KafkaStorageError));
    assert!(KafkaStorageError.is_retriable() && !node.read_all_records(&topic, 0).is_empty());
    assert_eq!(node.delete_records(&topic, 1, 2), Ok(1));
    let delete_request = DeleteTopicsRequest::default().with_topic_names(vec![topic.name]);
    assert_eq!(
        node.client.call_with_version(&delete_request, 5).unwrap().responses[0].error_code,
        0
    );
}

fn corrupt_partition_is_offline_and_others_remain_available(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let small_batch = build_batch(&[b"v"]);
    node.produce_batch(&topic, 0, &small_batch).unwrap();
    node.stop_broker();
    std::fs::write(node.directory().join(format!("{}-0/{:020}.log", topic.name.0, 0)), b"")
        .unwrap();
    node.restart_broker(2);
    assert_eq!(
        [0, 1].map(|index| node.produce_batch(&topic, index, &small_batch)),
        [Err(KafkaStorageError), Ok(0)]
    );
    assert_eq!(
        decode_error_code(
            node.fetch_partitions(&build_fetch_request(&topic, &[(0, 0)]))[0].error_code
        ),
        Some(KafkaStorageError)
    );
}
