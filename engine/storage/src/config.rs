//! Topic settings with Kafka's names, and the validated log configuration that they produce.

use std::ops::RangeInclusive;
use std::time::Duration;

use uringlog_config::{
    find_nearest_name, format_suggestion, parse_bool, parse_choice, parse_number, split_list,
};

use crate::codec::Codec;

/// The parsed and validated settings of a topic's logs.
#[derive(Clone, Debug, PartialEq)]
pub struct LogConfig {
    pub(crate) compaction_enabled: bool,
    pub(crate) deletion_enabled: bool,
    /// The value of `min.compaction.lag.ms`: the minimum age at which a record may be compacted.
    pub(crate) min_compaction_lag_ms: i64,
    /// The value of `max.compaction.lag.ms`: the age at which an uncompacted record forces a
    /// compaction.
    pub(crate) max_compaction_lag_ms: i64,
    pub(crate) dirty_ratio_min: f64,
    pub(crate) tombstone_retention_ms: i64,
    /// Whether appends are accepted while free disk space is below the disk reserve. True only for
    /// internal topics.
    pub uses_reserve: bool,
    /// The codec of stored batches. `None` keeps the producer's codec.
    pub(crate) compression: Option<Codec>,
    pub(crate) flush_record_count: i64,
    pub(crate) flush_interval: Duration,
    pub(crate) index_interval_bytes: u64,
    pub(crate) max_index_bytes: u64,
    pub(crate) journal_enabled: bool,
    pub(crate) max_batch_bytes: usize,
    pub(crate) max_decompressed_bytes: usize,
    pub(crate) max_decompressed_record_bytes: usize,
    pub(crate) uses_log_append_time: bool,
    timestamp_before_ms: i64,
    timestamp_after_ms: i64,
    pub(crate) producer_expiration_ms: i64,
    pub(crate) retention_bytes: Option<u64>,
    pub(crate) retention_ms: Option<i64>,
    pub(crate) segment_bytes: u64,
    pub(crate) segment_ms: i64,
    sync_before_ack: bool,
}

/// An unknown setting, or an invalid value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingError {
    /// No setting is called `name`.
    #[error("unknown setting '{}'{}", .name.escape_debug(), format_suggestion(*.nearest))]
    Unknown {
        /// The unknown setting name, truncated to 100 characters.
        name: String,
        /// The known setting name to suggest, if `find_nearest_name` returns one.
        nearest: Option<&'static str>,
    },
    /// `value` is not valid for the setting `name`.
    #[error("invalid value '{}' for {name}: {reason}", .value.escape_debug())]
    Invalid {
        /// The setting's name.
        name: String,
        /// The rejected value.
        value: String,
        /// The expected format or the violated constraint.
        reason: String,
    },
}

impl SettingError {
    /// Creates the error for a `name` that is not in `known_names`.
    pub fn unknown(name: &str, known_names: impl Iterator<Item = &'static str>) -> Self {
        let nearest = find_nearest_name(name, known_names);
        Self::Unknown { name: name.chars().take(100).collect(), nearest }
    }

    /// Creates the error for an invalid `value` of the setting `name`.
    pub fn invalid(name: &str, value: &str, reason: String) -> Self {
        Self::Invalid { name: name.into(), value: value.chars().take(100).collect(), reason }
    }
}

/// The definition of one topic setting.
pub struct TopicSetting {
    /// The setting's name in a topic configuration, such as `retention.ms`.
    pub name: &'static str,
    /// The name of the broker setting that overrides `default`, if there is one.
    pub broker_name: Option<&'static str>,
    /// The built-in default value.
    pub default: &'static str,
    apply: fn(&mut LogConfig, &str) -> Result<(), String>,
}

const INT_MAX: i64 = i32::MAX as i64;
const LONG_MAX: &str = "9223372036854775807";

/// Builds a slice of `TopicSetting`s. Each row is the topic-level name, the broker-level name or
/// "", the default value, and a parser.
macro_rules! settings {
    ($(($name:literal, $broker:literal, $default:expr, |$config:pat_param, $value:pat_param| $apply:expr),)*) => {
        &[$(TopicSetting {
            name: $name,
            broker_name: if $broker.is_empty() { None } else { Some($broker) },
            default: $default,
            apply: |$config, $value| {
                $apply;
                Ok(())
            },
        }),*]
    };
}

