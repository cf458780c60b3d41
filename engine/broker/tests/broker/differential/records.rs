//! Differential test steps that send Produce, Fetch, ListOffsets and DeleteRecords requests.

use super::DifferentialClient;
use crate::support::*;

const HOUR_MS: i64 = 3_600_000;

impl DifferentialClient {
    fn generate_batch(&mut self, producer: Option<BatchProducer>) -> (Bytes, String) {
        let mut builder = BatchBuilder::default();
        let record_count = self.rng.i32(1..4);
        let codec = self.choose_random_value(&Codec::ALL);
        let timestamp_shift_ms = self.choose_weighted_value(0, &[-2 * HOUR_MS, 2 * HOUR_MS]);
        let value_bytes = self.choose_weighted_value(10, &[0, 1000]);
        for _ in 0..record_count {
            let value: Vec<_> = (0..value_bytes).map(|_| self.rng.u8(..)).collect();
            let key = self.choose_weighted_value(Some(&b"key"[..]), &[None, Some(b"")]);
            let value = self.choose_weighted_value(Some(&value[..]), &[None]);
            let headers = [(&b"h"[..], Some(&b"1"[..])), (b"h", None)];
            builder.push(
                self.now_ms + timestamp_shift_ms - self.rng.i64(0..100),
                key,
                value,
                &headers[..self.rng.usize(..=2)],
            );
        }
        let batch = builder.finish(codec, producer);
        let mutation =
            self.choose_weighted_value("none", &["checksum", "magic", "count", "control", "short"]);
        let batch = match mutation {
            "checksum" => [&batch[..17], &[0; 4], &batch[21..]].concat().into(),
            "magic" => patch_batch(&batch, 16, &[1]),
            "count" => patch_batch(&batch, 57, &(record_count + 1).to_be_bytes()),
            "control" => patch_batch(&batch, 22, &[batch[22] | 0x20]),
            "short" => Bytes::from(batch).slice(..40),
            _ => batch.into(),
        };
        (
            batch,
            format!(
                "{record_count} of {value_bytes} B, {codec:?}, shift {timestamp_shift_ms}, mutation {mutation}"
            ),
        )
    }

    pub(super) fn produce_batch(&mut self) -> String {
        let topic = self.choose_topic();
        let partition_index = self.choose_partition();
        let version = self.rng.i16(3..=13);
        let acks = self.choose_weighted_value(-1, &[1, 1, 2]);
        let next_sequence =
            self.next_sequences.get(&(topic.id, partition_index)).copied().unwrap_or(0);
        let first_sequence =
            (next_sequence + self.choose_weighted_value(0, &[-1, -2, -3, 5])).max(0);
        let producer_epoch = self.choose_weighted_value(1, &[0]);
        let producer = self.rng.bool().then_some(BatchProducer {
            base_sequence: first_sequence,
            epoch: producer_epoch,
            ..self.producer
        });
        let (batch, description) = self.generate_batch(producer);
        // If both `batch` and `acks` were invalid, a broker could report either error, so an
        // invalid batch is always sent with acks=-1.
        let acks = if description.ends_with("mutation none") && (acks != 2 || version >= 7) {
            acks
        } else {
            -1
        };
        let result = take_first_partition(
            self.node
                .client
                .call_with_version(
                    &build_produce_request(&topic, acks, &[(partition_index, &batch)]),
                    version,
                )
                .unwrap(),
        );
        if producer.is_some() && result.error_code == 0 && (first_sequence >= next_sequence) {
            self.next_sequences.insert(
                (topic.id, partition_index),
                first_sequence + i32::from_be_bytes(batch[57..61].try_into().unwrap()),
            );
        }
        let epoch_and_sequence = producer.map(|_| (producer_epoch, first_sequence));
        let error_name = self.record_error_code(result.error_code);
        format!(
            "produce v{version} {}-{partition_index}, acks {acks}, {description}, {epoch_and_sequence:?}: {error_name} {}",
            *topic.name, result.base_offset
        )
    }

    pub(super) fn fetch_records(&mut self) -> String {
        let topic = self.choose_topic();
        let index = self.choose_partition();
        let version = self.rng.i16(4..=18);
        let offset = self.rng.i64(-1..25);
        let mut request = build_fetch_request(&topic, &[(index, offset)])
            .with_isolation_level(self.rng.i8(0..=1));
        let epoch = if version >= 9 { self.choose_weighted_value(-1, &[0, 1]) } else { -1 };
        let max_bytes = self.choose_weighted_value(1 << 20, &[1]);
        let request_partition = &mut request.topics[0].partitions[0];
        request_partition.current_leader_epoch = epoch;
        request_partition.partition_max_bytes = max_bytes;
        let partition_data =
            collect_partitions(self.node.client.call_with_version(&request, version).unwrap())
                .remove(0);
        let partition_summary = (partition_data.error_code == 0).then(|| {
            let records = decode_records(&partition_data).into_iter().map(|record| {
                let value = record.value.map(|value| crc32c::crc32c(&value));
                (
                    record.offset,
                    record.timestamp_ms - self.now_ms,
                    record.key,
                    value,
                    record.headers,
                    record.batch.codec(),
                )
            });
            (
                partition_data.high_watermark,
                partition_data.last_stable_offset,
                partition_data.log_start_offset,
                records.collect::<Vec<_>>(),
            )
        });
        format!(
            "fetch v{version} {}-{index} at {offset}, epoch {epoch}, {max_bytes} B: {} {partition_summary:?}",
            *topic.name,
            self.record_error_code(partition_data.error_code)
        )
    }

    pub(super) fn list_offsets(&mut self) -> String {
        let topic = self.choose_topic();
        let index = self.choose_partition();
        let version = self.rng.i16(1..=11);
        let age_ms = self.rng.i64(-5..20);
        let timestamp =
            self.choose_random_value(&[-1, -2, -3, -4, self.now_ms - age_ms, self.now_ms - age_ms]);
        // For the max-timestamp query (-3), Kafka can return a record below the log start offset.
        let timestamp = if timestamp == -3 && self.trimmed_topic_ids.contains(&topic.id) {
            -1
        } else {
            timestamp
        };
        let response = self
            .node
            .client
            .call_with_version(&build_list_offsets_request(&topic, index, timestamp), version)
            .unwrap()
            .topics
            .remove(0)
            .partitions
            .remove(0);
        format!(
            "list v{version} {}-{index} at {timestamp}: {} {} {}",
            *topic.name,
            self.record_error_code(response.error_code),
            response.offset,
            response.timestamp
        )
    }

    pub(super) fn delete_records(&mut self) -> String {
        let topic = self.choose_topic();
        let offset = self.rng.i64(-2..12);
        let version = self.rng.i16(0..=2);
        self.trimmed_topic_ids.insert(topic.id);
        format!(
            "delete records of {} below {offset}: {:?}",
            *topic.name,
            self.node.delete_records(&topic, offset, version)
        )
    }
}
