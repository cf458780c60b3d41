//! Tests of partitions, coordinators and connections that move between reactors.

use uringlog_storage::batch::{BatchProducer, Codec};
use uringlog_storage::{Ack, Offset, TopicOptions};

use crate::metrics::send_http_get;
use crate::support::*;

const METRICS_SETTING: (&str, &str) = ("metrics.listener", "127.0.0.1:0");

fn get_migration_count(node: &TestNode) -> u64 {
    let metrics_text = send_http_get(node.broker().metrics_address().unwrap(), "/metrics");
    let find_value =
        |line: &str| line.strip_prefix("uringlog_reactor_migrations_total ")?.parse().ok();
    metrics_text.lines().find_map(find_value).unwrap()
}

fn start_migrating_node() -> TestNode {
    let mut node = TestNode::start(&[("reactor.placement", "random"), METRICS_SETTING]);
    node.stop_broker();
    node.restart_broker(4);
    node
}

#[test]
fn pipelined_idempotent_batches_keep_their_order_across_migrations() {
    const PARTITION_COUNT: i32 = 4;
    let mut node = start_migrating_node();
    let topic = node.create_topic(PARTITION_COUNT, &[]);
    let producer = node.init_producer();
    let mut batch_count = 0;
    let initial_migration_count = get_migration_count(&node);
    wait_until!({
        let sequences = batch_count..batch_count + 200;
        let send_request = |base_sequence| {
            let producer = BatchProducer { base_sequence, ..producer };
            let batch =
                build_timestamped_batch(Codec::None, Some(producer), &[(get_unix_time_ms(), b"v")]);
            let batches = Vec::from_iter((0..PARTITION_COUNT).map(|partition| (partition, &batch)));
            node.client.send_request(&build_produce_request(&topic, -1, &batches), 9).unwrap()
        };
        for (sequence, correlation_id) in
            sequences.clone().zip(Vec::from_iter(sequences.clone().map(send_request)))
        {
            let response =
                node.client.receive_response::<ProduceRequest>(9, correlation_id).unwrap();
            for partition in &response.responses[0].partition_responses {
                assert_eq!((partition.error_code, partition.base_offset), (0, sequence.into()));
            }
        }
        batch_count = sequences.end;
        get_migration_count(&node) >= initial_migration_count + 200
    });
    node.stop_broker();
    node.restart_broker(1);
    assert_eq!(node.read_all_records(&topic, 3).len(), batch_count as usize);
}

#[test]
fn group_member_and_open_transaction_survive_migrations() {
    let mut node = start_migrating_node();
    let topic = node.create_topic(2, &[]);
    let group = node.create_group_id();
    let join_request = node.prepare_join_request(&group);
    let join_response = node.client.call(&join_request).unwrap();
    node.client.call(&build_sync_request(&group, &join_response)).unwrap();
    let mut producer = node.create_txn_producer(true).init_new_producer(&mut node);
    let mut transaction_count = 0;
    let initial_migration_count = get_migration_count(&node);
    wait_until!({
        for _ in 0..20 {
            producer.produce_record(&mut node, &topic, 0, 0, "v").unwrap();
            assert_eq!(node.send_heartbeat(&group, &join_response), None);
            assert_eq!(producer.end_transaction(&mut node, true), None);
            transaction_count += 1;
        }
        get_migration_count(&node) >= initial_migration_count + 200
    });
    wait_until!(node.read_committed(&topic, 0).0.len() == transaction_count);
}

#[test]
fn segment_that_was_read_on_several_reactors_is_closed_after_its_deletion() {
    let mut node = start_migrating_node();
    let topic = node.create_topic(1, &[]);
    let initial_migration_count = get_migration_count(&node);
    wait_until!({
        // A fetch from the middle of a batch needs a seek, which caches the segment's file.
        let offset = node.produce_batch(&topic, 0, &build_batch(&[b"a", b"b"])).unwrap();
        node.fetch_partitions(&build_fetch_request(&topic, &[(0, offset + 1)]));
        get_migration_count(&node) >= initial_migration_count + 200
    });
    let has_open_file = || {
        let descriptors = std::fs::read_dir("/proc/self/fd").unwrap();
        let mut paths = descriptors.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
        paths.any(|path| path.to_string_lossy().contains(topic.name.as_str()))
    };
    assert!(has_open_file());
    assert_eq!(node.delete_topic(&topic.name), None);
    wait_until!(!has_open_file());
}

#[test]
fn embedded_logs_stay_usable_while_other_partitions_migrate() {
    let node = start_migrating_node();
    let topic = node.broker().topic("embedded", &TopicOptions::default().partitions(8)).unwrap();
    let mut expected_offset = Offset(0);
    let initial_migration_count = get_migration_count(&node);
    wait_until!({
        for log in topic.logs() {
            assert_eq!(log.append("v", Ack::Written).unwrap().wait(), Ok(expected_offset));
        }
        expected_offset = expected_offset.plus(1);
        get_migration_count(&node) >= initial_migration_count + 50
    });
}

#[test]
fn idle_reactors_send_their_recovered_partitions_to_the_first_reactor() {
    let mut node = TestNode::start(&[("reactor.placement", "load"), METRICS_SETTING]);
    let topic = node.create_topic(3, &[]);
    node.stop_broker();
    node.restart_broker(3);
    wait_until!(get_migration_count(&node) >= 2);
    for partition in 0..3 {
        assert_eq!(node.produce_batch(&topic, partition, &build_batch(&[b"v"])), Ok(0));
    }
}

#[test]
fn reactor_whose_fetch_budget_is_exhausted_shares_its_load() {
    let settings =
        [("reactor.placement", "load"), ("max.waiting.fetch.partitions", "8"), METRICS_SETTING];
    let mut node = TestNode::start(&settings);
    let topic = node.create_topic(2, &[]);
    let mut consumers = Vec::from_iter((0..4).map(|_| node.create_client()));
    let request = build_long_poll_request(&topic, &[(0, 0), (1, 0)]).with_max_wait_ms(1);
    wait_until!({
        consumers.iter_mut().for_each(|consumer| drop(consumer.call(&request).unwrap()));
        get_migration_count(&node) > 0
    });
}

#[test]
fn every_scrape_lists_every_partition_during_migrations() {
    const PARTITION_COUNT: usize = 400;
    let mut node = TestNode::start(&[("reactor.placement", "random"), METRICS_SETTING]);
    let topic = node.create_topic(PARTITION_COUNT as i32, &[]);
    let series_prefix = format!("uringlog_partition_end_offset{{topic=\"{}\"", topic.name.as_str());
    let address = node.broker().metrics_address().unwrap();
    for _ in 0..30 {
        let metrics_text = send_http_get(address, "/metrics");
        assert_eq!(metrics_text.matches(&series_prefix).count(), PARTITION_COUNT);
    }
}
