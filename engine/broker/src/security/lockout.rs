//! Detects a lockout: a configuration in which no principal is authorized for any operation, including changing the
//! ACLs.

use std::collections::BTreeSet;

use uringlog_cluster::access::{AccessMetadata, Permission};
use uringlog_wire::security::{ClientAuth, ScramHash};

use super::{ANONYMOUS, BrokerSecurity};
use crate::settings::Settings;

/// Returns an error if `settings` and the ACLs and users in `stored_access` authorize no client for
/// any operation.
pub(crate) fn check_lockout(
    settings: &Settings,
    security: &BrokerSecurity,
    stored_access: &AccessMetadata,
) -> Result<(), String> {
    // In cluster mode, AlterUserScramCredentials on another node can create any user after startup.
    let mut accepts_any_user = settings.is_clustered();
    let mut has_sasl = false;
    let mut listener_users = BTreeSet::new();
    for endpoint in security.listeners.iter().map(|listener| &listener.endpoint) {
        if endpoint.protocol.has_sasl {
            has_sasl = true;
            listener_users.extend(
                settings.security.get_plain_users(&endpoint.name).into_iter().map(|(user, _)| user),
            );
        } else if endpoint.protocol.has_tls
            && settings.security.get_client_auth(&endpoint.name, false) != ClientAuth::None
        {
            accepts_any_user = true;
        } else {
            listener_users.insert(ANONYMOUS.into());
        }
    }
    let has_credential = |user: &str| {
        security.is_file_user(user)
            || ScramHash::ALL.into_iter().any(|scram_hash| {
                stored_access.credentials.contains_key(&(user.into(), scram_hash))
            })
    };
    let can_connect = |principal: &String| {
        principal.strip_prefix("User:").is_some_and(|user| {
            accepts_any_user || listener_users.contains(user) || (has_sasl && has_credential(user))
        })
    };
    let has_allow_acl = stored_access.acls.iter().any(|acl| {
        acl.permission == Permission::Allow
            && (acl.principal == "User:*" || can_connect(&acl.principal))
    });
    let mut lockout_reasons = Vec::new();
    if security.has_authorizer
        && !settings.allows_if_no_acl
        && !has_allow_acl
        && !settings.super_users.iter().any(can_connect)
    {
        lockout_reasons.push(
            "no principal that can connect is a super user or has an ACL that allows anything; \
             name an administrator in super.users, or set allow.everyone.if.no.acl.found=true",
        );
    }
    if !accepts_any_user
        && listener_users.is_empty()
        && security.is_missing_users()
        && stored_access.credentials.is_empty()
    {
        lockout_reasons.push(
            "a SASL listener has no users; create one with uringlog users add --file, and set \
             sasl.users.file",
        );
    }
    if lockout_reasons.is_empty() {
        return Ok(());
    }
    Err(format!("every client would be denied everything: {}", lockout_reasons.join(". Also, ")))
}
