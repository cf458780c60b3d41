//! The open and the unstable transactions of one partition.
//!
//! A transaction is *unstable* from its first batch until the high watermark has passed its marker.
//! The order and types of the fields of `TransactionState` are part of the on-disk format.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;

use serde::{Deserialize, Serialize};
use uringlog_io::{Disk, OpenMode};

use super::abort_index::AbortIndex;
use super::scan::{BatchScanner, SEQUENTIAL_READ_BYTES, ScanError, SegmentError};
use crate::batch::{BatchHeader, TransactionMarker};
use crate::error::Error;
use crate::ids::{LogOffsetMetadata, Offset, ProducerId};
use crate::layout::SegmentFileKind;
use crate::request::AbortedTransaction;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct TransactionState {
    /// The start of each open transaction's first batch.
    ongoing_transactions: BTreeMap<ProducerId, LogOffsetMetadata>,
    /// The offset of each marker that the high watermark has not passed, and its transaction's
    /// start.
    unreplicated_transactions: VecDeque<(Offset, LogOffsetMetadata)>,
    /// The start of each transaction in `ongoing_transactions` or `unreplicated_transactions`.
    unstable_transaction_starts: BTreeSet<LogOffsetMetadata>,
    /// The coordinator epoch of each producer's last marker.
    coordinator_epochs: BTreeMap<ProducerId, i32>,
    /// The base offset of each segment that was created while a transaction was unstable, and the
    /// first unstable offset at that time.
    segment_replay_offsets: Vec<(Offset, Offset)>,
    last_marker_offset: Option<Offset>,
    pub(crate) abort_index: AbortIndex,
}

impl TransactionState {
    /// Checks the batch with `header` against its producer's transaction state. Returns
    /// `StaleCoordinatorEpoch` if `marker` has a lower coordinator epoch than the producer's last
    /// marker, and `InTransaction` for a non-transactional batch in an open transaction.
    #[inline]
    pub(crate) fn check_batch(
        &self,
        header: &BatchHeader,
        marker: Option<TransactionMarker>,
    ) -> Result<(), Error> {
        match (header.producer(), marker) {
            (_, Some(TransactionMarker { producer_id, coordinator_epoch, .. }))
                if self.get_coordinator_epoch(producer_id) > Some(coordinator_epoch) =>
            {
                Err(Error::StaleCoordinatorEpoch)
            }
            (Some(producer), _)
                if !header.is_transactional()
                    && self.ongoing_transactions.contains_key(&producer.id) =>
            {
                Err(Error::InTransaction)
            }
            _ => Ok(()),
        }
    }

    /// Updates the transaction state for the batch with `header` and `marker`, which is appended at
    /// `batch_start`.
    #[inline]
    pub(super) fn apply_batch(
        &mut self,
        batch_start: LogOffsetMetadata,
        header: &BatchHeader,
        marker: Option<TransactionMarker>,
    ) {
        if let Some(marker) = marker {
            self.complete_transaction(header.base_offset, marker);
        } else if let Some(producer) = header.producer().filter(|_| header.is_transactional()) {
            self.unstable_transaction_starts
                .insert(*self.ongoing_transactions.entry(producer.id).or_insert(batch_start));
        }
    }

    fn complete_transaction(
        &mut self,
        marker_offset: Offset,
        TransactionMarker { producer_id, is_commit, coordinator_epoch, .. }: TransactionMarker,
    ) {
        self.last_marker_offset = Some(marker_offset);
        self.coordinator_epochs.insert(producer_id, coordinator_epoch);
        let Some(start) = self.ongoing_transactions.remove(&producer_id) else { return };
        self.unreplicated_transactions.push_back((marker_offset, start));
        if !is_commit {
            self.abort_index.push(AbortedTransaction {
                producer_id,
                first_offset: start.offset,
                last_offset: marker_offset,
            });
        }
    }

    /// Removes the transactions whose markers are below `high_watermark`.
    #[inline]
    pub(crate) fn remove_stable_transactions(&mut self, high_watermark: Offset) {
        while self
            .unreplicated_transactions
            .front()
            .is_some_and(|(marker_offset, _)| *marker_offset < high_watermark)
            && let Some((_, start)) = self.unreplicated_transactions.pop_front()
        {
            self.unstable_transaction_starts.remove(&start);
        }
    }

    /// Returns the start of the earliest unstable transaction.
    #[inline]
    pub(crate) fn get_first_unstable_boundary(&self) -> Option<LogOffsetMetadata> {
        self.unstable_transaction_starts.first().copied()
    }

