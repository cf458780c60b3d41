//! Differential test steps that send transaction requests, with and without KIP-890. Each step
//! waits until the resulting transaction markers are written.

use std::collections::{BTreeMap, BTreeSet};

use super::DifferentialClient;
use crate::support::*;
use crate::txn_producer::{TxnProducer, retry_request};

pub(super) struct TxnTestState {
    /// A topic with two partitions that no step deletes.
    topic: TestTopic,
    producers: [TxnProducer; 3],
    /// The next sequence number, by producer index, epoch and partition.
    next_sequences: BTreeMap<(usize, i16, i32), i32>,
}

impl TxnTestState {
    pub(super) fn new(node: &mut TestNode, name_prefix: &str) -> Self {
        let mut producer_number = 0;
        let producers = [false, true, true].map(|uses_kip_890| {
            producer_number += 1;
            TxnProducer {
                transactional_id: build_str_bytes(&format!("{name_prefix}-{producer_number}"))
                    .into(),
                ..node.create_txn_producer(uses_kip_890)
            }
        });
        retry_request(
            || node.client.call(&ListTransactionsRequest::default()).unwrap().error_code,
            |error_code| *error_code,
        );
        Self { topic: node.create_topic(2, &[]), producers, next_sequences: BTreeMap::new() }
    }
}

impl DifferentialClient {
    fn record_error(&mut self, error: Option<ResponseError>) -> String {
        self.record_error_code(error.map_or(0, |error| error.code()))
    }

    /// Returns the index in `producers` of the producer with `producer_id`.
    fn find_producer_index(&self, producer_id: i64) -> Option<usize> {
        self.transactions.producers.iter().position(|producer| producer.producer_id == producer_id)
    }

    pub(super) fn run_transaction_step(&mut self) -> String {
        let producer_index = self.rng.usize(..3);
        let mutation = self.choose_weighted_value(
            "none",
            &["older epoch", "older epoch", "newer epoch", "unknown id"],
        );
        let mut producer = self.transactions.producers[producer_index].clone();
        match mutation {
            _ if producer.producer_id < 0 => {
                producer.producer_id = 1 << 40;
                producer.epoch = 0;
            }
            "older epoch" => producer.epoch = (producer.epoch - self.rng.i16(1..3)).max(0),
            "newer epoch" => producer.epoch += 1,
            "unknown id" => producer.producer_id += 1 << 40,
            _ => {}
        }
        // Producer 0 never uses KIP-890, producer 1 always does, and producer 2 chooses per
        // request.
        producer.uses_kip_890 &= producer_index == 1 || self.rng.bool();
        let description =
            format!("producer {producer_index} at epoch {}, mutation {mutation}", producer.epoch);
        let step_result = match self.rng.u32(..100) {
            0..7 => self.init_producer_id(producer_index, producer),
            7..20 => self.add_partitions_to_txn(&producer),
            // Kafka stores the sequence number of a write with a newer epoch, and then rejects the
            // writes of the current producer.
            20..42 if mutation == "newer epoch" => "skipped".into(),
            20..42 => self.produce_transactional_record(producer_index, &producer),
            42..47 => self.add_offsets_to_txn(&producer),
            47..57 => self.commit_offset_in_transaction(&producer),
            57..72 => self.end_transaction(producer_index, producer),
            72..82 => self.read_transactions(),
            82..86 => self.fetch_stable_offset(),
            86..91 => self.describe_transaction(&producer),
            91..95 => self.list_transactions(),
            _ => self.describe_producers(),
        };
        format!("{description}: {step_result}")
    }

    fn init_producer_id(&mut self, producer_index: usize, mut producer: TxnProducer) -> String {
        let version = self.rng.i16(0..=5);
        let timeout_ms = self.choose_weighted_value(600_000, &[0, 900_001, 800_000]);
        let transaction_state = producer.describe_transaction(&mut self.node);
        // Kafka lets InitProducerId with a stale epoch abort an ongoing transaction before it
        // fences the sender, so only the current epoch is sent in state Ongoing.
        let can_send_epoch = &*transaction_state.transaction_state != "Ongoing"
            || transaction_state.producer_epoch == producer.epoch;
        if version < 3 || self.rng.bool() || !can_send_epoch {
            producer.producer_id = -1;
            producer.epoch = -1;
        }
        let request = producer.build_init_request().with_transaction_timeout_ms(timeout_ms);
        let response_error = producer.init_producer_id(&mut self.node, &request, version);
        let description = format!(
            "init v{version} from {}, {timeout_ms} ms: {} {}",
            request.producer_epoch,
            self.record_error(response_error),
            producer.epoch
        );
        if response_error.is_none() {
            let stored_producer = &mut self.transactions.producers[producer_index];
            stored_producer.producer_id = producer.producer_id;
            stored_producer.epoch = producer.epoch;
        }
        description
    }

