//! Helpers that build and send the requests of a transactional producer.

use uringlog_storage::batch::TransactionMarker;
use uringlog_storage::raw::ProducerId;
use uringlog_wire::fetch::AbortFilter;
use uringlog_wire::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use uringlog_wire::messages::describe_transactions_response::TransactionState;
use uringlog_wire::messages::offset_fetch_request::OffsetFetchRequestTopic;
use uringlog_wire::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};

use crate::support::*;

#[derive(Clone, Debug)]
pub(crate) struct TxnProducer {
    pub(crate) transactional_id: TransactionalId,
    pub(crate) producer_id: i64,
    pub(crate) epoch: i16,
    pub(crate) uses_kip_890: bool,
}

/// Calls `send_request` until `get_error_code` returns a non-retriable code, and returns the last
/// response.
#[track_caller]
pub(crate) fn retry_request<R>(
    mut send_request: impl FnMut() -> R,
    get_error_code: impl Fn(&R) -> i16,
) -> R {
    let retriable_errors = [
        ConcurrentTransactions,
        CoordinatorLoadInProgress,
        CoordinatorNotAvailable,
        NotCoordinator,
        NotEnoughReplicas,
    ];
    let mut last_response = None;
    wait_until!({
        decode_error_code(get_error_code(last_response.insert(send_request())))
            .is_none_or(|error| !retriable_errors.contains(&error))
    });
    last_response.unwrap()
}

impl TestNode {
    /// Returns a `TxnProducer` with a unique `transactional_id` that has not sent InitProducerId.
    pub(crate) fn create_txn_producer(&mut self, uses_kip_890: bool) -> TxnProducer {
        let producer = TxnProducer {
            transactional_id: TransactionalId(generate_topic_name().0),
            producer_id: -1,
            epoch: -1,
            uses_kip_890,
        };
        let request = FindCoordinatorRequest::default()
            .with_key_type(1)
            .with_key(producer.transactional_id.0.clone());
        retry_request(
            || self.client.call_with_version(&request, 3).unwrap(),
            |response| response.error_code,
        );
        producer
    }

    /// Sends one `read_committed` fetch for `partition` from offset 0, and returns the committed
    /// record values and the last stable offset.
    pub(crate) fn read_committed(
        &mut self,
        topic: &TestTopic,
        partition: i32,
    ) -> (Vec<String>, i64) {
        let partition_data = self
            .fetch_partitions(
                &build_fetch_request(topic, &[(partition, 0)]).with_isolation_level(1),
            )
            .remove(0);
        let mut abort_filter =
            AbortFilter::new(partition_data.aborted_transactions.clone().unwrap());
        let committed_records = decode_records(&partition_data).into_iter().filter(
            |FetchedRecord { batch, key, offset, .. }| {
                let is_abort_marker = batch.is_control() && key.as_ref().unwrap()[3] == 0;
                let producer = batch.producer().filter(|_| batch.is_transactional());
                !(producer.is_some_and(|producer| {
                    abort_filter.is_aborted(producer.id.0, *offset, is_abort_marker)
                }) || batch.is_control())
            },
        );
        (
            committed_records
                .map(|record| String::from_utf8(record.value.unwrap()).unwrap())
                .collect(),
            partition_data.last_stable_offset,
        )
    }

    /// Fetches the committed offset of `group` for partition 0, with `require_stable` set.
    pub(crate) fn fetch_stable_offset(
        &mut self,
        group: &GroupId,
        topic: &TestTopic,
    ) -> Result<i64, ResponseError> {
        let request_topic = OffsetFetchRequestTopic::default()
            .with_name(topic.name.clone())
            .with_partition_indexes(vec![0]);
        let request = OffsetFetchRequest::default()
            .with_group_id(group.clone())
            .with_topics(Some(vec![request_topic]));
        let request = request.with_require_stable(true);
        let partition_response = retry_request(
            || self.client.call_with_version(&request, 7).unwrap(),
            |response| response.error_code,
        )
        .topics
        .remove(0)
        .partitions
        .remove(0);
        decode_error_code(partition_response.error_code)
            .map_or(Ok(partition_response.committed_offset), Err)
    }

