//! Decides when a partition is compacted, and runs the jobs of a [`CompactionPass`].
//!
//! A pass covers only closed segments that are in the stored checkpoint and below the last stable
//! offset. It rewrites one group of segments at a time, oldest first, and replaces each group with
//! a [`SegmentSwap`]. At most one job is in flight.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use uringlog_io::Disk;

use crate::ids::{LogOffsetMetadata, Offset};
use crate::log::abort_index::AbortSearch;
use crate::log::cleaner::{CompactedSegment, CompactionPass, CompactionProgress};
use crate::log::corruption::CorruptRanges;
use crate::log::scan::SegmentError;
use crate::log::swap::{SegmentSwap, SwapError};
use crate::log::{LogState, Segment, files};
use crate::partition::context::{PartitionEvent, ShardContext};
use crate::request::RequestId;
use crate::resources::{PermitKind, PermitState};
use crate::topic::PartitionSpec;
use crate::{envelope, layout};

/// A segment group that has been rewritten but not yet swapped into the log, and the compaction
/// pass that rewrote the group.
pub(crate) struct RewrittenSegmentGroup {
    pub(crate) pass: CompactionPass,
    pub(crate) compacted_segment: CompactedSegment,
}

/// The result of one compaction job.
pub(crate) enum CompactionStep {
    ProgressRead(CompactionProgress),
    SegmentsRewritten(Box<RewrittenSegmentGroup>),
    SegmentsSwapped(Box<RewrittenSegmentGroup>, Result<(), SwapError>),
    /// The compaction pass was cancelled or had no segments. Its `.swap` files are deleted.
    PassAborted,
    /// The compaction pass could not read or write a segment. Its `.swap` files are deleted.
    PassFailed(SegmentError),
}

pub(crate) enum CompactionAction {
    StartPass,
    /// A rewritten segment group, which must be passed to [`Compactor::start_swap`] or
    /// [`Compactor::discard_group`].
    SwapOrDiscardGroup(Box<RewrittenSegmentGroup>),
}

/// The segments of `log` that may be compacted: those before the segment of
/// `first_uncleanable_boundary`.
pub(crate) struct CleanableRange<'a> {
    pub(crate) spec: &'a PartitionSpec,
    pub(crate) log: &'a LogState,
    pub(crate) corrupt_ranges: &'a CorruptRanges,
    /// The boundary whose segment is the first that must not be compacted.
    pub(crate) first_uncleanable_boundary: LogOffsetMetadata,
}

impl CleanableRange<'_> {
    fn iter_segments(&self, start_offset: Offset, now_ms: i64) -> impl Iterator<Item = &Segment> {
        let min_lag_ms = self.spec.config.min_compaction_lag_ms;
        self.log.iter_segments_from(start_offset).take_while(move |segment| {
            let is_past_min_lag = min_lag_ms == 0
                || segment.get_largest_timestamp_ms() <= now_ms.saturating_sub(min_lag_ms);
            // A tombstone must outlive the records that it deletes, so no segment after a corrupt
            // segment is compacted.
            segment.base_offset < self.first_uncleanable_boundary.segment
                && is_past_min_lag
                && !self.corrupt_ranges.overlaps(segment.base_offset..segment.end_offset)
        })
    }
}

#[derive(Default)]
enum CompactionState {
    #[default]
    Idle,
    /// A job is in flight. Only a rewrite job checks `is_cancelled`.
    Running { is_cancelled: Arc<AtomicBool> },
    /// A rewritten segment group waits until no checkpoint is in progress.
    AwaitingSwap(Box<RewrittenSegmentGroup>),
}

#[derive(Default)]
pub(crate) struct Compactor {
    /// Whether `start_pass` must re-evaluate the conditions for a compaction pass.
    is_pass_requested: bool,
    permit: PermitState,
    state: CompactionState,
    /// The partition's compaction progress. `None` until the `compacted` file has been read.
    progress: Option<CompactionProgress>,
    /// Whether compaction retains all tombstones and markers, because a follower has not yet
    /// replicated the compacted segments.
    retains_tombstones: bool,
}

impl Compactor {
    pub(crate) fn is_idle(&self) -> bool {
        matches!(self.state, CompactionState::Idle)
    }

    pub(crate) fn has_permit(&self) -> bool {
        self.permit.is_acquired()
    }

    /// Cancels a queued compaction permit request. See [`PermitState::dequeue_request`].
    pub(crate) fn dequeue_permit_request(&mut self) -> bool {
        self.permit.dequeue_request()
    }

    /// Sets `is_pass_requested`, so that `start_pass` evaluates whether the log needs compaction.
    pub(crate) fn request_pass(&mut self) {
        self.is_pass_requested = true;
    }

    pub(crate) fn cancel_pass_request(&mut self) {
        self.is_pass_requested = false;
    }

    pub(crate) fn set_tombstone_retention(&mut self, retains_tombstones: bool) {
        self.is_pass_requested |= self.retains_tombstones && !retains_tombstones;
        self.retains_tombstones = retains_tombstones;
    }

