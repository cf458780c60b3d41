//! The generator's side of a client library's producer: one thread writes its records ahead of their
//! send times, and another thread records their acknowledgements.

use std::io::{self, BufWriter, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::protocol::{AckTimes, BUFFER_BYTES, CommandWriter, DriverEvent, EventReader};
use crate::partitioner::Partitioner;
use crate::send_schedule::SendSchedule;
use crate::stats::WorkerStats;
use crate::timeline::to_nanos;
use crate::worker_context::{LoadState, WorkerContext};
use crate::{Acks, Error, Partitioning, Rate, ValueMetadata};

/// How far ahead of its send time a record is written to the driver, at most. Once the writer is
/// this far ahead, it sleeps for `WRITER_SLEEP`.
const LOOKAHEAD_NS: u64 = 200_000_000;
const WRITER_SLEEP: Duration = Duration::from_millis(40);

/// Writes the records of one producer. The client library selects the partition, so all records of
/// the producer form one stream, whose index is the topic's.
pub(super) struct RecordWriter<'a> {
    context: WorkerContext<'a, CommandWriter<BufWriter<&'a UnixStream>>>,
    topic_index: u32,
    /// The producer's index within its topic.
    producer_index: u16,
    aborted_record_count: u64,
    schedule: SendSchedule,
    partitioner: Partitioner,
}

impl<'a> RecordWriter<'a> {
    pub(super) fn new(
        shared_state: &'a LoadState<'a>,
        stream: &'a UnixStream,
        global_producer_index: usize,
    ) -> Self {
        let cell = shared_state.cell;
        let producer_index = (global_producer_index / cell.topics as usize) as u16;
        let writer = CommandWriter(BufWriter::with_capacity(BUFFER_BYTES, stream));
        Self {
            context: WorkerContext::new(shared_state, writer),
            topic_index: global_producer_index as u32 % cell.topics,
            producer_index,
            aborted_record_count: 0,
            schedule: SendSchedule::new(cell, global_producer_index),
            partitioner: Partitioner::new(cell, producer_index, shared_state.key_cdf.clone()),
        }
    }

    /// Writes records until the measurement window ends, and then ends the driver's input.
    pub(super) fn write_records(mut self) -> Result<WorkerStats, Error> {
        let cell = self.context.shared_state.cell;
        self.context.shared_state.timeline.wait_for_start();
        let transactions = cell.producer.transactions;
        let mut rng = fastrand::Rng::with_seed(cell.seed ^ u64::from(self.producer_index) << 32);
        let mut is_aborting = false;
        loop {
            let record_limit = transactions.map_or(u64::MAX, |settings| settings.size.into());
            let mut record_count = 0;
            while record_count < record_limit
                && let Some(intended_send_time_ns) = self.wait_for_next_record()?
            {
                if record_count == 0 && transactions.is_some() {
                    self.context.io.write_transaction_begin()?;
                }
                self.write_record(intended_send_time_ns, is_aborting)?;
                record_count += 1;
            }
            let Some(settings) = transactions.filter(|_| record_count > 0) else { break };
            self.context.io.write_transaction_end(!is_aborting)?;
            if is_aborting {
                self.schedule.rewind(cell, record_count);
            }
            is_aborting = rng.f64() < settings.abort_share;
        }
        self.context.io.0.flush()?;
        self.context.io.0.get_ref().shutdown(Shutdown::Write)?;
        Ok(self.context.into_stats())
    }

    /// Waits until the next record is due within `LOOKAHEAD_NS`, and returns its intended send time.
    /// Returns `None` if no record remains.
    fn wait_for_next_record(&mut self) -> Result<Option<u64>, Error> {
        let context = &mut self.context;
        let LoadState { cell, load, timeline, .. } = *context.shared_state;
        loop {
            context.update_clock_and_window();
            let intended_send_time_ns = match load.rate {
                Rate::Max => context.now_ns,
                Rate::Fixed(records_per_s) => self.schedule.get_send_time_ns(cell, records_per_s),
            };
            if intended_send_time_ns >= context.window_ns.end
                || timeline.is_disk_limit_reached.load(Relaxed)
                || timeline.is_stopped()
            {
                return Ok(None);
            }
            let max_block = cell.producer.max_block;
            if context.now_ns > intended_send_time_ns + to_nanos(max_block) {
                return Err(Error::ClientFailed(format!(
                    "a producer is more than max.block.ms ({} ms) behind its schedule",
                    max_block.as_millis()
                )));
            }
            if intended_send_time_ns <= context.now_ns + LOOKAHEAD_NS {
                return Ok(Some(intended_send_time_ns));
            }
            context.io.0.flush()?;
            std::thread::sleep(WRITER_SLEEP);
        }
    }

