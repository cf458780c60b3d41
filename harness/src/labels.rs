//! Labels benchmark cases by the settings that distinguish them.

use std::collections::BTreeMap;

use uringlog_config::sanitize_text;

use crate::BenchmarkCase;

/// Maps a setting's scope and key to up to two of its distinct values, and to the number of cases
/// that have the setting.
type ValuesBySetting<'a> = BTreeMap<(SettingScope<'a>, &'a str), (Vec<&'a str>, usize)>;

/// The cases among which a setting is compared: those with one name and, since each client has its
/// own defaults, one client.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SettingScope<'a> {
    name: &'a str,
    client_index: Option<u8>,
}

impl<'a> SettingScope<'a> {
    fn new(case: &'a BenchmarkCase, key: &str) -> Self {
        Self { name: &case.name, client_index: (key != "client").then_some(case.client as u8) }
    }
}

/// Builds a label for each of `cases`: its name, plus the settings that vary among the cases with
/// that name. Settings in `excluded_keys` are omitted.
pub fn build_labels(cases: &[&BenchmarkCase], excluded_keys: &[&str]) -> Vec<String> {
    let settings: Vec<_> = cases.iter().map(|case| case.list_settings()).collect();
    let mut values_by_setting = ValuesBySetting::new();
    let mut scope_sizes = BTreeMap::<SettingScope<'_>, usize>::new();
    for (case, settings) in cases.iter().zip(&settings) {
        for key in ["client", "acks"] {
            *scope_sizes.entry(SettingScope::new(case, key)).or_default() += 1;
        }
        for (key, value) in settings {
            let (values, case_count) =
                values_by_setting.entry((SettingScope::new(case, key), key)).or_default();
            *case_count += 1;
            if values.len() < 2 && !values.contains(&&**value) {
                values.push(value);
            }
        }
    }
    let build_label = |(case, settings): (&&BenchmarkCase, &Vec<(String, String)>)| {
        let has_multiple_values = |key: &str| {
            let scope = SettingScope::new(case, key);
            values_by_setting.get(&(scope, key)).is_some_and(|(values, case_count)| {
                values.len() > 1 || *case_count < scope_sizes[&scope]
            })
        };
        // The label omits a derived setting, such as `idempotence` when `acks` varies.
        let is_derived = |key: &str| {
            (key == "idempotence"
                && (has_multiple_values("acks") || has_multiple_values("in-flight")))
                || (key == "record-size" && has_multiple_values("record-sizes"))
                || (key == "consume" && has_multiple_values("rate"))
                || (key == "abort-share"
                    && values_by_setting[&(SettingScope::new(case, key), key)].0.len() == 1)
        };
        let differing_settings = settings.iter().filter(|(key, _)| {
            has_multiple_values(key) && !is_derived(key) && !excluded_keys.contains(&&**key)
        });
        let settings_text = differing_settings
            .map(|(key, value)| format!("{key} {value}"))
            .collect::<Vec<_>>()
            .join(", ");
        let separator = if case.name.is_empty() || settings_text.is_empty() { "" } else { ": " };
        sanitize_text(&format!("{}{separator}{settings_text}", case.name))
    };
    cases.iter().zip(&settings).map(build_label).collect()
}