    fn add_partitions_to_txn(&mut self, producer: &TxnProducer) -> String {
        let version = self.rng.i16(0..=3);
        let valid_partitions = self.choose_random_value(&[&[0][..], &[1], &[0, 1]]);
        let partitions = self.choose_weighted_value(valid_partitions, &[&[0, 5]]);
        let partition_errors = producer.add_partitions_to_txn(
            &mut self.node,
            &self.transactions.topic,
            partitions,
            version,
        );
        format!(
            "add partitions v{version} {partitions:?}: {:?}",
            Vec::from_iter(partition_errors.into_iter().map(|error| self.record_error(error)))
        )
    }

    fn produce_transactional_record(
        &mut self,
        producer_index: usize,
        producer: &TxnProducer,
    ) -> String {
        let index = self.rng.i32(0..2);
        let version = self.rng.i16(if producer.uses_kip_890 { 12..=13 } else { 3..=11 });
        let next_sequence = self
            .transactions
            .next_sequences
            .get(&(producer_index, producer.epoch, index))
            .copied()
            .unwrap_or(0);
        let request = producer.build_produce_request(
            &self.transactions.topic,
            index,
            next_sequence,
            &next_sequence.to_string(),
        );
        let result = TxnProducer::send_produce_request(&mut self.node, &request, version);
        let retry_result = (result.is_ok() && self.rng.bool())
            .then(|| TxnProducer::send_produce_request(&mut self.node, &request, version));
        self.transactions.next_sequences.insert(
            (producer_index, producer.epoch, index),
            next_sequence + i32::from(result.is_ok()),
        );
        format!(
            "write v{version} {index} at {next_sequence}: {} {:?} {retry_result:?}",
            self.record_error(result.err()),
            result.ok()
        )
    }

    fn add_offsets_to_txn(&mut self, producer: &TxnProducer) -> String {
        let identity = self.choose_group_identity(0..4, false);
        let version = self.rng.i16(0..=4);
        let response_error = producer.add_offsets_to_txn(&mut self.node, &identity.group, version);
        format!(
            "add offsets v{version} {}: {}",
            identity.description,
            self.record_error(response_error)
        )
    }

    fn commit_offset_in_transaction(&mut self, producer: &TxnProducer) -> String {
        let version = self.rng.i16(if producer.uses_kip_890 { 5..=6 } else { 0..=4 });
        let identity = self.choose_group_identity(0..4, true);
        let partition = self.choose_weighted_value(0, &[1, 7]);
        let offset = self.rng.i64(0..100);
        // Kafka and uringlog map groups to `__consumer_offsets` partitions differently, so only
        // AddOffsetsToTxn guarantees that both add the partition of `identity.group`.
        let add_offsets_error = (!producer.uses_kip_890)
            .then(|| producer.add_offsets_to_txn(&mut self.node, &identity.group, 3));
        let mut request = producer.build_commit_request(
            &identity.group,
            &self.transactions.topic,
            partition,
            offset,
        );
        if version >= 3 {
            request.member_id = identity.member_id;
            request.group_instance_id = identity.instance_id;
            request.generation_id_or_member_epoch = identity.generation;
        }
        let response_error = TxnProducer::send_commit_request(&mut self.node, &request, version);
        format!(
            "commit v{version} {} {partition} {offset}: {add_offsets_error:?} {}",
            identity.description,
            self.record_error(response_error)
        )
    }

    fn end_transaction(&mut self, producer_index: usize, mut producer: TxnProducer) -> String {
        let is_commit = self.rng.bool();
        let version = if producer.uses_kip_890 { 5 } else { self.rng.i16(0..=4) };
        let response_error =
            producer.end_transaction_with_version(&mut self.node, is_commit, version);
        if response_error.is_none() {
            self.transactions.producers[producer_index].epoch = producer.epoch;
        }
        format!(
            "end v{version} {is_commit}: {} {}",
            self.record_error(response_error),
            producer.epoch
        )
    }

