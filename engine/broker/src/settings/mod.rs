//! The broker's settings, with Kafka's names wherever Kafka has an equivalent.
//!
//! An unknown name that may be a typo or a security setting is an error, and is never ignored.

mod file;
mod listeners;
mod quorum;
mod security;
mod table;
mod unsupported;
mod vendor;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

pub use file::{SettingsFileError, read_settings_file};
use uringlog_cluster::image::NodeId;
use uringlog_cluster::{CoordinatorConfig, controller, groups};
use uringlog_config::normalize_value;
use uringlog_io::{Backend, IoOptions};
pub use uringlog_storage::config::SettingError;
use uringlog_storage::config::{self, LogConfig};
use uringlog_storage::raw::COMPACTION_BUFFER_BYTES;
use uringlog_wire::security::is_secret;
use uringlog_wire::{ARRAY_LENGTH_MAX, Address};

pub(crate) use self::listeners::ListenerEndpoint;
use self::listeners::{ListenerSettings, UNKNOWN_LISTENER_REASON};
pub(crate) use self::quorum::QuorumTimeouts;
pub(crate) use self::security::SecuritySettings;
use self::table::{SETTINGS, SettingDefinition};

/// The placeholder for a secret value in an error message.
const REDACTED_VALUE: &str = "[hidden]";
/// Kafka's default for `broker.id`, which made ZooKeeper generate an id.
const UNSET_NODE_ID: &str = "-1";
/// The default of `queued.max.request.bytes` is at least this many bytes per core.
const QUEUED_BYTES_PER_CORE: usize = 32 << 20;

/// The rule by which a standalone node assigns partitions and connections to its reactors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PlacementPolicy {
    /// Uses as few reactors as can handle the load.
    Load,
    /// Distributes evenly over all reactors, and moves nothing.
    Static,
    /// Moves partitions continually, to test migration.
    Random,
}

impl PlacementPolicy {
    const ALL: [Self; 3] = [Self::Load, Self::Static, Self::Random];
    const NAMES: [&str; 3] = ["load", "static", "random"];
}

