//! The verification guards of one core: one per partition and transactional producer.
//!
//! A guard becomes verified when the coordinator confirms that the partition is in the transaction,
//! and is invalidated by the coordinator's next marker request. A confirmation that was requested
//! before that marker request is ignored, so no write is appended after its marker. Writes queue in
//! order while their guard is unverified.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use uringlog_storage::raw::{PartitionId, ProducerId};
use uringlog_wire::ResponseError;

use super::{TxnMessage, TxnOutput, TxnWrite};
use crate::{TRANSACTIONS_TOPIC, TopicLookup, find_coordinator_partition};

/// The maximum time that a verification guard waits for the transaction coordinator's response.
const VERIFICATION_TIMEOUT: Duration = Duration::from_secs(4);
/// Interval at which pending verifications are resent or timed out.
const VERIFICATION_RETRY_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GuardKey {
    pub(crate) partition: PartitionId,
    pub(crate) producer_id: ProducerId,
}

#[derive(Clone, Copy)]
struct PendingVerification {
    correlation_id: u64,
    deadline: Duration,
}

struct VerificationGuard<T> {
    /// The transaction number in the coordinator's last successful response.
    txn_number: u64,
    /// Whether the marker of transaction `txn_number` is not yet stored.
    is_marker_pending: bool,
    /// The producer epoch whose writes have been verified, if any.
    verified_epoch: Option<i16>,
    /// The in-flight request for the first of `queued_writes`.
    pending_verification: Option<PendingVerification>,
    queued_writes: VecDeque<TxnWrite<T>>,
}

pub(crate) struct VerificationGuards<T> {
    guards: BTreeMap<GuardKey, VerificationGuard<T>>,
    last_correlation_id: u64,
    pub(crate) next_retry_at: Option<Duration>,
    /// The writes that passed verification. The caller must submit them before it handles another
    /// marker request.
    pub(crate) verified_writes: VecDeque<(PartitionId, TxnWrite<T>)>,
}

/// The guards that are moving to another core.
pub(crate) struct GuardExport<T> {
    guards: Vec<(GuardKey, VerificationGuard<T>)>,
    next_retry_at: Option<Duration>,
}

/// The inputs and output queue of the guards during one call. `O` is the caller's output type.
pub(crate) struct GuardContext<'a, O> {
    pub(crate) now: Duration,
    pub(crate) topic_lookup: &'a dyn TopicLookup,
    pub(crate) outputs: &'a mut Vec<O>,
}

