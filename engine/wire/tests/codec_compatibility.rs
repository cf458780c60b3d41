//! Compares the custom Produce and Fetch codecs with `kafka-protocol`, byte for byte, at every version.

use std::io::Read;

use bytes::Bytes;
use uringlog_io::*;
use uringlog_wire::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use uringlog_wire::messages::metadata_request::MetadataRequestTopic;
use uringlog_wire::messages::produce_request::{PartitionProduceData, TopicProduceData};
use uringlog_wire::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use uringlog_wire::messages::*;
use uringlog_wire::*;
use uuid::Uuid;

const TOPIC_ID: Uuid = Uuid::from_u128(0x0102_0304_0506_0708_090a_0b0c_0d0e_0f10);

fn build_topic_ref(version: i16) -> TopicRef<'static> {
    if version >= 13 { TopicRef::Id(TOPIC_ID) } else { TopicRef::Name(b"topic") }
}

fn build_topic_name() -> TopicName {
    TopicName("topic".into())
}

fn create_plain_io() -> Io {
    Io::new(IoOptions::new(Backend::Plain)).unwrap()
}

/// Sends `send_queue` over a loopback connection, and returns the bytes received.
fn send_loopback_bytes(send_queue: SendQueue) -> Vec<u8> {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = Socket::connect(listener.local_addr().unwrap()).unwrap();
    let reader_thread = std::thread::spawn(move || {
        let mut bytes = Vec::new();
        listener.accept().unwrap().0.read_to_end(&mut bytes).map(|_| bytes).unwrap()
    });
    let mut io = create_plain_io();
    let mut completions = Vec::new();
    io.submit(0, Op::Send { socket, send_queue });
    while completions.is_empty() {
        io.poll(None, &mut completions).unwrap();
    }
    reader_thread.join().unwrap()
}

fn generate_random_bytes(length: usize) -> Bytes {
    let mut rng = fastrand::Rng::with_seed(length as u64);
    (0..length).map(|_| rng.u8(..)).collect()
}

#[test]
fn fetch_response_matches_reference_encoding() {
    let file_content = generate_random_bytes(50_000);
    let temporary_file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&temporary_file, &file_content).unwrap();
    let file = block_on(&mut create_plain_io(), async |disk| {
        disk.open(temporary_file.path(), OpenMode::Read).await
    });
    let file = file.unwrap().unwrap();
    for version in 4..=18 {
        let header = Header { api: ApiKey::Fetch, version, correlation_id: 77 };
        let session_id = if version >= 7 { 41 } else { 0 };
        let mut writer = fetch::FetchResponseWriter::new(&header, None, 0, session_id, 2);
        let mut expected = FetchResponse::default().with_session_id(session_id);
        for record_lengths in [&[0, 126, 127, 40_000][..], &[]] {
            let partitions = record_lengths.iter().map(|&length| fetch::FetchPartitionResponse {
                index: length as i32,
                error: (length == 0).then_some(ResponseError::OffsetOutOfRange),
                high_watermark: 9,
                log_start_offset: 3,
                last_stable_offset: 8,
                aborted_transactions: (length < 128).then(|| vec![(5, 4); length / 100]),
                records: (length > 0).then(|| FileSlice {
                    file: file.clone(),
                    position: 5,
                    length,
                    is_likely_cached: true,
                }),
            });
            writer.write_topic(build_topic_ref(version), partitions);
            let aborted_transaction =
                uringlog_wire::messages::fetch_response::AbortedTransaction::default()
                    .with_producer_id(5.into())
                    .with_first_offset(4);
            let expected_partitions = record_lengths.iter().map(|&length| {
                PartitionData::default()
                    .with_partition_index(length as i32)
                    .with_error_code((length == 0).into())
                    .with_high_watermark(9)
                    .with_last_stable_offset(8)
                    .with_log_start_offset(3)
                    .with_aborted_transactions(
                        (length < 128).then(|| vec![aborted_transaction.clone(); length / 100]),
                    )
                    .with_records(Some(file_content.slice(5..5 + length)))
            });
            let topic = FetchableTopicResponse::default()
                .with_topic(build_topic_name())
                .with_topic_id(TOPIC_ID);
            expected.responses.push(topic.with_partitions(expected_partitions.collect()));
        }
        let mut send_queue = SendQueue::default();
        writer.finish_response(&mut send_queue);
        assert!(
            send_loopback_bytes(send_queue) == encode_response(&header, &expected).unwrap(),
            "version {version}"
        );
    }
}