    fn read_transactions(&mut self) -> String {
        let topic = self.transactions.topic.clone();
        let index = self.rng.i32(0..2);
        let isolation_level = self.rng.i8(0..=1);
        let [end_offset, first_offset] = [-1, 0].map(|timestamp| {
            self.node
                .client
                .call(
                    &build_list_offsets_request(&topic, index, timestamp)
                        .with_isolation_level(isolation_level),
                )
                .unwrap()
                .topics[0]
                .partitions[0]
                .offset
        });
        let fetch_offset = (end_offset + 1 - self.rng.i64(0..12)).max(0);
        let version = self.rng.i16(4..=18);
        let request = build_fetch_request(&topic, &[(index, fetch_offset)])
            .with_isolation_level(isolation_level);
        let partition_data =
            collect_partitions(self.node.client.call_with_version(&request, version).unwrap())
                .remove(0);
        let partition_summary = (partition_data.error_code == 0).then(|| {
            let aborted_transactions =
                partition_data.aborted_transactions.iter().flatten().filter(|transaction| {
                    transaction.first_offset < end_offset && fetch_offset < end_offset
                });
            let aborted_transactions: Vec<_> = aborted_transactions
                .map(|transaction| {
                    (self.find_producer_index(transaction.producer_id.0), transaction.first_offset)
                })
                .collect();
            let batches = decode_records(&partition_data).into_iter().map(
                |FetchedRecord { offset, key, batch, .. }| {
                    (
                        offset,
                        key,
                        batch.is_control(),
                        batch.producer().map(|producer| {
                            (
                                self.find_producer_index(producer.id.0),
                                producer.epoch,
                                producer.base_sequence,
                            )
                        }),
                    )
                },
            );
            (
                partition_data.high_watermark,
                partition_data.last_stable_offset,
                aborted_transactions,
                batches.collect::<Vec<_>>(),
            )
        });
        format!(
            "read v{version} {index} at {fetch_offset}, level {isolation_level}: {end_offset} {first_offset} {} {partition_summary:?}",
            self.record_error_code(partition_data.error_code)
        )
    }

    fn fetch_stable_offset(&mut self) -> String {
        let identity = self.choose_group_identity(0..4, false);
        let topic = self.transactions.topic.clone();
        let result = self.node.fetch_stable_offset(&identity.group, &topic);
        format!(
            "stable offset of {}: {} {:?}",
            identity.description,
            self.record_error(result.err()),
            result.ok()
        )
    }

    fn describe_transaction(&mut self, producer: &TxnProducer) -> String {
        let state = producer.describe_transaction(&mut self.node);
        let matching_topics =
            state.topics.iter().filter(|topic| topic.topic == self.transactions.topic.name);
        let partitions: BTreeSet<_> = matching_topics.flat_map(|topic| &topic.partitions).collect();
        let summary = (
            state.producer_epoch,
            state.transaction_timeout_ms,
            state.transaction_start_time_ms > 0,
            state.topics.len(),
            partitions,
        );
        format!(
            "describe: {} {} {summary:?}",
            self.record_error_code(state.error_code),
            state.transaction_state
        )
    }

    fn list_transactions(&mut self) -> String {
        let state_filters = self.choose_random_value(&[
            &[][..],
            &["Ongoing"],
            &["Empty", "CompleteAbort", "Dead"],
            &["ongoing"],
        ]);
        let id_pattern = self.choose_weighted_value("-.", &["-[12]", "", "("]);
        let age_ms = self.choose_weighted_value(-1, &[3_600_000]);
        let producer_ids = self
            .choose_weighted_value(0..0, std::slice::from_ref(&(0..1)))
            .map(|producer_index| self.transactions.producers[producer_index].producer_id.into());
        let request = ListTransactionsRequest::default()
            .with_state_filters(state_filters.iter().map(|state| build_str_bytes(state)).collect())
            .with_producer_id_filters(producer_ids.collect());
        let request = request
            .with_transactional_id_pattern(Some(build_str_bytes(&format!(
                "{}{id_pattern}",
                self.name_prefix
            ))))
            .with_duration_filter(age_ms);
        let response = self.node.client.call(&request).unwrap();
        let transactions: BTreeSet<_> = response
            .transaction_states
            .iter()
            .map(|transaction| {
                (
                    &transaction.transactional_id,
                    self.find_producer_index(transaction.producer_id.0),
                    &transaction.transaction_state,
                )
            })
            .collect();
        format!(
            "list {state_filters:?} {id_pattern} {age_ms}: {} {:?} {transactions:?}",
            self.record_error_code(response.error_code),
            response.unknown_state_filters
        )
    }

    fn describe_producers(&mut self) -> String {
        let topic = self.transactions.topic.clone();
        let index = self.choose_partition();
        let response = self.node.describe_producers(&topic, index);
        let producer_states: BTreeSet<_> = response
            .active_producers
            .iter()
            .map(|state| {
                (
                    self.find_producer_index(state.producer_id.0),
                    state.producer_epoch,
                    state.last_sequence,
                    state.coordinator_epoch,
                    state.current_txn_start_offset,
                )
            })
            .collect();
        format!(
            "producers of {index}: {} {producer_states:?}",
            self.record_error_code(response.error_code)
        )
    }
}
