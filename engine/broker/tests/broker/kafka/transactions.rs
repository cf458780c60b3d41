//! Tests of the transaction APIs, with and without KIP-890.

use uringlog_storage::batch::TransactionMarker;
use uringlog_storage::raw::ProducerId;

use crate::support::*;
use crate::txn_producer::TxnProducer;

on_both_backends! {
    read_committed_fetch_waits_for_marker_and_skips_aborted_records,
    new_producer_aborts_open_transaction_and_fences_old_producer,
    write_to_partition_not_added_to_transaction_is_rejected,
    stale_end_txn_does_not_end_the_next_transaction,
    transactional_offsets_become_visible_on_commit,
    transaction_that_times_out_is_aborted,
    recompressed_batch_stays_in_its_transaction,
    write_txn_markers_aborts_transaction_in_one_partition,
}

fn create_txn_producers(node: &mut TestNode) -> [TxnProducer; 2] {
    [false, true].map(|uses_kip_890| node.create_txn_producer(uses_kip_890).init_new_producer(node))
}

fn read_committed_fetch_waits_for_marker_and_skips_aborted_records(node: &mut TestNode) {
    for mut producer in create_txn_producers(node) {
        let topic = node.create_topic(2, &[]);
        let mut consumer = node.create_client();
        producer.produce_record(node, &topic, 0, 0, "aborted").unwrap();
        assert_eq!(producer.end_transaction(node, false), None);
        producer
            .produce_record(node, &topic, 0, (!producer.uses_kip_890).into(), "committed")
            .unwrap();
        producer.produce_record(node, &topic, 1, 0, "also committed").unwrap();
        node.produce_batch(&topic, 0, &build_batch(&[b"plain"])).unwrap();
        assert_eq!(node.read_committed(&topic, 0), (vec![], 2));
        let end_offsets = [0, 1].map(|isolation_level| {
            let response = node.client.call(
                &build_list_offsets_request(&topic, 0, -1).with_isolation_level(isolation_level),
            );
            response.unwrap().topics[0].partitions[0].offset
        });
        assert_eq!(end_offsets, [4, 2]);

        let correlation_id = consumer
            .send_request(&build_long_poll_request(&topic, &[(0, 2)]).with_isolation_level(1), 13)
            .unwrap();
        assert_eq!(producer.end_transaction(node, true), None);
        assert_eq!(
            decode_offsets(
                &collect_partitions(
                    consumer.receive_response::<FetchRequest>(13, correlation_id).unwrap()
                )[0]
            ),
            [2, 3, 4]
        );
        assert_eq!(node.read_committed(&topic, 0), (vec!["committed".into(), "plain".into()], 5));
        assert_eq!(node.read_committed(&topic, 1), (vec!["also committed".into()], 2));
    }
}

fn new_producer_aborts_open_transaction_and_fences_old_producer(node: &mut TestNode) {
    for mut old_producer in create_txn_producers(node) {
        let topic = node.create_topic(2, &[]);
        let group = node.create_group_id();
        old_producer.produce_record(node, &topic, 0, 0, "old").unwrap();
        let mut new_producer = old_producer.init_new_producer(node);
        new_producer.produce_record(node, &topic, 0, 0, "new").unwrap();
        for (partition, sequence) in [(0, 1), (1, 0)] {
            assert_eq!(
                old_producer.produce_record(node, &topic, partition, sequence, "zombie"),
                Err(InvalidProducerEpoch)
            );
        }
        assert_eq!(old_producer.commit_offset(node, &group, &topic, 1), Some(InvalidProducerEpoch));
        assert_eq!(
            [
                old_producer.end_transaction(node, true),
                old_producer.end_transaction_with_version(node, false, 1)
            ],
            [Some(ProducerFenced), Some(InvalidProducerEpoch)]
        );
        assert_eq!(new_producer.end_transaction(node, true), None);
        assert_eq!(
            [0, 1].map(|index| node.read_committed(&topic, index)),
            [(vec!["new".into()], 4), (vec![], 0)]
        );
    }
}

fn write_to_partition_not_added_to_transaction_is_rejected(node: &mut TestNode) {
    let topic = node.create_topic(2, &[]);
    let mut producer = node.create_txn_producer(false).init_new_producer(node);
    assert_eq!(
        producer.add_partitions_to_txn(node, &topic, &[1, 2], 3),
        [Some(OperationNotAttempted), Some(UnknownTopicOrPartition)]
    );
    producer.produce_record(node, &topic, 0, 0, "added").unwrap();
    let unregistered_request = producer.build_produce_request(&topic, 1, 0, "not added");
    assert_eq!(
        [10, 11].map(|version| TxnProducer::send_produce_request(
            node,
            &unregistered_request,
            version
        )),
        [Err(InvalidTxnState), Err(TransactionAbortable)]
    );
    assert_eq!(
        TxnProducer::send_produce_request(
            node,
            &unregistered_request.with_transactional_id(None),
            10
        ),
        Err(TransactionalIdAuthorizationFailed)
    );
    let idempotent_producer = BatchProducer {
        id: ProducerId(producer.producer_id),
        epoch: producer.epoch,
        base_sequence: 1,
    };
    assert_eq!(
        node.produce_batch(
            &topic,
            0,
            &build_timestamped_batch(Codec::None, Some(idempotent_producer), &[(1, b"v")])
        ),
        Err(InvalidTxnState)
    );
    assert_eq!(
        [true, true, false].map(|is_commit| producer.end_transaction(node, is_commit)),
        [None, None, Some(InvalidTxnState)]
    );
    assert_eq!(
        TxnProducer::send_produce_request(
            node,
            &producer.build_produce_request(&topic, 0, 1, "late"),
            10
        ),
        Err(InvalidTxnState)
    );
    assert_eq!([0, 1].map(|index| node.list_offset(&topic, index, -1).offset), [2, 0]);
}

