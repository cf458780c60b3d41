//! The group settings, and the inputs and outputs of a group while it handles one event.

use std::ops::RangeInclusive;
use std::time::Duration;

use uringlog_storage::raw::ClockReading;
use uuid::Uuid;

use super::{GroupRecord, GroupResult};
use crate::TopicLookup;

/// The broker's group settings. The defaults are Kafka's, except for `initial_rebalance_delay` and
/// the `*_count_max` fields.
#[derive(Clone, Debug)]
pub struct GroupConfig {
    /// The session timeouts that a classic member may request: `group.min.session.timeout.ms` to
    /// `group.max.session.timeout.ms`.
    pub session_timeout_range_ms: RangeInclusive<i32>,
    /// The delay before the first rebalance of an empty classic group completes
    /// (`group.initial.rebalance.delay.ms`).
    pub initial_rebalance_delay: Duration,
    /// Maximum number of members in a classic group (`group.max.size`).
    pub classic_member_count_max: usize,
    /// Maximum number of members in a KIP-848 group (`group.consumer.max.size`).
    pub consumer_member_count_max: usize,
    /// Session timeout of a KIP-848 member (`group.consumer.session.timeout.ms`).
    pub consumer_session_timeout: Duration,
    /// Heartbeat interval sent to a KIP-848 member (`group.consumer.heartbeat.interval.ms`).
    pub consumer_heartbeat_interval: Duration,
    /// Maximum length in bytes of the metadata of a committed offset (`offset.metadata.max.bytes`).
    pub offset_metadata_bytes_max: usize,
    /// Retention time of the committed offsets of a topic without a subscriber
    /// (`offsets.retention.minutes`).
    pub offsets_retention: Duration,
    /// Interval between checks for expired offsets (`offsets.retention.check.interval.ms`).
    pub retention_check_interval: Duration,
    /// Maximum number of groups per coordinator.
    pub group_count_max: usize,
}

impl Default for GroupConfig {
    fn default() -> Self {
        Self {
            session_timeout_range_ms: 6000..=1_800_000,
            // With a delay of 0, kafka-python can compute an assignment before it has topic
            // metadata, and then consume no records for minutes.
            initial_rebalance_delay: Duration::from_millis(500),
            classic_member_count_max: 10_000,
            consumer_member_count_max: 10_000,
            consumer_session_timeout: Duration::from_secs(45),
            consumer_heartbeat_interval: Duration::from_secs(5),
            offset_metadata_bytes_max: 4096,
            offsets_retention: Duration::from_secs(7 * 24 * 3600),
            retention_check_interval: Duration::from_secs(600),
            group_count_max: 100_000,
        }
    }
}

/// The records and responses that a coordinator has produced since the caller last drained them.
#[derive(Debug)]
pub struct GroupOutput<T> {
    /// Records to store as one batch.
    pub records: Vec<GroupRecord>,
    /// Responses to send once `records` and all earlier records are stored.
    pub responses: Vec<(T, GroupResult)>,
}

impl<T> Default for GroupOutput<T> {
    fn default() -> Self {
        Self { records: Vec::new(), responses: Vec::new() }
    }
}

pub(super) struct GroupContext<'a, T> {
    pub(super) now: ClockReading,
    pub(super) group_id: &'a str,
    pub(super) topic_lookup: &'a dyn TopicLookup,
    pub(super) config: &'a GroupConfig,
    pub(super) rng: &'a mut fastrand::Rng,
    pub(super) output: &'a mut GroupOutput<T>,
    /// The earliest deadline that the group has scheduled while handling the current event.
    pub(super) next_deadline: Option<Duration>,
}

impl<T> GroupContext<'_, T> {
    pub(super) fn push_response(&mut self, request_id: T, result: GroupResult) {
        self.output.responses.push((request_id, result));
    }

    /// Schedules a timeout check after `delay`, and returns its deadline.
    pub(super) fn schedule_timeout_after(&mut self, delay: Duration) -> Duration {
        let deadline = self.now.monotonic + delay;
        self.schedule_timeout_at(deadline);
        deadline
    }

    pub(super) fn schedule_timeout_at(&mut self, deadline: Duration) {
        self.next_deadline = Some(
            self.next_deadline.map_or(deadline, |current_deadline| current_deadline.min(deadline)),
        );
    }

    pub(super) fn generate_uuid(&mut self) -> Uuid {
        uuid::Builder::from_random_bytes(self.rng.u128(..).to_le_bytes()).into_uuid()
    }
}

pub(super) fn duration_from_ms(duration_ms: i32) -> Duration {
    Duration::from_millis(duration_ms.max(0) as u64)
}
