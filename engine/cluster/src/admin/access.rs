//! Validates changes to ACLs, SCRAM credentials and quotas, and builds their metadata records.

use std::collections::BTreeSet;

use uringlog_wire::ResponseError::PolicyViolation;

use super::decision::{CommandPlan, CommandPlanner};
use super::{ApiError, CommandOutput};
use crate::access::{AccessMetadata, AccessRecord, AccessUpdate};
use crate::image::MetadataRecord;

/// The maximum entry count of each of `acls`, `credentials` and `quotas` in `AccessMetadata`.
pub(super) const ENTRY_COUNT_MAX: usize = 100_000;

impl CommandPlanner<'_> {
    /// Builds the metadata record for `update`. An ACL that matches several of its
    /// `removal_filters` is reported only for the first matching filter.
    pub(super) fn change_access(&self, update: AccessUpdate) -> CommandPlan {
        let AccessUpdate { records: mut access_records, removal_filters } = update;
        let access_metadata = &*self.image.access;
        check_entry_limits(access_metadata, &access_records)?;
        let mut removed_acls = BTreeSet::new();
        let removed_acls_by_filter = Vec::from_iter(removal_filters.iter().map(|filter| {
            Vec::from_iter(
                access_metadata.find_acls(filter).filter(|acl| removed_acls.insert(*acl)).cloned(),
            )
        }));
        access_records.extend(removed_acls.into_iter().cloned().map(AccessRecord::RemoveAcl));
        let record = (!access_records.is_empty()).then_some(MetadataRecord::Access(access_records));
        Ok((Vec::from_iter(record), CommandOutput::RemovedAcls(removed_acls_by_filter)))
    }
}

fn check_entry_limits(
    access_metadata: &AccessMetadata,
    records: &[AccessRecord],
) -> Result<(), ApiError> {
    let mut acl_count = access_metadata.acls.len();
    let mut credential_count = access_metadata.credentials.len();
    let mut quota_count = access_metadata.quotas.len();
    for record in records {
        match record {
            AccessRecord::AddAcl(acl) => {
                acl_count += usize::from(!access_metadata.acls.contains(acl))
            }
            AccessRecord::User(name, hash, Some(_)) => {
                credential_count +=
                    usize::from(!access_metadata.credentials.contains_key(&(name.clone(), *hash)));
            }
            AccessRecord::Quota(entity, quota_type, Some(_)) => {
                quota_count += usize::from(
                    !access_metadata.quotas.contains_key(&(entity.clone(), *quota_type)),
                );
            }
            _ => {}
        }
    }
    for (label, entry_count) in
        [("ACLs", acl_count), ("SCRAM credentials", credential_count), ("quotas", quota_count)]
    {
        if entry_count > ENTRY_COUNT_MAX {
            let message = format!(
                "the change would result in {entry_count} {label}; the limit is {ENTRY_COUNT_MAX}"
            );
            return Err(ApiError::new(PolicyViolation, message));
        }
    }
    Ok(())
}