/// The definitions of all supported topic settings.
#[rustfmt::skip]
pub const SETTINGS: &[TopicSetting] = settings![
    ("cleanup.policy", "log.cleanup.policy", "delete",
        |config, value| apply_cleanup_policy(config, value)?),
    ("compression.type", "compression.type", "producer",
        |config, value| config.compression = parse_compression(value)?),
    ("flush.messages", "log.flush.interval.messages", LONG_MAX,
        |config, value| config.flush_record_count = parse_number(value, 1..=i64::MAX)?),
    ("flush.ms", "log.flush.interval.ms", LONG_MAX,
        |config, value| config.flush_interval = Duration::from_millis(parse_number(value, 0..=i64::MAX)? as u64)),
    ("index.interval.bytes", "log.index.interval.bytes", "4096",
        |config, value| config.index_interval_bytes = parse_number(value, 0..=INT_MAX)? as u64),
    ("journal.enable", "journal.enable", "true",
        |config, value| config.journal_enabled = parse_bool(value)?),
    ("max.decompressed.batch.bytes", "max.decompressed.batch.bytes", "67108864",
        |config, value| config.max_decompressed_bytes = parse_number(value, 1..=1 << 30)?),
    ("max.decompressed.message.bytes", "max.decompressed.message.bytes", "2147483639",
        |config, value| config.max_decompressed_record_bytes = parse_number(value, 1..=INT_MAX - 8)? as usize),
    ("max.message.bytes", "message.max.bytes", "1048588",
        |config, value| config.max_batch_bytes = parse_number(value, 0..=INT_MAX)? as usize),
    ("message.timestamp.after.max.ms", "log.message.timestamp.after.max.ms", "3600000",
        |config, value| config.timestamp_after_ms = parse_number(value, 0..=i64::MAX)?),
    ("message.timestamp.before.max.ms", "log.message.timestamp.before.max.ms", LONG_MAX,
        |config, value| config.timestamp_before_ms = parse_number(value, 0..=i64::MAX)?),
    ("message.timestamp.type", "log.message.timestamp.type", "CreateTime",
        |config, value| config.uses_log_append_time = parse_choice(value, &["CreateTime", "LogAppendTime"])? == 1),
    ("producer.id.expiration.ms", "producer.id.expiration.ms", "86400000",
        |config, value| config.producer_expiration_ms = parse_number(value, 1..=INT_MAX)?),
    ("retention.bytes", "log.retention.bytes", "-1",
        |config, value| config.retention_bytes = parse_number(value, i64::MIN..=i64::MAX)?.try_into().ok()),
    ("retention.ms", "log.retention.ms", "604800000",
        |config, value| config.retention_ms = Some(parse_number(value, -1..=i64::MAX)?).filter(|ms| *ms >= 0)),
    ("segment.bytes", "log.segment.bytes", "1073741824",
        |config, value| config.segment_bytes = parse_number(value, 1 << 20..=INT_MAX)? as u64),
    ("segment.index.bytes", "log.index.size.max.bytes", "10485760",
        |config, value| config.max_index_bytes = parse_number(value, 4..=INT_MAX)? as u64),
    ("segment.ms", "log.roll.ms", "604800000",
        |config, value| config.segment_ms = parse_number(value, 1..=i64::MAX)?),
    ("sync.before.ack", "sync.before.ack", "true",
        |config, value| config.sync_before_ack = parse_bool(value)?),
    ("delete.retention.ms", "log.cleaner.delete.retention.ms", "86400000",
        |config, value| config.tombstone_retention_ms = parse_number(value, 0..=i64::MAX)?),
    ("max.compaction.lag.ms", "log.cleaner.max.compaction.lag.ms", LONG_MAX,
        |config, value| config.max_compaction_lag_ms = parse_number(value, 1..=i64::MAX)?),
    ("min.cleanable.dirty.ratio", "log.cleaner.min.cleanable.ratio", "0.5",
        |config, value| config.dirty_ratio_min = parse_number(value, 0.0..=1.0)?),
    ("min.compaction.lag.ms", "log.cleaner.min.compaction.lag.ms", "0",
        |config, value| config.min_compaction_lag_ms = parse_number(value, 0..=i64::MAX)?),
    // Kafka's internal setting that allows segments below 1 MiB, for tests.
    ("internal.segment.bytes", "", "",
        |config, value| if !value.is_empty() { config.segment_bytes = parse_number(value, 1..=INT_MAX)? as u64 }),
    ("remote.storage.enable", "", "false", |_, value| if parse_bool(value)? { Err("remote storage is not supported")? }),
    // The controller uses `min.insync.replicas` and `unclean.leader.election.enable`; the log only
    // validates them.
    ("min.insync.replicas", "min.insync.replicas", "1", |_, value| parse_number(value, 1..=INT_MAX)?),
    ("unclean.leader.election.enable", "unclean.leader.election.enable", "false", |_, value| parse_bool(value)?),
    // The remaining settings are validated and stored, but have no effect.
    ("compression.gzip.level", "compression.gzip.level", "-1", |_, value| parse_number(value, -1..=9)?),
    ("compression.lz4.level", "compression.lz4.level", "9", |_, value| parse_number(value, 1..=17)?),
    ("compression.zstd.level", "compression.zstd.level", "3", |_, value| parse_number(value, -131_072..=22)?),
    ("errors.deadletterqueue.group.enable", "", "false", |_, value| parse_bool(value)?),
    ("file.delete.delay.ms", "log.segment.delete.delay.ms", "60000", |_, value| parse_number(value, 0..=i64::MAX)?),
    ("follower.replication.throttled.replicas", "", "", |_, _| {}),
    ("leader.replication.throttled.replicas", "", "", |_, _| {}),
    ("local.retention.bytes", "log.local.retention.bytes", "-2", |_, value| parse_number(value, -2..=i64::MAX)?),
    ("local.retention.ms", "log.local.retention.ms", "-2", |_, value| parse_number(value, -2..=i64::MAX)?),
    ("preallocate", "log.preallocate", "false", |_, value| parse_bool(value)?),
    ("remote.copy.lag.bytes", "log.remote.copy.lag.bytes", "-1", |_, value| parse_number(value, -1..=i64::MAX)?),
    ("remote.copy.lag.ms", "log.remote.copy.lag.ms", "0", |_, value| parse_number(value, -1..=i64::MAX)?),
    ("remote.log.copy.disable", "", "false", |_, value| parse_bool(value)?),
    ("remote.log.delete.on.disable", "", "false", |_, value| parse_bool(value)?),
    ("segment.jitter.ms", "log.roll.jitter.ms", "0", |_, value| parse_number(value, 0..=i64::MAX)?),
];