#[test]
fn fetch_request_matches_reference_decoding_and_rejects_truncation() {
    use uringlog_wire::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
    let mut view = fetch::FetchRequestView::default();
    for version in (4..=18).rev() {
        let expected_partitions = [3, 1].map(|index| fetch::PartitionEntry {
            index,
            leader_epoch: if version >= 9 { 20 + index } else { -1 },
            fetch_offset: (1 << 40) + i64::from(index),
            max_bytes: 1000 + index,
        });
        let partitions = expected_partitions.map(|entry| {
            FetchPartition::default()
                .with_partition(entry.index)
                .with_current_leader_epoch(entry.leader_epoch)
                .with_fetch_offset(entry.fetch_offset)
                .with_partition_max_bytes(entry.max_bytes)
                .with_high_watermark(if version >= 18 { 7 } else { i64::MAX })
        });
        let topic = FetchTopic::default().with_topic(build_topic_name()).with_topic_id(TOPIC_ID);
        let mut request = FetchRequest::default()
            .with_max_wait_ms(500)
            .with_min_bytes(2)
            .with_max_bytes(9000)
            .with_isolation_level(1)
            .with_topics(vec![topic.clone(), topic.with_partitions(partitions.into())]);
        if version >= 7 {
            let forgotten_topic =
                ForgottenTopic::default().with_topic(build_topic_name()).with_topic_id(TOPIC_ID);
            request = request
                .with_session_id(41)
                .with_session_epoch(6)
                .with_forgotten_topics_data(vec![forgotten_topic.with_partitions(vec![8, 9])]);
        }
        let frame = encode_request(&request, version, 77, "me").unwrap().slice(4..);
        let header = Header::parse(&frame).unwrap();
        assert!((0..frame.len()).all(|length| view.read(&header, &frame[..length]).is_err()));
        view.read(&header, &frame).unwrap();
        assert_eq!(
            (view.max_wait_ms, view.min_bytes, view.max_bytes, view.is_read_committed),
            (500, 2, 9000, true)
        );
        assert_eq!(
            (view.session_id, view.session_epoch),
            (request.session_id, request.session_epoch)
        );
        let get_topic_ref = |topic: &fetch::TopicEntry| {
            TopicRef::from_identifier(&frame[topic.identifier_range.clone()], version >= 13)
        };
        assert!(
            view.topics
                .iter()
                .chain(&view.forgotten_topics)
                .all(|topic| get_topic_ref(topic) == build_topic_ref(version))
        );
        assert_eq!(
            Vec::from_iter(
                view.topics.iter().map(|topic| &view.partitions[topic.partitions.clone()])
            ),
            [&[][..], &expected_partitions]
        );
        let forgotten_partitions = view
            .forgotten_topics
            .iter()
            .map(|topic| &view.forgotten_partitions[topic.partitions.clone()]);
        assert!(
            forgotten_partitions
                .eq(request.forgotten_topics_data.iter().map(|topic| &topic.partitions[..])),
            "version {version}"
        );
    }
}

