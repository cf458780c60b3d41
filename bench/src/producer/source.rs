//! Simulates the application that passes records to a producer.
//!
//! At a fixed rate, the schedule is precomputed and a delayed record keeps its intended send time,
//! which avoids coordinated omission. At maximum rate, records are generated on demand for the next
//! requests, and batches are full unless `buffer_memory` is exhausted first.

use std::sync::atomic::Ordering;

use super::accumulator::RecordAccumulator;
use crate::send_schedule::SendSchedule;
use crate::timeline::to_nanos;
use crate::worker_context::WorkerContext;
use crate::{CellConfig, Rate, SendMode};

/// The maximum number of record bytes generated per `poll`, so that the other producers and
/// consumers on the thread are not starved.
const BYTES_PER_POLL_MAX: usize = 256 << 10;

pub(super) struct RecordSource {
    schedule: SendSchedule,
    /// The time at which `buffer_memory` was exhausted. Set only at maximum rate.
    blocked_since_ns: Option<u64>,
    pub(super) is_exhausted: bool,
}

impl RecordSource {
    pub(super) fn new(cell: &CellConfig, producer_index: usize) -> Self {
        let schedule = SendSchedule::new(cell, producer_index);
        Self { schedule, blocked_since_ns: None, is_exhausted: false }
    }

    /// Rewinds `schedule` by `record_count` records, so that an aborted transaction's records
    /// are generated again.
    pub(super) fn rewind_schedule(&mut self, context: &mut WorkerContext<'_>, record_count: u64) {
        context.stats.sent_record_count -= record_count;
        self.schedule.rewind(context.shared_state.cell, record_count);
        self.is_exhausted = false;
    }

    /// Appends up to `max_record_count` scheduled records to `accumulator`, and returns the deadline of
    /// the next call. At maximum rate, generation stops once `target_batch_count` batches are
    /// closed.
    pub(super) fn generate_records(
        &mut self,
        context: &mut WorkerContext<'_>,
        accumulator: &mut RecordAccumulator,
        target_batch_count: usize,
        max_record_count: u64,
    ) -> Result<u64, String> {
        let cell = context.shared_state.cell;
        let free_record_capacity = match cell.producer.send_mode {
            SendMode::OneAtATime => u64::from(accumulator.record_count == 0),
            _ => accumulator.get_free_record_capacity(cell),
        };
        if max_record_count == 0 {
            return Ok(u64::MAX);
        }
        let remaining_record_count = free_record_capacity
            .min(max_record_count)
            .min((BYTES_PER_POLL_MAX / cell.record_size).max(1) as u64);
        let timestamp_ms = context.shared_state.timeline.wait_for_start().unix_ms
            + (context.now_ns / 1_000_000) as i64;
        let start_record_count = accumulator.record_count;
        let next_send_time_ns = match context.shared_state.load.rate {
            Rate::Max => self.generate_records_at_max_rate(
                context,
                accumulator,
                remaining_record_count,
                target_batch_count,
                timestamp_ms,
            ),
            Rate::Fixed(rate) => self.generate_records_at_fixed_rate(
                context,
                accumulator,
                remaining_record_count,
                rate,
                timestamp_ms,
            ),
        };
        context.stats.sent_record_count += accumulator.record_count - start_record_count;
        let Some(scheduled_send_time_ns) = next_send_time_ns else {
            return Ok(context.window_ns.end);
        };
        let block_deadline_ns = scheduled_send_time_ns + to_nanos(cell.producer.max_block);
        match free_record_capacity {
            0 if context.now_ns > block_deadline_ns => Err(format!(
                "the producer buffer stayed full for longer than max.block.ms ({} ms)",
                cell.producer.max_block.as_millis()
            )),
            0 => Ok(block_deadline_ns + 1),
            _ => Ok(scheduled_send_time_ns),
        }
    }

    /// Appends up to `remaining_record_count` records to `accumulator`. Returns the intended send time of
    /// the next record, or `None` if `target_batch_count` batches are closed or `is_exhausted` is
    /// set.
    fn generate_records_at_max_rate(
        &mut self,
        context: &mut WorkerContext<'_>,
        accumulator: &mut RecordAccumulator,
        remaining_record_count: u64,
        target_batch_count: usize,
        timestamp_ms: i64,
    ) -> Option<u64> {
        self.is_exhausted = context.now_ns >= context.window_ns.end;
        if remaining_record_count == 0 && !self.is_exhausted {
            return Some(*self.blocked_since_ns.get_or_insert(context.now_ns));
        }
        self.blocked_since_ns = None;
        for _ in 0..remaining_record_count {
            if self.is_exhausted || accumulator.closed_batch_count >= target_batch_count {
                return None;
            }
            accumulator.append(context, context.now_ns, timestamp_ms);
        }
        (!self.is_exhausted).then_some(context.now_ns)
    }

    fn generate_records_at_fixed_rate(
        &mut self,
        context: &mut WorkerContext<'_>,
        accumulator: &mut RecordAccumulator,
        mut remaining_record_count: u64,
        records_per_s: f64,
        timestamp_ms: i64,
    ) -> Option<u64> {
        loop {
            let intended_send_time_ns =
                self.schedule.get_send_time_ns(context.shared_state.cell, records_per_s);
            self.is_exhausted = intended_send_time_ns >= context.window_ns.end
                || context.shared_state.timeline.is_disk_limit_reached.load(Ordering::Relaxed);
            if self.is_exhausted
                || intended_send_time_ns > context.now_ns
                || remaining_record_count == 0
            {
                return (!self.is_exhausted).then_some(intended_send_time_ns);
            }
            if context.window_ns.contains(&intended_send_time_ns) {
                context.stats.schedule_lag.record(context.now_ns - intended_send_time_ns);
            }
            accumulator.append(context, intended_send_time_ns, timestamp_ms);
            self.schedule.advance(context.shared_state.cell);
            remaining_record_count -= 1;
        }
    }
}
