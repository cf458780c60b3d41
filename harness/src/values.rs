//! Flag and suite value parsers that depend on clap or on the broker's settings.
//!
//! All other parsers are in `uringlog_config`.

use uringlog_broker::Settings;
use uringlog_config::{parse_key_value, split_axis};
use uringlog_wire::security::is_secret;

/// The values of one occurrence of an axis flag. There is at least one.
#[derive(Clone)]
pub(crate) struct AxisValues<V> {
    pub(crate) values: Vec<V>,
}

impl<V: Clone> AxisValues<V> {
    pub(crate) fn flatten(value_lists: &[Self]) -> Vec<V> {
        value_lists.iter().flat_map(|value_list| value_list.values.clone()).collect()
    }
}

/// Builds a parser of a comma-separated list, whose items `parse_value` parses.
pub(crate) fn build_axis_parser<V, E: ToString>(
    parse_value: fn(&str) -> Result<V, E>,
) -> impl Fn(&str) -> Result<AxisValues<V>, String> + Clone {
    move |list_text| {
        let values = split_axis(list_text)?.into_iter().map(parse_value).collect::<Result<_, _>>();
        values.map(|values| AxisValues { values }).map_err(|error| error.to_string())
    }
}

/// Parses `text` as `KEY=VALUE`, a client library's property that is not secret.
pub(crate) fn parse_client_property(text: &str) -> Result<(String, String), String> {
    let (property_name, value) = parse_key_value(text)?;
    if is_secret(&property_name) {
        return Err(format!(
            "{property_name} is a secret, and result.json would store it; use --command-config"
        ));
    }
    Ok((property_name, value))
}

/// Parses a variant of `E` case-insensitively, ignoring surrounding whitespace.
pub fn parse_enum<E: clap::ValueEnum>(text: &str) -> Result<E, String> {
    E::from_str(text.trim(), true).map_err(|_| {
        let variant_names = Vec::from_iter(E::value_variants().iter().map(get_enum_name));
        format!("expected {}", variant_names.join(", "))
    })
}

/// Returns an error if the setting `setting_name` is a secret, which process arguments and result.json
/// would expose.
pub fn reject_secret(setting_name: &str) -> Result<(), String> {
    if is_secret(setting_name) {
        return Err(format!(
            "{setting_name} is a secret, and other users can read a process's arguments; pass it to serve in a --config file"
        ));
    }
    Ok(())
}

/// Parses `text` as `KEY=VALUE`, and validates the pair as a non-secret broker setting.
pub fn parse_broker_setting(text: &str) -> Result<(String, String), String> {
    let (setting_name, value) = parse_key_value(text)?;
    reject_secret(&setting_name)?;
    Settings::validate_setting(&setting_name, &value).map_err(|error| error.to_string())?;
    Ok((setting_name, value))
}

/// Returns the name that [`parse_enum`] accepts for `value`.
pub fn get_enum_name(value: &impl clap::ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}