#[test]
fn produce_response_matches_reference_encoding_and_decodes() {
    for version in 3..=13 {
        let header = Header { api: ApiKey::Produce, version, correlation_id: 77 };
        let mut bytes = vec![0xee];
        let mut writer = produce::ProduceResponseWriter::new(&mut bytes, &header, 1);
        writer.begin_topic(build_topic_ref(version), 2);
        writer.write_partition_error(4, ResponseError::CorruptMessage, Some("why"), &[]);
        let slot = writer.reserve_partition_slot(5);
        writer.end_topic();
        let length = writer.finish_response(0);
        let append_info =
            produce::AppendInfo { base_offset: 10, append_time_ms: 20, log_start_offset: 30 };
        produce::fill_slot(&mut bytes[1 + slot..], version, Ok(append_info));

        let rejected_partition = PartitionProduceResponse::default()
            .with_index(4)
            .with_error_code(2)
            .with_base_offset(-1);
        let accepted_partition =
            PartitionProduceResponse::default().with_index(5).with_base_offset(10);
        let topic = TopicProduceResponse::default()
            .with_name(build_topic_name())
            .with_topic_id(TOPIC_ID)
            .with_partition_responses(vec![
                rejected_partition.with_error_message(Some("why".into())),
                accepted_partition.with_log_append_time_ms(20).with_log_start_offset(30),
            ]);
        let expected =
            encode_response(&header, &ProduceResponse::default().with_responses(vec![topic]))
                .unwrap();
        assert_eq!((&bytes[1..], length), (&expected[..], expected.len()), "version {version}");
        if version <= produce::CLIENT_VERSIONS.max {
            let mut partition_errors = Vec::new();
            assert_eq!(
                produce::read_response(&expected[4..], version, &mut partition_errors),
                Ok(77)
            );
            assert_eq!(partition_errors, [(4, 2), (5, 0)]);
        }
    }
}

#[test]
fn produce_request_matches_reference_encoding_and_rejects_truncation() {
    let batches = [(3, generate_random_bytes(10)), (1, generate_random_bytes(5000))];
    let build_partition_data = |(index, batch): &(i32, Bytes)| {
        PartitionProduceData::default().with_index(*index).with_records(Some(batch.clone()))
    };
    let topic = TopicProduceData::default()
        .with_name(build_topic_name())
        .with_topic_id(TOPIC_ID)
        .with_partition_data(batches.iter().map(build_partition_data).collect());
    let reference_request =
        ProduceRequest::default().with_acks(-1).with_timeout_ms(900).with_topic_data(vec![topic]);
    for version in 3..=13 {
        let expected = encode_request(&reference_request, version, 77, "me").unwrap();
        if version <= produce::CLIENT_VERSIONS.max {
            let mut writer =
                produce::ProduceRequestWriter::new(version, "me", None, -1, 900, "topic");
            let mut send_queue = SendQueue::default();
            writer.write_request(
                &mut send_queue,
                77,
                batches.iter().map(|(index, batch)| (*index, batch)),
            );
            assert!(send_loopback_bytes(send_queue) == expected, "version {version}");
        }
        let frame = &expected[4..];
        let mut request = produce::ProduceRequestView::default();
        let header = Header::parse(frame).unwrap();
        assert!((0..frame.len()).all(|length| request.read(&header, &frame[..length]).is_err()));
        request.read(&header, frame).unwrap();
        assert_eq!(
            (request.acks, request.topics[0].get_topic_ref(frame, 0)),
            (-1, build_topic_ref(version))
        );
        let decoded_batches = request.partitions.iter().map(|partition_entry| {
            (partition_entry.index, expected.slice(4..).slice(partition_entry.records.clone()))
        });
        assert!(decoded_batches.eq(batches.clone()));
    }
}

#[test]
fn oversized_array_error_names_the_limit() {
    for (topic_count, is_accepted) in [(ARRAY_LENGTH_MAX, true), (ARRAY_LENGTH_MAX + 1, false)] {
        let topics =
            vec![MetadataRequestTopic::default().with_name(Some(build_topic_name())); topic_count];
        let frame =
            encode_request(&MetadataRequest::default().with_topics(Some(topics)), 12, 1, "me")
                .unwrap()
                .slice(4..);
        let decode_result =
            decode_request::<MetadataRequest>(&Header::parse(&frame).unwrap(), frame);
        assert_eq!(decode_result.is_ok(), is_accepted);
        assert!(
            decode_result.err().is_none_or(|error| error.to_string().contains("limit of 100000"))
        );
    }
}

#[test]
fn addresses_parse_as_in_kafka() {
    for (address_text, expected) in
        [(" a.b:1", "a.b:1"), ("[::1]:9092", "[::1]:9092"), (":9092", ":9092")]
    {
        assert_eq!(address_text.parse::<Address>().unwrap().to_string(), expected);
    }
    for address_text in
        ["9092", "host", "host:", "host:70000", "::1:9092", "a b:1", "[]:1", "http://a:1"]
    {
        assert!(address_text.parse::<Address>().is_err(), "{address_text}");
    }
}