    pub(crate) fn write_marker(
        &mut self,
        topic: &TestTopic,
        marker: TransactionMarker,
    ) -> Option<ResponseError> {
        let topics = vec![
            write_txn_markers_request::WritableTxnMarkerTopic::default()
                .with_name(topic.name.clone())
                .with_partition_indexes(vec![0]),
        ];
        let request_marker = write_txn_markers_request::WritableTxnMarker::default()
            .with_producer_id(marker.producer_id.0.into())
            .with_producer_epoch(marker.producer_epoch)
            .with_transaction_result(marker.is_commit)
            .with_coordinator_epoch(marker.coordinator_epoch);
        let request = WriteTxnMarkersRequest::default()
            .with_markers(vec![request_marker.with_topics(topics)]);
        decode_error_code(
            self.client.call_with_version(&request, 1).unwrap().markers[0].topics[0].partitions[0]
                .error_code,
        )
    }

    pub(crate) fn describe_producers(
        &mut self,
        topic: &TestTopic,
        partition: i32,
    ) -> describe_producers_response::PartitionResponse {
        let request_topic = describe_producers_request::TopicRequest::default()
            .with_name(topic.name.clone())
            .with_partition_indexes(vec![partition]);
        self.client
            .call(&DescribeProducersRequest::default().with_topics(vec![request_topic]))
            .unwrap()
            .topics
            .remove(0)
            .partitions
            .remove(0)
    }
}