/// A broker's static configuration.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The data directory (`log.dirs`).
    pub data_directory: PathBuf,
    /// Whether the stored data is disposable, as in a test or a benchmark. If true, `data_directory` may be on tmpfs
    /// regardless of `sync.before.ack`.
    pub temporary: bool,
    /// Whether `data_directory` is on an in-memory file system and `temporary` is false. Startup sets this field.
    pub(crate) is_volatile: bool,
    /// The bind address of the first client listener.
    pub listen: Address,
    /// The first listener's advertised address. `None` advertises the address that each client
    /// connected to.
    pub advertise: Option<Address>,
    /// Whether a listener without authentication may bind a non-loopback address.
    pub allow_anonymous: bool,
    /// The address of the HTTP server for metrics and health checks. `None` disables it.
    pub metrics: Option<Address>,
    pub(crate) listener_settings: ListenerSettings,
    pub(crate) security: SecuritySettings,
    pub(crate) users_file: Option<PathBuf>,
    /// Whether ACLs apply even though no listener authenticates.
    pub(crate) has_authorizer: bool,
    pub(crate) super_users: Vec<String>,
    pub(crate) allows_if_no_acl: bool,
    pub(crate) login_timeout: Duration,
    pub(crate) failed_login_delay: Duration,
    /// The number of sample windows over which a quota is measured (`quota.window.num`).
    pub(crate) quota_window_count: u32,
    pub(crate) quota_window_seconds: u32,
    /// The names of the configured settings that have no effect.
    pub(crate) ignored_settings: Vec<String>,
    /// The CPU core of each reactor thread. An empty list selects all allowed cores, up to the CPU quota.
    pub cores: Vec<usize>,
    placement_policy: PlacementPolicy,
    /// The I/O back end. `None` selects io_uring if it is available.
    pub backend: Option<Backend>,
    /// The I/O driver's options. The `backend` field overrides the back end that they specify.
    pub(crate) io: IoOptions,
    pub(crate) node_id: i32,
    /// The address of each controller quorum voter, by node id. The map is empty in standalone mode.
    pub(crate) voters: BTreeMap<NodeId, Address>,
    /// The inter-node bind address (`cluster.listener`). `None` derives it from `voters` or `listen`.
    pub(crate) peer_listen_address: Option<Address>,
    pub(crate) secret_file: Option<PathBuf>,
    /// Whether a controller or inter-broker listener is configured with TLS or SASL.
    pub(crate) requires_peer_authentication: bool,
    /// The listener whose `ssl.*` settings hold the certificates for connections between nodes.
    pub(crate) peer_tls_listener: Option<String>,
    /// Whether inter-node connections use TLS even on the loopback interface (`cluster.encrypt.loopback`).
    pub(crate) encrypts_loopback: bool,
    pub(crate) quorum_timeouts: QuorumTimeouts,
    pub(crate) rack: Option<String>,
    pub(crate) replication: controller::ControllerConfig,
    /// The value of `default.replication.factor`. `None` selects 3, or the node count if that is lower.
    pub(crate) default_replication_factor: Option<usize>,
    pub(crate) offsets_replication_factor: Option<usize>,
    pub(crate) transactions_replication_factor: Option<usize>,
    pub(crate) transactions_min_isr: Option<usize>,
    pub(crate) auto_create_topics: bool,
    pub(crate) allows_topic_deletion: bool,
    pub(crate) default_partition_count: u32,
    pub(crate) partitions_max: usize,
    pub(crate) connections_max: usize,
    pub(crate) host_connections_max: Option<usize>,
    pub(crate) idle_timeout: Duration,
    pub(crate) request_bytes_max: usize,
    pub(crate) queued_bytes_max: usize,
    /// Whether `queued.max.request.bytes` is set explicitly. If false, its value scales with
    /// `cores.len()`.
    has_queued_bytes_max: bool,
    pub(crate) fetch_bytes_max: usize,
    pub(crate) waiting_partitions_max: usize,
    pub(crate) retention_interval: Duration,
    pub(crate) compaction_buffer_bytes: usize,
    /// The scrubber's read rate in bytes per second, summed over all cores. 0 disables scrubbing.
    pub(crate) scrub_bytes_per_second: u64,
    pub(crate) scrub_interval: Duration,
    pub(crate) min_free_bytes: Option<u64>,
    pub(crate) coordinators: CoordinatorConfig,
    pub(crate) offsets_partition_count: u32,
    pub(crate) transactions_partition_count: u32,
    /// The broker-wide defaults of topic settings, keyed by the topic-level name.
    pub(crate) topic_defaults: BTreeMap<String, String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            data_directory: "uringlog-data".into(),
            temporary: false,
            is_volatile: false,
            listen: Address { host: "127.0.0.1".into(), port: 9092 },
            advertise: None,
            allow_anonymous: false,
            metrics: None,
            listener_settings: ListenerSettings::default(),
            security: SecuritySettings::default(),
            users_file: None,
            has_authorizer: false,
            super_users: Vec::new(),
            allows_if_no_acl: false,
            login_timeout: Duration::from_secs(10),
            failed_login_delay: Duration::from_millis(100),
            quota_window_count: 11,
            quota_window_seconds: 1,
            ignored_settings: Vec::new(),
            cores: Vec::new(),
            placement_policy: PlacementPolicy::Load,
            backend: None,
            io: IoOptions { allows_helper_threads: true, ..IoOptions::new(Backend::Ring) },
            node_id: 1,
            voters: BTreeMap::new(),
            peer_listen_address: None,
            secret_file: None,
            requires_peer_authentication: false,
            peer_tls_listener: None,
            encrypts_loopback: false,
            quorum_timeouts: QuorumTimeouts::default(),
            rack: None,
            replication: Default::default(),
            default_replication_factor: None,
            offsets_replication_factor: None,
            transactions_replication_factor: None,
            transactions_min_isr: None,
            auto_create_topics: true,
            allows_topic_deletion: true,
            default_partition_count: 1,
            partitions_max: ARRAY_LENGTH_MAX,
            connections_max: 8192,
            host_connections_max: None,
            idle_timeout: Duration::from_secs(600),
            request_bytes_max: 100 << 20,
            queued_bytes_max: 64 << 20,
            has_queued_bytes_max: false,
            fetch_bytes_max: 55 << 20,
            waiting_partitions_max: 250_000,
            retention_interval: Duration::from_secs(300),
            compaction_buffer_bytes: COMPACTION_BUFFER_BYTES,
            scrub_bytes_per_second: 8 << 20,
            scrub_interval: Duration::from_secs(300),
            min_free_bytes: None,
            coordinators: CoordinatorConfig::default(),
            offsets_partition_count: 16,
            transactions_partition_count: 16,
            topic_defaults: BTreeMap::new(),
        }
    }
}