    fn write_record(&mut self, intended_send_time_ns: u64, is_aborting: bool) -> io::Result<()> {
        let WorkerContext { shared_state, io: writer, stats, record_buffers, .. } =
            &mut self.context;
        let payload_generator = shared_state.payload_generator;
        let (partition, key_id) =
            self.partitioner.select_partition_and_key(payload_generator, &mut record_buffers.key);
        let value_metadata = ValueMetadata {
            producer_index: self.producer_index,
            sequence_number: match is_aborting {
                true => ValueMetadata::ABORTED_BIT | self.aborted_record_count,
                false => stats.sent_record_count,
            },
            intended_send_time_ns,
        };
        let (metadata_bytes, body) = payload_generator.generate_value(
            value_metadata,
            self.topic_index,
            key_id,
            &mut record_buffers.body,
        );
        let partitioning = shared_state.cell.producer.partitioning;
        writer.write_record(
            shared_state.timeline.wait_for_start().monotonic_ns + intended_send_time_ns,
            matches!(partitioning, Partitioning::RoundRobin | Partitioning::Explicit)
                .then_some(partition),
            key_id.map(|_| &record_buffers.key[..]),
            [&metadata_bytes, body],
            payload_generator.iter_headers(value_metadata, self.topic_index),
        )?;
        stats.sent_record_count += u64::from(!is_aborting);
        self.aborted_record_count += u64::from(is_aborting);
        self.schedule.advance(shared_state.cell);
        Ok(())
    }
}

/// Records the events of the producer on `stream`, until the driver has closed the producer.
pub(super) fn read_acks<'a>(
    shared_state: &'a LoadState<'a>,
    stream: &UnixStream,
) -> Result<WorkerStats, Error> {
    let mut context = WorkerContext::new(shared_state, ());
    let mut reader = EventReader::new(stream);
    let record_bytes = shared_state.cell.compute_mean_record_bytes() as u64;
    let mut uncommitted_acks = Vec::new();
    while let Some(event) = reader.read_event()? {
        context.window_ns = shared_state.timeline.get_window_ns();
        match event {
            DriverEvent::Ready { .. } => {
                _ = shared_state.starting_producer_count.fetch_sub(1, SeqCst)
            }
            DriverEvent::Ack(times) => {
                context.total_batch_bytes += record_bytes;
                match shared_state.cell.producer.transactions {
                    Some(_) => uncommitted_acks.push(times),
                    None => record_delivery(&mut context, times),
                }
            }
            DriverEvent::TransactionEnd { is_commit: false, .. } => uncommitted_acks.clear(),
            DriverEvent::TransactionEnd { time_ns, .. } => {
                for times in uncommitted_acks.drain(..) {
                    record_delivery(&mut context, AckTimes { ack_time_ns: time_ns, ..times });
                }
                context.stats.window_transaction_count +=
                    u64::from(context.window_ns.contains(&context.now_ns));
            }
            DriverEvent::Error(message) => {
                return Err(Error::ClientFailed(format!("a producer failed: {message}")));
            }
            DriverEvent::Record { .. } => {}
        }
        if reader.check_read_boundary() {
            context.publish_counters();
        }
    }
    let stats = context.into_stats();
    shared_state.producing_thread_count.fetch_sub(1, SeqCst);
    Ok(stats)
}

fn record_delivery(context: &mut WorkerContext<'_, ()>, times: AckTimes) {
    let LoadState { cell, load, timeline, .. } = *context.shared_state;
    let start_time_ns = timeline.wait_for_start().monotonic_ns;
    let intended_send_time_ns = times.intended_send_time_ns - start_time_ns;
    let send_time_ns = times.send_time_ns - start_time_ns;
    context.now_ns = times.ack_time_ns - start_time_ns;
    context.stats.delivered_record_count += 1;
    let is_fixed_rate = load.rate != Rate::Max;
    if context.window_ns.contains(if is_fixed_rate {
        &intended_send_time_ns
    } else {
        &context.now_ns
    }) {
        context.stats.window_record_count += 1;
        context.stats.extend_delivery_span(context.now_ns, context.now_ns);
        if is_fixed_rate {
            context.stats.schedule_lag.record(send_time_ns - intended_send_time_ns);
        }
    }
    if is_fixed_rate && cell.producer.acks != Acks::None {
        context.record_ack_latency(intended_send_time_ns, send_time_ns);
    }
}
