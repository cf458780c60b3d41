//! Plans replacements for the transaction markers that a repair drops. Without a replacement, a
//! transaction would take the outcome of its producer's next marker, or stay open indefinitely.
//!
//! | The transaction is | Replacement |
//! |---|---|
//! | Committed or aborted in the checkpoint | A marker with that outcome, at a lost offset |
//! | Open in the checkpoint, or the lost bytes cannot be a marker | None |
//! | Otherwise | An abort marker, at a lost offset or else over the transaction's last batch |

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;

use bytes::Bytes;
use uringlog_io::{Disk, OpenMode};

use super::Finding;
use super::verify::{PartitionInspection, ValidRange};
use crate::batch::{BatchHeader, BatchProducer, HEADER_BYTES, TransactionMarker};
use crate::ids::{LeaderEpoch, LogOffsetMetadata, Offset, ProducerId};
use crate::layout::SegmentFileKind;
use crate::log::LogState;
use crate::log::abort_index::{AbortList, AbortSearch};
use crate::log::scan::{BatchScanner, SEQUENTIAL_READ_BYTES, ScanError};
use crate::recovery::scan::RecoveryError;
use crate::topic::PartitionSpec;

/// The size of a marker batch as it is appended: a header and a 17-byte control record.
const MARKER_BYTES: u64 = HEADER_BYTES as u64 + 17;
/// The maximum size of a marker batch: compaction can lengthen its timestamp delta by 9 bytes.
const MARKER_BYTES_MAX: u64 = MARKER_BYTES + 9;

/// A marker batch that the repair writes as a separate segment.
pub(super) struct RestoredMarker {
    pub(super) offset: Offset,
    pub(super) bytes: Bytes,
}

