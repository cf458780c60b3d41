//! Tests of the DeleteRecords API.

use crate::support::*;

on_both_backends! {
    delete_records_advances_log_start_offset_monotonically,
    records_of_a_compacted_or_unknown_topic_cannot_be_deleted,
}

fn delete_records_advances_log_start_offset_monotonically(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    for _ in 0..3 {
        node.produce_batch(&topic, 0, &build_batch(&[b"a", b"b", b"c"])).unwrap();
    }
    for (version, offset, expected_start_offset) in [(0, 4, 4), (1, 2, 4), (2, 4, 4)] {
        assert_eq!(node.delete_records(&topic, offset, version), Ok(expected_start_offset));
    }
    for out_of_range_offset in [10, -2] {
        assert_eq!(node.delete_records(&topic, out_of_range_offset, 2), Err(OffsetOutOfRange));
    }
    assert_eq!([-2, 0].map(|timestamp| node.list_offset(&topic, 0, timestamp).offset), [4, 4]);
    assert_eq!(
        decode_error_code(
            node.fetch_partitions(&build_fetch_request(&topic, &[(0, 3)]))[0].error_code
        ),
        Some(OffsetOutOfRange)
    );
    let partition_data = node.fetch_partitions(&build_fetch_request(&topic, &[(0, 4)])).remove(0);
    assert_eq!(
        (partition_data.log_start_offset, decode_offsets(&partition_data)),
        (4, vec![3, 4, 5, 6, 7, 8])
    );

    assert_eq!(node.delete_records(&topic, -1, 2), Ok(9));
    let response = node.send_produce_request(&topic, 0, &build_batch(&[b"d"]));
    assert_eq!((response.base_offset, response.log_start_offset), (9, 9));
}

fn records_of_a_compacted_or_unknown_topic_cannot_be_deleted(node: &mut TestNode) {
    let topic = node.create_topic(1, &[("cleanup.policy", "compact")]);
    assert_eq!(node.delete_records(&topic, 0, 2), Err(PolicyViolation));
    let unknown_topic = TestTopic { name: generate_topic_name(), ..topic };
    assert_eq!(node.delete_records(&unknown_topic, 0, 2), Err(UnknownTopicOrPartition));
}
