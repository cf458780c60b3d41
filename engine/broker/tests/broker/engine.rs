//! Behaviour specific to uringlog: the I/O paths, restarts, and differences from Kafka.

use std::io::Write;

use uringlog_broker::{Broker, Settings};
use uringlog_io::Backend;
use uringlog_wire::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};

use crate::support::*;

fn count_files_with_suffix(
    node: &TestNode,
    topic: &TestTopic,
    partition: i32,
    suffix: &str,
) -> usize {
    let directory_entries =
        std::fs::read_dir(node.directory().join(format!("{}-{partition}", topic.name.0))).unwrap();
    directory_entries
        .filter(|directory_entry| {
            directory_entry.as_ref().unwrap().path().to_string_lossy().ends_with(suffix)
        })
        .count()
}

on_both_backends! {
    appends_use_selected_backend_and_large_fetches_are_zero_copy,
    fetches_are_complete_with_busy_poll_and_no_zero_copy: [("io.zero.copy.enable", "false"), ("io.busy.poll.us", "100")],
    connection_migration_between_cores_loses_no_requests,
    closed_segment_has_no_preallocated_blocks,
    pipelined_durable_appends_share_writes_and_syncs,
    only_acks_all_waits_for_a_sync,
    idle_broker_does_not_busy_poll: [("reactor.placement", "load")],
    state_persists_across_restart_with_different_core_count,
    unclean_restart_increments_the_leader_epoch,
    concurrent_metadata_requests_return_the_same_auto_created_topic: [("num.partitions", "4")],
    metadata_respects_auto_create_and_advertised_listeners: [("auto.create.topics.enable", "false"), ("advertised.listeners", "PLAINTEXT://log.example:1234")],
    topic_deletion_completes_pending_fetch_and_removes_files,
    orphan_partition_directory_is_never_modified,
    compressed_records_with_invalid_offset_deltas_are_renumbered,
    invalid_or_oversized_compressed_batch_is_rejected,

    shutdown_completes_a_pending_fetch,
}

fn appends_use_selected_backend_and_large_fetches_are_zero_copy(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let large_batch = build_batch(&[&[1; 500_000]]);
    for index in 0..40 {
        node.produce_batch(&topic, index % 2, &large_batch).unwrap();
    }
    let total_bytes = 40 * large_batch.len() as u64;
    let backend = node.backend();
    // The first iteration reads records that the broker assumes to be in the page cache. The second
    // runs after a restart, when the broker assumes that no record is cached.
    for is_restarted in [false, true] {
        assert_eq!(
            node.read_all_records(&topic, 0).len() + node.read_all_records(&topic, 1).len(),
            40
        );
        let io_counters = node.stop_broker();
        assert_eq!(io_counters.zero_copy_send_bytes, total_bytes);
        // If `is_restarted`, each batch is read once to verify its checksum, and readahead adds
        // less than 10% of `total_bytes`.
        let expected_copied_bytes = if is_restarted {
            total_bytes..total_bytes + total_bytes / 10
        } else {
            0..total_bytes / 50
        };
        let copied_bytes = io_counters.read_bytes + io_counters.memory_send_bytes;
        assert!(expected_copied_bytes.contains(&copied_bytes), "{io_counters:?}");
        let written_bytes = [io_counters.ring_write_bytes, io_counters.plain_write_bytes];
        let [selected_backend_bytes, other_backend_bytes] = if backend == Backend::Ring {
            written_bytes
        } else {
            [written_bytes[1], written_bytes[0]]
        };
        // Metadata writes such as checkpoints bypass io_uring, and total under 10,000 bytes.
        assert!(
            (is_restarted || selected_backend_bytes >= total_bytes) && other_backend_bytes < 10_000,
            "{io_counters:?}"
        );
        node.restart_broker(2);
    }
}

fn fetches_are_complete_with_busy_poll_and_no_zero_copy(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let large_batch = build_batch(&[&[1; 900_000]]);
    (0..5).for_each(|offset| assert_eq!(node.produce_batch(&topic, 0, &large_batch), Ok(offset)));
    assert_eq!(node.read_all_records(&topic, 0).len(), 5);
    assert_eq!(node.stop_broker().zero_copy_send_bytes, 0);
}

