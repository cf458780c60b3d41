//! The TLS and SASL settings. Each applies to all listeners, or to one as `listener.name.NAME.SETTING`.

use std::collections::BTreeMap;
use std::fmt;

use uringlog_config::{parse_choice, split_list};
use uringlog_wire::security::{ClientAuth, JaasConfig, SaslMechanism, TLS_SETTINGS};

const LISTENER_PREFIX: &str = "listener.name.";
const HOSTNAME_VERIFICATION_SETTING: &str = "ssl.endpoint.identification.algorithm";
const AUTH_SETTINGS: [&str; 4] = [
    "sasl.enabled.mechanisms",
    "sasl.jaas.config",
    "ssl.client.auth",
    HOSTNAME_VERIFICATION_SETTING,
];

/// The unparsed TLS and SASL values, by lowercase setting name. `Debug` omits the values, since some are secret.
#[derive(Clone, Default)]
pub(crate) struct SecuritySettings(BTreeMap<String, String>);

impl fmt::Debug for SecuritySettings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.0.keys()).finish()
    }
}

pub(super) fn list_names() -> impl Iterator<Item = &'static str> {
    TLS_SETTINGS.into_iter().chain(AUTH_SETTINGS)
}

/// Removes `listener.name.NAME.` and any SASL mechanism prefix from `name`.
pub(super) fn strip_listener_prefix(name: &str) -> &str {
    let Some((_, suffix)) =
        name.strip_prefix(LISTENER_PREFIX).and_then(|suffix| suffix.split_once('.'))
    else {
        return name;
    };
    suffix
        .split_once('.')
        .map(|(_, setting_name)| setting_name)
        .filter(|setting_name| {
            setting_name.starts_with("sasl.") || setting_name.starts_with("connections.")
        })
        .unwrap_or(suffix)
}

fn parse_mechanisms(mechanism_list: &str) -> Result<Vec<SaslMechanism>, String> {
    split_list(mechanism_list).map(str::parse).collect()
}

fn parse_client_auth(value: &str) -> Result<ClientAuth, String> {
    parse_choice(value, &["none", "requested", "required"])
        .map(|index| [ClientAuth::None, ClientAuth::Requested, ClientAuth::Required][index])
}

impl SecuritySettings {
    /// Validates `value` without reading any file, and stores it under `name`.
    pub(super) fn insert(&mut self, name: &str, value: &str) -> Result<(), String> {
        match strip_listener_prefix(name) {
            "sasl.enabled.mechanisms" => parse_mechanisms(value).map(drop)?,
            "sasl.jaas.config" if !value.is_empty() => JaasConfig::parse(value).map(drop)?,
            "ssl.client.auth" => parse_client_auth(value).map(drop)?,
            _ => {}
        }
        self.0.insert(name.to_ascii_lowercase(), value.into());
        Ok(())
    }

    /// Returns the name of a setting whose `listener.name.NAME.` prefix matches none of `listener_names`. Such a
    /// setting would have no effect.
    pub(super) fn find_unknown_listener_setting(&self, listener_names: &[&str]) -> Option<&str> {
        let parse_listener_name = |name: &'_ str| {
            Some(name.strip_prefix(LISTENER_PREFIX)?.split_once('.')?.0.to_ascii_uppercase())
        };
        self.0
            .keys()
            .find(|name| {
                parse_listener_name(name)
                    .is_some_and(|listener_name| !listener_names.contains(&&*listener_name))
            })
            .map(String::as_str)
    }

    fn get_listener_override(&self, listener_name: &str, name: &str) -> Option<&String> {
        self.0.get(&format!("{LISTENER_PREFIX}{}.{name}", listener_name.to_ascii_lowercase()))
    }

    /// Returns the effective value of `name` for `listener_name`. An empty value counts as unset, except that
    /// an empty `ssl.endpoint.identification.algorithm` disables hostname verification.
    pub(crate) fn get(&self, listener_name: &str, name: &str) -> Option<&str> {
        self.get_listener_override(listener_name, name)
            .or(self.0.get(name))
            .map(String::as_str)
            .filter(|value| !value.is_empty() || name == HOSTNAME_VERIFICATION_SETTING)
    }

    pub(crate) fn get_mechanisms(&self, listener_name: &str) -> Vec<SaslMechanism> {
        self.get_listener_override(listener_name, "sasl.enabled.mechanisms")
            .or(self.0.get("sasl.enabled.mechanisms"))
            .map_or(SaslMechanism::ALL.into(), |mechanism_list| {
                parse_mechanisms(mechanism_list).expect("insert validated the mechanisms")
            })
    }

    /// Returns the `ssl.client.auth` value of `listener_name`. As in Kafka, if `has_sasl` is true, only the setting with the
    /// `listener.name.NAME.` prefix applies.
    pub(crate) fn get_client_auth(&self, listener_name: &str, has_sasl: bool) -> ClientAuth {
        let configured_value = self
            .get_listener_override(listener_name, "ssl.client.auth")
            .or(self.0.get("ssl.client.auth").filter(|_| !has_sasl));
        configured_value.map_or(ClientAuth::None, |value| {
            parse_client_auth(value).expect("insert validated ssl.client.auth")
        })
    }

    /// Returns the user names and passwords in the PLAIN `sasl.jaas.config` of `listener_name`.
    pub(crate) fn get_plain_users(&self, listener_name: &str) -> Vec<(String, String)> {
        let configured_value = self
            .get(listener_name, "plain.sasl.jaas.config")
            .or(self.get(listener_name, "sasl.jaas.config"));
        let jaas_options = configured_value.into_iter().flat_map(|jaas_text| {
            JaasConfig::parse(jaas_text).expect("insert validated sasl.jaas.config").0
        });
        jaas_options
            .filter_map(|(name, password)| Some((name.strip_prefix("user_")?.into(), password)))
            .collect()
    }
}
