//! Handles the batches that a producer had already sent when an earlier batch was rejected.
//!
//! A partition can change from rejecting to accepting appends in the middle of a producer's
//! pipeline. If the next batch then fails with an out-of-order error, librdkafka bumps its epoch,
//! and its retries to every partition are stored twice. If that batch is accepted because its
//! producer is unknown, the rejected batch can never be appended. So a partition that has ever
//! rejected an append fails such a batch once with the same error, and checks its sequence number
//! when the producer retries it after the earlier batches.

use std::collections::BTreeSet;

use crate::batch::BatchProducer;
use crate::error::Error;
use crate::ids::ProducerId;

/// The maximum size of `rejected_batches`. The set is cleared when full, so each of its batches is
/// rejected once more.
const REJECTED_BATCH_COUNT_MAX: usize = 1024;

pub(crate) struct PipelinedBatchGuard {
    /// The last retriable error with which an append was rejected.
    last_rejection: Option<Error>,
    /// The producer id, producer epoch and base sequence of each batch that this guard has
    /// rejected.
    rejected_batches: BTreeSet<(ProducerId, i16, i32)>,
}

impl PipelinedBatchGuard {
    pub(crate) fn new(last_rejection: Option<Error>) -> Self {
        Self { last_rejection, rejected_batches: BTreeSet::new() }
    }

    #[cold]
    pub(crate) fn record_rejection(&mut self, error: &Error) {
        self.last_rejection = Some(error.clone());
    }

    /// Returns `last_rejection`, if any, on the first call with the id, epoch and base sequence in
    /// `producer`. The retry of the same batch succeeds.
    #[cold]
    pub(crate) fn reject_batch_once(&mut self, producer: BatchProducer) -> Result<(), Error> {
        let Some(last_rejection) = &self.last_rejection else { return Ok(()) };
        let batch_key = (producer.id, producer.epoch, producer.base_sequence);
        if self.rejected_batches.contains(&batch_key) {
            return Ok(());
        }
        if self.rejected_batches.len() >= REJECTED_BATCH_COUNT_MAX {
            self.rejected_batches.clear();
        }
        self.rejected_batches.insert(batch_key);
        Err(last_rejection.clone())
    }
}
