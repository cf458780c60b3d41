//! Request ordering, pipelining, and isolation from malformed or slow clients.

use std::io::Write;

use uringlog_wire::encode_request;

use crate::support::*;

fn encode_frame(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), body].concat()
}

on_both_backends! {
    pipelined_requests_are_ordered_and_observe_earlier_writes,
    malformed_frame_closes_only_its_connection_and_stores_nothing,
    requests_before_malformed_frame_or_half_close_get_responses,
    frames_are_reassembled_from_arbitrary_chunks,
    mutated_requests_do_not_crash_the_broker,
    stalled_reader_does_not_block_other_clients,
    final_responses_are_delivered_while_client_is_still_sending,
    clients_stalled_mid_frame_do_not_exhaust_request_memory: [("queued.max.request.bytes", "2MiB")],
    connection_over_max_connections_is_rejected_until_one_closes: [("max.connections", "2")],
    idle_timeout_does_not_apply_to_a_pending_fetch: [("connections.max.idle.ms", "300")],
}

fn pipelined_requests_are_ordered_and_observe_earlier_writes(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let small_batch = build_batch(&[b"v"]);
    let pending_requests: Vec<_> = (0..200)
        .map(|index| {
            let acks = [-1, 1, 0][index % 3];
            (
                acks,
                node.client
                    .send_request(
                        &build_produce_request(&topic, acks, &[(index as i32 % 2, &small_batch)]),
                        9,
                    )
                    .unwrap(),
            )
        })
        .collect();
    let list_offsets_correlation_id =
        node.client.send_request(&build_list_offsets_request(&topic, 1, -1), 7).unwrap();
    for (index, (_, correlation_id)) in
        pending_requests.into_iter().enumerate().filter(|(_, (acks, _))| *acks != 0)
    {
        assert_eq!(
            take_first_partition(
                node.client.receive_response::<ProduceRequest>(9, correlation_id).unwrap()
            )
            .base_offset,
            index as i64 / 2
        );
    }
    assert_eq!(
        node.client
            .receive_response::<ListOffsetsRequest>(7, list_offsets_correlation_id)
            .unwrap()
            .topics[0]
            .partitions[0]
            .offset,
        100
    );
}

fn malformed_frame_closes_only_its_connection_and_stores_nothing(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let small_batch = build_batch(&[b"v"]);
    let produce_frame = encode_request(
        &build_produce_request(&topic, 1, &[(0, &small_batch), (1, &small_batch)]),
        8,
        1,
        "t",
    )
    .unwrap();
    for frame in [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        vec![0xff; 4],
        encode_frame(&[]),
        encode_frame(&[0, 3]),
        encode_frame(&[0x7f, 0, 0, 0, 0, 0, 0, 1, 0, 0]),
        // A truncated JoinGroup, Produce version 2, and Metadata with a topic count of `i32::MAX`.
        encode_frame(&[0, 11, 0, 0, 0, 0, 0, 1, 0, 0]),
        encode_frame(&[0, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0]),
        encode_frame(&[0, 3, 0, 1, 0, 0, 0, 1, 0, 0, 0x7f, 0xff, 0xff, 0xff]),
        // A Metadata frame of 64 MiB is rejected from its header, before its body arrives.
        vec![4, 0, 0, 0, 0, 3, 0, 1, 0, 0, 0, 1],
        encode_frame(&produce_frame[4..produce_frame.len() - 1]),
    ] {
        let mut stream = node.open_tcp_stream();
        stream.write_all(&frame).unwrap();
        assert_eq!(read_until_closed(stream), [], "{frame:?}");
    }
    assert_eq!(node.produce_batch(&topic, 0, &small_batch), Ok(0));
}

fn requests_before_malformed_frame_or_half_close_get_responses(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let small_batch = build_batch(&[b"v"]);
    for (partition, trailing_bytes) in
        [(0, encode_frame(&[])), (9, encode_frame(&[])), (0, Vec::new())]
    {
        let produce_frame = encode_request(
            &build_produce_request(&topic, -1, &[(partition, &small_batch)]),
            8,
            41,
            "t",
        )
        .unwrap();
        let mut stream = node.open_tcp_stream();
        stream.write_all(&[&produce_frame[..], &trailing_bytes].concat()).unwrap();
        if trailing_bytes.is_empty() {
            stream.shutdown(std::net::Shutdown::Write).unwrap();
        }
        assert_eq!(read_until_closed(stream)[4..8], 41_i32.to_be_bytes());
    }
}

fn frames_are_reassembled_from_arbitrary_chunks(node: &mut TestNode) {
    let topic = node.create_topic(1, &[("max.message.bytes", "20000000")]);
    let mut rng = fastrand::Rng::with_seed(3);
    let mut stream = node.open_tcp_stream();
    let mut value_sizes = Vec::new();
    stream.set_nodelay(true).unwrap();
    let mut encoded_frames = Vec::new();
    for index in 0..120 {
        value_sizes.push(if index == 60 {
            9 << 20
        } else {
            rng.usize(..[100, 70_000, 600_000][index % 3])
        });
        let request = build_produce_request(
            &topic,
            0,
            &[(0, &build_batch(&[&vec![index as u8; value_sizes[index]]]))],
        );
        encoded_frames.extend(encode_request(&request, 9, 1, "t").unwrap());
    }
    let mut remaining_bytes = &encoded_frames[..];
    while !remaining_bytes.is_empty() {
        let max_chunk_bytes = [5, 5000, 300_000][rng.usize(..3)];
        stream
            .write_all(
                remaining_bytes
                    .split_off(..rng.usize(1..max_chunk_bytes).min(remaining_bytes.len()))
                    .unwrap(),
            )
            .unwrap();
    }
    wait_until!(node.list_offset(&topic, 0, -1).offset == 120);
    for (index, record) in node.read_all_records(&topic, 0).into_iter().enumerate() {
        assert!(record.value == Some(vec![index as u8; value_sizes[index]]), "record {index}");
    }
}