impl<T> VerificationGuards<T> {
    /// Creates an empty set of guards. `seed` is the initial correlation id, so that a response
    /// from before a restart matches no new request.
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            guards: BTreeMap::new(),
            last_correlation_id: seed,
            next_retry_at: None,
            verified_writes: VecDeque::new(),
        }
    }

    pub(crate) fn enqueue_write(
        &mut self,
        context: &mut GuardContext<'_, impl From<TxnOutput<T>>>,
        partition: PartitionId,
        txn_write: TxnWrite<T>,
    ) {
        let key = GuardKey { partition, producer_id: txn_write.txn_context.producer.id };
        let create_guard = || VerificationGuard {
            txn_number: 0,
            is_marker_pending: false,
            verified_epoch: None,
            pending_verification: None,
            queued_writes: VecDeque::new(),
        };
        self.guards.entry(key).or_insert_with(create_guard).queued_writes.push_back(txn_write);
        self.process_queued_writes(context, key, None);
    }

    pub(crate) fn handle_add_partition_response(
        &mut self,
        context: &mut GuardContext<'_, impl From<TxnOutput<T>>>,
        key: GuardKey,
        correlation_id: u64,
        result: Result<u64, ResponseError>,
    ) {
        let Some(guard) = self.guards.get_mut(&key) else { return };
        if guard
            .pending_verification
            .take_if(|verification| verification.correlation_id == correlation_id)
            .is_none()
        {
            return;
        }
        match result {
            Ok(txn_number) => {
                guard.txn_number = txn_number;
                guard.is_marker_pending = true;
                guard.verified_epoch = Some(guard.queued_writes[0].txn_context.producer.epoch);
            }
            Err(error_code) => guard.reject_writes(context.outputs, error_code),
        }
        self.process_queued_writes(context, key, None);
    }

    /// Invalidates the guard for `key` before a marker action for `txn_number`, which is `None` for
    /// an administrator's marker. Returns false if `txn_number < guard.txn_number`, in which case
    /// the caller must drop the action.
    pub(crate) fn invalidate_guard(
        &mut self,
        context: &mut GuardContext<'_, impl From<TxnOutput<T>>>,
        key: GuardKey,
        txn_number: Option<u64>,
    ) -> bool {
        let Some(guard) = self.guards.get_mut(&key) else { return true };
        if txn_number.is_some_and(|txn_number| txn_number < guard.txn_number) {
            return false;
        }
        guard.verified_epoch = None;
        let deadline = guard.pending_verification.take().map(|verification| verification.deadline);
        self.process_queued_writes(context, key, deadline);
        true
    }

    /// Records that the marker of transaction `txn_number` is stored, and removes the guard if it
    /// has no queued writes.
    pub(crate) fn handle_marker_written(&mut self, key: GuardKey, txn_number: u64) {
        if let Some(guard) =
            self.guards.get_mut(&key).filter(|guard| guard.txn_number <= txn_number)
        {
            guard.is_marker_pending = false;
            if guard.queued_writes.is_empty() {
                self.guards.remove(&key);
            }
        }
    }

    /// Resends pending verifications, since messages may be lost, and fails the verifications older
    /// than `VERIFICATION_TIMEOUT`.
    pub(crate) fn handle_timeouts(
        &mut self,
        context: &mut GuardContext<'_, impl From<TxnOutput<T>>>,
    ) {
        let now = context.now;
        let pending_verifications =
            self.guards.iter().filter_map(|(key, guard)| Some((*key, guard.pending_verification?)));
        let pending_verifications: Vec<_> = pending_verifications.collect();
        self.next_retry_at =
            (!pending_verifications.is_empty()).then_some(now + VERIFICATION_RETRY_INTERVAL);
        for (key, PendingVerification { correlation_id, deadline }) in pending_verifications {
            let txn_context = self.guards[&key].queued_writes[0].txn_context.clone();
            match find_coordinator_partition(
                context.topic_lookup,
                TRANSACTIONS_TOPIC,
                &txn_context.transactional_id,
            ) {
                _ if deadline <= now => self.handle_add_partition_response(
                    context,
                    key,
                    correlation_id,
                    Err(ResponseError::CoordinatorNotAvailable),
                ),
                Some(coordinator)
                    if deadline + VERIFICATION_RETRY_INTERVAL <= now + VERIFICATION_TIMEOUT =>
                {
                    let message = TxnMessage::AddPartition {
                        source_partition: key.partition,
                        correlation_id,
                        txn_context,
                    };
                    context.outputs.push(TxnOutput::SendMessage(coordinator, message).into());
                }
                _ => {}
            }
        }
    }

    /// Drops the guards of the partitions that match `should_remove`, and rejects their queued
    /// writes with `error_code`.
    pub(crate) fn remove_guards(
        &mut self,
        should_remove: impl Fn(PartitionId) -> bool,
        error_code: ResponseError,
        outputs: &mut Vec<impl From<TxnOutput<T>>>,
    ) {
        self.guards.retain(|key, guard| {
            let is_removed = should_remove(key.partition);
            while is_removed && !guard.queued_writes.is_empty() {
                guard.reject_writes(outputs, error_code);
            }
            !is_removed
        });
    }

    /// Removes and returns the guards of the partitions that match `is_selected`.
    pub(crate) fn export_guards(
        &mut self,
        is_selected: impl Fn(PartitionId) -> bool,
    ) -> GuardExport<T> {
        let guards = self.guards.extract_if(.., |key, _| is_selected(key.partition)).collect();
        GuardExport { guards, next_retry_at: self.next_retry_at }
    }

    pub(crate) fn import_guards(&mut self, export: GuardExport<T>) {
        self.guards.extend(export.guards);
        self.next_retry_at = self.next_retry_at.into_iter().chain(export.next_retry_at).min();
    }

    fn process_queued_writes(
        &mut self,
        context: &mut GuardContext<'_, impl From<TxnOutput<T>>>,
        key: GuardKey,
        deadline: Option<Duration>,
    ) {
        let Some(guard) = self.guards.get_mut(&key) else { return };
        while guard.pending_verification.is_none()
            && let Some(TxnWrite { txn_context, .. }) = guard.queued_writes.front()
        {
            if guard.verified_epoch == Some(txn_context.producer.epoch) {
                self.verified_writes
                    .extend(guard.queued_writes.pop_front().map(|write| (key.partition, write)));
            } else if let Some(coordinator) = find_coordinator_partition(
                context.topic_lookup,
                TRANSACTIONS_TOPIC,
                &txn_context.transactional_id,
            ) {
                self.last_correlation_id = self.last_correlation_id.wrapping_add(1);
                let correlation_id = self.last_correlation_id;
                let message = TxnMessage::AddPartition {
                    source_partition: key.partition,
                    correlation_id,
                    txn_context: txn_context.clone(),
                };
                context.outputs.push(TxnOutput::SendMessage(coordinator, message).into());
                let deadline = deadline.unwrap_or(context.now + VERIFICATION_TIMEOUT);
                guard.pending_verification = Some(PendingVerification { correlation_id, deadline });
                self.next_retry_at.get_or_insert(context.now + VERIFICATION_RETRY_INTERVAL);
            } else {
                // The transactions topic does not exist, so no transactional id has a producer.
                guard.reject_writes(context.outputs, ResponseError::InvalidProducerIdMapping);
            }
        }
        if guard.queued_writes.is_empty() && !guard.is_marker_pending {
            self.guards.remove(&key);
        }
    }
}

impl<T> VerificationGuard<T> {
    /// Rejects with `error_code` the first of `queued_writes`, and the following writes of the same
    /// producer epoch, which must not be appended out of order.
    fn reject_writes(
        &mut self,
        outputs: &mut Vec<impl From<TxnOutput<T>>>,
        error_code: ResponseError,
    ) {
        let producer_epoch = self.queued_writes[0].txn_context.producer.epoch;
        let write_count = self
            .queued_writes
            .iter()
            .take_while(|write| write.txn_context.producer.epoch == producer_epoch)
            .count();
        outputs.extend(
            self.queued_writes
                .drain(..write_count)
                .map(|write| TxnOutput::Respond(write.request_id, Err(error_code)).into()),
        );
    }
}
