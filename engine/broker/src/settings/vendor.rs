//! Distinguishes the settings of Kafka distributions and plug-ins, which are ignored, from typos.

use uringlog_config::compute_edit_distance;
use uringlog_storage::config;

use super::{list_names, unsupported};

/// The prefixes of vendor settings, which are ignored unless `RESTRICTED_SETTINGS` lists them.
const VENDOR_PREFIXES: [&str; 8] = [
    "aiven.",
    "automq.",
    "confluent.",
    "cruise.control.",
    "kafka.csv.metrics.",
    "kafka.http.metrics.",
    "kafka.rest.",
    "strimzi.metrics.",
];

/// Terms that indicate a security setting. An unknown setting is rejected if a segment of its name starts with a term.
const SECURITY_TERMS: &str = "\
    acl allow audit auth cert deny encrypt fips jaas kerberos keystore ldap listener oauth \
    password permission policy principal ranger rbac sasl secret secur sentry ssl super tls token \
    truststore";

/// The largest edit distance from a known name at which an unknown name counts as a typo.
const TYPO_DISTANCE_MAX: usize = 3;
const NAME_BYTES_MAX: usize = 200;

/// Whether `name` has at most `NAME_BYTES_MAX` bytes, contains a dot, and matches `[a-z0-9._-]+`.
/// Most secret values fail this check.
pub(super) fn has_setting_syntax(name: &str) -> bool {
    let is_valid_char = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "._-".contains(c);
    name.len() <= NAME_BYTES_MAX && name.contains('.') && name.chars().all(is_valid_char)
}

/// Returns `Ok` if the unknown setting `name` can be ignored, an error if it may restrict access, or `None` if it is a
/// likely typo.
pub(super) fn check_vendor_setting(name: &str) -> Option<Result<(), String>> {
    if VENDOR_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
        return Some(Ok(()));
    } else if is_likely_typo(name) {
        return None;
    }
    let is_in_name = |security_term: &&str| {
        name.split(['.', '_', '-']).any(|segment| segment.starts_with(security_term))
    };
    Some(SECURITY_TERMS.split(' ').find(is_in_name).map_or(Ok(()), |security_term| {
        Err(format!(
            "this unknown setting is not supported, and '{security_term}' suggests that it restricts access"
        ))
    }))
}

/// Returns false only if `name` passes `has_setting_syntax`, has at least three segments, and
/// matches no known setting name by first segment, by its remaining segments or within
/// `TYPO_DISTANCE_MAX`.
fn is_likely_typo(name: &str) -> bool {
    let Some((namespace, unprefixed_name)) = name.split_once('.') else { return true };
    if !has_setting_syntax(name) || !unprefixed_name.contains('.') {
        return true;
    }
    let topic_setting_names = config::SETTINGS.iter().map(|setting| setting.name);
    list_names().chain(topic_setting_names).chain(unsupported::list_names()).any(|known_name| {
        known_name.split('.').next() == Some(namespace)
            || known_name == unprefixed_name
            || compute_edit_distance(name, known_name) <= TYPO_DISTANCE_MAX
    })
}