/// Returns the broker-level name and the topic-level name of each topic setting that has both.
fn list_topic_setting_names() -> impl Iterator<Item = (&'static str, &'static str)> {
    config::SETTINGS.iter().filter_map(|setting| Some((setting.broker_name?, setting.name)))
}

/// Returns the name of every supported broker setting.
pub fn list_names() -> impl Iterator<Item = &'static str> {
    SETTINGS
        .iter()
        .map(|setting| setting.name)
        .chain(list_topic_setting_names().map(|(name, _)| name))
        .chain(security::list_names())
}

/// Returns the name and value of each setting, excluding topic defaults and TLS and SASL settings.
pub(crate) fn list_setting_values(
    settings: &Settings,
) -> std::vec::IntoIter<(&'static str, String)> {
    Vec::from_iter(SETTINGS.iter().map(|setting| (setting.name, (setting.format)(settings))))
        .into_iter()
}

impl Settings {
    /// Returns `true` in cluster mode, and `false` in standalone mode.
    pub fn is_clustered(&self) -> bool {
        !self.voters.is_empty()
    }

    /// Returns `reactor.placement`, or `Static` for a cluster node or a single reactor.
    pub(crate) fn get_placement_policy(&self) -> PlacementPolicy {
        if self.is_clustered() || self.cores.len() == 1 {
            PlacementPolicy::Static
        } else {
            self.placement_policy
        }
    }

