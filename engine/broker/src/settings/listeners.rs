//! Derives the client listeners from `listeners`, `advertised.listeners`,
//! `listener.security.protocol.map` and `controller.listener.names`.

use std::collections::BTreeMap;

use uringlog_config::split_list;
use uringlog_wire::Address;
use uringlog_wire::security::SecurityProtocol;

use super::SettingError;

const DEFAULT_LISTENER_NAME: &str = "PLAINTEXT";
pub(super) const UNKNOWN_LISTENER_REASON: &str = "listeners has no listener with that name";

/// The values of `listeners`, `advertised.listeners`, `listener.security.protocol.map` and `controller.listener.names`,
/// parsed but not validated against each other. Listener names are uppercase.
#[derive(Clone, Debug, Default)]
pub(crate) struct ListenerSettings {
    pub(super) bind_addresses: Vec<(String, Address)>,
    pub(super) advertised_addresses: Vec<(String, Address)>,
    pub(super) protocols: BTreeMap<String, SecurityProtocol>,
    /// Kafka's controller listeners. They are not bound, since the inter-node listener replaces them.
    pub(super) controller_listener_names: Vec<String>,
}

/// The resolved configuration of one client listener.
#[derive(Clone, Debug)]
pub(crate) struct ListenerEndpoint {
    pub(crate) name: String,
    pub(crate) protocol: SecurityProtocol,
    pub(crate) address: Address,
    pub(crate) advertised_address: Option<Address>,
}

/// Parses `NAME://HOST:PORT,...`. An item without `NAME://` is named `PLAINTEXT`.
pub(super) fn parse_listeners(listener_list: &str) -> Result<Vec<(String, Address)>, String> {
    let mut listeners = Vec::<(String, Address)>::new();
    for listener_entry in split_list(listener_list) {
        let (name, address) =
            listener_entry.split_once("://").unwrap_or((DEFAULT_LISTENER_NAME, listener_entry));
        let name = name.to_ascii_uppercase();
        let address = address.parse()?;
        if listeners.iter().any(|(listener_name, _)| *listener_name == name) {
            return Err(format!("two listeners have the name {name}"));
        }
        listeners.push((name, address));
    }
    Ok(listeners)
}

/// Parses `listener.security.protocol.map`, whose syntax is `NAME:PROTOCOL,...`.
pub(super) fn parse_protocol_map(
    protocol_map_text: &str,
) -> Result<BTreeMap<String, SecurityProtocol>, String> {
    Iterator::collect(split_list(protocol_map_text).map(|protocol_entry| {
        let (name, protocol) =
            protocol_entry.split_once(':').ok_or("expected NAME:PROTOCOL,...")?;
        Ok((name.trim().to_ascii_uppercase(), protocol.parse()?))
    }))
}

pub(super) fn format_listeners<'a>(
    listeners: impl Iterator<Item = (&'a str, &'a Address)>,
) -> String {
    Vec::from_iter(listeners.map(|(name, address)| format!("{name}://{address}"))).join(",")
}

impl ListenerSettings {
    pub(super) fn get_protocol(&self, name: &str) -> Option<SecurityProtocol> {
        self.protocols.get(name).copied().or(name.parse().ok())
    }

    /// Returns the client listeners, of which there is at least one.
    ///
    /// If `listeners` is unset, the result is one plaintext listener at `default_address`.
    pub(super) fn build_endpoints(
        &self,
        default_address: &Address,
    ) -> Result<Vec<ListenerEndpoint>, SettingError> {
        let default_listeners = [(DEFAULT_LISTENER_NAME.to_string(), default_address.clone())];
        let bind_addresses = if self.bind_addresses.is_empty() {
            &default_listeners[..]
        } else {
            &self.bind_addresses
        };
        let is_client_listener =
            |(name, _): &&(String, Address)| !self.controller_listener_names.contains(name);
        if let Some((name, _)) =
            self.advertised_addresses.iter().filter(is_client_listener).find(|(name, _)| {
                bind_addresses.iter().all(|(listener_name, _)| listener_name != name)
            })
        {
            return Err(SettingError::invalid(
                "advertised.listeners",
                name,
                UNKNOWN_LISTENER_REASON.into(),
            ));
        }
        let build_endpoint = |(name, address): &(String, Address)| {
            let build_missing_protocol_error = || {
                SettingError::invalid(
                    "listeners",
                    name,
                    "the listener has no entry in listener.security.protocol.map".into(),
                )
            };
            let advertised_address = self
                .advertised_addresses
                .iter()
                .find(|(listener_name, _)| listener_name == name)
                .map(|(_, address)| address.clone());
            // A wildcard host on the same port is equivalent to no advertised address: each client
            // receives the address that it connected to.
            let advertised_address = advertised_address.filter(|candidate_address| {
                candidate_address.is_connectable() || candidate_address.port != address.port
            });
            Ok(ListenerEndpoint {
                name: name.clone(),
                protocol: self.get_protocol(name).ok_or_else(build_missing_protocol_error)?,
                address: address.clone(),
                advertised_address,
            })
        };
        let endpoints: Vec<_> = bind_addresses
            .iter()
            .filter(is_client_listener)
            .map(build_endpoint)
            .collect::<Result<_, _>>()?;
        match endpoints.is_empty() {
            true => Err(SettingError::invalid(
                "listeners",
                &bind_addresses[0].0,
                "every listener is in controller.listener.names, so none serves clients".into(),
            )),
            false => Ok(endpoints),
        }
    }
}
