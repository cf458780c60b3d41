//! [`Topic`]: the logs of a topic, and the routing of records to them.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Log, Pending, Record, TopicOptions};
use crate::error::Error;
use crate::ids::Offset;
use crate::request::Ack;

pub(super) type Partitioner = Arc<dyn Fn(&[u8], u32) -> u32 + Send + Sync>;

/// The number of consecutive keyless records that are routed to one partition, so that they share
/// batches and syncs.
const STICKY_RECORD_COUNT: usize = 64;

/// Returns the partition that Kafka's Java client assigns to `key`, using its murmur2 hash.
///
/// # Panics
/// If `partition_count` is 0.
#[inline]
pub fn partition_for_key(key: &[u8], partition_count: u32) -> u32 {
    (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff) % partition_count
}

/// The partitions of a topic: [`Log`]s from an engine, or [`LogId`](crate::LogId)s from a shard.
#[derive(Clone)]
pub struct Topic<L = Log> {
    logs: Arc<[L]>,
    partitioner: Option<Partitioner>,
    keyless_record_count: Arc<AtomicUsize>,
}

impl<L> Topic<L> {
    /// Creates a topic that routes records to `logs` with the partitioner of `options`.
    ///
    /// # Panics
    /// If `logs` is empty.
    pub fn new(logs: impl IntoIterator<Item = L>, options: &TopicOptions) -> Self {
        let logs: Arc<[L]> = logs.into_iter().collect();
        assert!(!logs.is_empty(), "a topic must have at least one partition");
        Self {
            logs,
            partitioner: options.partitioner.clone(),
            keyless_record_count: Arc::default(),
        }
    }

    /// Returns the logs, indexed by partition.
    pub fn logs(&self) -> &[L] {
        &self.logs
    }

    /// Returns the partition index for `key`. Keyless records are assigned round-robin,
    /// `STICKY_RECORD_COUNT` (64) at a time.
    #[inline]
    pub fn route(&self, key: Option<&[u8]>) -> usize {
        let partition_count = self.logs.len();
        match (key, &self.partitioner) {
            (Some(key), Some(partitioner)) => {
                partitioner(key, partition_count as u32) as usize % partition_count
            }
            (Some(key), None) => partition_for_key(key, partition_count as u32) as usize,
            (None, _) => {
                self.keyless_record_count.fetch_add(1, Ordering::Relaxed) / STICKY_RECORD_COUNT
                    % partition_count
            }
        }
    }

    /// Returns the log of the partition that [`route`](Self::route) selects for `key`.
    #[inline]
    pub fn log_for(&self, key: Option<&[u8]>) -> &L {
        &self.logs[self.route(key)]
    }
}

impl Topic<Log> {
    /// Appends `record` to the partition for its key. Returns the partition index and the pending
    /// offset.
    pub fn append<'a>(
        &self,
        record: impl Into<Record<'a>>,
        ack: Ack,
    ) -> Result<(usize, Pending<Offset>), Error> {
        let record = record.into();
        let partition_index = self.route(record.key);
        Ok((partition_index, self.logs[partition_index].append(record, ack)?))
    }
}

impl<L> fmt::Debug for Topic<L> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Topic")
            .field("partitions", &self.logs.len())
            .finish_non_exhaustive()
    }
}
