//! The internal topics. Each is created when a client first sends a FindCoordinator request that needs it.

use uringlog_cluster::admin::NewTopic;
use uringlog_cluster::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};

use crate::settings::Settings;

pub(crate) const INTERNAL_TOPIC_NAMES: [&str; 2] = [OFFSETS_TOPIC, TRANSACTIONS_TOPIC];

/// Returns the specification of the internal topic `topic_name`. `segment.bytes` is only 8 MiB, since
/// loading a coordinator reads every record that is not yet compacted.
pub(crate) fn build_internal_topic(topic_name: &str, settings: &Settings) -> NewTopic {
    let (partition_count, replication_factor) = match topic_name {
        OFFSETS_TOPIC => (settings.offsets_partition_count, settings.offsets_replication_factor),
        _ => (settings.transactions_partition_count, settings.transactions_replication_factor),
    };
    let min_isr = settings.transactions_min_isr.filter(|_| topic_name == TRANSACTIONS_TOPIC);
    let base_settings = [
        ("cleanup.policy", "compact"),
        ("compression.type", "producer"),
        ("segment.bytes", "8388608"),
    ];
    let settings =
        base_settings.into_iter().map(|(name, value)| (name.into(), value.into())).chain(
            min_isr.map(|replica_count| ("min.insync.replicas".into(), replica_count.to_string())),
        );
    NewTopic {
        name: topic_name.into(),
        partition_count: Some(partition_count),
        replication_factor,
        settings: settings.collect(),
        is_internal: true,
        ..NewTopic::default()
    }
}