fn connection_migration_between_cores_loses_no_requests(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let small_batch = build_batch(&[b"v"]);
    // Each sequence of 100 Produce requests for one partition migrates the connection to that
    // partition's core, because no request is in flight between `produce_batch` calls.
    for offset in 0..1000 {
        assert_eq!(
            node.produce_batch(&topic, offset as i32 / 100 % 2, &small_batch),
            Ok(offset / 200 * 100 + offset % 100)
        );
    }
    let count_polls = |node: &mut TestNode, select_partition: fn(i32) -> i32| {
        node.stop_broker();
        node.restart_broker(2);
        (0..2000).for_each(|index| {
            drop(
                node.client
                    .call(&build_produce_request(
                        &topic,
                        1,
                        &[(select_partition(index), &small_batch)],
                    ))
                    .unwrap(),
            )
        });
        let poll_count = node.stop_broker().poll_count;
        node.restart_broker(2);
        poll_count
    };
    // After the connection migrates, `first_poll_count` and `second_poll_count` differ by a factor
    // below 1.5.
    let [first_poll_count, second_poll_count] =
        [count_polls(node, |_| 0), count_polls(node, |_| 1)];
    assert!(
        first_poll_count.max(second_poll_count) < first_poll_count.min(second_poll_count) * 3 / 2,
        "partition 0 needed {first_poll_count} polls, and partition 1 needed {second_poll_count}"
    );
}

fn closed_segment_has_no_preallocated_blocks(node: &mut TestNode) {
    let topic = node.create_topic(1, &[("segment.ms", "600000")]);
    let large_batch = build_batch(&[&[1; 100_000]]);
    let future_batch =
        build_timestamped_batch(Codec::None, None, &[(get_unix_time_ms() + 700_000, b"rolls")]);
    for batch in [&large_batch; 100].into_iter().chain([&future_batch]) {
        node.client.call(&build_produce_request(&topic, 1, &[(0, batch)])).unwrap();
    }
    node.stop_broker();
    let segment_metadata =
        node.directory().join(format!("{}-0/{:020}.log", topic.name.0, 0)).metadata().unwrap();
    assert_eq!(segment_metadata.len(), 100 * large_batch.len() as u64);
    assert!(
        std::os::unix::fs::MetadataExt::blocks(&segment_metadata) * 512
            < segment_metadata.len() * 101 / 100
    );
}

fn pipelined_durable_appends_share_writes_and_syncs(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let request = build_produce_request(&topic, -1, &[(0, &build_batch(&[b"v"]))]);
    let mut stream = node.open_tcp_stream();
    stream
        .write_all(&uringlog_wire::encode_request(&request, 9, 1, "t").unwrap().repeat(2000))
        .unwrap();
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    read_until_closed(stream);
    assert_eq!(node.list_offset(&topic, 0, -1).offset, 2000);
    let counters = node.stop_broker();
    assert!(counters.write_count < 200 && counters.sync_count < 200, "{counters:?}");
}

fn only_acks_all_waits_for_a_sync(node: &mut TestNode) {
    let mut count_syncs = |acks, settings: &[(&str, &str)]| {
        let topic = node.create_topic(1, settings);
        for _ in 0..200 {
            node.client
                .call(&build_produce_request(&topic, acks, &[(0, &build_batch(&[b"v"]))]))
                .unwrap();
        }
        let sync_count = node.stop_broker().sync_count;
        node.restart_broker(2);
        sync_count
    };
    assert!(count_syncs(-1, &[]) >= 200);
    assert!(count_syncs(1, &[("flush.messages", "1")]) >= 200);
    assert!(count_syncs(1, &[]) < 100);
    assert!(count_syncs(-1, &[("sync.before.ack", "false")]) < 100);
}

fn idle_broker_does_not_busy_poll(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    node.stop_broker();
    node.restart_broker(2);
    node.fetch_partitions(&build_long_poll_request(&topic, &[(0, 0)]).with_max_wait_ms(900));
    assert!(node.stop_broker().poll_count < 80);
}

fn state_persists_across_restart_with_different_core_count(node: &mut TestNode) {
    let topic =
        node.create_topic(3, &[("internal.segment.bytes", "30000"), ("max.message.bytes", "2000")]);
    let mut producer = node.init_producer();
    let cluster_id = node.client.call(&MetadataRequest::default()).unwrap().cluster_id;
    let build_sequenced_batch = |producer, index: i32| {
        build_timestamped_batch(
            Codec::None,
            Some(producer),
            &[(index.into(), &[index as u8; 1000])],
        )
    };
    for (restart_index, reactor_count) in [1, 3, 2].into_iter().enumerate() {
        for index in restart_index as i32 * 100..(restart_index as i32 + 1) * 100 {
            producer.base_sequence = index;
            assert_eq!(
                node.produce_batch(&topic, 2, &build_sequenced_batch(producer, index)),
                Ok(index.into())
            );
        }
        node.stop_broker();
        node.restart_broker(reactor_count);
        let last_sequence = producer.base_sequence;
        assert_eq!(
            node.produce_batch(&topic, 2, &build_sequenced_batch(producer, last_sequence)),
            Ok(last_sequence.into())
        );
    }
    assert!(node.init_producer().id > producer.id);
    assert_eq!(node.client.call(&MetadataRequest::default()).unwrap().cluster_id, cluster_id);
    let metadata = node.fetch_metadata(&topic.name, false);
    assert_eq!(
        (metadata.topic_id, metadata.partitions.len(), metadata.partitions[0].leader_epoch),
        (topic.id, 3, 0)
    );
    assert_eq!(node.produce_batch(&topic, 0, &build_batch(&[&[0; 2000]])), Err(MessageTooLarge));
    let values = node.read_all_records(&topic, 2).into_iter().map(|record| record.value.unwrap());
    assert!(values.eq((0..300).map(|index| vec![index as u8; 1000])));
    assert_eq!(node.list_offset(&topic, 2, 177).offset, 177);
    assert_eq!(
        [".log", ".index", ".timeindex"]
            .map(|suffix| count_files_with_suffix(node, &topic, 2, suffix)),
        [11; 3]
    );
}