impl LogConfig {
    /// A placeholder that is invalid until the defaults in [`SETTINGS`] are applied to it.
    const UNINITIALIZED: Self = Self {
        compaction_enabled: false,
        deletion_enabled: false,
        min_compaction_lag_ms: 0,
        max_compaction_lag_ms: 0,
        dirty_ratio_min: 0.0,
        tombstone_retention_ms: 0,
        uses_reserve: false,
        compression: None,
        flush_record_count: 0,
        flush_interval: Duration::ZERO,
        index_interval_bytes: 0,
        max_index_bytes: 0,
        journal_enabled: false,
        max_batch_bytes: 0,
        max_decompressed_bytes: 0,
        max_decompressed_record_bytes: 0,
        uses_log_append_time: false,
        timestamp_before_ms: 0,
        timestamp_after_ms: 0,
        producer_expiration_ms: 0,
        retention_bytes: None,
        retention_ms: None,
        segment_bytes: 0,
        segment_ms: 0,
        sync_before_ack: true,
    };

    /// Creates a configuration by applying `settings`, in order, over the defaults in [`SETTINGS`].
    pub fn new<'a>(
        settings: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, SettingError> {
        let mut config = Self::UNINITIALIZED;
        for setting in SETTINGS {
            (setting.apply)(&mut config, setting.default).expect("each default is valid");
        }
        for (name, value) in settings {
            let build_unknown_error =
                || SettingError::unknown(name, SETTINGS.iter().map(|setting| setting.name));
            let setting = SETTINGS
                .iter()
                .find(|setting| setting.name == name)
                .ok_or_else(build_unknown_error)?;
            (setting.apply)(&mut config, value.trim())
                .map_err(|reason| SettingError::invalid(name, value, reason))?;
        }
        let min_lag_ms = config.min_compaction_lag_ms;
        let max_lag_ms = config.max_compaction_lag_ms;
        if min_lag_ms > max_lag_ms {
            let reason = format!("it must not exceed max.compaction.lag.ms={max_lag_ms}");
            return Err(SettingError::invalid(
                "min.compaction.lag.ms",
                &min_lag_ms.to_string(),
                reason,
            ));
        }
        Ok(config)
    }

    /// Returns whether an `acks=all` append is acknowledged only after a sync (`sync.before.ack`).
    pub fn sync_before_ack(&self) -> bool {
        self.sync_before_ack
    }

    /// Returns whether `cleanup.policy` includes `compact`.
    pub fn is_compacted(&self) -> bool {
        self.compaction_enabled
    }

    /// Returns whether `cleanup.policy` includes `compact` but not `delete`.
    pub fn is_compact_only(&self) -> bool {
        self.compaction_enabled && !self.deletion_enabled
    }

    #[inline]
    pub(crate) fn get_batch_size_limit(&self) -> usize {
        self.max_batch_bytes.min(self.segment_bytes as usize)
    }

    pub(crate) fn get_allowed_timestamps_ms(&self, now_ms: i64) -> RangeInclusive<i64> {
        if self.uses_log_append_time {
            return i64::MIN..=i64::MAX;
        }
        now_ms.saturating_sub(self.timestamp_before_ms)
            ..=now_ms.saturating_add(self.timestamp_after_ms)
    }
}

fn apply_cleanup_policy(config: &mut LogConfig, value: &str) -> Result<(), String> {
    let mut policy_flags = [false; 2];
    for policy_name in split_list(value) {
        policy_flags[parse_choice(policy_name, &["compact", "delete"])?] = true;
    }
    [config.compaction_enabled, config.deletion_enabled] = policy_flags;
    Ok(())
}

fn parse_compression(value: &str) -> Result<Option<Codec>, String> {
    let codec_index =
        parse_choice(value, &["uncompressed", "gzip", "snappy", "lz4", "zstd", "producer"])?;
    Ok(Codec::ALL.get(codec_index).copied())
}
