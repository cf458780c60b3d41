//! Selects each generated record's partition and key.

use std::sync::Arc;

use uringlog_storage::partition_for_key;

use crate::{CellConfig, Partitioning, PayloadGenerator};

/// Builds the cumulative Zipf distribution of the keys. The result is empty if `key_skew` is 0.
pub(crate) fn build_key_cdf(cell: &CellConfig) -> Arc<[f64]> {
    let key_count = cell.producer.keys;
    let key_skew = cell.producer.key_skew;
    let weights =
        (1..=if key_skew > 0.0 { key_count } else { 0 }).map(|rank| (rank as f64).powf(-key_skew));
    let total_weight = weights.clone().sum::<f64>();
    let mut cumulative_weight = 0.0;
    let accumulate_probability = |weight| {
        cumulative_weight += weight;
        cumulative_weight / total_weight
    };
    weights.map(accumulate_probability).collect()
}

pub(crate) struct Partitioner {
    partitioning: Partitioning,
    partition_count: u32,
    current_partition: u32,
    key_count: u64,
    key_cdf: Arc<[f64]>,
    last_key: u64,
    rng: fastrand::Rng,
    /// The value of `sticky_bytes` at which sticky partitioning switches partition.
    sticky_bytes_max: usize,
    /// The total size of the batches closed since `current_partition` last changed.
    sticky_bytes: usize,
}

impl Partitioner {
    pub(crate) fn new(cell: &CellConfig, producer_index: u16, key_cdf: Arc<[f64]>) -> Self {
        let settings = &cell.producer;
        Self {
            partitioning: settings.partitioning,
            partition_count: cell.partitions,
            current_partition: settings
                .partition
                .unwrap_or(u32::from(producer_index) % cell.partitions),
            key_count: settings.keys,
            key_cdf,
            last_key: producer_index.into(),
            rng: fastrand::Rng::with_seed(cell.seed.wrapping_add(u64::from(producer_index) << 32)),
            sticky_bytes_max: settings.batch_size,
            sticky_bytes: 0,
        }
    }

    /// Returns the next record's partition and key id, and writes its key to `key_buffer`.
    #[inline]
    pub(crate) fn select_partition_and_key(
        &mut self,
        payload_generator: &PayloadGenerator,
        key_buffer: &mut Vec<u8>,
    ) -> (u32, Option<u64>) {
        match self.partitioning {
            Partitioning::Sticky | Partitioning::Explicit => (self.current_partition, None),
            Partitioning::RoundRobin => (self.advance_partition(), None),
            Partitioning::Key | Partitioning::KeyRoundRobin => {
                let key_id = self.select_key_id();
                let key = payload_generator.generate_key(key_id, key_buffer);
                (partition_for_key(key, self.partition_count), Some(key_id))
            }
        }
    }

    #[inline]
    fn select_key_id(&mut self) -> u64 {
        if self.partitioning == Partitioning::KeyRoundRobin {
            self.last_key = (self.last_key + 1) % self.key_count;
            self.last_key
        } else if self.key_cdf.is_empty() {
            self.rng.u64(..self.key_count)
        } else {
            let uniform_sample = self.rng.f64();
            self.key_cdf.partition_point(|probability| *probability < uniform_sample) as u64
        }
    }

    /// Adds `batch_bytes` to `sticky_bytes`, and switches the sticky partition if `is_full` or
    /// `sticky_bytes_max` is reached.
    pub(crate) fn handle_batch_closed(&mut self, batch_bytes: usize, is_full: bool) {
        self.sticky_bytes += batch_bytes;
        if self.partitioning == Partitioning::Sticky
            && (is_full || self.sticky_bytes >= self.sticky_bytes_max)
        {
            self.sticky_bytes = 0;
            self.advance_partition();
        }
    }

    /// Increments `current_partition` modulo `partition_count`, and returns its previous value.
    fn advance_partition(&mut self) -> u32 {
        let next_partition = if self.current_partition + 1 == self.partition_count {
            0
        } else {
            self.current_partition + 1
        };
        std::mem::replace(&mut self.current_partition, next_partition)
    }
}
