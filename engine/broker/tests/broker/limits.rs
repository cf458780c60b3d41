//! Limits on the memory, files and CPU time that clients can consume.

use std::io::Write;
use std::sync::mpsc;
use std::time::Duration;

use uringlog_wire::encode_request;

use crate::support::*;

on_both_backends! {
    slow_senders_of_large_frames_do_not_block_other_clients: [("queued.max.request.bytes", "2MiB")],
    clients_with_large_unread_responses_are_disconnected: [("queued.max.request.bytes", "2MiB")],
    large_pipelined_frame_completes_a_pending_fetch,
    stalled_readers_hold_a_bounded_number_of_files: [("queued.max.request.bytes", "2MiB")],
    fetch_over_waiting_partition_limit_returns_immediately_with_throttle_time: [("max.waiting.fetch.partitions", "3")],
    idle_fetch_session_is_evicted_for_a_new_one: [("max.waiting.fetch.partitions", "3"), ("reactor.placement", "static")],
    batches_over_the_request_decompression_limit_are_rejected,
    highly_compressed_requests_do_not_delay_other_clients,
    offloaded_validation_preserves_request_order_and_errors,
    topic_exceeding_max_partitions_is_rejected: [("max.partitions", "5")],
}

#[derive(Debug, PartialEq)]
enum SendCompletion {
    /// The result of a Produce request whose frame was sent without delays.
    ProduceAcknowledged(Result<i64, ResponseError>),
    /// A rate-limited sender thread wrote the last byte of its frame.
    ThrottledFrameSent,
}

fn slow_senders_of_large_frames_do_not_block_other_clients(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let large_batch = build_batch(&[&[7; 900_000]]);
    let (start_sender, start_receiver) = mpsc::channel();
    let (completion_sender, completion_receiver) = mpsc::channel();
    for batch_count in [2, 2, 2, 2, 20, 20] {
        let request = build_produce_request(&topic, 1, &vec![(0, &large_batch); batch_count]);
        let frame = encode_request(&request, 9, 1, "t").unwrap();
        let mut stream = node.open_tcp_stream();
        let start_sender = start_sender.clone();
        let completion_sender = completion_sender.clone();
        // Sending `tail` takes 40 s, less than `TEST_TIMEOUT`, so a broker that blocks other
        // clients until `frame` is complete fails the assertion on `first_completions`.
        std::thread::spawn(move || -> std::io::Result<()> {
            let (head, tail) = frame.split_at(frame.len() - 100_000);
            let write_result = stream.write_all(head);
            start_sender.send(()).unwrap();
            write_result?;
            for chunk in tail.chunks(50) {
                std::thread::sleep(Duration::from_millis(20));
                stream.write_all(chunk)?;
            }
            // The send fails if the test has ended and dropped `completion_receiver`.
            let _ = completion_sender.send(SendCompletion::ThrottledFrameSent);
            Ok(())
        });
    }
    assert_eq!(start_receiver.iter().take(6).count(), 6);
    for _ in 0..10 {
        let result = node.produce_batch(&topic, 1, &large_batch);
        completion_sender.send(SendCompletion::ProduceAcknowledged(result)).unwrap();
    }
    let first_completions = Vec::from_iter(completion_receiver.iter().take(10));
    let expected_completions =
        Vec::from_iter((0..10).map(|offset| SendCompletion::ProduceAcknowledged(Ok(offset))));
    assert_eq!(first_completions, expected_completions);
}

fn clients_with_large_unread_responses_are_disconnected(node: &mut TestNode) {
    let coordinator_keys = (0..99_000).map(|_| "k".into()).collect();
    let request = encode_request(
        &FindCoordinatorRequest::default().with_coordinator_keys(coordinator_keys),
        4,
        1,
        "t",
    )
    .unwrap();
    let mut stream = node.open_tcp_stream();
    // `write_all` blocks once the broker stops reading, and fails once the broker closes `stream`.
    while stream.write_all(&request).is_ok() {}
    node.create_topic(1, &[]);
}

