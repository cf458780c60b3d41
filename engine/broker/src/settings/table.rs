//! The table of broker settings, with a formatter and a parser for each.
//!
//! The broker-wide defaults of topic settings are in `uringlog_storage::config::SETTINGS`.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use uringlog_cluster::image::NodeId;
use uringlog_config::{parse_bool, parse_choice, parse_number, split_list};
use uringlog_io::Backend;
use uringlog_storage::config;
use uringlog_wire::{ARRAY_LENGTH_MAX, Address};

use super::{PlacementPolicy, Settings, UNSET_NODE_ID, listeners};

pub(super) struct SettingDefinition {
    pub(super) name: &'static str,
    pub(super) format: fn(&Settings) -> String,
    pub(super) apply: fn(&mut Settings, &str) -> Result<(), String>,
}

const INT_MAX: usize = i32::MAX as usize;
/// The accepted values of `authorizer.class.name`: empty, or one of three Kafka classes whose rules the built-in
/// authorizer implements.
const AUTHORIZERS: [&str; 4] = [
    "",
    "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "kafka.security.authorizer.AclAuthorizer",
    "kafka.security.auth.SimpleAclAuthorizer",
];

/// Builds a `SettingDefinition` from each row: the name, an expression for the current value, and an expression that
/// applies a new value.
macro_rules! settings {
    (|$settings:ident, $value:ident| $(($name:literal, $format:expr, $apply:expr),)*) => {
        &[$(SettingDefinition {
            name: $name,
            format: |$settings| $format.to_string(),
            apply: |$settings, $value| $apply,
        }),*]
    };
}

