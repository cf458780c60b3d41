//! The identity of a connection's client, and its authorizer and rate limiters under the latest ACLs and quotas.

use std::net::IpAddr;
use std::sync::Arc;

use uringlog_cluster::access::{AclIndex, Authorizer, NAME_BYTES_MAX, QuotaType};
use uringlog_wire::Header;
use uringlog_wire::security::ScramHash;

use super::ReactorContext;
use crate::quotas::RateLimiter;
use crate::security::{ANONYMOUS, ConnectionPermit};

#[derive(Debug)]
pub(crate) struct ClientSession {
    /// The index in `BrokerSecurity::listeners` of the listener that accepted the connection.
    pub(crate) listener_index: usize,
    pub(crate) client_ip: IpAddr,
    pub(crate) authorizer: Authorizer,
    user_name: String,
    /// Whether `user` logged in with a stored credential, which can be deleted while the broker runs.
    is_stored_user: bool,
    /// Whether all stored credentials of `user` have been deleted. The flag stays true if a user
    /// with the same name is created again.
    pub(crate) is_user_deleted: bool,
    /// The ACL and quota snapshot from which `authorizer` and `rate_limiters` were built.
    acl_index: Arc<AclIndex>,
    /// The limiters for `client_id`, indexed by `QuotaType`.
    rate_limiters: [Option<Arc<RateLimiter>>; 2],
    /// The client id of the last request.
    client_id: Option<Box<[u8]>>,
    /// The permit that counts this connection against `max.connections.per.ip` until the session is
    /// dropped.
    _permit: Option<ConnectionPermit>,
}

impl ClientSession {
    pub(crate) fn new(
        context: &ReactorContext,
        listener_index: usize,
        client_ip: IpAddr,
        permit: Option<ConnectionPermit>,
    ) -> Self {
        let user = ANONYMOUS.to_string();
        let acl_index = context.metadata.acl_index.clone();
        let authorizer = context.shared.security.build_authorizer(
            &context.shared.settings,
            &acl_index,
            &user,
            client_ip,
        );
        Self {
            listener_index,
            client_ip,
            authorizer,
            user_name: user,
            is_stored_user: false,
            is_user_deleted: false,
            acl_index,
            rate_limiters: Default::default(),
            client_id: None,
            _permit: permit,
        }
    }

    pub(crate) fn set_authenticated_user(
        &mut self,
        context: &ReactorContext,
        user: String,
        is_stored_user: bool,
    ) {
        self.user_name = user;
        self.is_stored_user = is_stored_user;
        self.rebuild_authorization(context);
    }

    #[inline]
    pub(crate) fn refresh_authorization(&mut self, context: &ReactorContext) {
        if !Arc::ptr_eq(&self.acl_index, &context.metadata.acl_index) {
            self.rebuild_authorization(context);
        }
    }

    #[cold]
    fn rebuild_authorization(&mut self, context: &ReactorContext) {
        self.acl_index = context.metadata.acl_index.clone();
        let has_credential = |hash| {
            self.acl_index.access_metadata.credentials.contains_key(&(self.user_name.clone(), hash))
        };
        self.is_user_deleted |=
            self.is_stored_user && !ScramHash::ALL.into_iter().any(has_credential);
        self.authorizer = context.shared.security.build_authorizer(
            &context.shared.settings,
            &self.acl_index,
            &self.user_name,
            self.client_ip,
        );
        self.rate_limiters = Default::default();
        self.client_id = None;
    }

    /// Selects the rate limiters for the client id in `frame`, which can differ between requests.
    #[inline]
    pub(crate) fn update_client_quotas(&mut self, context: &ReactorContext, frame: &[u8]) {
        self.refresh_authorization(context);
        if self.acl_index.access_metadata.quotas.is_empty() {
            return;
        }
        let client_id = Header::parse_client_id(frame);
        let client_id = &client_id[..client_id.len().min(NAME_BYTES_MAX + 1)];
        if self.client_id.as_deref() != Some(client_id) {
            self.client_id = Some(client_id.into());
            self.rate_limiters = QuotaType::ALL.map(|quota_type| {
                let (bytes_per_second, entity) = self.acl_index.access_metadata.find_quota(
                    &self.user_name,
                    &String::from_utf8_lossy(client_id),
                    quota_type,
                )?;
                Some(context.shared.rate_limiters.get_or_create_limiter(
                    &context.shared.settings,
                    bytes_per_second,
                    entity,
                    quota_type,
                ))
            });
        }
    }

    #[inline]
    pub(crate) fn get_rate_limiter(&self, quota_type: QuotaType) -> Option<&Arc<RateLimiter>> {
        self.rate_limiters[quota_type as usize].as_ref()
    }
}