    /// Returns the name of the first setting that is above 1 among the replication factors and
    /// `transaction.state.log.min.isr`.
    pub(crate) fn find_replication_setting(&self) -> Option<&'static str> {
        let replica_counts = [
            ("default.replication.factor", self.default_replication_factor),
            ("offsets.topic.replication.factor", self.offsets_replication_factor),
            ("transaction.state.log.replication.factor", self.transactions_replication_factor),
            ("transaction.state.log.min.isr", self.transactions_min_isr),
        ];
        replica_counts.into_iter().find(|(_, count)| *count > Some(1)).map(|(name, _)| name)
    }

    /// Returns whether `voters` contains another node, or `secret_file` is set so that another node
    /// can join.
    pub(crate) fn may_have_peers(&self) -> bool {
        self.secret_file.is_some() || self.voters.keys().any(|voter| voter.0 != self.node_id)
    }

    /// Returns `queued.max.request.bytes`. If it is unset, the result is at least
    /// `QUEUED_BYTES_PER_CORE` times `cores.len()`.
    pub(crate) fn get_queued_bytes_total(&self) -> usize {
        if self.has_queued_bytes_max {
            self.queued_bytes_max
        } else {
            self.queued_bytes_max.max(QUEUED_BYTES_PER_CORE * self.cores.len())
        }
    }

    /// Returns the client listeners. `listen` and `advertise` override the addresses of the first
    /// listener.
    pub(crate) fn get_endpoints(&self) -> Vec<ListenerEndpoint> {
        let mut endpoints = self
            .listener_settings
            .build_endpoints(&self.listen)
            .expect("Settings::new validated the listeners");
        endpoints[0].address = self.listen.clone();
        endpoints[0].advertised_address = self.advertise.clone();
        endpoints
    }

    /// Validates `value` for the setting `name`, without checking the constraints between settings.
    pub fn validate_setting(name: &str, value: &str) -> Result<(), SettingError> {
        Self::from_values(&[(name.trim(), value.trim())].into()).map(drop)
    }

    /// Applies `properties` to the defaults. If a name is repeated, its last value applies.
    pub fn new<'a>(
        properties: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, SettingError> {
        let values_by_name = BTreeMap::from_iter(
            properties.into_iter().map(|(name, value)| (name.trim(), value.trim())),
        );
        let mut settings = Self::from_values(&values_by_name)?;
        let endpoints = settings.listener_settings.build_endpoints(&settings.listen)?;
        settings.listen = endpoints[0].address.clone();
        settings.advertise = endpoints[0].advertised_address.clone();
        let listener_names = endpoints
            .iter()
            .map(|endpoint| &endpoint.name)
            .chain(&settings.listener_settings.controller_listener_names);
        if let Some(name) = settings
            .security
            .find_unknown_listener_setting(&Vec::from_iter(listener_names.map(String::as_str)))
        {
            return Err(SettingError::invalid(
                name,
                REDACTED_VALUE,
                UNKNOWN_LISTENER_REASON.into(),
            ));
        }
        let mut node_ids = ["node.id", "broker.id"]
            .into_iter()
            .filter_map(|name| Some((name, *values_by_name.get(name)?)));
        if settings.is_clustered()
            && node_ids.clone().all(|(_, id)| id == UNSET_NODE_ID)
            && let Some((name, id)) = node_ids.next()
        {
            let reason = "node ids are not generated; give each node of a cluster its own node.id";
            return Err(SettingError::invalid(name, id, reason.into()));
        }
        settings.requires_peer_authentication =
            unsupported::check_topology(&values_by_name, &settings)?;
        settings.peer_tls_listener =
            unsupported::find_peer_tls_listener(&values_by_name, &settings);
        let groups::GroupConfig {
            consumer_heartbeat_interval: heartbeat_interval,
            consumer_session_timeout: session_timeout,
            ..
        } = settings.coordinators.groups;
        if heartbeat_interval >= session_timeout {
            let reason = format!(
                "it must be less than group.consumer.session.timeout.ms={}",
                session_timeout.as_millis()
            );
            return Err(SettingError::invalid(
                "group.consumer.heartbeat.interval.ms",
                &heartbeat_interval.as_millis().to_string(),
                reason,
            ));
        }
        LogConfig::new(settings.topic_defaults.iter().map(|(name, value)| (&**name, &**value)))?;
        Ok(settings)
    }

    /// Applies, ignores or rejects the setting `name`, which is in neither `SETTINGS` nor `config::SETTINGS`.
    fn apply_unlisted_setting(&mut self, name: &str, value: &str) -> Result<(), SettingError> {
        let base_name = security::strip_listener_prefix(name);
        let result = if security::list_names().any(|setting_name| setting_name == base_name) {
            self.security.insert(name, value)
        } else if let Some(check_result) = unsupported::check_setting(base_name, value)
            .or_else(|| vendor::check_vendor_setting(name))
        {
            check_result.map(|()| self.ignored_settings.push(name.into()))
        } else {
            // If `name` is a topic-level name, the error suggests the corresponding broker-level
            // name.
            return Err(
                match list_topic_setting_names().find(|(_, topic_name)| *topic_name == name) {
                    Some((broker_name, _)) => {
                        SettingError::Unknown { name: name.into(), nearest: Some(broker_name) }
                    }
                    None => SettingError::unknown(name, list_names()),
                },
            );
        };
        result.map_err(|reason| {
            SettingError::invalid(
                name,
                if is_secret(name) { REDACTED_VALUE } else { value },
                reason,
            )
        })
    }

    fn from_values(values_by_name: &BTreeMap<&str, &str>) -> Result<Self, SettingError> {
        let mut settings = Self::default();
        for (name, value) in values_by_name {
            if !is_secret(name) && value.rsplit('=').skip(1).any(is_secret) {
                return Err(SettingError::invalid(
                    name,
                    REDACTED_VALUE,
                    "the value includes a secret setting; check the line for a stray backslash"
                        .into(),
                ));
            } else if !SETTINGS.iter().any(|setting| setting.name == *name)
                && !list_topic_setting_names().any(|(setting_name, _)| setting_name == *name)
            {
                settings.apply_unlisted_setting(name, value)?;
            }
        }
        for SettingDefinition { name, apply, .. } in SETTINGS {
            let Some(value) = values_by_name.get(name) else { continue };
            apply(&mut settings, &normalize_value(name, value))
                .map_err(|reason| SettingError::invalid(name, value, reason))?;
        }
        for (name, topic_name) in list_topic_setting_names() {
            let Some(value) = values_by_name.get(name) else { continue };
            let normalized_value = normalize_value(name, value);
            if let Err(SettingError::Invalid { reason, .. }) =
                LogConfig::new([(topic_name, &*normalized_value)])
            {
                return Err(SettingError::invalid(name, value, reason));
            }
            settings.topic_defaults.insert(topic_name.into(), normalized_value);
        }
        Ok(settings)
    }
}
