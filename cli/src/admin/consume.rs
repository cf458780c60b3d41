//! `uringlog consume`: prints one line per record.
//!
//! In a group, an offset is committed only after its record has been flushed to standard output.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use uringlog_client::{
    ClusterClient, EARLIEST_TIMESTAMP, GroupMembership, LATEST_TIMESTAMP, PartitionOffsets,
    check_error_code,
};
use uringlog_config::parse_key_value_untrimmed;
use uringlog_storage::batch::{BatchHeader, HEADER_BYTES, RecordIter, TransactionMarker};
use uringlog_wire::fetch::AbortFilter;
use uringlog_wire::messages::FetchRequest;
use uringlog_wire::messages::fetch_request::{FetchPartition, FetchTopic};
use uringlog_wire::messages::fetch_response::PartitionData;
use uringlog_wire::{ResponseError, to_str_bytes};

use super::connection::ConnectionArguments;
use super::format::{CONSUMER_DEFAULTS, FormatProperties, write_json};
use super::output::OutputFormat;
use crate::process::TerminationSignals;

const FETCH_MAX_WAIT_MS: i32 = 250;
const DECOMPRESSED_BYTES_MAX: usize = 1 << 30;
/// The interval between metadata requests that detect added partitions.
const METADATA_REFRESH_INTERVAL: Duration = Duration::from_secs(5);

fn parse_start_offset(offset_text: &str) -> Result<i64, &'static str> {
    match &*offset_text.trim().to_ascii_lowercase() {
        "earliest" => Ok(EARLIEST_TIMESTAMP),
        "latest" => Ok(LATEST_TIMESTAMP),
        number => number
            .parse()
            .ok()
            .filter(|offset| *offset >= 0)
            .ok_or("expected an offset, earliest or latest"),
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "The properties are print.key, print.value, print.headers, print.timestamp, print.partition, print.offset, \
    key.separator, line.separator, headers.separator and null.literal."
)]
pub(crate) struct ConsumeArguments {
    /// Topic name
    #[arg(long, value_name = "NAME")]
    topic: String,
    /// Start at the earliest offset instead of the latest. Committed offsets take precedence
    #[arg(long)]
    from_beginning: bool,
    /// Join this consumer group, and commit the offsets of printed records
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Consume only this partition
    #[arg(long, value_name = "N", conflicts_with = "group")]
    partition: Option<u32>,
    /// Start position in --partition: an offset, earliest or latest
    #[arg(long, value_name = "OFFSET", value_parser = parse_start_offset, requires = "partition", conflicts_with = "from_beginning")]
    offset: Option<i64>,
    /// Exit after N records
    #[arg(long, alias = "count", value_name = "N")]
    max_messages: Option<u64>,
    /// Exit if no record arrives within this timeout. Fails if --max-messages was not reached
    #[arg(long, value_name = "MS")]
    timeout_ms: Option<u64>,
    /// Exit once every partition has been read to its end
    #[arg(long)]
    until_end: bool,
    /// read_committed skips aborted records, and waits for open transactions
    #[arg(long, value_name = "LEVEL", ignore_case = true, default_value = "read_uncommitted")]
    isolation_level: IsolationLevel,
    /// An output format property, such as print.key=true. Repeatable
    #[arg(long, alias = "formatter-property", value_name = "NAME=VALUE", value_parser = parse_key_value_untrimmed, conflicts_with = "json")]
    property: Vec<(String, String)>,
    #[command(flatten)]
    output: OutputFormat,
    #[command(flatten)]
    connection: ConnectionArguments,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
enum IsolationLevel {
    ReadUncommitted,
    ReadCommitted,
}

fn requires_rejoin(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(uringlog_client::Error::requires_rejoin)
}

struct Consumer<'a> {
    arguments: &'a ConsumeArguments,
    format_properties: FormatProperties,
    cluster: ClusterClient,
    group_membership: Option<GroupMembership>,
    /// Whether the group is rebalancing or has evicted the consumer, or the topic's partition count
    /// has increased.
    needs_rejoin: bool,
    leader_ids: Vec<i32>,
    /// The partition count at startup. Partitions added later are read from their earliest offset.
    initial_partition_count: usize,
    /// The next offset to print in each assigned partition.
    fetch_positions: BTreeMap<i32, i64>,
    committed_offsets: PartitionOffsets,
    remaining_record_count: u64,
    output: BufWriter<io::StdoutLock<'static>>,
}

