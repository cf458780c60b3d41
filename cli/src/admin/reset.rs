//! Computes and commits the target offsets of `uringlog groups reset-offsets`.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, ensure};
use uringlog_client::{
    ClusterClient, EARLIEST_TIMESTAMP, GroupMembership, LATEST_TIMESTAMP, PartitionOffsets,
};
use uringlog_config::{parse_duration_or_iso8601, parse_integer};
use uringlog_storage::raw::Clock;

/// A value of `--topic`: `NAME` or `NAME:INDEX,...`.
#[derive(Clone)]
pub(super) struct PartitionSelection {
    topic: String,
    /// The selected partition indexes, or `None` for all partitions of `topic`.
    partition_indexes: Option<Vec<i32>>,
}

impl FromStr for PartitionSelection {
    type Err = &'static str;

    fn from_str(selection_text: &str) -> Result<Self, Self::Err> {
        let Some((topic, index_list)) = selection_text.split_once(':') else {
            return Ok(Self { topic: selection_text.trim().into(), partition_indexes: None });
        };
        let partition_indexes: Result<_, _> = index_list.split(',').map(parse_integer).collect();
        let partition_indexes = partition_indexes
            .map_err(|_| "expected a topic, or a topic and partitions such as orders:0,2")?;
        Ok(Self { topic: topic.trim().into(), partition_indexes: Some(partition_indexes) })
    }
}

impl PartitionSelection {
    pub(super) fn resolve_partitions(
        &self,
        cluster: &mut ClusterClient,
    ) -> anyhow::Result<Vec<(String, i32)>> {
        let partition_range = 0..cluster.fetch_leaders(&self.topic, false)?.len() as i32;
        let partition_indexes =
            self.partition_indexes.clone().unwrap_or_else(|| partition_range.clone().collect());
        ensure!(
            partition_indexes
                .iter()
                .all(|partition_index| partition_range.contains(partition_index)),
            "topic {} has only partitions 0 to {}",
            self.topic,
            partition_range.end - 1
        );
        Ok(partition_indexes
            .into_iter()
            .map(|partition_index| (self.topic.clone(), partition_index))
            .collect())
    }
}

/// Parses an ISO 8601 timestamp into Unix milliseconds. The default time zone is UTC.
fn parse_timestamp_ms(timestamp_text: &str) -> Result<i64, &'static str> {
    let parse_as_utc = || {
        timestamp_text
            .trim()
            .parse::<jiff::civil::DateTime>()
            .and_then(|datetime| jiff::tz::Offset::UTC.to_timestamp(datetime))
    };
    let timestamp = timestamp_text.trim().parse::<jiff::Timestamp>().or_else(|_| parse_as_utc());
    timestamp.map(jiff::Timestamp::as_millisecond).map_err(
        |_| "expected a timestamp such as 2027-03-01T12:00:00 or 2027-03-01T14:00:00+02:00",
    )
}

#[derive(clap::Args, Default, PartialEq)]
#[group(multiple = false)]
struct ResetTarget {
    /// Reset to the log start offset
    #[arg(long)]
    to_earliest: bool,
    /// Reset to the log end offset
    #[arg(long)]
    to_latest: bool,
    /// Reset to the committed offset, or to the log end offset if there is none
    #[arg(long)]
    to_current: bool,
    /// Reset to this offset
    #[arg(long, value_name = "N")]
    to_offset: Option<i64>,
    /// Add N, which may be negative, to the committed offset
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    shift_by: Option<i64>,
    /// Reset to the first record at or after this time, such as 2027-03-01T12:00:00 (UTC by default)
    #[arg(long, value_name = "TIME", value_parser = parse_timestamp_ms)]
    to_datetime: Option<i64>,
    /// Reset to the first record that is at most this old, such as 72h
    #[arg(long, value_name = "TIME", value_parser = parse_duration_or_iso8601)]
    by_duration: Option<Duration>,
}

#[derive(clap::Args)]
#[command(
    next_help_heading = "Resetting offsets (the target is clamped to the log's start and end)"
)]
pub(super) struct ResetArguments {
    #[command(flatten)]
    target: ResetTarget,
    /// Commit the new offsets
    #[arg(long)]
    execute: bool,
    /// Print the new offsets without committing them (the default)
    #[arg(long, conflicts_with = "execute")]
    dry_run: bool,
}

impl ResetArguments {
    pub(super) fn has_target(&self) -> bool {
        self.target != ResetTarget::default()
    }

    pub(super) fn is_mode_unspecified(&self) -> bool {
        !self.execute && !self.dry_run
    }

    /// Returns the new offset of each of `partitions`, and commits the offsets if `--execute` is
    /// set.
    pub(super) fn reset_offsets(
        &self,
        cluster: &mut ClusterClient,
        group_id: &str,
        partitions: Vec<(String, i32)>,
    ) -> anyhow::Result<PartitionOffsets> {
        let ResetTarget {
            to_earliest,
            to_latest: _,
            to_current,
            to_offset,
            shift_by,
            to_datetime,
            by_duration,
        } = self.target;
        let subtract_from_now = |duration: Duration| {
            Clock::default()
                .now()
                .unix_ms
                .saturating_sub(duration.as_millis().try_into().unwrap_or(i64::MAX))
        };
        let timestamp_ms = to_datetime
            .or(by_duration.map(subtract_from_now))
            .map(|timestamp_ms| timestamp_ms.max(0));
        let committed_offsets = cluster.fetch_committed_offsets(group_id)?;
        let mut offsets_by_topic = BTreeMap::new();
        let mut target_offsets = PartitionOffsets::new();
        for partition in partitions {
            let (topic, partition_index) = &partition;
            if !offsets_by_topic.contains_key(topic) {
                let offset_lists = [
                    cluster.list_offsets(topic, EARLIEST_TIMESTAMP)?,
                    cluster.list_offsets(topic, LATEST_TIMESTAMP)?,
                    cluster.list_offsets(topic, timestamp_ms.unwrap_or(LATEST_TIMESTAMP))?,
                ];
                offsets_by_topic.insert(topic.clone(), offset_lists);
            }
            let [Some(&start_offset), Some(&end_offset), Some(&timestamp_offset)] =
                offsets_by_topic[topic]
                    .each_ref()
                    .map(|offsets| offsets.get(*partition_index as usize))
            else {
                anyhow::bail!("partition {topic}-{partition_index} does not exist");
            };
            let committed_offset = committed_offsets.get(&partition).copied();
            let target_offset = match (to_offset, shift_by) {
                (Some(offset), _) => offset,
                (_, Some(shift)) => committed_offset
                    .with_context(|| {
                        format!(
                            "group {group_id} has no committed offset for {topic}-{partition_index} to shift"
                        )
                    })?
                    .saturating_add(shift),
                _ if to_earliest => start_offset,
                _ if to_current => committed_offset.unwrap_or(end_offset),
                _ if timestamp_offset < 0 => end_offset,
                _ => timestamp_offset,
            };
            target_offsets
                .insert(partition, target_offset.clamp(start_offset, end_offset.max(start_offset)));
        }
        if self.execute && !target_offsets.is_empty() {
            cluster.commit_offsets(&GroupMembership::new(group_id), &target_offsets)?;
        }
        Ok(target_offsets)
    }
}