fn unclean_restart_increments_the_leader_epoch(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    node.produce_batch(&topic, 0, &build_batch(&[b"a", b"b"])).unwrap();
    let metadata_path = node.directory().join("uringlog.meta");
    let unclean_metadata = std::fs::read(&metadata_path).unwrap();
    node.stop_broker();
    std::fs::write(&metadata_path, unclean_metadata).unwrap();
    node.restart_broker(2);
    node.produce_batch(&topic, 0, &build_batch(&[b"c"])).unwrap();
    assert_eq!(node.fetch_metadata(&topic.name, false).partitions[0].leader_epoch, 1);
    let mut stale_request = build_fetch_request(&topic, &[(0, 0)]);
    stale_request.topics[0].partitions[0].current_leader_epoch = 0;
    assert_eq!(
        decode_error_code(node.fetch_partitions(&stale_request)[0].error_code),
        Some(FencedLeaderEpoch)
    );
    let request_partitions =
        [0, 1].map(|epoch| OffsetForLeaderPartition::default().with_leader_epoch(epoch));
    let request_topic = OffsetForLeaderTopic::default()
        .with_topic(topic.name)
        .with_partitions(request_partitions.into());
    let response = node
        .client
        .call(&OffsetForLeaderEpochRequest::default().with_topics(vec![request_topic]))
        .unwrap();
    assert!(
        response.topics[0]
            .partitions
            .iter()
            .map(|epoch_end| (epoch_end.leader_epoch, epoch_end.end_offset))
            .eq([(0, 2), (1, 3)])
    );
}

fn concurrent_metadata_requests_return_the_same_auto_created_topic(node: &mut TestNode) {
    let request_topic =
        metadata_request::MetadataRequestTopic::default().with_name(Some(generate_topic_name()));
    let request = MetadataRequest::default().with_topics(Some(vec![request_topic]));
    let mut clients: Vec<_> = (0..8).map(|_| node.create_client()).collect();
    let correlation_ids: Vec<_> =
        clients.iter_mut().map(|client| client.send_request(&request, 12).unwrap()).collect();
    let mut topic_summaries: Vec<_> = clients
        .iter_mut()
        .zip(correlation_ids)
        .map(|(client, correlation_id)| {
            let topic = client
                .receive_response::<MetadataRequest>(12, correlation_id)
                .unwrap()
                .topics
                .remove(0);
            (topic.error_code, topic.partitions.len(), topic.topic_id)
        })
        .collect();
    topic_summaries.dedup();
    assert!(matches!(topic_summaries[..], [(0, 4, _)]), "{topic_summaries:?}");
}

fn metadata_respects_auto_create_and_advertised_listeners(node: &mut TestNode) {
    assert_eq!(
        decode_error_code(node.fetch_metadata(&generate_topic_name(), true).error_code),
        Some(UnknownTopicOrPartition)
    );
    let broker = node.client.call(&MetadataRequest::default()).unwrap().brokers.remove(0);
    assert_eq!((&*broker.host, broker.port), ("log.example", 1234));
}

fn topic_deletion_completes_pending_fetch_and_removes_files(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let mut consumer = node.create_client();
    let correlation_id =
        consumer.send_request(&build_long_poll_request(&topic, &[(0, 0), (1, 0)]), 12).unwrap();
    node.client
        .call_with_version(&DeleteTopicsRequest::default().with_topic_names(vec![topic.name]), 5)
        .unwrap();
    let partitions =
        collect_partitions(consumer.receive_response::<FetchRequest>(12, correlation_id).unwrap());
    assert!(
        partitions
            .iter()
            .any(|partition| decode_error_code(partition.error_code)
                == Some(UnknownTopicOrPartition))
    );
    assert_eq!(std::fs::read_dir(node.directory()).unwrap().count(), 5);
    assert_eq!(std::fs::read_dir(node.directory().join("topics")).unwrap().count(), 0);
}

