//! Loads a suite and expands it into cases. A suite is a list of groups of settings, and each
//! setting with several values is an axis.
//!
//! The keys are the flags of `uringlog bench` and of [`ConditionArgs`](crate::ConditionArgs). One clap parser reads suite
//! files and the command line, so a value has the same meaning in both.

mod expansion;
mod file;
mod omb;
mod setting;

use std::path::Path;

use anyhow::{anyhow, bail, ensure};
use clap::CommandFactory;
use uringlog_config::{read_text, split_axis};

use self::expansion::expand_group;
use self::setting::{CASES_MAX, SuiteArgs, SuiteSetting};
use crate::BenchmarkCase;

macro_rules! include_suites {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../suites/", $name, ".toml")))),*]
    };
}

/// The name and TOML text of each built-in suite.
pub const BUILT_IN_SUITES: &[(&str, &str)] = include_suites![
    "quick",
    "headline",
    "synthetic",
    "production",
    "batching",
    "record-size",
    "partitions",
    "producers",
    "keys",
    "codecs",
    "cores",
    "fan-out",
    "cold-reads",
    "backlog",
    "soak",
    "latency",
    "design",
    "efficiency",
    "sustained",
    "journal",
    "transactions",
    "tls",
    "replication",
    "replication-cost",
    "failover",
    "scale",
    "generator",
    "stand-in",
    "calibrate",
    "validate"
];

/// Reads a TOML file whose keys are flags of `parser`, each with exactly one value.
pub(crate) fn read_flat_settings_file(
    path: &Path,
    parser: &mut clap::Command,
) -> anyhow::Result<Vec<(String, String)>> {
    let settings = file::parse_flat_settings(&path.display().to_string(), &read_text(path)?)?;
    let setting_pairs = settings.into_iter().map(|mut setting| {
        setting.validate_setting(parser)?;
        ensure!(setting.values.len() == 1, "{}: {} takes one value", setting.location, setting.key);
        Ok((setting.key, setting.values.remove(0)))
    });
    setting_pairs.collect()
}

/// A parsed suite, before expansion into cases.
#[derive(Clone, Debug)]
pub struct Suite {
    /// The suite's name, which is also the default group name.
    pub name: String,
    /// A one-line description of what the suite measures.
    pub description: String,
    /// Notes about settings that were parsed but have no effect.
    pub notes: Vec<String>,
    /// The settings of each group. A later setting replaces an earlier one with the same key.
    groups: Vec<Vec<SuiteSetting>>,
}

impl Suite {
    /// Loads `name`: a built-in suite, a TOML file, or an OpenMessaging workload. `driver_path` is an
    /// optional OpenMessaging driver file.
    pub fn load(name: &Path, driver_path: Option<&Path>) -> anyhow::Result<Self> {
        let is_yaml = name.extension().is_some_and(|extension| {
            ["yaml", "yml"]
                .iter()
                .any(|yaml_extension| extension.eq_ignore_ascii_case(yaml_extension))
        });
        let mut suite =
            match BUILT_IN_SUITES.iter().find(|(suite_name, _)| name == Path::new(suite_name)) {
                Some((name, text)) => file::parse_suite(name, name, text)?,
                None if is_yaml => omb::read_workload(name)?,
                None if name.extension().is_none() && !name.is_file() => {
                    let suite_names: Vec<_> =
                        BUILT_IN_SUITES.iter().map(|(name, _)| *name).collect();
                    bail!(
                        "{} is neither a file nor a built-in suite: {}",
                        name.display(),
                        suite_names.join(", ")
                    );
                }
                None => {
                    let file_stem = name.file_stem().unwrap_or_default().to_string_lossy();
                    file::parse_suite(&file_stem, &name.display().to_string(), &read_text(name)?)?
                }
            };
        if let Some(driver_path) = driver_path {
            let settings = omb::read_driver(driver_path, &mut suite.notes)?;
            suite.groups.iter_mut().for_each(|group| group.extend(settings.iter().cloned()));
        }
        let mut parser = SuiteArgs::command();
        suite
            .groups
            .iter()
            .flatten()
            .try_for_each(|setting| setting.validate_setting(&mut parser))?;
        Ok(suite)
    }

    /// Sets `key` to the comma-separated `values` in every group and load. For a table entry, `key` is
    /// `TABLE.NAME`.
    pub fn override_setting(&mut self, key: &str, values: &str) -> anyhow::Result<()> {
        let (key, table_entry) = file::split_key(key);
        let values =
            split_axis(values).map_err(|error| anyhow!("invalid value for {key}: {error}"))?;
        let values = values.into_iter().map(String::from).collect();
        let setting = SuiteSetting {
            key,
            table_entry,
            values,
            location: "the command line".into(),
            load_index: None,
        };
        setting.validate_setting(&mut SuiteArgs::command())?;
        for group in &mut self.groups {
            group.retain(|existing_setting| {
                (&*setting.key, &*existing_setting.key) != ("rate", "search")
                    && !existing_setting.has_same_key(&setting)
            });
            group.push(setting.clone());
        }
        Ok(())
    }

    /// Expands every group into its cases, and validates them.
    pub fn expand_cases(&self, compares_with_kafka: bool) -> anyhow::Result<Vec<BenchmarkCase>> {
        let mut parser = SuiteArgs::command();
        let mut cases = Vec::new();
        for group in &self.groups {
            let group_cases =
                expand_group(&mut parser, group, compares_with_kafka).map_err(|error| {
                    // Find the shortest prefix of `group` that fails with `error`, and report the
                    // location of its last setting.
                    let mut has_same_error = |prefix_length: usize| {
                        expand_group(&mut parser, &group[..prefix_length], false).is_err_and(
                            |prefix_error| prefix_error.to_string() == error.to_string(),
                        )
                    };
                    let error_location = (1..=group.len())
                        .find(|prefix_length| has_same_error(*prefix_length))
                        .map_or(&self.name, |prefix_length| &group[prefix_length - 1].location);
                    anyhow!("{error_location}: {error}")
                });
            cases.extend(group_cases?);
            ensure!(cases.len() <= CASES_MAX, "a suite has at most {CASES_MAX} cells");
        }
        Ok(cases)
    }
}
