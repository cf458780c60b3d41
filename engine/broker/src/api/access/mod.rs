//! The APIs that list and change users, ACLs and quotas.

pub(super) mod acls;
pub(super) mod quotas;
pub(super) mod users;

use uringlog_cluster::access::{AccessRecord, NAME_BYTES_MAX};
use uringlog_cluster::admin::ApiError;
use uringlog_wire::ResponseError;

use super::errors::ErrorStatus;
use super::internal::{InternalResponses, ResponseHandle, commands};
use super::request_context::RequestContext;

fn build_invalid_request_error(message: impl ToString) -> ApiError {
    ApiError::new(ResponseError::InvalidRequest, message)
}

fn is_valid_name(name: &str) -> bool {
    (1..=NAME_BYTES_MAX).contains(&name.len())
}

/// The state of a request that changes users, ACLs or quotas, while its controller command is
/// pending.
struct PendingAccessChanges {
    /// The validation error of each entry, in request order.
    entry_errors: Vec<Option<ApiError>>,
    /// The handle of the `ChangeAccess` command. `None` if the request produced no `AccessRecord`.
    response_handle: Option<ResponseHandle<()>>,
}

impl PendingAccessChanges {
    /// Returns the status of each request entry: its error in `entry_errors`, or else the result of
    /// the controller command.
    fn into_statuses(self, responses: &mut InternalResponses) -> Vec<ErrorStatus> {
        let command_error =
            self.response_handle.and_then(|response_handle| responses.take(response_handle).err());
        let merged_errors =
            self.entry_errors.into_iter().map(|error| error.or_else(|| command_error.clone()));
        merged_errors.map(ErrorStatus::new).collect()
    }
}

/// Submits the `AccessRecord`s of the `Ok` entries in `entry_results` as one atomic command.
fn submit_access_changes(
    context: &mut RequestContext<'_>,
    entry_results: Vec<Result<Vec<AccessRecord>, ApiError>>,
) -> PendingAccessChanges {
    let mut records = Vec::new();
    let entry_errors =
        Vec::from_iter(entry_results.into_iter().map(|entry_result| {
            entry_result.map(|entry_records| records.extend(entry_records)).err()
        }));
    let response_handle =
        (!records.is_empty()).then(|| context.submit_command(Ok(commands::change_access(records))));
    PendingAccessChanges { entry_errors, response_handle }
}