    pub(crate) fn get_start_offset(&self, producer_id: ProducerId) -> Option<Offset> {
        self.ongoing_transactions.get(&producer_id).map(|start| start.offset)
    }

    pub(crate) fn iter_ongoing_producers(&self) -> impl Iterator<Item = ProducerId> {
        self.ongoing_transactions.keys().copied()
    }

    pub(crate) fn get_coordinator_epoch(&self, producer_id: ProducerId) -> Option<i32> {
        self.coordinator_epochs.get(&producer_id).copied()
    }

    /// Removes the coordinator epochs of the producers for which `has_producer_state` is false.
    pub(super) fn retain_producers(&mut self, has_producer_state: impl Fn(ProducerId) -> bool) {
        self.coordinator_epochs.retain(|producer_id, _| has_producer_state(*producer_id));
    }

    pub(super) fn handle_segment_roll(&mut self, base_offset: Offset) {
        self.segment_replay_offsets
            .extend(self.get_first_unstable_boundary().map(|start| (base_offset, start.offset)));
    }

    pub(super) fn advance_start_offset(&mut self, start_offset: Offset, first_base_offset: Offset) {
        self.segment_replay_offsets.retain(|(base_offset, _)| *base_offset >= first_base_offset);
        self.abort_index.remove_entries_before(start_offset);
    }

    /// Returns the offset from which [`rebuild_state_from_log`] must scan for a truncation to
    /// `end_offset`, in the segment at `base_offset`. Returns `None` if the truncation removes no
    /// marker.
    pub(crate) fn get_replay_offset(
        &self,
        base_offset: Offset,
        end_offset: Offset,
    ) -> Option<Offset> {
        let replay_offset = self
            .segment_replay_offsets
            .iter()
            .find(|(segment_base_offset, _)| *segment_base_offset == base_offset)
            .map_or(base_offset, |(_, replay_offset)| *replay_offset);
        (self.last_marker_offset >= Some(end_offset)).then_some(replay_offset)
    }

    /// Removes the state at or after `end_offset`. `rebuilt_state` covers the log from
    /// [`Self::get_replay_offset`] to `end_offset`.
    pub(crate) fn truncate(&mut self, end_offset: Offset, rebuilt_state: Option<Self>) {
        if let Some(rebuilt_state) = rebuilt_state {
            self.ongoing_transactions = rebuilt_state.ongoing_transactions;
        }
        self.ongoing_transactions.retain(|_, start| start.offset < end_offset);
        self.unreplicated_transactions.retain(|(marker_offset, _)| *marker_offset < end_offset);
        self.unstable_transaction_starts = self
            .ongoing_transactions
            .values()
            .copied()
            .chain(self.unreplicated_transactions.iter().map(|(_, start)| *start))
            .collect();
        self.segment_replay_offsets.retain(|(base_offset, _)| *base_offset <= end_offset);
        self.last_marker_offset = self.last_marker_offset.min(Some(end_offset.plus(-1)));
    }
}

/// Rebuilds the transaction state from the batches before `end_offset`. `segment_sizes` has the base
/// offset and size of each segment to scan.
pub(crate) async fn rebuild_state_from_log(
    disk: &Disk,
    directory: &Path,
    segment_sizes: &[(Offset, u64)],
    end_offset: Offset,
) -> Result<TransactionState, SegmentError> {
    let mut transaction_state = TransactionState::default();
    for &(base_offset, size_bytes) in
        segment_sizes.iter().take_while(|(base_offset, _)| *base_offset < end_offset)
    {
        let scan_job = async {
            let file = disk
                .open(&SegmentFileKind::Log.build_path(directory, base_offset), OpenMode::Read)
                .await?;
            let mut scanner =
                BatchScanner::new(disk, file, base_offset, size_bytes, SEQUENTIAL_READ_BYTES);
            while scanner.offset < end_offset
                && let Some(header) = scanner.read_header().await?
            {
                // The producer id and the transactional flag are read from `header`, so the batch's
                // checksum must match.
                scanner.verify_checksum(&header).await?;
                let start = LogOffsetMetadata {
                    offset: header.base_offset,
                    segment: base_offset,
                    position: scanner.position,
                };
                transaction_state.apply_batch(start, &header, scanner.read_marker(&header).await?);
                transaction_state.remove_stable_transactions(end_offset);
                scanner.skip_batch(&header);
            }
            Ok::<_, ScanError>(())
        };
        scan_job.await.map_err(|error| (base_offset, error))?;
    }
    Ok(transaction_state)
}
