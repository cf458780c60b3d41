//! Tests of Produce batch validation, timestamps and idempotence.

use crate::support::*;

// The byte positions of fields in a record batch.
const MAGIC_POSITION: usize = 16;
const ATTRIBUTES_POSITION: usize = 21;
const LAST_OFFSET_DELTA_POSITION: usize = 23;
const MAX_TIMESTAMP_POSITION: usize = 35;
const RECORD_COUNT_POSITION: usize = 57;
const BODY_POSITION: usize = 61;

fn build_sequenced_batch(
    producer: BatchProducer,
    epoch: i16,
    first_sequence: i32,
    record_count: usize,
) -> Bytes {
    let producer = BatchProducer { epoch, base_sequence: first_sequence, ..producer };
    build_timestamped_batch(
        Codec::None,
        Some(producer),
        &vec![(get_unix_time_ms(), &b"v"[..]); record_count],
    )
}

fn build_invalid_batches() -> Vec<(&'static str, Bytes, ResponseError)> {
    let valid_batch = build_batch(&[b"a", b"b"]);
    let mut corrupt_batch = valid_batch.to_vec();
    corrupt_batch[BODY_POSITION + 5] ^= 1;
    let patch_record_count = |record_count: i32| {
        patch_batch(
            &patch_batch(&valid_batch, RECORD_COUNT_POSITION, &record_count.to_be_bytes()),
            LAST_OFFSET_DELTA_POSITION,
            &(record_count - 1).to_be_bytes(),
        )
    };
    let negative_sequence_producer =
        BatchProducer { id: uringlog_storage::raw::ProducerId(1), epoch: 0, base_sequence: -1 };
    vec![
        ("checksum", corrupt_batch.into(), CorruptMessage),
        ("old magic", patch_batch(&valid_batch, MAGIC_POSITION, &[1]), InvalidRecord),
        ("unknown magic", patch_batch(&valid_batch, MAGIC_POSITION, &[3]), CorruptMessage),
        ("length below header size", patch_batch(&valid_batch, 8, &[0, 0, 0, 5]), CorruptMessage),
        ("empty", Bytes::new(), InvalidRecord),
        ("truncated", valid_batch.slice(..valid_batch.len() - 1), InvalidRecord),
        ("two batches", [&valid_batch[..], &valid_batch[..]].concat().into(), InvalidRecord),
        ("base offset", patch_batch(&valid_batch, 0, &7_i64.to_be_bytes()), InvalidRecord),
        (
            "count and last offset delta differ",
            patch_batch(&valid_batch, RECORD_COUNT_POSITION, &3_i32.to_be_bytes()),
            InvalidRecord,
        ),
        ("too few records", patch_record_count(3), InvalidRecord),
        ("too many records", patch_record_count(1), InvalidRecord),
        ("no records", replace_batch_body(&patch_record_count(0), &[]), InvalidRecord),
        ("record's length", patch_batch(&valid_batch, BODY_POSITION, &[4]), InvalidRecord),
        ("control", patch_batch(&valid_batch, ATTRIBUTES_POSITION, &[0, 0x20]), InvalidRecord),
        (
            "append time",
            patch_batch(
                &build_timestamped_batch(Codec::None, None, &[(-1, b"v")]),
                ATTRIBUTES_POSITION,
                &[0, 0x08],
            ),
            InvalidTimestamp,
        ),
        (
            "negative sequence",
            build_timestamped_batch(Codec::None, Some(negative_sequence_producer), &[(1, b"v")]),
            InvalidRecord,
        ),
        ("too large", build_batch(&[&[0; 1_048_588]]), MessageTooLarge),
        (
            "future timestamp",
            build_timestamped_batch(
                Codec::Lz4,
                None,
                &[(get_unix_time_ms() + 2 * 3_600_000, b"v")],
            ),
            InvalidTimestamp,
        ),
    ]
}

on_both_backends! {
    every_version_and_acks_level_stores_in_order,
    each_codec_preserves_keys_headers_and_nulls,
    invalid_batch_is_rejected_and_not_stored,
    partition_error_does_not_affect_other_partitions,
    invalid_acks_unknown_topic_or_unsupported_codec_is_rejected,
    failure_under_acks_0_closes_the_connection,
    invalid_max_timestamp_or_timestamp_type_is_corrected,
    log_append_time_replaces_the_producers_timestamps,
    topic_configs_set_at_creation_apply_to_produce,
    resent_batch_keeps_its_offset,
    sequence_gap_or_stale_epoch_is_rejected,
    unknown_producer_may_start_at_any_sequence_and_sequences_wrap,
    every_version_allocates_a_new_producer_id,
}