impl Consumer<'_> {
    /// Joins the group, if any, and sets `fetch_positions` for the assigned partitions.
    fn assign_partitions(&mut self) -> anyhow::Result<()> {
        let start_offset = self.arguments.offset.unwrap_or(if self.arguments.from_beginning {
            EARLIEST_TIMESTAMP
        } else {
            LATEST_TIMESTAMP
        });
        let topic = &self.arguments.topic;
        let cluster = &mut self.cluster;
        let (partition_indexes, group_offsets) = match &mut self.group_membership {
            Some(membership) => (
                membership.join_group(cluster, topic)?,
                cluster.fetch_committed_offsets(membership.group_id())?,
            ),
            None => (
                self.arguments
                    .partition
                    .map_or((0..self.leader_ids.len() as i32).collect(), |partition_index| {
                        vec![partition_index as i32]
                    }),
                self.collect_positions(),
            ),
        };
        self.leader_ids =
            self.cluster.retry_request(|cluster| cluster.fetch_leaders(topic, false))?;
        let mut start_offsets = if start_offset < 0 {
            self.cluster.list_offsets_with_isolation(
                topic,
                start_offset,
                self.arguments.isolation_level as i8,
            )?
        } else {
            vec![start_offset; self.leader_ids.len()]
        };
        if start_offsets.len() > self.initial_partition_count {
            start_offsets.truncate(self.initial_partition_count);
            start_offsets.extend(
                self.cluster
                    .list_offsets(topic, EARLIEST_TIMESTAMP)?
                    .into_iter()
                    .skip(self.initial_partition_count),
            );
        }
        let resolve_position = |partition_index: i32| {
            let default_offset = start_offsets
                .get(partition_index as usize)
                .filter(|_| (partition_index as usize) < self.leader_ids.len());
            let default_offset = default_offset.with_context(|| {
                format!("topic {topic} has {} partitions, numbered from 0", self.leader_ids.len())
            })?;
            let topic_partition = (topic.clone(), partition_index);
            // Resume from `fetch_positions`, unless `group_offsets` differs from
            // `committed_offsets`, which means that another member has committed.
            let local_position = self.fetch_positions.get(&partition_index).filter(|_| {
                group_offsets.get(&topic_partition) == self.committed_offsets.get(&topic_partition)
            });
            Ok((
                partition_index,
                *local_position.or(group_offsets.get(&topic_partition)).unwrap_or(default_offset),
            ))
        };
        self.fetch_positions =
            partition_indexes.into_iter().map(resolve_position).collect::<anyhow::Result<_>>()?;
        self.committed_offsets = group_offsets;
        self.needs_rejoin = false;
        Ok(())
    }

    fn collect_positions(&self) -> PartitionOffsets {
        self.fetch_positions
            .iter()
            .map(|(partition_index, offset)| {
                ((self.arguments.topic.clone(), *partition_index), *offset)
            })
            .collect()
    }

    fn commit_positions(&mut self) -> anyhow::Result<()> {
        self.output.flush()?;
        let mut uncommitted_offsets = self.collect_positions();
        uncommitted_offsets.retain(|topic_partition, offset| {
            self.committed_offsets.get(topic_partition) != Some(offset)
        });
        if let Some(membership) = &self.group_membership
            && !uncommitted_offsets.is_empty()
        {
            self.cluster.commit_offsets(membership, &uncommitted_offsets)?;
            self.committed_offsets.extend(uncommitted_offsets);
        }
        Ok(())
    }

    fn fetch_partitions(&mut self) -> Result<Vec<PartitionData>, uringlog_client::Error> {
        let topic = &self.arguments.topic;
        let mut is_retry = false;
        let max_wait_ms = if self.arguments.until_end { 0 } else { FETCH_MAX_WAIT_MS };
        self.cluster.retry_request(|cluster| {
            if std::mem::replace(&mut is_retry, true) {
                self.leader_ids
                    .iter_mut()
                    .zip(cluster.fetch_leaders(topic, false)?)
                    .for_each(|(leader, current_leader)| *leader = current_leader);
            }
            let mut partitions_by_leader = BTreeMap::<_, Vec<_>>::new();
            let mut partition_responses = Vec::new();
            for (partition_index, offset) in &self.fetch_positions {
                let partition = FetchPartition::default()
                    .with_partition(*partition_index)
                    .with_fetch_offset(*offset)
                    .with_partition_max_bytes(1 << 20);
                partitions_by_leader
                    .entry(self.leader_ids[*partition_index as usize])
                    .or_default()
                    .push(partition);
            }
            let request = FetchRequest::default()
                .with_min_bytes(1)
                .with_isolation_level(self.arguments.isolation_level as i8)
                .with_max_bytes(32 << 20)
                .with_max_wait_ms(max_wait_ms / partitions_by_leader.len().max(1) as i32);
            for (leader, mut partitions) in partitions_by_leader {
                // The first partitions can exhaust `max_bytes`, so shuffle `partitions` to avoid
                // starvation.
                fastrand::shuffle(&mut partitions);
                let request = request.clone().with_topics(vec![
                    FetchTopic::default()
                        .with_topic(to_str_bytes(topic).into())
                        .with_partitions(partitions),
                ]);
                partition_responses.extend(
                    cluster
                        .get_node_client(leader)?
                        .call_with_max_version(&request, 12)?
                        .responses
                        .into_iter()
                        .flat_map(|topic| topic.partitions),
                );
            }
            let mut in_range_partitions = partition_responses.iter().filter(|partition_data| {
                partition_data.error_code != ResponseError::OffsetOutOfRange.code()
            });
            in_range_partitions.try_for_each(|partition_data| {
                check_error_code(
                    format_args!("{topic}-{}", partition_data.partition_index),
                    partition_data.error_code,
                    None,
                )
            })?;
            Ok(partition_responses)
        })
    }

    /// Clamps the out-of-range `position` of partition `partition_index` to the log's start and end offsets.
    /// Fails if `position` is the value of `--offset`.
    fn reset_position(&mut self, partition_index: i32, position: i64) -> anyhow::Result<()> {
        let topic = &self.arguments.topic;
        let start_offset =
            self.cluster.list_offsets(topic, EARLIEST_TIMESTAMP)?[partition_index as usize];
        let end_offset =
            self.cluster.list_offsets(topic, LATEST_TIMESTAMP)?[partition_index as usize];
        let message = format!(
            "offset {position} is out of range: {topic}-{partition_index} spans offsets {start_offset} to {end_offset}"
        );
        ensure!(self.arguments.offset != Some(position), message);
        eprintln!("warning: {message}");
        self.fetch_positions.insert(partition_index, position.min(end_offset).max(start_offset));
        Ok(())
    }

    /// Prints the records in `partition_data`. Returns whether the position has reached the high
    /// watermark or, with read_committed, the last stable offset.
    fn print_partition_records(&mut self, partition_data: &PartitionData) -> anyhow::Result<bool> {
        let topic = &self.arguments.topic;
        let partition_index = partition_data.partition_index;
        let mut position = *self.fetch_positions.get(&partition_index).with_context(|| {
            format!("the Fetch response has unrequested partition {topic}-{partition_index}")
        })?;
        // `fetch_partitions` fails on every error code except OFFSET_OUT_OF_RANGE.
        if partition_data.error_code != 0 {
            return self.reset_position(partition_index, position).map(|()| false);
        }
        let mut remaining_bytes = partition_data.records.as_deref().unwrap_or_default();
        let mut decompression_buffer = Vec::new();
        let mut abort_filter =
            AbortFilter::new(partition_data.aborted_transactions.clone().unwrap_or_default());
        while let Some(header) = BatchHeader::parse(remaining_bytes)
            && let Some(batch) = remaining_bytes.split_off(..header.size())
        {
            let format_corruption_message = || {
                format!(
                    "the batch at offset {} of {topic}-{partition_index} is corrupt, or in a format older than Kafka 0.11",
                    header.base_offset
                )
            };
            let codec = header
                .codec()
                .filter(|_| header.is_well_formed() && header.has_valid_checksum(batch))
                .with_context(format_corruption_message)?;
            let is_aborted =
                header.producer().filter(|_| header.is_transactional()).is_some_and(|producer| {
                    let is_abort_marker = TransactionMarker::from_batch(&header, batch)
                        .is_some_and(|marker| !marker.is_commit);
                    abort_filter.is_aborted(producer.id.0, header.last_offset().0, is_abort_marker)
                });
            let body = if header.is_control() || is_aborted {
                &[]
            } else {
                codec
                    .decompress(
                        &batch[HEADER_BYTES..],
                        DECOMPRESSED_BYTES_MAX,
                        &mut decompression_buffer,
                    )
                    .with_context(format_corruption_message)?
            };
            for record in RecordIter::new(body) {
                let record = record.with_context(format_corruption_message)?;
                let offset = header.base_offset.plus(record.offset_delta).0;
                if self.remaining_record_count == 0 || self.needs_rejoin {
                    return Ok(false);
                } else if offset >= position {
                    match self.arguments.output.json {
                        true => {
                            write_json(&mut self.output, topic, partition_index, &header, &record)?
                        }
                        false => self.format_properties.write_record(
                            &mut self.output,
                            partition_index,
                            &header,
                            &record,
                        )?,
                    }
                    position = offset + 1;
                    self.remaining_record_count -= 1;
                    self.fetch_positions.insert(partition_index, position);
                    // A blocked write to stdout can stall the record loop for longer than the
                    // session timeout.
                    self.commit_offsets_and_heartbeat_if_due()?;
                }
            }
            position = header.end_offset().0.max(position);
            self.fetch_positions.insert(partition_index, position);
        }
        let is_read_committed = self.arguments.isolation_level == IsolationLevel::ReadCommitted;
        Ok(position
            >= if is_read_committed {
                partition_data.last_stable_offset
            } else {
                partition_data.high_watermark
            })
    }

    /// Returns `result`, except that an error that satisfies `requires_rejoin` sets `needs_rejoin`
    /// and becomes `Ok`.
    fn handle_rejoin_error(&mut self, result: anyhow::Result<()>) -> anyhow::Result<()> {
        self.needs_rejoin |= result.as_ref().is_err_and(requires_rejoin);
        result.or_else(|error| if requires_rejoin(&error) { Ok(()) } else { Err(error) })
    }

    /// Commits `fetch_positions` and sends a heartbeat if `GroupMembership::is_heartbeat_due` is
    /// true and `needs_rejoin` is false.
    fn commit_offsets_and_heartbeat_if_due(&mut self) -> anyhow::Result<()> {
        if self.needs_rejoin
            || !self.group_membership.as_ref().is_some_and(GroupMembership::is_heartbeat_due)
        {
            return Ok(());
        }
        let result = self.commit_positions().and_then(|()| {
            let membership =
                self.group_membership.as_mut().expect("a heartbeat is due only in a group");
            Ok(membership.send_heartbeat(&mut self.cluster)?)
        });
        self.handle_rejoin_error(result)
    }

    /// Commits `fetch_positions` before exit. If the commit fails with an error that requires a rejoin,
    /// rejoins the group and retries once.
    fn commit_final_offsets(&mut self) -> anyhow::Result<()> {
        match self.commit_positions() {
            Err(error) if requires_rejoin(&error) => {
                self.assign_partitions().and_then(|()| self.commit_positions())
            }
            result => result,
        }
    }

    /// Prints records until `is_interrupted` is set, or `--max-messages`, `--until-end` or
    /// `--timeout-ms` is reached. Returns whether `--timeout-ms` expired.
    fn consume_records(&mut self, is_interrupted: &AtomicBool) -> anyhow::Result<bool> {
        self.assign_partitions()?;
        let mut last_record_time = Instant::now();
        let mut last_refresh_time = Instant::now();
        while self.remaining_record_count > 0 && !is_interrupted.load(Ordering::Relaxed) {
            let previous_remaining_count = self.remaining_record_count;
            let partition_responses = self.fetch_partitions()?;
            let mut finished_partition_count = 0;
            for partition_data in &partition_responses {
                finished_partition_count +=
                    usize::from(self.print_partition_records(partition_data)?);
            }
            self.output.flush()?;
            if self.arguments.until_end && finished_partition_count >= self.fetch_positions.len() {
                break;
            } else if self.remaining_record_count < previous_remaining_count {
                last_record_time = Instant::now();
            } else if self.arguments.timeout_ms.is_some_and(|timeout_ms| {
                last_record_time.elapsed() >= Duration::from_millis(timeout_ms)
            }) {
                return Ok(true);
            } else if self.fetch_positions.is_empty() {
                std::thread::sleep(Duration::from_millis(FETCH_MAX_WAIT_MS as u64));
            }
            self.commit_offsets_and_heartbeat_if_due()?;
            if !self.needs_rejoin && last_refresh_time.elapsed() >= METADATA_REFRESH_INTERVAL {
                last_refresh_time = Instant::now();
                let fetch_leaders = |cluster: &mut ClusterClient| {
                    cluster.fetch_leaders(&self.arguments.topic, false)
                };
                if self.cluster.retry_request(fetch_leaders)?.len() > self.leader_ids.len() {
                    let commit_result = self.commit_positions();
                    self.handle_rejoin_error(commit_result)?;
                    self.needs_rejoin = true;
                }
            }
            if self.needs_rejoin {
                self.assign_partitions()?;
            }
        }
        Ok(false)
    }
}