/// The offsets lost to corruption after a `ValidRange`.
struct OffsetGap {
    offsets: Range<Offset>,
    may_contain_marker: bool,
    /// The leader epoch of the last batch before the gap.
    leader_epoch: LeaderEpoch,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TransactionOutcome {
    Open,
    Committed,
    Aborted,
    Unknown,
}

/// Transactional batches of one producer, with no gap or marker between them.
#[derive(Clone, Copy)]
struct TransactionFragment {
    producer: BatchProducer,
    first_offset: Offset,
    last_header: BatchHeader,
    last_batch_position: LogOffsetMetadata,
    /// The index of the first `OffsetGap` after `last_batch_position`.
    gap_index: usize,
}

enum ProducerEvent {
    Batches(TransactionFragment),
    Marker { offset: Offset, outcome: TransactionOutcome },
}

/// A transaction fragment that needs a marker before its producer's next batch.
struct MissingMarker {
    fragment: TransactionFragment,
    outcome: TransactionOutcome,
    gap_indexes: Range<usize>,
}

/// Fills `inspection.markers`, and adds a finding for each transaction whose outcome is lost.
pub(super) async fn plan_markers(
    disk: &Disk,
    spec: &PartitionSpec,
    inspection: &mut PartitionInspection,
) -> Result<(), RecoveryError> {
    let mut gaps = find_gaps(disk, inspection).await?;
    if gaps.is_empty() {
        return Ok(());
    }
    let mut events = BTreeMap::new();
    for valid_range in &inspection.valid_ranges {
        let scan_result = scan_valid_range(disk, spec, valid_range, &mut gaps, &mut events).await;
        scan_result.map_err(|error| {
            RecoveryError::from_scan_error(&spec.path, valid_range.segment_base_offset, error)
        })?;
    }
    let mut missing_markers = Vec::new();
    for producer_events in events.values() {
        let checkpoint = inspection.checkpoint.as_ref();
        missing_markers
            .extend(find_missing_markers(disk, spec, checkpoint, &gaps, producer_events).await?);
    }
    // Each transaction with a known outcome had a marker within its gaps, so assigning offsets in
    // order of `gap_indexes.end` finds a free offset for each such marker.
    missing_markers.sort_by_key(|marker| {
        (marker.outcome == TransactionOutcome::Unknown, marker.gap_indexes.end)
    });
    let mut used_offsets = BTreeSet::new();
    for marker in missing_markers {
        let free_offset = gaps[marker.gap_indexes.clone()]
            .iter()
            .flat_map(|gap| {
                (gap.offsets.start.0..gap.offsets.end.0).map(move |offset| (Offset(offset), gap))
            })
            .find(|(offset, _)| used_offsets.insert(*offset));
        add_marker(spec, inspection, &marker, free_offset);
    }
    Ok(())
}

async fn find_gaps(disk: &Disk, inspection: &PartitionInspection) -> io::Result<Vec<OffsetGap>> {
    let mut gaps = Vec::new();
    for (index, valid_range) in inspection.valid_ranges.iter().enumerate() {
        let start_offset = valid_range.offsets.end;
        let offset_limit = inspection
            .valid_ranges
            .get(index + 1)
            .map_or(Offset(i64::MAX), |next_range| next_range.offsets.start);
        let mut gap = OffsetGap {
            offsets: start_offset..start_offset,
            may_contain_marker: false,
            leader_epoch: LeaderEpoch(0),
        };
        // A marker in a torn tail was not acknowledged, so its coordinator writes it again.
        for finding in inspection.findings.iter().filter(|finding| finding.is_corruption) {
            let Some((bytes, offsets)) = &finding.lost_range else { continue };
            if offsets.start.max(start_offset) < offsets.end.min(offset_limit) {
                gap.offsets.end = gap.offsets.end.max(offsets.end.min(offset_limit));
                gap.may_contain_marker |=
                    !is_single_data_batch(disk, finding, bytes, offsets).await?;
            }
        }
        gaps.extend((!gap.offsets.is_empty()).then_some(gap));
    }
    Ok(gaps)
}

/// Whether the corrupt `bytes` of `finding`, which span `offsets`, are one batch that is not a
/// marker.
async fn is_single_data_batch(
    disk: &Disk,
    finding: &Finding,
    bytes: &Range<u64>,
    offsets: &Range<Offset>,
) -> io::Result<bool> {
    let range_length = bytes.end - bytes.start;
    if range_length <= HEADER_BYTES as u64 {
        return Ok(false);
    }
    let file = disk.open(&finding.path, OpenMode::Read).await?;
    let header = BatchHeader::parse(&disk.read(&file, bytes.start, HEADER_BYTES).await?);
    Ok(header.is_some_and(|header| {
        let offset_counts = [header.record_count, header.offset_count()];
        let is_single_batch = header.size() as u64 >= range_length
            && offset_counts
                .into_iter()
                .any(|offset_count| offsets.start.plus(offset_count) == offsets.end);
        // Either the length field or the control flag can be corrupt, and the batch can be shorter
        // than `header.size()`.
        let may_be_marker = range_length <= MARKER_BYTES_MAX
            && (header.is_control()
                || range_length == MARKER_BYTES
                || header.size() as u64 > range_length);
        is_single_batch && !may_be_marker
    }))
}

/// Adds the transactional batches and markers of `valid_range` to `events`, except for the
/// transactions that contain no gap.
async fn scan_valid_range(
    disk: &Disk,
    spec: &PartitionSpec,
    valid_range: &ValidRange,
    gaps: &mut [OffsetGap],
    events: &mut BTreeMap<ProducerId, Vec<ProducerEvent>>,
) -> Result<(), ScanError> {
    let file = disk
        .open(
            &SegmentFileKind::Log.build_path(&spec.path, valid_range.segment_base_offset),
            OpenMode::Read,
        )
        .await?;
    let mut scanner = BatchScanner::new(
        disk,
        file,
        valid_range.offsets.start,
        valid_range.byte_range.end,
        SEQUENTIAL_READ_BYTES,
    );
    scanner.position = valid_range.byte_range.start;
    let gap_index = gaps.partition_point(|gap| gap.offsets.end <= valid_range.offsets.start);
    while let Some(header) = scanner.read_header().await? {
        let offset = header.base_offset;
        if let Some(gap) = gaps.get_mut(gap_index) {
            gap.leader_epoch = header.leader_epoch;
        }
        if let Some(producer) = header.producer().filter(|_| header.is_transactional()) {
            let producer_events = events.entry(producer.id).or_default();
            let current_event = producer_events.pop_if(
                |last_event| matches!(last_event, ProducerEvent::Batches(fragment) if fragment.gap_index == gap_index),
            );
            if let Some(marker) = scanner.read_marker(&header).await? {
                if matches!(producer_events.last(), Some(ProducerEvent::Batches(_))) {
                    let outcome = if marker.is_commit {
                        TransactionOutcome::Committed
                    } else {
                        TransactionOutcome::Aborted
                    };
                    producer_events.push(ProducerEvent::Marker { offset, outcome });
                }
            } else {
                let first_offset = match current_event {
                    Some(ProducerEvent::Batches(fragment)) => fragment.first_offset,
                    _ => offset,
                };
                producer_events.push(ProducerEvent::Batches(TransactionFragment {
                    producer,
                    first_offset,
                    last_header: header,
                    last_batch_position: LogOffsetMetadata {
                        offset,
                        segment: valid_range.segment_base_offset,
                        position: scanner.position,
                    },
                    gap_index,
                }));
            }
        }
        scanner.skip_batch(&header);
    }
    Ok(())
}

/// Returns a `MissingMarker` for each fragment in one producer's `events` whose outcome may differ
/// from that of the producer's next marker.
async fn find_missing_markers(
    disk: &Disk,
    spec: &PartitionSpec,
    checkpoint: Option<&LogState>,
    gaps: &[OffsetGap],
    events: &[ProducerEvent],
) -> io::Result<Vec<MissingMarker>> {
    let mut missing_markers = Vec::new();
    let mut next_outcome = TransactionOutcome::Open;
    let mut next_offset = Offset(i64::MAX);
    for event in events.iter().rev() {
        let fragment = match *event {
            ProducerEvent::Marker { offset, outcome } => {
                next_outcome = outcome;
                next_offset = offset;
                continue;
            }
            ProducerEvent::Batches(fragment) => fragment,
        };
        let gap_indexes =
            fragment.gap_index..gaps.partition_point(|gap| gap.offsets.start < next_offset);
        next_offset = fragment.first_offset;
        if gap_indexes.is_empty() {
            continue;
        }
        let may_have_marker_after = |offset| {
            let following_gaps = &gaps[gap_indexes.clone()];
            following_gaps.iter().any(|gap| gap.may_contain_marker && gap.offsets.end > offset)
        };
        let recovery_point = checkpoint.map_or(Offset(0), |log| log.get_end_boundary().offset);
        let outcome = match read_outcome(disk, spec, checkpoint, &fragment).await? {
            TransactionOutcome::Open if may_have_marker_after(recovery_point) => {
                TransactionOutcome::Unknown
            }
            TransactionOutcome::Unknown if may_have_marker_after(Offset(0)) => {
                TransactionOutcome::Unknown
            }
            TransactionOutcome::Open | TransactionOutcome::Unknown => continue,
            known_outcome if known_outcome == next_outcome => continue,
            known_outcome => known_outcome,
        };
        next_outcome = if outcome == TransactionOutcome::Unknown {
            TransactionOutcome::Aborted
        } else {
            outcome
        };
        missing_markers.push(MissingMarker { fragment, outcome, gap_indexes });
    }
    Ok(missing_markers)
}

/// Returns the state of the transaction of `fragment` at the recovery point of `checkpoint`.
async fn read_outcome(
    disk: &Disk,
    spec: &PartitionSpec,
    checkpoint: Option<&LogState>,
    fragment: &TransactionFragment,
) -> io::Result<TransactionOutcome> {
    let offset = fragment.last_batch_position.offset;
    let Some(log) = checkpoint.filter(|log| offset < log.get_end_boundary().offset) else {
        return Ok(TransactionOutcome::Unknown);
    };
    if log
        .transactions
        .get_start_offset(fragment.producer.id)
        .is_some_and(|start_offset| start_offset <= offset)
    {
        return Ok(TransactionOutcome::Open);
    }
    // `AbortSearch` would rebuild an unreadable abort index page from the segments, which lack the
    // lost markers.
    if !log
        .transactions
        .abort_index
        .list_unreadable_pages(disk, &spec.path, spec.id)
        .await?
        .is_empty()
    {
        return Ok(TransactionOutcome::Unknown);
    }
    let offsets = offset..offset.plus(1);
    let aborted_transactions = AbortSearch::new(spec.path.clone(), log, offsets.clone())
        .find_aborted_transactions(disk, offsets)
        .await;
    let aborted_transactions =
        aborted_transactions.map_err(|(_, error)| io::Error::other(error))?;
    let is_aborted = AbortList::new(aborted_transactions).contains_batch(&fragment.last_header);
    Ok(if is_aborted { TransactionOutcome::Aborted } else { TransactionOutcome::Committed })
}

/// Adds the marker for `missing_marker` at `free_offset`. If `free_offset` is `None`, replaces the
/// transaction's last batch with an abort marker.
fn add_marker(
    spec: &PartitionSpec,
    inspection: &mut PartitionInspection,
    missing_marker: &MissingMarker,
    free_offset: Option<(Offset, &OffsetGap)>,
) {
    let TransactionFragment { producer, first_offset, last_header, last_batch_position, .. } =
        missing_marker.fragment;
    let (offset, leader_epoch) = match free_offset {
        Some((offset, gap)) => {
            let stored_epoch =
                inspection.checkpoint.as_ref().and_then(|log| log.epochs.get_epoch_at(offset));
            (offset, gap.leader_epoch.max(stored_epoch.unwrap_or_default()))
        }
        None => (last_batch_position.offset, last_header.leader_epoch),
    };
    let outcome = free_offset.map_or(TransactionOutcome::Unknown, |_| missing_marker.outcome);
    if outcome == TransactionOutcome::Unknown {
        let reason = format_args!(
            "the marker of the transaction of producer {} with records at offsets {first_offset} to {} \
             may be lost; repair aborts those records",
            producer.id,
            last_header.last_offset()
        );
        let segment_path = SegmentFileKind::Log.build_path(&spec.path, last_batch_position.segment);
        let mut finding = Finding::new_corruption(&segment_path, reason);
        if free_offset.is_none() {
            let bytes = last_batch_position.position
                ..last_batch_position.position + last_header.size() as u64;
            let offsets = last_batch_position.offset..last_header.end_offset();
            remove_batch(&mut inspection.valid_ranges, &bytes, &offsets);
            finding.lost_range = Some((bytes, offsets));
        }
        inspection.findings.push(finding);
    }
    let is_commit = outcome == TransactionOutcome::Committed;
    let marker = TransactionMarker {
        producer_id: producer.id,
        producer_epoch: producer.epoch,
        is_commit,
        coordinator_epoch: 0,
    };
    let marker_batch = marker.to_batch(last_header.max_timestamp_ms);
    let mut header = marker_batch.header();
    let bytes = marker_batch.assign_offsets(&mut header, offset, leader_epoch, None).freeze();
    inspection.markers.push(RestoredMarker { offset, bytes });
}

/// Removes the batch at `byte_range` and `offsets` from `valid_ranges`, splitting the range that
/// contains it.
fn remove_batch(
    valid_ranges: &mut Vec<ValidRange>,
    byte_range: &Range<u64>,
    offsets: &Range<Offset>,
) {
    let range_index =
        valid_ranges.partition_point(|valid_range| valid_range.offsets.end <= offsets.start);
    let valid_range = valid_ranges[range_index].clone();
    let prefix_range = ValidRange {
        byte_range: valid_range.byte_range.start..byte_range.start,
        offsets: valid_range.offsets.start..offsets.start,
        ..valid_range
    };
    let suffix_range = ValidRange {
        byte_range: byte_range.end..valid_range.byte_range.end,
        offsets: offsets.end..valid_range.offsets.end,
        ..valid_range
    };
    valid_ranges.splice(
        range_index..=range_index,
        [prefix_range, suffix_range]
            .into_iter()
            .filter(|valid_range| !valid_range.byte_range.is_empty()),
    );
}