fn every_version_and_acks_level_stores_in_order(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let mut expected_values = Vec::new();
    for version in 3..=13 {
        for acks in [0, 1, -1] {
            let value = format!("{version}/{acks}").into_bytes();
            let request = build_produce_request(
                &topic,
                acks,
                &[(0, &build_batch(&[&value])), (1, &build_batch(&[&value]))],
            );
            let correlation_id = node.client.send_request(&request, version).unwrap();
            if acks != 0 {
                let response = node
                    .client
                    .receive_response::<ProduceRequest>(version, correlation_id)
                    .unwrap();
                for partition in &response.responses[0].partition_responses {
                    assert_eq!(
                        (partition.error_code, partition.base_offset),
                        (0, expected_values.len() as i64)
                    );
                    assert_eq!(partition.log_start_offset, if version >= 5 { 0 } else { -1 });
                    assert_eq!(partition.log_append_time_ms, -1);
                }
            }
            expected_values.push(Some(value));
        }
    }
    for partition in 0..2 {
        let fetched_values: Vec<_> = node
            .read_all_records(&topic, partition)
            .into_iter()
            .map(|record| record.value)
            .collect();
        assert_eq!(fetched_values, expected_values);
    }
}

fn each_codec_preserves_keys_headers_and_nulls(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let headers: [(&[u8], _); 3] = [(b"h", Some(&b"1"[..])), (b"h", None), (b"", Some(b""))];
    for codec in Codec::ALL {
        let mut builder = BatchBuilder::default();
        builder.push(5, Some(b"key"), None, &headers);
        builder.push(3, None, Some(b""), &[]);
        node.produce_batch(&topic, 0, &builder.finish(codec, None).into()).unwrap();
    }
    let fetched_records = node.read_all_records(&topic, 0);
    assert_eq!(fetched_records.len(), 10);
    for (record_pair, codec) in fetched_records.chunks(2).zip(Codec::ALL) {
        assert_eq!(record_pair[0].batch.codec(), Some(codec));
        assert_eq!(
            (record_pair[0].timestamp_ms, record_pair[0].key.as_deref(), &record_pair[0].value),
            (5, Some(&b"key"[..]), &None)
        );
        assert_eq!(
            record_pair[0].headers,
            headers.map(|(key, value)| (key.to_vec(), value.map(Vec::from)))
        );
        assert_eq!(
            (record_pair[1].timestamp_ms, &record_pair[1].key, record_pair[1].value.as_deref()),
            (3, &None, Some(&b""[..]))
        );
    }
}

fn invalid_batch_is_rejected_and_not_stored(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let (actual, expected): (Vec<_>, Vec<_>) = build_invalid_batches()
        .into_iter()
        .map(|(case, batch, code)| {
            ((case, node.produce_batch(&topic, 0, &batch)), (case, Err(code)))
        })
        .filter(|(actual, expected)| actual != expected)
        .unzip();
    assert_eq!(actual, expected);
    assert_eq!(node.produce_batch(&topic, 0, &build_batch(&[b"valid"])), Ok(0));
}

fn partition_error_does_not_affect_other_partitions(node: &mut TestNode) {
    let topic = node.create_topic(3, &[]);
    let valid_batch = build_batch(&[b"v"]);
    let batches = [
        (0, &valid_batch),
        (1, &patch_batch(&valid_batch, MAGIC_POSITION, &[1])),
        (9, &valid_batch),
        (2, &valid_batch),
    ];
    let response = node.client.call(&build_produce_request(&topic, 1, &batches)).unwrap();
    let mut partition_errors: Vec<_> = response.responses[0]
        .partition_responses
        .iter()
        .map(|partition_response| {
            (partition_response.index, decode_error_code(partition_response.error_code))
        })
        .collect();
    partition_errors.sort_by_key(|(index, _)| *index);
    assert_eq!(
        partition_errors,
        [(0, None), (1, Some(InvalidRecord)), (2, None), (9, Some(UnknownTopicOrPartition))]
    );
}