fn fetch_over_waiting_partition_limit_returns_immediately_with_throttle_time(node: &mut TestNode) {
    let topic = node.create_topic(4, &[]);
    let fetch_positions: Vec<_> = (0..4).map(|index| (index, 0)).collect();
    assert!(
        node.client
            .call(&build_long_poll_request(&topic, &fetch_positions))
            .unwrap()
            .throttle_time_ms
            > 0
    );
    for _ in 0..3 {
        let request = build_long_poll_request(&topic, &fetch_positions[..3]).with_max_wait_ms(5);
        assert_eq!(node.client.call(&request).unwrap().throttle_time_ms, 0);
    }
}

fn idle_fetch_session_is_evicted_for_a_new_one(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    node.stop_broker();
    node.restart_broker(1);
    let request = build_long_poll_request(&topic, &[(0, 0), (1, 0)])
        .with_max_wait_ms(1)
        .with_session_epoch(0);
    let session_id = node.client.call(&request).unwrap().session_id;
    assert_ne!(session_id, 0);
    let mut second_client = node.create_client();
    wait_until!(second_client.call(&request).unwrap().session_id != 0);
    let response =
        node.client.call(&request.with_session_id(session_id).with_session_epoch(1)).unwrap();
    assert_eq!(decode_error_code(response.error_code), Some(FetchSessionIdNotFound));
}

fn build_zero_batch(codec: Codec, value_bytes: usize) -> Bytes {
    build_timestamped_batch(codec, None, &[(get_unix_time_ms(), &vec![0; value_bytes])])
}

/// Compares offsets instead of times: the other client's batches must be appended before the last of
/// the highly compressed requests that were sent earlier.
fn highly_compressed_requests_do_not_delay_other_clients(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let compressed_batch = build_zero_batch(Codec::Zstd, 60 << 20);
    let request = build_produce_request(&topic, 1, &[(0, &compressed_batch); 4]);
    let batches = [build_batch(&[b"v"]), build_zero_batch(Codec::Zstd, 1 << 20)];
    let mut clients = Vec::from_iter((0..8).map(|_| node.create_client()));
    let correlation_ids =
        Vec::from_iter(clients.iter_mut().map(|client| client.send_request(&request, 9).unwrap()));
    let last_offset = batches.map(|batch| node.produce_batch(&topic, 0, &batch).unwrap())[1];
    let compressed_offsets =
        clients.iter_mut().zip(correlation_ids).map(|(client, correlation_id)| {
            take_first_partition(
                client.receive_response::<ProduceRequest>(9, correlation_id).unwrap(),
            )
            .base_offset
        });
    assert!(last_offset < compressed_offsets.max().unwrap());
}

fn offloaded_validation_preserves_request_order_and_errors(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let small_batch = build_batch(&[b"v"]);
    let large_batch = build_zero_batch(Codec::Zstd, 2 << 20);
    let oversized_batch = build_zero_batch(Codec::Zstd, 20 << 20);
    // Byte 26 is the low byte of `last_offset_delta`, and byte 60 that of the record count.
    let miscounted_batch = patch_batch(&patch_batch(&large_batch, 26, &[1]), 60, &[2]);
    let requests = [
        vec![&oversized_batch],
        vec![&small_batch],
        vec![&small_batch, &large_batch, &miscounted_batch, &small_batch],
    ];
    let correlation_ids = requests.map(|batches| {
        let batches = Vec::from_iter(batches.into_iter().map(|batch| (0, batch)));
        node.client.send_request(&build_produce_request(&topic, -1, &batches), 9).unwrap()
    });
    let results = correlation_ids.into_iter().flat_map(|correlation_id| {
        let mut response =
            node.client.receive_response::<ProduceRequest>(9, correlation_id).unwrap();
        response.responses.remove(0).partition_responses
    });
    assert_eq!(
        Vec::from_iter(results.map(|result| {
            decode_error_code(result.error_code).map_or(Ok(result.base_offset), Err)
        })),
        [Ok(0), Ok(1), Ok(2), Ok(3), Err(InvalidRecord), Ok(4)]
    );
}

