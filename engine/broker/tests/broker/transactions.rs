//! Transactions across restarts, and the isolation levels of embedded readers.

use std::time::Duration;

use uringlog_storage::batch::TransactionMarker;
use uringlog_storage::raw::ProducerId;
use uringlog_storage::{Engine, Entry, Follower, Start};

use crate::support::*;

on_both_backends! {
    open_transaction_continues_after_restart,
    pipelined_writes_preserve_order_during_transaction_verification,
    transaction_commits_after_one_of_its_topics_is_deleted,
    embedded_readers_support_read_committed_isolation,
    marker_with_invalid_epoch_does_not_fence_the_coordinator: [("offsets.topic.num.partitions", "1")],
}

fn open_transaction_continues_after_restart(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let group = node.create_group_id();
    let mut producer = node.create_txn_producer(true).init_new_producer(node);
    producer.produce_record(node, &topic, 0, 0, "before").unwrap();
    assert_eq!(producer.commit_offset(node, &group, &topic, 9), None);
    node.stop_broker();
    node.restart_broker(3);
    assert_eq!(
        (node.read_committed(&topic, 0), node.fetch_stable_offset(&group, &topic)),
        ((vec![], 0), Err(UnstableOffsetCommit))
    );
    assert_eq!(
        [0, 1].map(|sequence| producer.produce_record(node, &topic, 0, sequence, "after")),
        [Ok(0), Ok(1)]
    );
    assert_eq!(producer.end_transaction(node, true), None);
    node.stop_broker();
    node.restart_broker(1);
    assert_eq!(node.read_committed(&topic, 0), (vec!["before".into(), "after".into()], 3));
    assert_eq!(node.fetch_stable_offset(&group, &topic), Ok(9));
}

fn pipelined_writes_preserve_order_during_transaction_verification(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let producer = node.create_txn_producer(true).init_new_producer(node);
    let send_request = |request_index| {
        node.client
            .send_request(
                &producer.build_produce_request(&topic, request_index % 2, request_index / 2, "v"),
                13,
            )
            .unwrap()
    };
    for (request_index, correlation_id) in (0..).zip(Vec::from_iter((0..10).map(send_request))) {
        let result = take_first_partition(
            node.client.receive_response::<ProduceRequest>(13, correlation_id).unwrap(),
        );
        assert_eq!((result.error_code, result.base_offset), (0, request_index / 2));
    }
}

fn transaction_commits_after_one_of_its_topics_is_deleted(node: &mut TestNode) {
    let topics = [(); 2].map(|()| node.create_topic(1, &[]));
    let mut producer = node.create_txn_producer(true).init_new_producer(node);
    topics.iter().for_each(|topic| {
        assert_eq!(producer.produce_record(node, topic, 0, 0, "committed"), Ok(0))
    });
    assert_eq!(node.delete_topic(&topics[0].name), None);
    assert_eq!(producer.end_transaction(node, true), None);
    assert_eq!(node.read_committed(&topics[1], 0), (vec!["committed".into()], 2));
}

fn marker_with_invalid_epoch_does_not_fence_the_coordinator(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let group = node.create_group_id();
    let mut producer = node.create_txn_producer(true).init_new_producer(node);
    let marker = TransactionMarker {
        producer_id: ProducerId(producer.producer_id),
        producer_epoch: producer.epoch,
        is_commit: false,
        coordinator_epoch: 99,
    };
    assert_eq!(node.write_marker(&topic, marker), None);
    assert_eq!(producer.commit_offset(node, &group, &topic, 9), None);
    let offsets_topic =
        TestTopic { name: build_topic_name("__consumer_offsets"), id: Default::default() };
    let epoch = producer.epoch + 5;
    assert_eq!(
        node.write_marker(&offsets_topic, TransactionMarker { producer_epoch: epoch, ..marker }),
        Some(InvalidProducerEpoch)
    );
    producer.produce_record(node, &topic, 0, 0, "committed").unwrap();
    assert_eq!(producer.end_transaction(node, true), None);
    wait_until!({
        node.read_committed(&topic, 0).0 == ["committed"]
            && node.fetch_stable_offset(&group, &topic) == Ok(9)
    });
}

fn decode_value(entry: Entry<'_>) -> String {
    String::from_utf8_lossy(entry.value.unwrap()).into()
}

fn embedded_readers_support_read_committed_isolation(node: &mut TestNode) {
    let topic = node.create_topic(1, &[("internal.segment.bytes", "300")]);
    let directory = node.directory().to_owned();
    let [mut long_txn_producer, mut short_txn_producer] =
        [(); 2].map(|()| node.create_txn_producer(true).init_new_producer(node));
    let open_follower = |start| Follower::open(&directory, &topic.name, 0, start).unwrap();
    let read_follower_values = |follower: &mut Follower| {
        Vec::from_iter(std::iter::from_fn(|| follower.try_next().unwrap().map(decode_value)))
    };
    let mut earliest_follower = open_follower(Start::Earliest);
    node.produce_batch(&topic, 0, &build_batch(&[b"plain"])).unwrap();
    long_txn_producer.produce_record(node, &topic, 0, 0, "slow").unwrap();
    for transaction_index in 0..6 {
        short_txn_producer
            .produce_record(node, &topic, 0, 0, &transaction_index.to_string())
            .unwrap();
        assert_eq!(short_txn_producer.end_transaction(node, transaction_index % 2 == 0), None);
    }
    let mut latest_follower = open_follower(Start::Latest);
    assert_eq!(
        (read_follower_values(&mut earliest_follower), read_follower_values(&mut latest_follower)),
        (vec!["plain".into()], vec![])
    );
    assert_eq!(long_txn_producer.end_transaction(node, true), None);
    long_txn_producer.produce_record(node, &topic, 0, 0, "open").unwrap();
    assert_eq!(
        [read_follower_values(&mut earliest_follower), read_follower_values(&mut latest_follower)],
        [["slow", "0", "2", "4"]; 2]
    );
    assert!(earliest_follower.next_timeout(Duration::from_millis(1)).unwrap().is_none());

    node.stop_broker();
    let log = Engine::open(&directory).unwrap().log(&topic.name).unwrap();
    let read_reader_values = |mut reader: uringlog_storage::Reader| {
        Vec::from_iter(std::iter::from_fn(|| reader.try_next().unwrap().map(decode_value)))
    };
    assert_eq!(
        read_reader_values(log.committed_reader(Start::Earliest)),
        ["plain", "slow", "0", "2", "4"]
    );
    assert_eq!(read_reader_values(log.reader(Start::Earliest)), ["plain", "slow", "0", "2", "4"]);
    let all_values = ["plain", "slow", "0", "1", "2", "3", "4", "5", "open"];
    assert_eq!(read_reader_values(log.uncommitted_reader(Start::Earliest)), all_values);
    let uncommitted_follower =
        Follower::open_uncommitted(&directory, &topic.name, 0, Start::Earliest);
    assert_eq!(read_follower_values(&mut uncommitted_follower.unwrap()), all_values);
}