impl TxnProducer {
    pub(crate) fn build_init_request(&self) -> InitProducerIdRequest {
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(self.transactional_id.clone()));
        request
            .with_transaction_timeout_ms(600_000)
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
    }

    pub(crate) fn init_producer_id(
        &mut self,
        node: &mut TestNode,
        request: &InitProducerIdRequest,
        version: i16,
    ) -> Option<ResponseError> {
        let response = retry_request(
            || node.client.call_with_version(request, version).unwrap(),
            |response| response.error_code,
        );
        if response.error_code == 0 {
            self.producer_id = response.producer_id.0;
            self.epoch = response.producer_epoch;
        }
        decode_error_code(response.error_code)
    }

    /// Initializes and returns a new producer with the same `transactional_id`, which fences
    /// `self`.
    pub(crate) fn init_new_producer(&self, node: &mut TestNode) -> Self {
        let mut producer = Self { producer_id: -1, epoch: -1, ..self.clone() };
        assert_eq!(producer.init_producer_id(node, &producer.build_init_request(), 5), None);
        producer
    }

    /// Sends AddPartitionsToTxn for `partitions`, and returns their errors sorted by partition
    /// index.
    pub(crate) fn add_partitions_to_txn(
        &self,
        node: &mut TestNode,
        topic: &TestTopic,
        partitions: &[i32],
        version: i16,
    ) -> Vec<Option<ResponseError>> {
        let topic = AddPartitionsToTxnTopic::default()
            .with_name(topic.name.clone())
            .with_partitions(partitions.into());
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.transactional_id.clone())
            .with_v3_and_below_producer_id(self.producer_id.into())
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(vec![topic]);
        let send_request = || {
            node.client
                .call_with_version(&request, version)
                .unwrap()
                .results_by_topic_v3_and_below
                .remove(0)
                .results_by_partition
        };
        let mut partition_results = retry_request(send_request, |partition_results| {
            partition_results[0].partition_error_code
        });
        partition_results.sort_by_key(|result| result.partition_index);
        partition_results
            .iter()
            .map(|result| decode_error_code(result.partition_error_code))
            .collect()
    }

    pub(crate) fn add_offsets_to_txn(
        &self,
        node: &mut TestNode,
        group: &GroupId,
        version: i16,
    ) -> Option<ResponseError> {
        let request = AddOffsetsToTxnRequest::default()
            .with_transactional_id(self.transactional_id.clone())
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
            .with_group_id(group.clone());
        decode_error_code(retry_request(
            || node.client.call_with_version(&request, version).unwrap().error_code,
            |error_code| *error_code,
        ))
    }

    pub(crate) fn build_produce_request(
        &self,
        topic: &TestTopic,
        partition: i32,
        first_sequence: i32,
        value: &str,
    ) -> ProduceRequest {
        let mut builder = BatchBuilder::default();
        builder.push(get_unix_time_ms(), Some(b"key"), Some(value.as_bytes()), &[]);
        let batch = builder.finish_in_transaction(
            Codec::None,
            BatchProducer {
                id: ProducerId(self.producer_id),
                epoch: self.epoch,
                base_sequence: first_sequence,
            },
        );
        build_produce_request(topic, -1, &[(partition, &batch.into())])
            .with_transactional_id(Some(self.transactional_id.clone()))
    }

    pub(crate) fn send_produce_request(
        node: &mut TestNode,
        request: &ProduceRequest,
        version: i16,
    ) -> Result<i64, ResponseError> {
        let result = retry_request(
            || take_first_partition(node.client.call_with_version(request, version).unwrap()),
            |result| result.error_code,
        );
        decode_error_code(result.error_code).map_or(Ok(result.base_offset), Err)
    }

    /// Produces `value` as one transactional record. Sends AddPartitionsToTxn first unless
    /// `uses_kip_890` is true.
    pub(crate) fn produce_record(
        &self,
        node: &mut TestNode,
        topic: &TestTopic,
        partition: i32,
        sequence: i32,
        value: &str,
    ) -> Result<i64, ResponseError> {
        if !self.uses_kip_890 {
            self.add_partitions_to_txn(node, topic, &[partition], 3);
        }
        Self::send_produce_request(
            node,
            &self.build_produce_request(topic, partition, sequence, value),
            if self.uses_kip_890 { 13 } else { 10 },
        )
    }

    pub(crate) fn build_commit_request(
        &self,
        group: &GroupId,
        topic: &TestTopic,
        partition: i32,
        offset: i64,
    ) -> TxnOffsetCommitRequest {
        let partitions = vec![
            TxnOffsetCommitRequestPartition::default()
                .with_partition_index(partition)
                .with_committed_offset(offset),
        ];
        let topics = vec![
            TxnOffsetCommitRequestTopic::default()
                .with_name(topic.name.clone())
                .with_topic_id(topic.id)
                .with_partitions(partitions),
        ];
        TxnOffsetCommitRequest::default()
            .with_transactional_id(self.transactional_id.clone())
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
            .with_group_id(group.clone())
            .with_topics(topics)
    }

    pub(crate) fn send_commit_request(
        node: &mut TestNode,
        request: &TxnOffsetCommitRequest,
        version: i16,
    ) -> Option<ResponseError> {
        decode_error_code(retry_request(
            || {
                node.client.call_with_version(request, version).unwrap().topics[0].partitions[0]
                    .error_code
            },
            |code| *code,
        ))
    }

    pub(crate) fn commit_offset(
        &self,
        node: &mut TestNode,
        group: &GroupId,
        topic: &TestTopic,
        offset: i64,
    ) -> Option<ResponseError> {
        if !self.uses_kip_890 {
            self.add_offsets_to_txn(node, group, 3);
        }
        Self::send_commit_request(
            node,
            &self.build_commit_request(group, topic, 0, offset),
            if self.uses_kip_890 { 6 } else { 3 },
        )
    }

    /// Sends EndTxn and waits until the transaction markers are written.
    pub(crate) fn end_transaction_with_version(
        &mut self,
        node: &mut TestNode,
        is_commit: bool,
        version: i16,
    ) -> Option<ResponseError> {
        let request = EndTxnRequest::default()
            .with_transactional_id(self.transactional_id.clone())
            .with_producer_id(self.producer_id.into())
            .with_producer_epoch(self.epoch)
            .with_committed(is_commit);
        let response = retry_request(
            || node.client.call_with_version(&request, version).unwrap(),
            |response| response.error_code,
        );
        if response.error_code == 0 && version >= 5 {
            self.producer_id = response.producer_id.0;
            self.epoch = response.producer_epoch;
        }
        wait_until!(!self.describe_transaction(node).transaction_state.starts_with("Prepare"));
        decode_error_code(response.error_code)
    }

    pub(crate) fn end_transaction(
        &mut self,
        node: &mut TestNode,
        is_commit: bool,
    ) -> Option<ResponseError> {
        self.end_transaction_with_version(node, is_commit, if self.uses_kip_890 { 5 } else { 3 })
    }

    pub(crate) fn describe_transaction(&self, node: &mut TestNode) -> TransactionState {
        let request = DescribeTransactionsRequest::default()
            .with_transactional_ids(vec![self.transactional_id.clone()]);
        retry_request(
            || node.client.call(&request).unwrap().transaction_states.remove(0),
            |transaction_state| transaction_state.error_code,
        )
    }
}