fn stale_end_txn_does_not_end_the_next_transaction(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let mut producer = node.create_txn_producer(true).init_new_producer(node);
    assert_eq!(producer.produce_record(node, &topic, 0, 1, "gap"), Err(OutOfOrderSequenceNumber));
    producer.produce_record(node, &topic, 0, 0, "first").unwrap();
    let mut stale_producer = producer.clone();
    assert_eq!(
        [producer.end_transaction(node, true), stale_producer.clone().end_transaction(node, true)],
        [None; 2]
    );
    producer.produce_record(node, &topic, 0, 0, "second").unwrap();
    assert_eq!(stale_producer.end_transaction(node, true), Some(ProducerFenced));
    assert_eq!(node.read_committed(&topic, 0), (vec!["first".into()], 2));
}

fn transactional_offsets_become_visible_on_commit(node: &mut TestNode) {
    for mut producer in create_txn_producers(node) {
        let topic = node.create_topic(1, &[]);
        let group = node.create_group_id();
        for (offset, is_commit, expected) in [(5, true, 5), (6, false, 5)] {
            assert_eq!(producer.commit_offset(node, &group, &topic, offset), None);
            assert_eq!(node.fetch_stable_offset(&group, &topic), Err(UnstableOffsetCommit));
            assert_ne!(node.fetch_committed_offset(&group, &topic, 0), offset);
            assert_eq!(producer.end_transaction(node, is_commit), None);
            assert_eq!(node.fetch_stable_offset(&group, &topic), Ok(expected));
        }
        // The offset commit that is later in the `__consumer_offsets` log takes precedence, even if
        // the transaction of the earlier offset commit completes last.
        assert_eq!(producer.commit_offset(node, &group, &topic, 7), None);
        assert_eq!(node.commit_offset(&build_commit_request(&group, &topic, 0, 8)), None);
        assert_eq!(producer.end_transaction(node, true), None);
        assert_eq!(node.fetch_stable_offset(&group, &topic), Ok(8));
    }
}

fn transaction_that_times_out_is_aborted(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let mut producer = node.create_txn_producer(false);
    let excessive_timeout_request =
        producer.build_init_request().with_transaction_timeout_ms(900_001);
    assert_eq!(
        producer.init_producer_id(node, &excessive_timeout_request, 5),
        Some(InvalidTransactionTimeout)
    );
    assert_eq!(
        producer.init_producer_id(
            node,
            &excessive_timeout_request.with_transaction_timeout_ms(1500),
            5
        ),
        None
    );
    producer.produce_record(node, &topic, 0, 0, "timed out").unwrap();
    wait_until!(&*producer.describe_transaction(node).transaction_state == "CompleteAbort");
    assert_eq!(node.read_committed(&topic, 0), (vec![], 2));
    assert_eq!(producer.end_transaction(node, true), Some(ProducerFenced));
    assert_eq!(producer.init_producer_id(node, &producer.build_init_request(), 5), None);
    assert_eq!(producer.produce_record(node, &topic, 0, 0, "again"), Ok(2));
}

fn recompressed_batch_stays_in_its_transaction(node: &mut TestNode) {
    let topic = node.create_topic(1, &[("compression.type", "lz4")]);
    let mut producer = node.create_txn_producer(true).init_new_producer(node);
    producer.produce_record(node, &topic, 0, 0, "aborted").unwrap();
    assert_eq!(producer.end_transaction(node, false), None);
    assert_eq!(node.read_committed(&topic, 0), (vec![], 2));
}

fn write_txn_markers_aborts_transaction_in_one_partition(node: &mut TestNode) {
    let topic = node.create_topic(1, &[]);
    let producer = node.create_txn_producer(false).init_new_producer(node);
    let producer = producer.init_new_producer(node);
    producer.produce_record(node, &topic, 0, 0, "hanging").unwrap();
    let producer_state = node.describe_producers(&topic, 0).active_producers.remove(0);
    assert_eq!(
        (
            producer_state.producer_id.0,
            producer_state.producer_epoch,
            producer_state.current_txn_start_offset
        ),
        (producer.producer_id, 1, 0)
    );
    let marker = TransactionMarker {
        producer_id: ProducerId(producer.producer_id),
        producer_epoch: 1,
        is_commit: false,
        coordinator_epoch: 3,
    };
    assert_eq!(
        node.write_marker(&topic, TransactionMarker { producer_epoch: 0, ..marker }),
        Some(InvalidProducerEpoch)
    );
    assert_eq!(node.write_marker(&topic, marker), None);
    assert_eq!(
        node.write_marker(&topic, TransactionMarker { coordinator_epoch: -1, ..marker }),
        Some(TransactionCoordinatorFenced)
    );
    assert_eq!(node.read_committed(&topic, 0), (vec![], 2));
}
