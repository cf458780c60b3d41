//! Authentication and authorization state, built at startup from the settings and the key, certificate and user files
//! that they name.

mod connection_limit;
mod lockout;
pub mod users_file;

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use uringlog_cluster::access::{AccessMetadata, AclIndex, Authorizer};
use uringlog_wire::security::{self, ClientAuth, Credential, SaslMechanism, ScramHash};
use uuid::Uuid;

pub(crate) use self::connection_limit::{ConnectionPermit, HostConnectionCounts};
pub(crate) use self::lockout::check_lockout;
use crate::error::BrokerError;
use crate::settings::{ListenerEndpoint, SecuritySettings, Settings};

/// The user name of an unauthenticated client.
pub(crate) const ANONYMOUS: &str = "ANONYMOUS";

/// A client listener and its authentication configuration.
pub(crate) struct Listener {
    pub(crate) endpoint: ListenerEndpoint,
    pub(crate) tls_config: Option<Arc<rustls::ServerConfig>>,
    client_auth: ClientAuth,
    pub(crate) sasl_mechanisms: Vec<SaslMechanism>,
    /// The users in the listener's `sasl.jaas.config`. If the map is non-empty, no other user can
    /// authenticate with PLAIN.
    plain_users: HashMap<String, Credential>,
}

impl Listener {
    fn new(
        endpoint: ListenerEndpoint,
        security_settings: &SecuritySettings,
    ) -> Result<Self, BrokerError> {
        let listener_name = &endpoint.name;
        let protocol = endpoint.protocol;
        let client_auth = if protocol.has_tls {
            security_settings.get_client_auth(listener_name, protocol.has_sasl)
        } else {
            ClientAuth::None
        };
        if protocol.has_tls
            && client_auth == ClientAuth::None
            && security_settings.get_client_auth(listener_name, false) != ClientAuth::None
        {
            tracing::warn!(listener = %listener_name, "ssl.client.auth is ignored on a SASL listener, as in Kafka; set listener.name.NAME.ssl.client.auth to request client certificates");
        }
        let tls_config = protocol.has_tls.then(|| {
            security::build_server_config(
                &|setting_name| security_settings.get(listener_name, setting_name),
                client_auth,
            )
        });
        let tls_config = tls_config.transpose().map_err(|reason| {
            BrokerError::Security(format!("listener {listener_name}: {reason}"))
        })?;
        let sasl_mechanisms = security_settings.get_mechanisms(listener_name);
        if protocol.has_sasl && sasl_mechanisms.is_empty() {
            return Err(BrokerError::Security(format!(
                "listener {listener_name}: sasl.enabled.mechanisms is empty"
            )));
        }
        let jaas_users = security_settings
            .get_plain_users(listener_name)
            .into_iter()
            .filter(|_| protocol.has_sasl);
        let plain_users = jaas_users
            .map(|(user, password)| (user, Credential::new(ScramHash::Sha256, password.as_bytes())))
            .collect();
        Ok(Self {
            tls_config: tls_config.map(Arc::new),
            client_auth,
            sasl_mechanisms,
            plain_users,
            endpoint,
        })
    }

    /// Returns whether PLAIN logins are checked only against the listener's `sasl.jaas.config`.
    pub(crate) fn has_plain_users(&self) -> bool {
        !self.plain_users.is_empty()
    }

    /// Returns whether every client must authenticate, by SASL or by certificate.
    pub(crate) fn requires_authentication(&self) -> bool {
        self.endpoint.protocol.has_sasl || self.client_auth == ClientAuth::Required
    }
}

pub(crate) struct BrokerSecurity {
    pub(crate) listeners: Vec<Listener>,
    /// Whether ACLs are enforced: `authorizer.class.name` is set, or a listener can authenticate
    /// clients.
    pub(crate) has_authorizer: bool,
    /// The credentials in `sasl.users.file`. They override stored credentials with the same user
    /// name, so that an admin request cannot revoke an operator's login.
    file_users: BTreeMap<(String, ScramHash), Credential>,
    /// The secret from which the salts of dummy credentials are derived.
    dummy_salt_key: Uuid,
}

impl BrokerSecurity {
    pub(crate) fn new(settings: &Settings) -> Result<Self, BrokerError> {
        let listeners: Vec<_> = settings
            .get_endpoints()
            .into_iter()
            .map(|endpoint| Listener::new(endpoint, &settings.security))
            .collect::<Result<_, _>>()?;
        let can_authenticate = |listener: &Listener| {
            listener.requires_authentication() || listener.client_auth == ClientAuth::Requested
        };
        let file_users = settings
            .users_file
            .as_deref()
            .map(users_file::read_credentials)
            .transpose()
            .map_err(BrokerError::Security)?;
        Ok(Self {
            has_authorizer: settings.has_authorizer || listeners.iter().any(can_authenticate),
            listeners,
            file_users: file_users.unwrap_or_default(),
            dummy_salt_key: Uuid::new_v4(),
        })
    }

    /// Returns whether a SASL listener has no user in either `sasl.users.file` or its `sasl.jaas.config`.
    pub(crate) fn is_missing_users(&self) -> bool {
        self.file_users.is_empty()
            && self.listeners.iter().any(|listener| {
                listener.endpoint.protocol.has_sasl && listener.plain_users.is_empty()
            })
    }

    pub(crate) fn is_file_user(&self, user: &str) -> bool {
        ScramHash::ALL.into_iter().any(|hash| self.file_users.contains_key(&(user.into(), hash)))
    }

    /// Returns `user`'s credential for the first of `scram_hashes` that has one. An unknown user gets a dummy credential,
    /// so that a login does not reveal which users exist.
    pub(crate) fn get_credential(
        &self,
        access_metadata: &AccessMetadata,
        user: &str,
        scram_hashes: &[ScramHash],
    ) -> Credential {
        let user_credentials =
            if self.is_file_user(user) { &self.file_users } else { &access_metadata.credentials };
        let credential =
            scram_hashes.iter().find_map(|hash| user_credentials.get(&(user.into(), *hash)));
        credential.cloned().unwrap_or_else(|| {
            Credential::new_dummy(scram_hashes[0], self.dummy_salt_key.as_bytes(), user)
        })
    }

    /// Returns the credential against which `user`'s PLAIN password is verified.
    pub(crate) fn get_plain_credential(
        &self,
        access: &AccessMetadata,
        listener: &Listener,
        user: &str,
    ) -> Credential {
        match listener.plain_users.get(user) {
            None if listener.plain_users.is_empty() => {
                self.get_credential(access, user, &ScramHash::ALL)
            }
            credential => credential.cloned().unwrap_or_else(|| {
                Credential::new_dummy(ScramHash::Sha256, self.dummy_salt_key.as_bytes(), user)
            }),
        }
    }

    pub(crate) fn build_authorizer(
        &self,
        settings: &Settings,
        acl_index: &Arc<AclIndex>,
        user: &str,
        host: IpAddr,
    ) -> Authorizer {
        let principal = format!("User:{user}");
        if !self.has_authorizer || settings.super_users.contains(&principal) {
            return Authorizer::default();
        }
        Authorizer::new(acl_index.clone(), principal, host, settings.allows_if_no_acl)
    }
}