    /// Returns the compaction action that is due. If `can_compact` is false, cancels the running
    /// rewrite job.
    #[inline]
    pub(crate) fn poll_action(
        &mut self,
        can_compact: bool,
        can_swap: bool,
    ) -> Option<CompactionAction> {
        match &self.state {
            CompactionState::Idle if self.is_pass_requested && can_compact => {
                Some(CompactionAction::StartPass)
            }
            CompactionState::Running { is_cancelled } if !can_compact => {
                is_cancelled.store(true, Ordering::Relaxed);
                None
            }
            CompactionState::AwaitingSwap(_) if !can_compact || can_swap => {
                let running_state = CompactionState::Running { is_cancelled: Arc::default() };
                match std::mem::replace(&mut self.state, running_state) {
                    CompactionState::AwaitingSwap(group) => {
                        Some(CompactionAction::SwapOrDiscardGroup(group))
                    }
                    _ => unreachable!("the state was matched as AwaitingSwap"),
                }
            }
            _ => None,
        }
    }

    fn should_compact(
        &self,
        cleanable_range: &CleanableRange<'_>,
        progress: CompactionProgress,
        now_ms: i64,
    ) -> bool {
        let config = &cleanable_range.spec.config;
        let iter_cleanable_segments = || cleanable_range.iter_segments(Offset(0), now_ms);
        let iter_dirty_segments = || {
            iter_cleanable_segments()
                .filter(|segment| segment.end_offset > progress.first_dirty_offset)
        };
        let dirty_bytes: u64 = iter_dirty_segments().map(|segment| segment.size_bytes).sum();
        let total_bytes: u64 = iter_cleanable_segments().map(|segment| segment.size_bytes).sum();
        let exceeds_max_lag = |segment: &Segment| {
            segment.first_timestamp_ms < now_ms.saturating_sub(config.max_compaction_lag_ms)
        };
        let exceeds_dirty_ratio = dirty_bytes as f64 >= total_bytes as f64 * config.dirty_ratio_min;
        let has_expired_tombstones = !self.retains_tombstones
            && progress.delete_horizon_ms.is_some_and(|horizon_ms| horizon_ms <= now_ms);
        (dirty_bytes > 0 && (exceeds_dirty_ratio || iter_dirty_segments().any(exceeds_max_lag)))
            || (total_bytes > 0 && has_expired_tombstones)
    }

    /// Starts a compaction pass if `should_compact` is true for `cleanable_range` and a permit is
    /// available. If `progress` is `None`, reads the stored progress instead.
    pub(crate) fn start_pass<T: RequestId>(
        &mut self,
        context: &mut ShardContext<T>,
        cleanable_range: &CleanableRange<'_>,
    ) {
        let CleanableRange { spec, log, .. } = cleanable_range;
        let now_ms = context.now.unix_ms;
        let initial_progress =
            CompactionProgress { generation: log.generation, ..CompactionProgress::default() };
        let progress = self.progress.map(|progress| {
            if progress.generation == log.generation { progress } else { initial_progress }
        });
        self.is_pass_requested = match progress {
            Some(progress) => self.should_compact(cleanable_range, progress, now_ms),
            None => cleanable_range.iter_segments(Offset(0), now_ms).next().is_some(),
        };
        if !self.is_pass_requested
            || !context
                .get_permit_pool(PermitKind::Compaction)
                .acquire_permit(spec.id, &mut self.permit)
        {
            return;
        }
        let Some(progress) = progress else {
            let progress_path = spec.path.join(layout::COMPACTION_PROGRESS_FILE);
            self.state = CompactionState::Running { is_cancelled: Arc::default() };
            return context.spawn_partition_job(spec.id, async move |disk: Disk| {
                let stored_progress = envelope::read(&disk, &progress_path).await.ok().flatten();
                let progress = stored_progress.unwrap_or(initial_progress);
                PartitionEvent::CompactionAdvanced(CompactionStep::ProgressRead(progress))
            });
        };
        self.is_pass_requested = false;
        let pass = CompactionPass::new(
            spec.path.clone(),
            spec.config.clone(),
            now_ms,
            log.producers.collect_last_batch_offsets(),
            progress,
        );
        let key_count_max = context.compaction_key_count_max;
        self.start_rewrite(context, cleanable_range, pass, Offset(0), Some(key_count_max));
    }

