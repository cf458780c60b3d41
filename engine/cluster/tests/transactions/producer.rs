//! A simulated transactional producer, which has one request in flight and retries the request
//! every `RETRY_INTERVAL` until a response arrives.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use uringlog_cluster::transactions::{
    ProducerIdAndEpoch, TxnEnvelope, TxnRequest, TxnWriteContext,
};
use uringlog_cluster::{
    CoordinatorMessage, OFFSETS_TOPIC, TRANSACTIONS_TOPIC, TxnWrite, TxnWritePayload,
    find_coordinator_partition, groups,
};
use uringlog_storage::batch::{self, BatchBuilder, CheckedBatch, Codec};
use uringlog_storage::config::LogConfig;
use uringlog_storage::raw::PartitionId;
use uringlog_wire::ResponseError::{self, *};
use uringlog_wire::messages::OffsetCommitRequest;
use uringlog_wire::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};

use crate::checker::{AtomicityChecker, Transaction};
use crate::node::{TopicCatalog, get_partition_id};

pub(crate) const TRANSACTIONAL_IDS: [&str; 3] = ["a", "b", "c"];
pub(crate) const TRANSACTION_TIMEOUT_MS: i32 = 3000;
const RETRY_INTERVAL: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ProducerStep {
    InitProducerId,
    AddPartition(PartitionId),
    /// Writes one record, whose key is the transactional id and whose value is the transaction
    /// index.
    Write(PartitionId),
    /// Commits the transaction index as an offset of the group named after the transactional id.
    CommitOffsets,
    EndTxn(bool),
}

/// A producer's request, as carried by the simulated network.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ProducerRequest {
    pub(crate) request_id: u64,
    pub(crate) transactional_id: &'static str,
    pub(crate) uses_kip_890: bool,
    pub(crate) producer: Option<ProducerIdAndEpoch>,
    pub(crate) step: ProducerStep,
    pub(crate) transaction_index: usize,
    pub(crate) sequence: i32,
}

/// The result of a `ProducerRequest`. InitProducerId and EndTxn return the new producer id and
/// epoch.
pub(crate) type ProducerResult = Result<Option<ProducerIdAndEpoch>, ResponseError>;

pub(crate) fn get_group_partition(transactional_id: &str) -> PartitionId {
    find_coordinator_partition(&TopicCatalog, OFFSETS_TOPIC, transactional_id).unwrap()
}

impl ProducerRequest {
    pub(crate) fn into_message(self, now_ms: i64) -> (PartitionId, CoordinatorMessage<u64>) {
        let Self { request_id, transactional_id, uses_kip_890, step, .. } = self;
        let get_producer_id_and_epoch =
            || self.producer.expect("every step except Init requires a producer id");
        let build_transaction_message = |request| {
            (
                find_coordinator_partition(&TopicCatalog, TRANSACTIONS_TOPIC, transactional_id)
                    .unwrap(),
                CoordinatorMessage::Transaction(
                    request_id,
                    TxnEnvelope { transactional_id: transactional_id.into(), request },
                ),
            )
        };
        let build_write_message = |payload| {
            CoordinatorMessage::TxnWrite(TxnWrite {
                request_id,
                txn_context: TxnWriteContext {
                    transactional_id: transactional_id.into(),
                    producer: get_producer_id_and_epoch(),
                    adds_partition: uses_kip_890,
                },
                payload,
            })
        };
        match step {
            ProducerStep::InitProducerId => build_transaction_message(TxnRequest::InitProducerId {
                timeout_ms: TRANSACTION_TIMEOUT_MS,
                previous_producer: self.producer,
            }),
            ProducerStep::AddPartition(partition) => build_transaction_message(
                TxnRequest::AddPartitions(get_producer_id_and_epoch(), vec![partition]),
            ),
            ProducerStep::EndTxn(is_commit) => build_transaction_message(TxnRequest::EndTxn {
                producer: get_producer_id_and_epoch(),
                is_commit,
                bumps_epoch: uses_kip_890,
            }),
            ProducerStep::Write(partition) => {
                let mut builder = BatchBuilder::default();
                let ProducerIdAndEpoch { id: producer_id, epoch } = get_producer_id_and_epoch();
                builder.push(
                    now_ms,
                    Some(transactional_id.as_bytes()),
                    Some(&self.transaction_index.to_be_bytes()),
                    &[],
                );
                let batch_bytes = builder.finish_in_transaction(
                    Codec::None,
                    batch::BatchProducer { id: producer_id, epoch, base_sequence: self.sequence },
                );
                let batch = CheckedBatch::new(
                    batch_bytes[..].into(),
                    &LogConfig::new([]).unwrap(),
                    now_ms,
                    &mut Vec::new(),
                );
                (partition, build_write_message(TxnWritePayload::Batch(batch.unwrap())))
            }
            ProducerStep::CommitOffsets => {
                let request_partition = OffsetCommitRequestPartition::default()
                    .with_committed_offset(self.transaction_index as i64);
                let request_topic = OffsetCommitRequestTopic::default()
                    .with_name(uringlog_wire::messages::TopicName("plain".into()))
                    .with_partitions(vec![request_partition]);
                let commit_request = OffsetCommitRequest::default()
                    .with_group_id(uringlog_wire::messages::GroupId(transactional_id.into()))
                    .with_topics(vec![request_topic]);
                let request = groups::GroupRequest::TxnCommitOffsets(
                    get_producer_id_and_epoch().id,
                    commit_request,
                );
                (
                    get_group_partition(transactional_id),
                    build_write_message(TxnWritePayload::Offsets(Box::new(
                        groups::GroupEnvelope { client: Default::default(), version: 8, request },
                    ))),
                )
            }
        }
    }
}