pub(crate) fn run_consume(arguments: &ConsumeArguments) -> anyhow::Result<ExitCode> {
    let properties = FormatProperties::new(CONSUMER_DEFAULTS, &arguments.property)?;
    let mut cluster = arguments.connection.connect()?;
    let is_interrupted = Arc::new(AtomicBool::new(false));
    let interrupt_flag = is_interrupted.clone();
    TerminationSignals::block_signals()?.spawn_handler(move |signal| {
        if interrupt_flag.swap(true, Ordering::Relaxed) {
            std::process::exit(128 + signal as i32);
        }
    });
    let leader_ids =
        cluster.retry_request(|cluster| cluster.fetch_leaders(&arguments.topic, false))?;
    let mut consumer = Consumer {
        arguments,
        format_properties: properties,
        needs_rejoin: false,
        initial_partition_count: leader_ids.len(),
        leader_ids,
        cluster,
        group_membership: arguments.group.as_deref().map(GroupMembership::new),
        fetch_positions: BTreeMap::new(),
        committed_offsets: PartitionOffsets::new(),
        remaining_record_count: arguments.max_messages.unwrap_or(u64::MAX),
        output: BufWriter::with_capacity(64 << 10, io::stdout().lock()),
    };
    let result = consumer
        .consume_records(&is_interrupted)
        .and_then(|is_timed_out| consumer.commit_final_offsets().map(|()| is_timed_out));
    if let Some(membership) = consumer.group_membership.take() {
        membership.leave_group(&mut consumer.cluster);
    }
    if let Some(expected_count) = arguments
        .max_messages
        .filter(|_| consumer.remaining_record_count > 0 && matches!(result, Ok(true)))
    {
        anyhow::bail!(
            "only {} of {expected_count} records arrived before --timeout-ms expired",
            expected_count - consumer.remaining_record_count
        );
    }
    result.map(|_| ExitCode::SUCCESS)
}
