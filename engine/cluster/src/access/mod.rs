//! Access control metadata: SCRAM credentials, ACLs and client quotas.
//!
//! The order and types of the serialized fields are part of the on-disk format.

mod acl;
mod authorizer;
mod quota;

use std::collections::{BTreeMap, BTreeSet};

pub use acl::{
    Acl, AclFilter, CLUSTER_NAME, FILTER_ANY, Operation, PatternType, Permission, ResourceType,
};
pub use authorizer::{AclIndex, Authorizer};
pub use quota::{EntityName, QuotaEntity, QuotaType};
use serde::{Deserialize, Serialize};
use uringlog_wire::security::{Credential, ScramHash};

/// The maximum length in bytes of a user name, client id or resource name.
pub const NAME_BYTES_MAX: usize = 1024;

/// All ACLs, credentials and quotas.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct AccessMetadata {
    pub acls: BTreeSet<Acl>,
    pub credentials: BTreeMap<(String, ScramHash), Credential>,
    /// The quota rates in bytes per second, by entity and quota type.
    pub quotas: BTreeMap<(QuotaEntity, QuotaType), f64>,
}

/// One change to an [`AccessMetadata`]. `None` removes the credential or quota.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum AccessRecord {
    AddAcl(Acl),
    RemoveAcl(Acl),
    User(String, ScramHash, Option<Credential>),
    Quota(QuotaEntity, QuotaType, Option<f64>),
}

/// A requested change: applies `records`, and removes the ACLs that match any of `removal_filters`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct AccessUpdate {
    pub records: Vec<AccessRecord>,
    pub removal_filters: Vec<AclFilter>,
}

impl AccessMetadata {
    /// Adds or removes the ACL, credential or quota in `record`.
    pub fn apply_record(&mut self, record: AccessRecord) {
        match record {
            AccessRecord::AddAcl(acl) => _ = self.acls.insert(acl),
            AccessRecord::RemoveAcl(acl) => _ = self.acls.remove(&acl),
            AccessRecord::User(name, hash, Some(credential)) => {
                _ = self.credentials.insert((name, hash), credential)
            }
            AccessRecord::User(name, hash, None) => _ = self.credentials.remove(&(name, hash)),
            AccessRecord::Quota(entity, quota_type, Some(rate)) => {
                _ = self.quotas.insert((entity, quota_type), rate)
            }
            AccessRecord::Quota(entity, quota_type, None) => {
                _ = self.quotas.remove(&(entity, quota_type))
            }
        }
    }

    /// Returns the records that rebuild this metadata from the empty state.
    pub fn to_records(&self) -> Vec<AccessRecord> {
        let credential_records = self
            .credentials
            .clone()
            .into_iter()
            .map(|((name, hash), credential)| AccessRecord::User(name, hash, Some(credential)));
        let quota_records = self.quotas.clone().into_iter().map(|((entity, quota_type), rate)| {
            AccessRecord::Quota(entity, quota_type, Some(rate))
        });
        self.acls
            .iter()
            .cloned()
            .map(AccessRecord::AddAcl)
            .chain(credential_records)
            .chain(quota_records)
            .collect()
    }

    /// Iterates over the ACLs that match `filter`, ordered by resource.
    pub fn find_acls<'a>(&'a self, filter: &AclFilter) -> impl Iterator<Item = &'a Acl> {
        self.acls.iter().filter(|acl| filter.matches(acl))
    }
}