pub(crate) struct Producer {
    pub(crate) transactional_id: &'static str,
    uses_kip_890: bool,
    producer_id_and_epoch: Option<ProducerIdAndEpoch>,
    next_sequences: BTreeMap<PartitionId, i32>,
    transaction_index: usize,
    steps: VecDeque<ProducerStep>,
    /// The request id and retry deadline of `steps[0]`, or `None` if its request has not been sent.
    pub(crate) in_flight_request: Option<(u64, Duration)>,
    pub(crate) is_fenced: bool,
}

impl Producer {
    pub(crate) fn new(transactional_id: &'static str, uses_kip_890: bool) -> Self {
        Self {
            transactional_id,
            uses_kip_890,
            producer_id_and_epoch: None,
            next_sequences: BTreeMap::new(),
            transaction_index: 0,
            steps: [ProducerStep::InitProducerId].into(),
            in_flight_request: None,
            is_fenced: false,
        }
    }

    fn begin_transaction(&mut self, rng: &mut fastrand::Rng, checker: &mut AtomicityChecker) {
        let topic_names = ["plain"]
            .into_iter()
            .chain((0..rng.u8(..4)).map(|_| ["plain", "keyed"][rng.usize(..2)]));
        let written_partitions: Vec<_> = Vec::from_iter(topic_names)
            .into_iter()
            .map(|topic| get_partition_id(topic, rng.u32(..2)))
            .collect();
        let has_offsets = rng.bool();
        let offset_step = has_offsets
            .then_some((get_group_partition(self.transactional_id), ProducerStep::CommitOffsets));
        for (partition, step) in written_partitions
            .iter()
            .map(|partition| (*partition, ProducerStep::Write(*partition)))
            .chain(offset_step)
        {
            self.steps
                .extend((!self.uses_kip_890).then_some(ProducerStep::AddPartition(partition)));
            self.steps.push_back(step);
        }
        self.steps.push_back(ProducerStep::EndTxn(rng.u8(..4) > 0));
        self.transaction_index = checker.transactions.len();
        checker.transactions.push(Transaction {
            transactional_id: self.transactional_id,
            written_partitions,
            has_offsets,
            ..Transaction::default()
        });
    }

    /// Returns the request to send or retry at `now`, if any. A new request takes `request_id`.
    pub(crate) fn poll_request(
        &mut self,
        now: Duration,
        request_id: u64,
        rng: &mut fastrand::Rng,
        checker: &mut AtomicityChecker,
    ) -> Option<ProducerRequest> {
        if self.in_flight_request.is_some_and(|(_, retry_deadline)| now < retry_deadline) {
            return None;
        } else if self.steps.is_empty() {
            self.begin_transaction(rng, checker);
        }
        let request_id = self.in_flight_request.map_or(request_id, |(request_id, _)| request_id);
        let step = self.steps[0];
        self.in_flight_request = Some((request_id, now + RETRY_INTERVAL));
        if step == ProducerStep::EndTxn(true) {
            checker.transactions[self.transaction_index].is_commit_requested = true;
        }
        let sequence = if let ProducerStep::Write(partition) = step {
            self.next_sequences.get(&partition).copied().unwrap_or(0)
        } else {
            0
        };
        Some(ProducerRequest {
            request_id,
            transactional_id: self.transactional_id,
            uses_kip_890: self.uses_kip_890,
            producer: self.producer_id_and_epoch,
            step,
            transaction_index: self.transaction_index,
            sequence,
        })
    }

    /// Abandons the open transaction, as a Kafka client does after a request timeout. The timed-out
    /// request may still reach the broker.
    pub(crate) fn abandon_transaction(&mut self) {
        if !matches!(
            self.steps.front(),
            None | Some(ProducerStep::InitProducerId | ProducerStep::EndTxn(_))
        ) {
            self.steps = [if self.uses_kip_890 {
                ProducerStep::EndTxn(false)
            } else {
                ProducerStep::InitProducerId
            }]
            .into();
            self.in_flight_request = None;
        }
    }

    pub(crate) fn handle_response(
        &mut self,
        result: ProducerResult,
        checker: &mut AtomicityChecker,
    ) {
        let step = self.steps[0];
        match result {
            Ok(identity) => {
                if identity.is_some() && identity != self.producer_id_and_epoch {
                    self.producer_id_and_epoch = identity;
                    self.next_sequences = BTreeMap::new();
                }
                match step {
                    ProducerStep::Write(partition) => {
                        *self.next_sequences.entry(partition).or_default() += 1
                    }
                    ProducerStep::EndTxn(true) => {
                        checker.transactions[self.transaction_index].is_acknowledged = true
                    }
                    _ => {}
                }
                self.steps.pop_front();
                self.in_flight_request = None;
            }
            Err(ConcurrentTransactions | CoordinatorNotAvailable | KafkaStorageError) => {}
            Err(
                ProducerFenced
                | InvalidProducerEpoch
                | InvalidTxnState
                | TransactionAbortable
                | OutOfOrderSequenceNumber,
            ) => {
                self.is_fenced = step == ProducerStep::InitProducerId;
                self.steps = [ProducerStep::InitProducerId].into();
                self.in_flight_request = None;
            }
            Err(InvalidProducerIdMapping) => {
                checker.evicted_request_count += 1;
                self.steps = [ProducerStep::InitProducerId].into();
                self.in_flight_request = None;
            }
            Err(error) => {
                panic!(
                    "{step:?} of {} failed with unexpected error {error:?}",
                    self.transactional_id
                )
            }
        }
    }
}