/// The broker settings. Rows are applied in order, so if two rows set the same field, the later row takes precedence.
#[rustfmt::skip]
#[allow(unused_variables)]
pub(super) const SETTINGS: &[SettingDefinition] = settings![|settings, value|
    ("advertised.listeners",
        listeners::format_listeners(settings.get_endpoints().iter().filter_map(|endpoint| Some((&*endpoint.name, endpoint.advertised_address.as_ref()?)))),
        listeners::parse_listeners(value)
            .map(|addresses| settings.listener_settings.advertised_addresses = addresses)),
    ("allow.everyone.if.no.acl.found",
        settings.allows_if_no_acl,
        parse_bool(value).map(|is_enabled| settings.allows_if_no_acl = is_enabled)),
    ("authorizer.class.name",
        AUTHORIZERS[usize::from(settings.has_authorizer)],
        parse_choice(value, &AUTHORIZERS)
            .map(|index| settings.has_authorizer = index > 0)
            .or(Err(format!("only {} is supported", AUTHORIZERS[1])))),
    ("auto.create.topics.enable",
        settings.auto_create_topics,
        parse_bool(value).map(|is_enabled| settings.auto_create_topics = is_enabled)),
    ("broker.id",
        settings.node_id,
        settings.set_node_id("broker.id", value)),
    ("broker.rack",
        settings.rack.clone().unwrap_or_default(),
        (value.len() <= 255).then(|| settings.rack = (!value.is_empty()).then(|| value.into()))
            .ok_or("expected at most 255 bytes".into())),
    ("broker.session.timeout.ms",
        settings.replication.session_timeout.as_millis(),
        parse_millis(value, 1000..=INT_MAX as u64)
            .map(|timeout| settings.replication.session_timeout = timeout)),
    ("cluster.encrypt.loopback",
        settings.encrypts_loopback,
        parse_bool(value).map(|is_enabled| settings.encrypts_loopback = is_enabled)),
    ("cluster.listener",
        settings.peer_listen_address.as_ref().map_or(String::new(), Address::to_string),
        value.parse().map(|address| settings.peer_listen_address = Some(address))),
    ("cluster.secret.file",
        settings.secret_file.clone().unwrap_or_default().display(),
        parse_path(value, "file").map(|path| settings.secret_file = Some(path))),
    ("connection.authentication.timeout.ms",
        settings.login_timeout.as_millis(),
        parse_millis(value, 1..=600_000).map(|timeout| settings.login_timeout = timeout)),
    ("connection.failed.authentication.delay.ms",
        settings.failed_login_delay.as_millis(),
        parse_millis(value, 0..=600_000).map(|delay| settings.failed_login_delay = delay)),
    ("connections.max.idle.ms",
        settings.idle_timeout.as_millis(),
        if value == "-1" { Ok(u32::MAX.into()) } else { parse_number(value, 1..=u32::MAX.into()) }.map(|timeout_ms| settings.idle_timeout = Duration::from_millis(timeout_ms))),
    ("controller.listener.names",
        settings.listener_settings.controller_listener_names.join(","),
        { settings.listener_settings.controller_listener_names = split_list(value).map(str::to_ascii_uppercase).collect(); Ok(()) }),
    ("controller.quorum.election.timeout.ms",
        settings.quorum_timeouts.election.as_millis(),
        parse_millis(value, 20..=INT_MAX as u64)
            .map(|timeout| settings.quorum_timeouts.election = timeout)),
    ("controller.quorum.fetch.timeout.ms",
        settings.quorum_timeouts.fetch.as_millis(),
        parse_millis(value, 0..=INT_MAX as u64)
            .map(|timeout| settings.quorum_timeouts.fetch = timeout)),
    ("controller.quorum.voters",
        Vec::from_iter(settings.voters.iter().map(|(id, address)| format!("{id}@{address}"))).join(","),
        parse_voters(value).map(|voters| settings.voters = voters)),
    ("default.replication.factor",
        settings.default_replication_factor.unwrap_or(settings.voters.len().clamp(1, 3)),
        parse_number(value, 1..=i16::MAX as usize)
            .map(|replication_factor| settings.default_replication_factor = Some(replication_factor))),
    ("delete.topic.enable",
        settings.allows_topic_deletion,
        parse_bool(value).map(|is_enabled| settings.allows_topic_deletion = is_enabled)),
    ("fetch.max.bytes",
        settings.fetch_bytes_max,
        parse_number(value, 1024..=1 << 30).map(|bytes| settings.fetch_bytes_max = bytes)),
    ("group.consumer.heartbeat.interval.ms",
        settings.coordinators.groups.consumer_heartbeat_interval.as_millis(),
        parse_millis(value, 1..=INT_MAX as u64)
            .map(|interval| settings.coordinators.groups.consumer_heartbeat_interval = interval)),
    ("group.consumer.max.size",
        settings.coordinators.groups.consumer_member_count_max,
        parse_number(value, 1..=INT_MAX)
            .map(|count| settings.coordinators.groups.consumer_member_count_max = count)),
    ("group.consumer.session.timeout.ms",
        settings.coordinators.groups.consumer_session_timeout.as_millis(),
        parse_millis(value, 1..=INT_MAX as u64)
            .map(|timeout| settings.coordinators.groups.consumer_session_timeout = timeout)),
    ("group.initial.rebalance.delay.ms",
        settings.coordinators.groups.initial_rebalance_delay.as_millis(),
        parse_millis(value, 0..=INT_MAX as u64)
            .map(|delay| settings.coordinators.groups.initial_rebalance_delay = delay)),
    ("group.max.session.timeout.ms",
        settings.coordinators.groups.session_timeout_range_ms.end(),
        parse_number(value, 1..=i32::MAX)
            .map(|ms| settings.coordinators.groups.session_timeout_range_ms = *settings.coordinators.groups.session_timeout_range_ms.start()..=ms)),
    ("group.max.size",
        settings.coordinators.groups.classic_member_count_max,
        parse_number(value, 1..=INT_MAX)
            .map(|count| settings.coordinators.groups.classic_member_count_max = count)),
    ("group.min.session.timeout.ms",
        settings.coordinators.groups.session_timeout_range_ms.start(),
        parse_number(value, 1..=*settings.coordinators.groups.session_timeout_range_ms.end())
            .map(|ms| settings.coordinators.groups.session_timeout_range_ms = ms..=*settings.coordinators.groups.session_timeout_range_ms.end())),
    ("io.backend",
        settings.backend.map_or("auto".into(), |backend| backend.to_string()),
        parse_choice(value, &["auto", "io_uring", "plain"])
            .map(|index| settings.backend = [None, Some(Backend::Ring), Some(Backend::Plain)][index])),
    ("io.busy.poll.us",
        settings.io.busy_poll_timeout.as_micros(),
        parse_number(value, 0..=1_000_000)
            .map(|timeout_us| settings.io.busy_poll_timeout = Duration::from_micros(timeout_us))),
    ("io.inline.write.bytes",
        settings.io.inline_write_bytes,
        parse_number(value, 0..=1 << 20).map(|bytes| settings.io.inline_write_bytes = bytes)),
    ("io.zero.copy.enable",
        settings.io.zero_copy,
        parse_bool(value).map(|is_enabled| settings.io.zero_copy = is_enabled)),
    ("leader.imbalance.check.interval.seconds",
        settings.replication.leader_rebalance_interval.unwrap_or_default().as_secs(),
        parse_number(value, 1..=INT_MAX as u64)
            .map(|interval_seconds| settings.replication.leader_rebalance_interval = Some(Duration::from_secs(interval_seconds)))),
    ("auto.leader.rebalance.enable",
        settings.replication.leader_rebalance_interval.is_some(),
        parse_bool(value)
            .map(|is_enabled| _ = settings.replication.leader_rebalance_interval.take_if(|_| !is_enabled))),
    ("listener.security.protocol.map",
        Vec::from_iter(settings.get_endpoints().iter().map(|endpoint| format!("{}:{}", endpoint.name, endpoint.protocol))).join(","),
        listeners::parse_protocol_map(value).map(|protocol_map| settings.listener_settings.protocols = protocol_map)),
    ("listeners",
        listeners::format_listeners(settings.get_endpoints().iter().map(|endpoint| (&*endpoint.name, &endpoint.address))),
        listeners::parse_listeners(value)
            .map(|addresses| settings.listener_settings.bind_addresses = addresses)),
    ("log.cleaner.dedupe.buffer.size",
        settings.compaction_buffer_bytes,
        parse_number(value, 0..=usize::MAX / 2).map(|bytes| settings.compaction_buffer_bytes = bytes)),
    ("log.dir",
        settings.data_directory.display(),
        parse_path(value, "directory").map(|path| settings.data_directory = path)),
    ("log.dirs",
        settings.data_directory.display(),
        parse_path(value, "directory").map(|path| settings.data_directory = path)),
    ("log.min.free.bytes",
        settings.min_free_bytes.map_or(String::new(), |bytes| bytes.to_string()),
        parse_number(value, 0..=u64::MAX).map(|bytes| settings.min_free_bytes = Some(bytes))),
    ("log.retention.check.interval.ms",
        settings.retention_interval.as_millis(),
        parse_millis(value, 1..=u32::MAX.into())
            .map(|interval| settings.retention_interval = interval)),
    ("log.retention.hours",
        settings.get_default_in_units("retention.ms", 3_600_000),
        settings.set_default_in_units("retention.ms", value, -1, 3_600_000)),
    ("log.retention.minutes",
        settings.get_default_in_units("retention.ms", 60_000),
        settings.set_default_in_units("retention.ms", value, -1, 60_000)),
    ("log.roll.hours",
        settings.get_default_in_units("segment.ms", 3_600_000),
        settings.set_default_in_units("segment.ms", value, 1, 3_600_000)),
    ("log.scrub.interval.ms",
        settings.scrub_interval.as_millis(),
        parse_millis(value, 1..=u32::MAX.into()).map(|interval| settings.scrub_interval = interval)),
    ("log.scrub.rate.bytes",
        settings.scrub_bytes_per_second,
        parse_number(value, 0..=1 << 40).map(|bytes| settings.scrub_bytes_per_second = bytes)),
    ("max.connections",
        settings.connections_max,
        parse_number(value, 1..=INT_MAX).map(|count| settings.connections_max = count)),
    ("max.connections.per.ip",
        settings.host_connections_max.unwrap_or(INT_MAX),
        parse_number(value, 1..=INT_MAX).map(|count| settings.host_connections_max = Some(count))),
    ("max.partitions",
        settings.partitions_max,
        parse_number(value, 1..=INT_MAX).map(|count| settings.partitions_max = count)),
    ("max.waiting.fetch.partitions",
        settings.waiting_partitions_max,
        parse_number(value, 1..=INT_MAX).map(|count| settings.waiting_partitions_max = count)),
    ("metrics.listener",
        settings.metrics.as_ref().map_or(String::new(), Address::to_string),
        value.parse().map(|address| settings.metrics = Some(address))),
    ("node.id",
        settings.node_id,
        settings.set_node_id("node.id", value)),
    ("num.partitions",
        settings.default_partition_count,
        parse_number(value, 1..=ARRAY_LENGTH_MAX as u32)
            .map(|count| settings.default_partition_count = count)),
    ("offset.metadata.max.bytes",
        settings.coordinators.groups.offset_metadata_bytes_max,
        parse_number(value, 0..=i16::MAX as usize)
            .map(|bytes| settings.coordinators.groups.offset_metadata_bytes_max = bytes)),
    ("offsets.retention.check.interval.ms",
        settings.coordinators.groups.retention_check_interval.as_millis(),
        parse_millis(value, 1..=u32::MAX.into())
            .map(|interval| settings.coordinators.groups.retention_check_interval = interval)),
    ("offsets.retention.minutes",
        settings.coordinators.groups.offsets_retention.as_secs() / 60,
        parse_number(value, 1..=INT_MAX as u64)
            .map(|retention_minutes| settings.coordinators.groups.offsets_retention = Duration::from_secs(60 * retention_minutes))),
    ("offsets.topic.num.partitions",
        settings.offsets_partition_count,
        parse_number(value, 1..=1000).map(|count| settings.offsets_partition_count = count)),
    ("offsets.topic.replication.factor",
        settings.offsets_replication_factor.unwrap_or(settings.voters.len().clamp(1, 3)),
        parse_number(value, 1..=i16::MAX as usize)
            .map(|count| settings.offsets_replication_factor = Some(count))),
    ("queued.max.request.bytes",
        settings.get_queued_bytes_total(),
        if value == "-1" { Ok(()) } else { parse_number(value, 1 << 20..=usize::MAX / 2).map(|bytes| { settings.queued_bytes_max = bytes; settings.has_queued_bytes_max = true }) }),
    ("quota.window.num",
        settings.quota_window_count,
        parse_number(value, 1..=1000).map(|count| settings.quota_window_count = count)),
    ("quota.window.size.seconds",
        settings.quota_window_seconds,
        parse_number(value, 1..=3600).map(|seconds| settings.quota_window_seconds = seconds)),
    ("reactor.placement",
        PlacementPolicy::NAMES[settings.placement_policy as usize],
        parse_choice(value, &PlacementPolicy::NAMES)
            .map(|index| settings.placement_policy = PlacementPolicy::ALL[index])),
    ("replica.lag.time.max.ms",
        settings.replication.replica_lag_max.as_millis(),
        parse_millis(value, 100..=INT_MAX as u64)
            .map(|timeout| settings.replication.replica_lag_max = timeout)),
    ("sasl.users.file",
        settings.users_file.clone().unwrap_or_default().display(),
        parse_path(value, "file").map(|path| settings.users_file = Some(path))),
    ("socket.request.max.bytes",
        settings.request_bytes_max,
        parse_number(value, 1024..=1 << 30).map(|bytes| settings.request_bytes_max = bytes)),
    ("super.users",
        settings.super_users.join(";"),
        parse_principals(value).map(|principals| settings.super_users = principals)),
    ("transaction.max.timeout.ms",
        settings.coordinators.transactions.timeout_ms_max,
        parse_number(value, 1..=i32::MAX)
            .map(|ms| settings.coordinators.transactions.timeout_ms_max = ms)),
    ("transaction.state.log.min.isr",
        settings.transactions_min_isr.unwrap_or(if settings.voters.len() < 3 { 1 } else { 2 }),
        parse_number(value, 1..=i16::MAX as usize)
            .map(|count| settings.transactions_min_isr = Some(count))),
    ("transaction.state.log.num.partitions",
        settings.transactions_partition_count,
        parse_number(value, 1..=1000).map(|count| settings.transactions_partition_count = count)),
    ("transaction.state.log.replication.factor",
        settings.transactions_replication_factor.unwrap_or(settings.voters.len().clamp(1, 3)),
        parse_number(value, 1..=i16::MAX as usize)
            .map(|count| settings.transactions_replication_factor = Some(count))),
    ("transactional.id.expiration.ms",
        settings.coordinators.transactions.id_expiration.as_millis(),
        parse_millis(value, 1..=INT_MAX as u64)
            .map(|timeout| settings.coordinators.transactions.id_expiration = timeout)),
];

