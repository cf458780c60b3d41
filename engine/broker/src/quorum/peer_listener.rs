//! The inter-node listener: its socket, its credentials, and the addresses that this node advertises.

use std::collections::BTreeMap;
use std::path::Path;

use uringlog_cluster::image::NodeId;
use uringlog_config::read_text;
use uringlog_io::Socket;
use uringlog_quorum::PeerSecurity;
use uringlog_wire::Address;
use uringlog_wire::security::PeerTls;

use crate::error::BrokerError;
use crate::listen::bind_address;
use crate::security::{BrokerSecurity, Listener};
use crate::settings::Settings;

const SECRET_CHARACTERS_MIN: usize = 16;
const SECRET_REQUIRED_HINT: &str = "the nodes must authenticate each other; give each the same secret, in the file that cluster.secret.file names";

pub(super) struct PeerListener {
    pub(super) socket: Socket,
    pub(super) security: PeerSecurity,
    /// The address that is advertised to clients, by listener name.
    pub(super) client_addresses: BTreeMap<String, Address>,
    pub(super) peer_address: Address,
}

fn read_secret(path: &Path) -> Result<String, BrokerError> {
    let secret_text = read_text(path)
        .map_err(|error| BrokerError::Cluster(format!("cluster.secret.file: {error}")))?;
    let secret = secret_text.trim();
    if secret.chars().count() < SECRET_CHARACTERS_MIN
        || secret.contains(char::REPLACEMENT_CHARACTER)
    {
        return Err(BrokerError::Cluster(format!(
            "{} must hold a secret of at least {SECRET_CHARACTERS_MIN} characters of text; `head -c 32 /dev/urandom | base64` generates one",
            path.display()
        )));
    }
    Ok(secret.into())
}

/// Returns the cluster secret from `settings.secret_file`, or an empty string if no secret is
/// required. A peer can change any ACL, so if `security.has_authorizer` is set, peers need a secret
/// or certificates even on loopback.
fn load_cluster_secret(
    settings: &Settings,
    security: &BrokerSecurity,
) -> Result<String, BrokerError> {
    let is_secret_required = settings.requires_peer_authentication || security.has_authorizer;
    match &settings.secret_file {
        Some(path) => read_secret(path),
        None if settings.peer_tls_listener.is_some() || !is_secret_required => Ok(String::new()),
        None if !settings.may_have_peers() => Ok(uuid::Uuid::new_v4().to_string()),
        None => Err(BrokerError::Cluster(format!(
            "with client authentication or ACLs, {SECRET_REQUIRED_HINT}"
        ))),
    }
}

fn load_peer_security(settings: &Settings, secret: &str) -> Result<PeerSecurity, String> {
    let load_certificates = |listener_name: &String| {
        PeerTls::from_certificates(&|setting_name| {
            settings.security.get(listener_name, setting_name)
        })
        .map_err(|reason| format!("TLS between nodes, from listener {listener_name}: {reason}"))
    };
    let certificates = settings.peer_tls_listener.as_ref().map(load_certificates).transpose()?;
    PeerSecurity::new(secret, certificates, &settings.super_users, settings.encrypts_loopback)
}

impl PeerListener {
    pub(super) fn bind(
        settings: &Settings,
        security: &BrokerSecurity,
    ) -> Result<Self, BrokerError> {
        let secret = load_cluster_secret(settings, security)?;
        let voter_address = settings.voters.get(&NodeId(settings.node_id));
        let listen_address = (settings.peer_listen_address.as_ref().or(voter_address).cloned())
            .unwrap_or(Address { port: 0, ..settings.listen.clone() });
        let client_listeners = &security.listeners;
        if client_listeners
            .iter()
            .any(|listener| listener.endpoint.address.port == listen_address.port)
        {
            return Err(BrokerError::Cluster(format!(
                "clients and nodes cannot share port {}; --voters names the ports between nodes",
                listen_address.port
            )));
        }
        let non_loopback_error =
            (secret.is_empty() && settings.peer_tls_listener.is_none()).then(|| {
                BrokerError::Cluster(format!(
                    "{listen_address} can be reached from other hosts, so {SECRET_REQUIRED_HINT}"
                ))
            });
        let socket = bind_address(&listen_address, non_loopback_error)?;
        let bound_address = Address { port: socket.local_address()?.port(), ..listen_address };

        // A listener that binds a wildcard host is advertised with the first connectable host of `host_candidates`.
        let first_client_address = &client_listeners[0].endpoint.address;
        let host_candidates = [
            settings.advertise.as_ref(),
            voter_address,
            Some(first_client_address),
            Some(&bound_address),
        ];
        let Some(Address { host, .. }) =
            host_candidates.into_iter().flatten().find(|address| address.is_connectable())
        else {
            return Err(BrokerError::Cluster(format!(
                "node {} listens on every interface; pass --advertise with the host name that reaches it",
                settings.node_id
            )));
        };
        let get_advertised_address =
            |local_address: &Address, advertised_address: Option<&Address>| match advertised_address
            {
                None if !local_address.is_connectable() => {
                    Address { host: host.clone(), ..*local_address }
                }
                _ => advertised_address.unwrap_or(local_address).clone(),
            };
        let client_addresses = client_listeners.iter().map(|Listener { endpoint, .. }| {
            let address =
                get_advertised_address(&endpoint.address, endpoint.advertised_address.as_ref());
            (endpoint.name.clone(), address)
        });
        Ok(Self {
            socket,
            security: load_peer_security(settings, &secret).map_err(BrokerError::Security)?,
            client_addresses: client_addresses.collect(),
            peer_address: get_advertised_address(&bound_address, voter_address),
        })
    }
}