fn batches_over_the_request_decompression_limit_are_rejected(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let compressed_batch = build_zero_batch(Codec::Zstd, 60 << 20);
    let mut response = node
        .client
        .call(&build_produce_request(&topic, 1, &[(0, &compressed_batch); 1000]))
        .unwrap();
    let partition_errors: Vec<_> = response
        .responses
        .remove(0)
        .partition_responses
        .iter()
        .map(|partition| decode_error_code(partition.error_code))
        .collect();
    assert_eq!(partition_errors, [vec![None; 5], vec![Some(MessageTooLarge); 995]].concat());
}

fn topic_exceeding_max_partitions_is_rejected(node: &mut TestNode) {
    node.create_topic(5, &[]);
    let result =
        node.send_create_topic_request(build_creatable_topic(&generate_topic_name(), 1, &[]));
    assert!(result.error_message.unwrap().contains("max.partitions is 5"));
}

fn large_pipelined_frame_completes_a_pending_fetch(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let fetch_correlation_id =
        node.client.send_request(&build_long_poll_request(&topic, &[(0, 0)]), 12).unwrap();
    let produce_correlation_id = node
        .client
        .send_request(&build_produce_request(&topic, 1, &[(1, &build_batch(&[&[7; 900_000]]))]), 9)
        .unwrap();
    node.client.receive_response::<FetchRequest>(12, fetch_correlation_id).unwrap();
    assert_eq!(
        take_first_partition(
            node.client.receive_response::<ProduceRequest>(9, produce_correlation_id).unwrap()
        )
        .error_code,
        0
    );
}

fn stalled_readers_hold_a_bounded_number_of_files(node: &mut TestNode) {
    let topic = node.create_topic(200, &[]);
    let large_batch = build_batch(&[&[7; 200_000]]);
    let batches: Vec<_> = (0..200).map(|index| (index, &large_batch)).collect();
    node.client.call(&build_produce_request(&topic, 1, &batches)).unwrap();
    node.stop_broker();
    node.restart_broker(1);
    let request =
        build_fetch_request(&topic, &(0..200).map(|index| (index, 0)).collect::<Vec<_>>());
    let frame = encode_request(&request.with_max_bytes(i32::MAX), 12, 1, "t").unwrap();
    let open_stalled_stream = |_| {
        let mut stream = node.open_tcp_stream();
        stream.write_all(&frame).and_then(|()| stream.peek(&mut [0])).unwrap();
        stream
    };
    let stalled_streams: Vec<_> = (0..3).map(open_stalled_stream).collect();
    let mut length_prefix = [0; 4];
    stalled_streams[2].peek(&mut length_prefix).unwrap();
    assert!(u32::from_be_bytes(length_prefix) < 300_000);
    assert_eq!(node.read_all_records(&topic, 99).len(), 1);
}

#[test]
fn producer_at_one_megabit_per_second_is_not_disconnected_on_64_cores() {
    let mut node = TestNode::start(&[("io.backend", "plain")]);
    let topic = node.create_topic(1, &[]);
    node.stop_broker();
    node.restart_broker(64);
    let large_batch = build_batch(&[&[7; 700_000]]);
    let request = build_produce_request(&topic, 1, &[(0, &large_batch); 2]);
    let frame = encode_request(&request, 9, 1, "t").unwrap();
    let (head, tail) = frame.split_at(frame.len() - 250_000);
    let mut stream = node.open_tcp_stream();
    stream.write_all(head).unwrap();
    for chunk in tail.chunks(12_500) {
        std::thread::sleep(Duration::from_millis(100));
        stream.write_all(chunk).unwrap();
    }
    assert_eq!(stream.peek(&mut [0]).unwrap(), 1);
    assert_eq!(node.list_offset(&topic, 0, -1).offset, 2);
}
