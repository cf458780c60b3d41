//! One key of a suite, and the parser that validates its values.

use anyhow::{bail, ensure};
use clap::Args;
use uringlog_config::{find_nearest_name, format_suggestion};

use crate::{ConditionArgs, WorkloadArgs};

pub(super) const CASES_MAX: usize = 10_000;
/// The workload keys that all loads of a group share.
const GROUP_WORKLOAD_KEYS: [&str; 3] = ["warmup", "duration", "outage-timeout"];

#[derive(clap::Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
pub(super) struct SuiteArgs {
    #[command(flatten)]
    pub(super) workload: WorkloadArgs,
    #[command(flatten)]
    pub(super) conditions: ConditionArgs,
}

/// One suite key and its values.
#[derive(Clone, Debug)]
pub(super) struct SuiteSetting {
    pub(super) key: String,
    /// The entry's name, if `key` is a table such as `topic-config`.
    pub(super) table_entry: Option<String>,
    pub(super) values: Vec<String>,
    /// The source of the setting, such as a file name and line number, for error messages.
    pub(super) location: String,
    /// The index of the `[[load]]` table that contains the setting, if any.
    pub(super) load_index: Option<usize>,
}

impl SuiteSetting {
    pub(super) fn new(key: &str, value: impl ToString, location: &str) -> Self {
        Self {
            key: key.into(),
            table_entry: None,
            values: vec![value.to_string()],
            location: location.into(),
            load_index: None,
        }
    }

    pub(super) fn has_same_key(&self, other: &Self) -> bool {
        (&self.key, &self.table_entry) == (&other.key, &other.table_entry)
    }

    fn validate_load_setting(&self) -> anyhow::Result<()> {
        let Self { key, location, .. } = self;
        let condition_parser = ConditionArgs::augment_args(clap::Command::new("conditions"));
        let is_group_key = GROUP_WORKLOAD_KEYS.contains(&&**key)
            || (key != "name"
                && condition_parser.get_arguments().any(|flag| flag.get_long() == Some(key)));
        ensure!(
            !is_group_key,
            "{location}: {key} applies to all loads, so set it outside [[load]]"
        );
        ensure!(self.values.len() == 1, "{location}: {key} takes one value in a [[load]]");
        Ok(())
    }

    pub(super) fn format_argument(&self, value: &str) -> String {
        match &self.table_entry {
            Some(table_entry) => format!("--{}={table_entry}={value}", self.key),
            None => format!("--{}={value}", self.key),
        }
    }

    pub(super) fn validate_setting(&self, parser: &mut clap::Command) -> anyhow::Result<()> {
        let key = &self.key;
        let location = &self.location;
        let iter_flag_names = || {
            parser.get_arguments().flat_map(|flag| {
                flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default())
            })
        };
        if !iter_flag_names().any(|flag_name| flag_name == key) {
            let key: String = key.chars().take(100).collect();
            let suggestion = format_suggestion(find_nearest_name(&key, iter_flag_names()));
            bail!("{location}: unknown key '{}'{suggestion}", key.escape_debug());
        }
        ensure!(!self.values.is_empty(), "{location}: {key} has no values");
        if self.load_index.is_some() {
            self.validate_load_setting()?;
        }
        for value in &self.values {
            if let Err(error) = parser.try_get_matches_from_mut([self.format_argument(value)]) {
                let reason = std::error::Error::source(&error)
                    .map_or("expected true or false".into(), ToString::to_string);
                bail!(
                    "{location}: invalid value '{:.100}' for {key}: {reason}",
                    value.escape_debug().to_string()
                );
            }
        }
        Ok(())
    }
}