impl Settings {
    fn set_node_id(&mut self, name: &str, value: &str) -> Result<(), String> {
        if value == UNSET_NODE_ID {
            self.ignored_settings.push(name.into());
        } else {
            self.node_id = parse_number(value, 0..=i32::MAX)?;
        }
        Ok(())
    }

    /// Returns the default of the millisecond topic setting `name`, in multiples of `unit_ms`.
    fn get_default_in_units(&self, name: &str, unit_ms: i64) -> i64 {
        let builtin_default = config::SETTINGS
            .iter()
            .find(|setting| setting.name == name)
            .map(|setting| setting.default);
        let ms = self
            .topic_defaults
            .get(name)
            .map(String::as_str)
            .or(builtin_default)
            .and_then(|ms| ms.parse::<i64>().ok());
        ms.unwrap_or(-1).div_euclid(unit_ms)
    }

    fn set_default_in_units(
        &mut self,
        name: &str,
        value: &str,
        min_value: i64,
        unit_ms: i64,
    ) -> Result<(), String> {
        let ms = (parse_number(value, min_value..=i32::MAX.into())? * unit_ms).max(-1);
        self.topic_defaults.insert(name.into(), ms.to_string());
        Ok(())
    }
}

fn parse_millis(value: &str, range_ms: RangeInclusive<u64>) -> Result<Duration, String> {
    parse_number(value, range_ms).map(Duration::from_millis)
}