fn mutated_requests_do_not_crash_the_broker(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let small_batch = build_timestamped_batch(Codec::Lz4, None, &[(1, b"value")]);
    let create_request = CreateTopicsRequest::default().with_topics(vec![build_creatable_topic(
        &build_topic_name("a"),
        1,
        &[("segment.ms", "9")],
    )]);
    let seed_frames = [
        encode_request(
            &build_produce_request(&topic, 1, &[(0, &small_batch), (1, &small_batch)]),
            9,
            1,
            "t",
        ),
        encode_request(&build_produce_request(&topic, 1, &[(0, &small_batch)]), 3, 1, "t"),
        encode_request(&build_fetch_request(&topic, &[(0, 0), (1, 0)]), 18, 1, "t"),
        encode_request(&build_fetch_request(&topic, &[(0, 0)]), 4, 1, "t"),
        encode_request(&build_list_offsets_request(&topic, 0, 0), 6, 1, "t"),
        encode_request(&create_request.with_validate_only(true), 5, 1, "t"),
        encode_request(&MetadataRequest::default(), 12, 1, "t"),
    ]
    .map(Result::unwrap);
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..1500 {
        let mut frame = seed_frames[rng.usize(..seed_frames.len())].to_vec();
        for _ in 0..rng.usize(1..4) {
            // The last two bytes of `frame` are not mutated, so that CreateTopics keeps
            // `validate_only`.
            let position = rng.usize(4..frame.len() - 2);
            frame[position] = [0, 1, 0x7f, 0x80, 0xff, rng.u8(..)][rng.usize(..6)];
        }
        let mut stream = node.open_tcp_stream();
        stream.write_all(&frame).unwrap();
        // `shutdown` fails if the broker has already closed `stream`.
        let _ = stream.shutdown(std::net::Shutdown::Write);
        read_until_closed(stream);
    }
    assert!(node.produce_batch(&topic, 0, &small_batch).is_ok());
    node.stop_broker();
}

fn stalled_reader_does_not_block_other_clients(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let large_batch = build_batch(&[&[7; 900_000]]);
    node.produce_batch(&topic, 0, &large_batch).unwrap();
    let fetch_frame = encode_request(&build_fetch_request(&topic, &[(0, 0)]), 12, 1, "t").unwrap();
    let mut stalled_streams = [node.open_tcp_stream(), node.open_tcp_stream()];
    stalled_streams
        .iter_mut()
        .for_each(|stream| stream.write_all(&fetch_frame.repeat(100)).unwrap());
    for offset in 1..20 {
        assert_eq!(node.produce_batch(&topic, 0, &large_batch), Ok(offset));
    }
    assert_eq!(node.read_all_records(&topic, 0).len(), 20);
}

fn clients_stalled_mid_frame_do_not_exhaust_request_memory(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let large_batch = build_batch(&[&[7; 900_000]]);
    let frame =
        encode_request(&build_produce_request(&topic, 1, &[(0, &large_batch)]), 9, 1, "t").unwrap();
    let writer_threads: Vec<_> = (0..8)
        .map(|_| {
            let mut stream = node.open_tcp_stream();
            let partial_frame = frame.slice(..frame.len() - 1);
            std::thread::spawn(move || (stream.write_all(&partial_frame), stream))
        })
        .collect();
    let _stalled_streams: Vec<_> =
        writer_threads.into_iter().map(|thread| thread.join().unwrap()).collect();
    for offset in 0..10 {
        assert_eq!(node.produce_batch(&topic, 1, &large_batch), Ok(offset));
    }
    assert_eq!(node.list_offset(&topic, 0, -1).offset, 0);
}

fn connection_over_max_connections_is_rejected_until_one_closes(node: &mut TestNode) {
    let second_client = node.create_client();
    assert_eq!(read_until_closed(node.open_tcp_stream()), []);
    drop(second_client);
    wait_until!(Client::connect(&node.address, "t", TEST_TIMEOUT).is_ok());
}

fn idle_timeout_does_not_apply_to_a_pending_fetch(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let idle_stream = node.open_tcp_stream();
    assert_eq!(
        node.fetch_partitions(&build_long_poll_request(&topic, &[(0, 0)]).with_max_wait_ms(700))[0]
            .error_code,
        0
    );
    assert_eq!(read_until_closed(idle_stream), []);
}

fn final_responses_are_delivered_while_client_is_still_sending(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let large_batch = build_batch(&[&[7; 900_000]]);
    node.produce_batch(&topic, 0, &large_batch).unwrap();
    let fetch_frame = encode_request(&build_fetch_request(&topic, &[(0, 0)]), 12, 1, "t").unwrap();
    let mut stream = node.open_tcp_stream();
    // The Fetch response exceeds the client's receive window, so its tail is still in the broker's
    // send buffer when the malformed frame closes the connection and 600 kB more arrive.
    stream.write_all(&[&fetch_frame[..], &encode_frame(&[]), &[0; 600_000]].concat()).unwrap();
    assert!(read_until_closed(stream).ends_with(&[7, 7, 0, 0, 0, 0]));
}
