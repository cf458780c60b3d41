//! [`ConfigEdit`]: the operations of AlterConfigs and IncrementalAlterConfigs on one topic or broker.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uringlog_storage::config::{LogConfig, SETTINGS, TopicSetting};
use uringlog_wire::ResponseError::InvalidConfig;

use super::ApiError;

/// The maximum length in bytes of a setting value.
const VALUE_BYTES_MAX: usize = 16 << 10;

/// An operation on one setting, as in IncrementalAlterConfigs.
#[derive(Clone, Serialize, Deserialize, Debug)]
pub enum ConfigOperation {
    /// Replaces the setting's value.
    Set(String),
    /// Resets the setting to its default value.
    Delete,
    /// Appends to a list setting each comma-separated item that it does not already contain.
    Append(String),
    /// Removes the comma-separated items from a list setting.
    Subtract(String),
}

/// The changes to the settings of one topic or broker.
#[derive(Clone, Serialize, Deserialize, Debug, Default)]
pub struct ConfigEdit {
    /// The operations, by setting name.
    pub operations: BTreeMap<String, ConfigOperation>,
    /// Whether the settings missing from `operations` are deleted, as in AlterConfigs.
    pub replaces_all_settings: bool,
    /// Whether to validate the edit without applying it.
    pub validate_only: bool,
}

impl ConfigEdit {
    /// Validates `operations` by applying them to an empty map of topic settings and parsing the
    /// result.
    pub fn validate_for_topic(self) -> Result<(), ApiError> {
        parse_log_config(&self.apply_to_settings(&BTreeMap::new(), |_| String::new())?).map(drop)
    }

    /// Returns `current_settings` with the operations applied. `get_default_list` returns the initial value of a list
    /// setting that is not in `current_settings`.
    pub(super) fn apply_to_settings(
        self,
        current_settings: &BTreeMap<String, String>,
        get_default_list: impl Fn(&str) -> String,
    ) -> Result<BTreeMap<String, String>, ApiError> {
        let mut settings =
            if self.replaces_all_settings { BTreeMap::new() } else { current_settings.clone() };
        for (name, operation) in self.operations {
            let old_value = settings.remove(&name).unwrap_or_else(|| get_default_list(&name));
            let new_value = match operation {
                ConfigOperation::Delete => continue,
                ConfigOperation::Set(value)
                | ConfigOperation::Append(value)
                | ConfigOperation::Subtract(value)
                    if value.len() > VALUE_BYTES_MAX =>
                {
                    let message = format!(
                        "the value of {name:.100} has {} bytes; the limit is {VALUE_BYTES_MAX}",
                        value.len()
                    );
                    return Err(ApiError::new(InvalidConfig, message));
                }
                ConfigOperation::Set(value) => value,
                _ if !is_list_setting(&name) => {
                    let message = format!(
                        "cannot append to or subtract from {name:.100}, which is not a list"
                    );
                    return Err(ApiError::new(InvalidConfig, message));
                }
                ConfigOperation::Append(appended_list) => {
                    let old_items = split_list(&old_value);
                    let mut new_items = split_list(&appended_list);
                    new_items.retain(|item| !old_items.contains(item));
                    [old_items, new_items].concat().join(",")
                }
                ConfigOperation::Subtract(subtracted_list) => {
                    let removed_items = split_list(&subtracted_list);
                    let mut retained_items = split_list(&old_value);
                    retained_items.retain(|item| !removed_items.contains(item));
                    retained_items.join(",")
                }
            };
            settings.insert(name, new_value);
        }
        Ok(settings)
    }
}

fn split_list(list_value: &str) -> Vec<&str> {
    list_value.split(',').map(str::trim).filter(|item| !item.is_empty()).collect()
}

/// Parses topic `settings` over the built-in defaults.
pub(super) fn parse_log_config(settings: &BTreeMap<String, String>) -> Result<LogConfig, ApiError> {
    Ok(LogConfig::new(settings.iter().map(|(name, value)| (&**name, &**value)))?)
}

/// Returns the value in `topic_defaults`, or else the built-in default, of the topic setting that `predicate` selects.
pub(super) fn get_default_value(
    topic_defaults: &BTreeMap<String, String>,
    predicate: impl Fn(&TopicSetting) -> bool,
) -> String {
    let Some(setting) = SETTINGS.iter().find(|setting| predicate(setting)) else {
        return String::new();
    };
    topic_defaults.get(setting.name).map_or(setting.default, String::as_str).into()
}

/// Whether the setting `setting_name` is a comma-separated list.
pub fn is_list_setting(setting_name: &str) -> bool {
    setting_name.ends_with("cleanup.policy") || setting_name.ends_with("throttled.replicas")
}