/// Parses `super.users`. The separator is a semicolon, since a certificate subject contains commas.
fn parse_principals(value: &str) -> Result<Vec<String>, String> {
    let names = value.split(';').map(str::trim).filter(|name| !name.is_empty());
    let principals =
        names.map(|name| (name.contains(':') && !name.contains(",User:")).then(|| name.into()));
    principals.collect::<Option<_>>().ok_or("expected User:NAME;User:NAME;...".into())
}

fn parse_path(value: &str, path_kind: &str) -> Result<PathBuf, String> {
    if value.is_empty() || value.contains(',') {
        return Err(format!("expected one {path_kind}"));
    }
    if value.starts_with(['"', '\'', '~']) || value.contains(" #") {
        return Err("quotes, '~' and a comment after the value would be part of the path".into());
    }
    Ok(value.into())
}

/// Parses `ID@HOST:PORT,...`.
fn parse_voters(value: &str) -> Result<BTreeMap<NodeId, Address>, String> {
    let mut voters = BTreeMap::new();
    for voter in split_list(value) {
        let (id, address) = voter
            .split_once('@')
            .ok_or("expected ID@HOST:PORT,..., such as 1@a:9093,2@b:9093,3@c:9093")?;
        let node_id = NodeId(parse_number(id.trim(), 0..=i32::MAX)?);
        let address = address.parse::<Address>()?;
        if !address.is_connectable() {
            return Err(format!("voter address {address} has a wildcard host or port 0"));
        } else if voters.values().any(|existing_address| *existing_address == address)
            || voters.insert(node_id, address).is_some()
        {
            return Err(format!("{voter} has the id or the address of another voter"));
        }
    }
    Ok(voters)
}
