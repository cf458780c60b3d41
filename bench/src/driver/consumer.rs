//! The generator's side of a client library's consumers: verifies each consumed record, and closes
//! the consumers at the end offsets.

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::protocol::{DriverEvent, EventReader};
use crate::sequence_tracker::ArrivalOrder;
use crate::stats::WorkerStats;
use crate::subscription::{MemberAssignment, Subscription};
use crate::worker_context::{LoadState, WorkerContext};
use crate::{Error, ValueMetadata};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Detects duplicated and reordered records in one consumer group. A producer's sequence numbers
/// span all partitions, and must increase within each partition.
#[derive(Default)]
pub(super) struct GroupSequenceTracker {
    /// For each producer index, one bit per received sequence number.
    received_bitmaps: HashMap<u16, Vec<u64>>,
    /// The highest received sequence number, by producer index and partition.
    max_sequence_numbers: HashMap<(u16, u32), u64>,
}

impl GroupSequenceTracker {
    fn record_arrival(&mut self, value_metadata: ValueMetadata, partition: u32) -> ArrivalOrder {
        let ValueMetadata { producer_index, sequence_number, .. } = value_metadata;
        let bitmap = self.received_bitmaps.entry(producer_index).or_default();
        let word_index = (sequence_number / 64) as usize;
        let bit_mask = 1 << (sequence_number % 64);
        bitmap.resize(bitmap.len().max(word_index + 1), 0);
        if bitmap[word_index] & bit_mask != 0 {
            return ArrivalOrder::Duplicate;
        }
        bitmap[word_index] |= bit_mask;
        let max_sequence_number =
            self.max_sequence_numbers.entry((producer_index, partition)).or_default();
        *max_sequence_number = sequence_number.max(*max_sequence_number);
        if sequence_number < *max_sequence_number {
            ArrivalOrder::Reordered
        } else {
            ArrivalOrder::InOrder
        }
    }
}

/// Verifies the records of the consumer on `stream`, until the driver has closed the consumer.
pub(super) fn read_records<'a>(
    shared_state: &'a LoadState<'a>,
    subscription: &Subscription,
    assignment: &MemberAssignment,
    tracker: &Mutex<GroupSequenceTracker>,
    stream: &UnixStream,
) -> Result<WorkerStats, Error> {
    let timeline = shared_state.timeline;
    let mut context = WorkerContext::new(shared_state, ());
    let mut reader = EventReader::new(stream);
    while let Some(event) = reader.read_event()? {
        match event {
            DriverEvent::Ready { partition_count } => {
                assignment.partition_count.store(partition_count, SeqCst);
            }
            DriverEvent::Record { time_ns, offset, partition } => {
                context.now_ns = time_ns.saturating_sub(timeline.wait_for_start().monotonic_ns);
                context.window_ns = timeline.get_window_ns();
                let value_metadata = reader.get_field(1).and_then(|value| {
                    shared_state.payload_generator.verify_record(
                        subscription.topic_index as u32,
                        reader.get_field(0),
                        value,
                        reader.iter_headers(),
                        &mut context.record_buffers,
                    )
                });
                context.record_consumed_record(value_metadata, |value_metadata| {
                    let mut tracker = tracker.lock().unwrap_or_else(PoisonError::into_inner);
                    Some(tracker.record_arrival(value_metadata, partition))
                });
                if let Some(consumed_offset) = subscription.consumed_offsets.get(partition as usize)
                {
                    consumed_offset.fetch_max(offset + 1, Relaxed);
                }
            }
            DriverEvent::Error(message) => {
                return Err(Error::ClientFailed(format!("a consumer failed: {message}")));
            }
            DriverEvent::Ack(_) | DriverEvent::TransactionEnd { .. } => {}
        }
        if reader.check_read_boundary() {
            context.publish_counters();
        }
        // Once the socket's buffer is full, the driver stops polling its consumer.
        while shared_state.are_consumers_paused.load(Relaxed) && !timeline.is_stopped() {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
    Ok(context.into_stats())
}

fn has_reached_end(shared_state: &LoadState<'_>, end_offsets: &[i64]) -> bool {
    // A transaction marker has an offset that no consumed record has.
    if shared_state.cell.producer.transactions.is_some() {
        return shared_state.get_consumer_lag() == 0;
    }
    shared_state.subscriptions.iter().all(|subscription| {
        let end_offsets =
            &end_offsets[shared_state.get_first_partition_index(subscription.topic_index)..];
        let mut offset_pairs = subscription.consumed_offsets.iter().zip(end_offsets);
        offset_pairs
            .all(|(consumed_offset, end_offset)| consumed_offset.load(Relaxed) >= *end_offset)
    })
}

/// Ends the input of each of `streams` once the consumers have reached `end_offsets`, or have
/// consumed no record for `request_timeout`. The unconsumed records then count as lost.
pub(super) fn close_consumers_at_end<'a>(
    shared_state: &LoadState<'_>,
    streams: impl Iterator<Item = &'a UnixStream>,
) -> Result<(), Error> {
    let mut previous_received_count = 0;
    let mut last_progress_time = Instant::now();
    while !shared_state.timeline.is_stopped()
        && last_progress_time.elapsed() < shared_state.cell.producer.request_timeout
    {
        let received_count = shared_state.received_record_count.load(Relaxed);
        match shared_state.end_offsets.get() {
            Some(end_offsets) if has_reached_end(shared_state, end_offsets) => break,
            Some(_) if received_count == previous_received_count => {}
            _ => last_progress_time = Instant::now(),
        }
        previous_received_count = received_count;
        std::thread::sleep(5 * POLL_INTERVAL);
    }
    shared_state.consuming_thread_count.fetch_sub(1, SeqCst);
    Ok(streams.into_iter().try_for_each(|stream| stream.shutdown(Shutdown::Write))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn order_is_checked_per_partition_and_duplicates_across_partitions() {
        use ArrivalOrder::{Duplicate, InOrder, Reordered};
        let mut tracker = GroupSequenceTracker::default();
        for (producer_index, sequence_number, partition, expected_order) in [
            (0, 200, 0, InOrder),
            (0, 0, 1, InOrder),
            (0, 100, 0, Reordered),
            (1, 100, 0, InOrder),
            (0, 200, 1, Duplicate),
            (0, 0, 1, Duplicate),
            (0, 201, 0, InOrder),
        ] {
            let value_metadata =
                ValueMetadata { producer_index, sequence_number, intended_send_time_ns: 0 };
            assert_eq!(tracker.record_arrival(value_metadata, partition), expected_order);
        }
    }
}
