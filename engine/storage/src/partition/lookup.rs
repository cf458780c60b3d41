//! Offset lookups: of the log start offset and the watermarks, by timestamp, and by leader epoch.

use uringlog_io::Disk;

use super::Partition;
use super::context::{JobClass, ShardContext};
use super::read::{SeekOutput, SeekResult, SegmentSeekResult};
use super::state::reads::DelayedRequest;
use crate::error::ReplicationError;
use crate::ids::{LeaderEpoch, Offset};
use crate::request::{FetchIsolation, OffsetLookupResult, OffsetQuery, RequestId, ShardResponse};

impl<T: RequestId> Partition<T> {
    pub(super) fn find_offset(
        &mut self,
        context: &mut ShardContext<T>,
        request_id: T,
        query: OffsetQuery,
    ) {
        let log_start_offset = self.log.start_offset;
        let current_epoch = self.spec.leader_epoch;
        let is_caught_up = self
            .replica
            .as_ref()
            .is_none_or(|replica| replica.is_caught_up(self.high_watermark.offset));
        let (offset, leader_epoch) = match query {
            OffsetQuery::Earliest => (
                log_start_offset,
                self.log.epochs.get_epoch_at(log_start_offset).unwrap_or(current_epoch),
            ),
            _ if !is_caught_up => {
                return context
                    .send_response(request_id, Err(ReplicationError::NotCaughtUp.into()));
            }
            OffsetQuery::Latest => (self.get_watermarks().high_watermark, current_epoch),
            OffsetQuery::LastStable => (self.get_watermarks().last_stable, current_epoch),
            OffsetQuery::Timestamp(timestamp_ms) => {
                return self.find_offset_by_timestamp(
                    context,
                    request_id,
                    timestamp_ms,
                    log_start_offset,
                );
            }
            OffsetQuery::MaxTimestamp => return self.find_max_timestamp(context, request_id),
        };
        let lookup_result = OffsetLookupResult { offset, timestamp_ms: None, leader_epoch };
        context.send_response(request_id, Ok(ShardResponse::OffsetLookup(Some(lookup_result))));
    }

    fn find_max_timestamp(&mut self, context: &mut ShardContext<T>, request_id: T) {
        let log_start_offset = self.log.start_offset;
        let Some(segment) = self
            .log
            .iter_segments_from(log_start_offset)
            .filter(|segment| segment.size_bytes > 0)
            .min_by_key(|segment| std::cmp::Reverse(segment.max_timestamp_ms))
        else {
            return context.send_response(request_id, Ok(ShardResponse::OffsetLookup(None)));
        };
        let timestamp_ms = segment.max_timestamp_ms;
        // Delay the lookup until `high_watermark` exceeds `max_timestamp_offset`, which it usually
        // does not while producers are appending.
        if segment.max_timestamp_offset >= self.high_watermark.offset
            && self.health.is_serving()
            && self.check_leader(true).is_ok()
        {
            let request = DelayedRequest::TimestampLookup {
                timestamp_ms,
                wait_past_offset: Some(segment.max_timestamp_offset),
            };
            self.read_state.delay_read(request_id, request);
        } else {
            self.find_offset_by_timestamp(context, request_id, timestamp_ms, log_start_offset);
        }
    }

    /// Responds with the first record whose timestamp is at least `timestamp_ms` and whose offset
    /// is at least `min_offset`.
    pub(super) fn find_offset_by_timestamp(
        &mut self,
        context: &mut ShardContext<T>,
        request_id: T,
        timestamp_ms: i64,
        min_offset: Offset,
    ) {
        let min_offset = min_offset.max(self.log.start_offset);
        let Some(segment) = self
            .log
            .iter_segments_from(min_offset)
            .take_while(|segment| segment.base_offset.max(min_offset) < self.high_watermark.offset)
            .find(|segment| segment.max_timestamp_ms >= timestamp_ms)
        else {
            return context.send_response(request_id, Ok(ShardResponse::OffsetLookup(None)));
        };
        if self.exclusive.is_swapping_offset(segment.base_offset) {
            let request = DelayedRequest::TimestampLookup { timestamp_ms, wait_past_offset: None };
            return self.read_state.delay_read(request_id, request);
        }
        let mut seeker = self.create_seeker(context, segment, FetchIsolation::HighWatermark);
        let segment_generation = self.read_state.get_segment_generation();
        context.spawn_seek_job(
            self.spec.id,
            request_id,
            JobClass::Seek,
            async move |disk: Disk| {
                let result = seeker.find_record_by_timestamp(&disk, timestamp_ms, min_offset).await;
                let result = SegmentSeekResult::Record { timestamp_ms, result };
                SeekResult { output: SeekOutput::Segment(seeker, result), segment_generation }
            },
        );
    }

    /// Responds with the end of `epoch`: the start offset of the next epoch, or the log end offset.
    pub(super) fn find_epoch_end(
        &self,
        context: &mut ShardContext<T>,
        request_id: T,
        epoch: LeaderEpoch,
    ) {
        let current_epoch = self.spec.leader_epoch;
        let (floor_epoch, end_offset) = self.get_epoch_end(epoch);
        let is_known_epoch = (LeaderEpoch(0)..=current_epoch).contains(&epoch);
        let lookup_result = is_known_epoch.then(|| OffsetLookupResult {
            offset: end_offset.max(self.log.start_offset),
            timestamp_ms: None,
            leader_epoch: if epoch == current_epoch { epoch } else { floor_epoch.unwrap_or(epoch) },
        });
        context.send_response(request_id, Ok(ShardResponse::OffsetLookup(lookup_result)));
    }
}