fn orphan_partition_directory_is_never_modified(node: &mut TestNode) {
    let orphan_directory = node.directory().join("orphan-1");
    std::fs::create_dir(&orphan_directory).unwrap();
    std::fs::write(orphan_directory.join("unrelated-file"), "data").unwrap();
    let result =
        node.send_create_topic_request(build_creatable_topic(&build_topic_name("orphan"), 2, &[]));
    assert!(result.error_message.unwrap().contains("belongs to no topic"));
    node.stop_broker();
    node.restart_broker(1);
    assert_eq!(
        node.send_create_topic_request(build_creatable_topic(&build_topic_name("orphan"), 1, &[]))
            .error_code,
        0
    );
    assert!(orphan_directory.join("unrelated-file").exists());
}

fn compressed_records_with_invalid_offset_deltas_are_renumbered(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let small_batch = build_timestamped_batch(Codec::None, None, &[(7, b"v")]);
    let mut batch_body = Vec::new();
    Codec::Gzip.compress(&small_batch[61..].repeat(3), &mut batch_body);
    let three_record_batch = replace_batch_body(
        &build_timestamped_batch(Codec::Gzip, None, &[(7, &b"v"[..]); 3]),
        &batch_body,
    );
    assert_eq!(node.produce_batch(&topic, 0, &three_record_batch), Ok(0));
    assert_eq!(
        node.read_all_records(&topic, 0).iter().map(|record| record.offset).collect::<Vec<_>>(),
        [0, 1, 2]
    );
}

fn invalid_or_oversized_compressed_batch_is_rejected(node: &mut TestNode) {
    let topic = node.create_topic(1, &[("max.decompressed.batch.bytes", "100000")]);
    for codec in [Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd] {
        let valid_batch = build_timestamped_batch(codec, None, &[(1, &[0; 50_000])]);
        let oversized_batch = build_timestamped_batch(codec, None, &[(1, &[0; 50_000][..]); 2]);
        assert_eq!(node.produce_batch(&topic, 0, &oversized_batch), Err(MessageTooLarge));
        for body in [
            &valid_batch[61..valid_batch.len() - 5],
            &[&valid_batch[61..], b"junk"].concat(),
            b"junk",
        ] {
            assert_eq!(
                node.produce_batch(&topic, 0, &replace_batch_body(&valid_batch, body)),
                Err(InvalidRecord),
                "{codec:?}"
            );
        }
        assert_eq!(node.produce_batch(&topic, 0, &valid_batch), Ok(codec as i64 - 1));
    }
}

fn shutdown_completes_a_pending_fetch(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let mut consumer = node.create_client();
    // The ApiVersions and Fetch frames are sent in one TCP segment, so the ApiVersions response
    // proves that the broker has received the Fetch request.
    let api_versions_frame =
        uringlog_wire::encode_request(&ApiVersionsRequest::default(), 0, 1, "t").unwrap();
    let fetch_frame =
        uringlog_wire::encode_request(&build_long_poll_request(&topic, &[(0, 0)]), 12, 2, "t")
            .unwrap();
    let mut stream = node.open_tcp_stream();
    stream.write_all(&[api_versions_frame, fetch_frame].concat()).unwrap();
    stream.peek(&mut [0]).unwrap();
    node.stop_broker();
    let response_bytes = read_until_closed(stream);
    let second_response =
        &response_bytes[4 + u32::from_be_bytes(response_bytes[..4].try_into().unwrap()) as usize..];
    assert_eq!(second_response[4..8], 2_i32.to_be_bytes());
    assert!(consumer.call(&ApiVersionsRequest::default()).is_err());
}

fn get_startup_error(overrides: &[(&str, &str)], directory: &std::path::Path) -> String {
    let mut settings =
        Settings::new([("listeners", "127.0.0.1:0")].iter().chain(overrides).copied()).unwrap();
    settings.data_directory = directory.into();
    settings.temporary = true;
    Broker::start(settings).err().expect("the broker must not start").to_string()
}

#[test]
fn failed_startup_reports_reason_and_creates_no_files() {
    let directory = tempfile::tempdir().unwrap();
    let node = TestNode::start(&[]);
    let directory_path = directory.path();
    assert!(
        get_startup_error(&[("listeners", "PLAINTEXT://:0")], directory_path)
            .contains("--allow-anonymous")
    );
    assert!(
        get_startup_error(&[("listeners", &node.address.to_string())], directory_path)
            .contains("already in use")
    );
    assert!(
        get_startup_error(&[("advertised.listeners", "0.0.0.0:9092")], directory_path)
            .contains("cannot advertise")
    );
    assert!(get_startup_error(&[], node.directory()).contains("in use by another process"));
    std::fs::write(directory_path.join("meta.properties"), "node.id=1").unwrap();
    assert!(get_startup_error(&[], directory_path).contains("belongs to another program"));
    assert_eq!(std::fs::read_dir(directory_path).unwrap().count(), 1);
}
