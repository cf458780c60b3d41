//! Builds the [`AdminConfig`] that the standalone or quorum controller uses to validate admin
//! commands.

use uringlog_cluster::admin::AdminConfig;
use uuid::Uuid;

use crate::settings::{self, Settings};

pub(crate) fn build_admin_config(settings: &Settings) -> AdminConfig {
    AdminConfig {
        default_partition_count: settings.default_partition_count,
        partitions_max: settings.partitions_max,
        offsets_replication_factor: settings.offsets_replication_factor,
        transactions_replication_factor: settings.transactions_replication_factor,
        topic_defaults: settings.topic_defaults.clone(),
        volatile_directory: settings.is_volatile.then(|| settings.data_directory.clone()),
        broker_setting_names: settings::list_names().collect(),
        validate_broker_settings: |values| {
            Settings::new(values.iter().map(|(name, value)| (&**name, &**value))).map(drop)
        },
        generate_topic_id: Uuid::new_v4,
    }
}