fn invalid_acks_unknown_topic_or_unsupported_codec_is_rejected(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let valid_batch = build_batch(&[b"v"]);
    let unknown_topic = TestTopic { name: generate_topic_name(), id: Uuid::new_v4() };
    let zstd_batch = build_timestamped_batch(Codec::Zstd, None, &[(1, b"v")]);
    for (request, version, expected) in [
        (build_produce_request(&topic, 2, &[(0, &valid_batch)]), 9, InvalidRequiredAcks),
        (
            build_produce_request(&unknown_topic, 1, &[(0, &valid_batch)]),
            12,
            UnknownTopicOrPartition,
        ),
        (build_produce_request(&unknown_topic, 1, &[(0, &valid_batch)]), 13, UnknownTopicId),
        (build_produce_request(&topic, 1, &[(0, &zstd_batch)]), 6, UnsupportedCompressionType),
    ] {
        let response =
            take_first_partition(node.client.call_with_version(&request, version).unwrap());
        assert_eq!(decode_error_code(response.error_code), Some(expected));
    }
}

fn failure_under_acks_0_closes_the_connection(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    node.client
        .send_request(&build_produce_request(&topic, 0, &[(5, &build_batch(&[b"v"]))]), 9)
        .unwrap();
    let client_error = node.client.receive_response::<ProduceRequest>(9, 0).unwrap_err();
    assert!(client_error.to_string().contains("closed the connection"), "{client_error}");
}

fn invalid_max_timestamp_or_timestamp_type_is_corrected(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    for codec in [Codec::None, Codec::Gzip] {
        let valid_batch =
            build_timestamped_batch(codec, None, &[(10, b"a"), (30, b"b"), (20, b"c")]);
        node.produce_batch(
            &topic,
            0,
            &patch_batch(&valid_batch, MAX_TIMESTAMP_POSITION, &(-1_i64).to_be_bytes()),
        )
        .unwrap();
        node.produce_batch(
            &topic,
            0,
            &patch_batch(&valid_batch, ATTRIBUTES_POSITION, &[0, codec as u8 | 0x08]),
        )
        .unwrap();
    }
    for record in node.read_all_records(&topic, 0) {
        assert_eq!((record.batch.max_timestamp_ms, record.batch.append_time_ms()), (30, None));
    }
}

fn log_append_time_replaces_the_producers_timestamps(node: &mut TestNode) {
    let topic = node.create_topic(1, &[("message.timestamp.type", "LogAppendTime")]);
    let start_time_ms = get_unix_time_ms();
    let response = node.send_produce_request(
        &topic,
        0,
        &build_timestamped_batch(Codec::Snappy, None, &[(1, b"a"), (i64::MAX / 2, b"b")]),
    );
    assert!((start_time_ms..=get_unix_time_ms()).contains(&response.log_append_time_ms));
    let timestamps: Vec<_> =
        node.read_all_records(&topic, 0).iter().map(|record| record.timestamp_ms).collect();
    assert_eq!(timestamps, [response.log_append_time_ms; 2]);
}

