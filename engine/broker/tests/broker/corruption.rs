//! Corrupt segments on a standalone broker, as reported in Fetch responses and metrics.

use std::os::unix::fs::FileExt;

use crate::support::*;

on_both_backends! {
    fetch_stops_at_corrupt_batch_and_later_offsets_remain_readable: [("metrics.listener", "127.0.0.1:0")],
    fetch_of_old_records_waits_for_min_bytes_and_verifies_them,
    scrub_detects_corruption_in_unread_segments: [("metrics.listener", "127.0.0.1:0"), ("log.scrub.interval.ms", "10"), ("log.scrub.rate.bytes", "64MiB")],
}

const RECORD_VALUE: &[u8] = &[7; 100];

/// Creates a topic of five single-record batches, and restarts the node so that fetches treat
/// the batches as uncached and verify their checksums.
fn create_topic_with_old_records(node: &mut TestNode) -> TestTopic {
    let topic = node.create_topic(1, &[]);
    (0..5).for_each(|offset| {
        assert_eq!(node.produce_batch(&topic, 0, &build_batch(&[RECORD_VALUE])), Ok(offset))
    });
    node.stop_broker();
    node.restart_broker(2);
    topic
}

/// Writes 0x55 to byte `byte_index` of the batch at `offset` in partition 0 of `topic`.
fn corrupt_batch(node: &TestNode, topic: &TestTopic, offset: usize, byte_index: usize) {
    let segment_path = node.directory().join(format!("{}-0/{:020}.log", topic.name.0, 0));
    let segment_file = std::fs::File::options().write(true).open(segment_path).unwrap();
    segment_file
        .write_all_at(&[0x55], (offset * build_batch(&[RECORD_VALUE]).len() + byte_index) as u64)
        .unwrap();
}

fn get_metric(node: &TestNode, metric_name: &str) -> f64 {
    let metrics_text =
        crate::metrics::send_http_get(node.broker().metrics_address().unwrap(), "/metrics");
    metrics_text
        .lines()
        .find_map(|line| line.strip_prefix(metric_name)?.trim().parse().ok())
        .unwrap()
}

fn fetch_stops_at_corrupt_batch_and_later_offsets_remain_readable(node: &mut TestNode) {
    // Each `byte_index` is in one field: base offset, length, leader epoch, magic or record value.
    for byte_index in [7, 10, 15, 16, 120] {
        let topic = create_topic_with_old_records(node);
        corrupt_batch(node, &topic, 2, byte_index);
        assert_eq!(
            decode_offsets(&node.fetch_partitions(&build_fetch_request(&topic, &[(0, 0)]))[0]),
            [0, 1]
        );
        for _ in 0..2 {
            let partitions = node.fetch_partitions(&build_long_poll_request(&topic, &[(0, 2)]));
            assert_eq!(
                decode_error_code(partitions[0].error_code),
                Some(CorruptMessage),
                "byte {byte_index}"
            );
        }
        assert_eq!(node.produce_batch(&topic, 0, &build_batch(&[RECORD_VALUE])), Ok(5));
        assert_eq!(
            decode_offsets(&node.fetch_partitions(&build_fetch_request(&topic, &[(0, 3)]))[0]),
            [3, 4, 5]
        );
        assert_eq!(get_metric(node, "uringlog_corrupt_ranges_total"), 1.0);
        assert_eq!(get_metric(node, "uringlog_failed_partitions"), 1.0);
    }
}

fn fetch_of_old_records_waits_for_min_bytes_and_verifies_them(node: &mut TestNode) {
    const RECORD_COUNT: usize = 400;
    let topic = create_topic_with_old_records(node);
    let min_bytes = RECORD_COUNT * build_batch(&[RECORD_VALUE]).len();
    let request = build_long_poll_request(&topic, &[(0, 0)]).with_min_bytes(min_bytes as i32);
    let mut consumer = node.create_client();
    let correlation_id = consumer.send_request(&request, 12).unwrap();
    for _ in 5..RECORD_COUNT {
        node.produce_batch(&topic, 0, &build_batch(&[RECORD_VALUE])).unwrap();
    }
    let partitions =
        collect_partitions(consumer.receive_response::<FetchRequest>(12, correlation_id).unwrap());
    assert_eq!(decode_offsets(&partitions[0]).len(), RECORD_COUNT);

    // The batch at offset 2 is corrupted while a second fetch waits for `min_bytes`.
    let request = request.with_min_bytes(min_bytes as i32 + 1000);
    let correlation_id = consumer.send_request(&request, 12).unwrap();
    node.produce_batch(&topic, 0, &build_batch(&[RECORD_VALUE])).unwrap();
    corrupt_batch(node, &topic, 2, 120);
    node.produce_batch(&topic, 0, &build_batch(&[&[7; 1000]])).unwrap();
    let partitions =
        collect_partitions(consumer.receive_response::<FetchRequest>(12, correlation_id).unwrap());
    assert_eq!(decode_offsets(&partitions[0]), [0, 1]);
}

fn scrub_detects_corruption_in_unread_segments(node: &mut TestNode) {
    let topic = create_topic_with_old_records(node);
    wait_until!(get_metric(node, "uringlog_scrubbed_bytes_total") > 0.0);
    assert_eq!(get_metric(node, "uringlog_corrupt_ranges_total"), 0.0);
    corrupt_batch(node, &topic, 4, 120);
    wait_until!(get_metric(node, "uringlog_corrupt_ranges_total") == 1.0);
}
