//! Validates changes to dynamic broker settings, which are the defaults of topic settings.

use uringlog_storage::config::{self, SettingError};
use uringlog_storage::topic_rules::{self, merge_defaults};
use uringlog_wire::ResponseError::{InvalidConfig, InvalidRequest};

use super::config_edit::{get_default_value, parse_log_config};
use super::decision::{CommandPlan, CommandPlanner};
use super::{ApiError, CommandOutput, ConfigEdit, ConfigOperation, ControllerMode};
use crate::image::{MetadataRecord, NodeId, REPLICATION_SETTING_NAMES};

/// The replication throttle settings. They are unsupported, but deleting them is accepted because
/// Kafka's reassignment tool always deletes them.
const THROTTLE_SETTINGS: [&str; 3] = [
    "follower.replication.throttled.rate",
    "leader.replication.throttled.rate",
    "replica.alter.log.dirs.io.max.bytes.per.second",
];

impl CommandPlanner<'_> {
    /// Applies `edit` to the dynamic settings of `node`, or to the cluster-wide settings if `node`
    /// is `None`. As in Kafka, an accepted edit produces a record even if no value changes.
    pub(super) fn configure_broker(
        &self,
        node: Option<NodeId>,
        mut edit: ConfigEdit,
    ) -> CommandPlan {
        if node.is_some() {
            self.check_node_scope(&edit)?;
        }
        edit.operations.retain(|name, operation| {
            !(matches!(operation, ConfigOperation::Delete) && THROTTLE_SETTINGS.contains(&&**name))
        });
        edit.operations
            .keys()
            .try_for_each(|setting_name| self.check_dynamic_setting_name(setting_name))?;

        let validate_only = edit.validate_only;
        let static_defaults = self.get_static_defaults();
        let mut dynamic_config = self.image.get_dynamic_config(node.or(self.get_standalone_node()));
        let old_defaults = merge_defaults(&static_defaults, &dynamic_config);
        let config_layer = if node.is_some() {
            &mut dynamic_config.node_settings
        } else {
            &mut dynamic_config.cluster_settings
        };
        let settings = edit.apply_to_settings(config_layer, |setting_name| {
            get_default_value(&old_defaults, |setting| setting.broker_name == Some(setting_name))
        })?;
        // `settings` is validated without the other layer (per-node or cluster-wide), since an
        // overridden value takes effect when its override is deleted.
        (self.config.validate_broker_settings)(&settings)?;
        config_layer.clone_from(&settings);

        let new_defaults = merge_defaults(&static_defaults, &dynamic_config);
        topic_rules::check_durability(
            self.config.volatile_directory.as_deref(),
            parse_log_config(&new_defaults)?.sync_before_ack(),
            "the new broker configuration",
        )?;
        for topic in self.image.topics.values() {
            topic.record.build_config(&new_defaults)?;
        }
        let record = (!validate_only).then_some(MetadataRecord::DynamicConfig(node, settings));
        Ok((Vec::from_iter(record), CommandOutput::NoOutput))
    }

    /// Rejects per-node values of the replication settings in `edit`. As in Kafka,
    /// `min.insync.replicas` is always rejected. The other `REPLICATION_SETTING_NAMES` are rejected
    /// only in a cluster, where all nodes must have the same values.
    fn check_node_scope(&self, edit: &ConfigEdit) -> Result<(), ApiError> {
        let is_cluster_wide = |setting_name: &str| match self.mode {
            ControllerMode::Standalone { .. } => setting_name == "min.insync.replicas",
            ControllerMode::Cluster(_) => REPLICATION_SETTING_NAMES.contains(&setting_name),
        };
        for (setting_name, operation) in &edit.operations {
            if is_cluster_wide(setting_name) && !matches!(operation, ConfigOperation::Delete) {
                let message = format!(
                    "{setting_name} cannot be set for one node; set it as the cluster default or for a topic"
                );
                return Err(ApiError::new(InvalidConfig, message));
            }
        }
        Ok(())
    }

    fn check_dynamic_setting_name(&self, setting_name: &str) -> Result<(), ApiError> {
        let known_names = &self.config.broker_setting_names;
        if config::SETTINGS.iter().any(|setting| setting.broker_name == Some(setting_name)) {
            Ok(())
        } else if known_names.contains(&setting_name) {
            let message = format!(
                "{setting_name} is a static setting; change it in the configuration and restart the broker"
            );
            Err(ApiError::new(InvalidRequest, message))
        } else {
            Err(SettingError::unknown(setting_name, known_names.iter().copied()).into())
        }
    }
}