    /// Starts the job that rewrites the group at `start_offset`. `offset_map_capacity` is `Some`
    /// for the first group of a pass, whose job first builds the offset map.
    pub(crate) fn start_rewrite<T: RequestId>(
        &mut self,
        context: &mut ShardContext<T>,
        cleanable_range: &CleanableRange<'_>,
        mut pass: CompactionPass,
        start_offset: Offset,
        offset_map_capacity: Option<usize>,
    ) {
        let segments: Vec<_> =
            cleanable_range.iter_segments(start_offset, pass.now_ms).cloned().collect();
        self.state = CompactionState::Running { is_cancelled: pass.is_cancelled.clone() };
        pass.retains_tombstones = self.retains_tombstones;
        let end_offset = segments.last().map_or(start_offset, |segment| segment.end_offset);
        let mut abort_search = AbortSearch::new(
            cleanable_range.spec.path.clone(),
            cleanable_range.log,
            start_offset..end_offset,
        );
        context.spawn_compaction_job(cleanable_range.spec.id, async move |disk: Disk| {
            let Some(first_segment) = segments.first() else {
                return PartitionEvent::CompactionAdvanced(CompactionStep::PassAborted);
            };
            let rewrite_job = async {
                if let Some(key_count_max) = offset_map_capacity {
                    pass.build_offset_map(&disk, &segments, &mut abort_search, key_count_max)
                        .await?;
                }
                pass.compact_segments(&disk, &segments, &mut abort_search).await
            };
            PartitionEvent::CompactionAdvanced(match rewrite_job.await {
                Ok(compacted_segment) => {
                    CompactionStep::SegmentsRewritten(Box::new(RewrittenSegmentGroup {
                        pass,
                        compacted_segment,
                    }))
                }
                Err(error) => {
                    SegmentSwap::abort_swap(&disk, &pass.directory, first_segment.base_offset)
                        .await;
                    match pass.is_cancelled.load(Ordering::Relaxed) {
                        true => CompactionStep::PassAborted,
                        false => CompactionStep::PassFailed(error),
                    }
                }
            })
        });
    }

    /// Returns whether `group` omits tombstones that must now be retained, because a follower has
    /// connected since the rewrite.
    pub(crate) fn omits_retained_tombstones(&self, group: &RewrittenSegmentGroup) -> bool {
        group.compacted_segment.expired_tombstone_end.is_some() && self.retains_tombstones
    }

    /// Starts the job that deletes the new files of `group` and ends the pass.
    pub(crate) fn discard_group<T: RequestId>(
        &mut self,
        context: &mut ShardContext<T>,
        spec: &PartitionSpec,
        group: &RewrittenSegmentGroup,
    ) {
        self.is_pass_requested |= self.omits_retained_tombstones(group);
        let directory = spec.path.clone();
        let base_offset = group.compacted_segment.segment.base_offset;
        context.spawn_partition_job(spec.id, async move |disk: Disk| {
            SegmentSwap::abort_swap(&disk, &directory, base_offset).await;
            PartitionEvent::CompactionAdvanced(CompactionStep::PassAborted)
        });
    }

    /// Starts the job that replaces the source segments with `group.output`, and stores
    /// `expired_tombstone_end` in the checkpoint.
    pub(crate) fn start_swap<T: RequestId>(
        &self,
        context: &mut ShardContext<T>,
        spec: &PartitionSpec,
        group: Box<RewrittenSegmentGroup>,
        expired_tombstone_end: Option<Offset>,
    ) {
        for base_offset in &group.compacted_segment.replaced_base_offsets {
            context.evict_segment(spec.id, *base_offset);
        }
        let directory = spec.path.clone();
        context.spawn_partition_job(spec.id, async move |disk: Disk| {
            let result = commit_group(&disk, &directory, &group, expired_tombstone_end).await;
            PartitionEvent::CompactionAdvanced(CompactionStep::SegmentsSwapped(group, result))
        });
    }

    /// Resets `state` to `Idle` after a compaction job has succeeded or failed.
    pub(crate) fn finish_job(&mut self) {
        self.state = CompactionState::Idle;
    }

    /// Records the `progress` that was read from disk, or that a completed pass has made.
    pub(crate) fn set_progress(&mut self, progress: CompactionProgress) {
        self.progress = Some(progress);
    }

    pub(crate) fn queue_swap(&mut self, group: Box<RewrittenSegmentGroup>) {
        self.state = CompactionState::AwaitingSwap(group);
    }

    pub(crate) fn release_permit_if_idle<T: RequestId>(&mut self, context: &mut ShardContext<T>) {
        if self.is_idle() {
            context.get_permit_pool(PermitKind::Compaction).release_permit(&mut self.permit);
        }
    }
}

async fn commit_group(
    disk: &Disk,
    directory: &Path,
    group: &RewrittenSegmentGroup,
    expired_tombstone_end: Option<Offset>,
) -> Result<(), SwapError> {
    let RewrittenSegmentGroup { pass, compacted_segment } = group;
    let mut log = files::load_checkpoint(disk, directory).await.map_err(SwapError::NotStarted)?;
    log.replace_segments(compacted_segment.segment.clone());
    log.expired_tombstone_end = expired_tombstone_end;
    let segment_swap = SegmentSwap {
        replaced_base_offset: compacted_segment.segment.base_offset,
        removed_base_offsets: compacted_segment.replaced_base_offsets[1..].into(),
    };
    segment_swap.commit(disk, directory, &log).await?;
    if compacted_segment.segment.end_offset >= pass.progress.first_dirty_offset {
        // If `progress` cannot be stored, the only cost is a repeated pass after the next restart.
        let _ = envelope::store(
            disk,
            &directory.join(layout::COMPACTION_PROGRESS_FILE),
            &pass.progress,
        )
        .await;
    }
    Ok(())
}