fn topic_configs_set_at_creation_apply_to_produce(node: &mut TestNode) {
    let small_limit_topic = node.create_topic(1, &[("max.message.bytes", "100")]);
    assert_eq!(
        node.produce_batch(&small_limit_topic, 0, &build_batch(&[&[0; 100]])),
        Err(MessageTooLarge)
    );
    let compacted_topic = node.create_topic(1, &[("cleanup.policy", "compact")]);
    assert_eq!(
        node.produce_batch(&compacted_topic, 0, &build_batch(&[b"no key"])),
        Err(InvalidRecord)
    );
    let mut mixed_key_batch = BatchBuilder::default();
    [None, Some(&b"k"[..]), None]
        .into_iter()
        .for_each(|key| mixed_key_batch.push(get_unix_time_ms(), key, None, &[]));
    let request = build_produce_request(
        &compacted_topic,
        1,
        &[(0, &mixed_key_batch.finish(Codec::None, None).into())],
    );
    for version in [8, 13] {
        let record_errors =
            take_first_partition(node.client.call_with_version(&request, version).unwrap())
                .record_errors;
        assert_eq!(Vec::from_iter(record_errors.iter().map(|record| record.batch_index)), [0, 2]);
    }
    let timestamp_limit_topic =
        node.create_topic(1, &[("message.timestamp.before.max.ms", "1000")]);
    assert_eq!(
        node.produce_batch(
            &timestamp_limit_topic,
            0,
            &build_timestamped_batch(Codec::None, None, &[(1, b"v")])
        ),
        Err(InvalidTimestamp)
    );
    assert_eq!(
        node.produce_batch(
            &timestamp_limit_topic,
            0,
            &build_timestamped_batch(Codec::None, None, &[(-1, b"v")])
        ),
        Ok(0)
    );
    let small_segment_topic =
        node.create_topic(1, &[("segment.bytes", "1048576"), ("max.message.bytes", "5000000")]);
    assert_eq!(
        node.produce_batch(&small_segment_topic, 0, &build_batch(&[&vec![0; 2 << 20]])),
        Err(RecordListTooLarge)
    );
    let min_isr_topic = node.create_topic(1, &[("min.insync.replicas", "2")]);
    assert_eq!(node.produce_batch(&min_isr_topic, 0, &build_batch(&[b"v"])), Ok(0));
    let decompression_limit_topic =
        node.create_topic(1, &[("max.decompressed.message.bytes", "1000")]);
    let oversized_batch = build_timestamped_batch(Codec::Zstd, None, &[(1, &[0; 2000])]);
    assert_eq!(
        node.produce_batch(&decompression_limit_topic, 0, &oversized_batch),
        Err(InvalidRecord)
    );
    let zstd_topic = node.create_topic(1, &[("compression.type", "zstd")]);
    node.produce_batch(&zstd_topic, 0, &build_timestamped_batch(Codec::Gzip, None, &[(1, b"v")]))
        .unwrap();
    let record = node.read_all_records(&zstd_topic, 0).remove(0);
    assert_eq!(
        (record.batch.codec(), record.timestamp_ms, record.value),
        (Some(Codec::Zstd), 1, Some(b"v".into()))
    );
}

fn resent_batch_keeps_its_offset(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let producer = node.init_producer();
    for index in 0..6 {
        assert_eq!(
            node.produce_batch(&topic, 0, &build_sequenced_batch(producer, 0, index * 2, 2)),
            Ok(i64::from(index) * 2)
        );
    }
    for index in 1..6 {
        assert_eq!(
            node.produce_batch(&topic, 0, &build_sequenced_batch(producer, 0, index * 2, 2)),
            Ok(i64::from(index) * 2)
        );
    }
    assert_eq!(
        node.produce_batch(&topic, 0, &build_sequenced_batch(producer, 0, 0, 2)),
        Err(OutOfOrderSequenceNumber)
    );
    assert_eq!(node.read_all_records(&topic, 0).len(), 12);
}

fn sequence_gap_or_stale_epoch_is_rejected(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let producer = node.init_producer();
    assert_eq!(node.produce_batch(&topic, 0, &build_sequenced_batch(producer, 0, 0, 1)), Ok(0));
    assert_eq!(
        node.produce_batch(&topic, 0, &build_sequenced_batch(producer, 0, 2, 1)),
        Err(OutOfOrderSequenceNumber)
    );
    assert_eq!(
        node.produce_batch(&topic, 0, &build_sequenced_batch(producer, 1, 1, 1)),
        Err(OutOfOrderSequenceNumber)
    );
    assert_eq!(node.produce_batch(&topic, 0, &build_sequenced_batch(producer, 1, 0, 1)), Ok(1));
    assert_eq!(
        node.produce_batch(&topic, 0, &build_sequenced_batch(producer, 0, 1, 1)),
        Err(InvalidProducerEpoch)
    );
}

fn unknown_producer_may_start_at_any_sequence_and_sequences_wrap(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let producer = node.init_producer();
    assert_eq!(
        node.produce_batch(&topic, 0, &build_sequenced_batch(producer, 0, i32::MAX - 1, 3)),
        Ok(0)
    );
    assert_eq!(node.produce_batch(&topic, 0, &build_sequenced_batch(producer, 0, 1, 1)), Ok(3));
}

fn every_version_allocates_a_new_producer_id(node: &mut TestNode) {
    node.init_producer();
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let mut producer_ids: Vec<_> = (0..=5)
        .map(|version| node.client.call_with_version(&request, version).unwrap())
        .map(|response| {
            assert_eq!((response.error_code, response.producer_epoch), (0, 0));
            response.producer_id.0
        })
        .collect();
    producer_ids.dedup();
    assert_eq!(producer_ids.len(), 6);
}
