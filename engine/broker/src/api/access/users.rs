//! Handlers for DescribeUserScramCredentials and AlterUserScramCredentials, and for SASL requests
//! on a connection that is not authenticating.

use std::collections::BTreeMap;

use uringlog_cluster::access::{AccessRecord, NAME_BYTES_MAX, Operation};
use uringlog_cluster::admin::ApiError;
use uringlog_wire::ResponseError::{
    DuplicateResource, IllegalSaslState, ResourceNotFound, UnacceptableCredential,
    UnsupportedSaslMechanism,
};
use uringlog_wire::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use uringlog_wire::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use uringlog_wire::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use uringlog_wire::messages::*;
use uringlog_wire::security::{Credential, ITERATION_RANGE, ScramHash};

use super::{build_invalid_request_error, is_valid_name, submit_access_changes};
use crate::api::authorization::Authorize;
use crate::api::errors::ErrorStatus;
use crate::api::request_context::{
    RequestContext, ResponseBuilder, build_immediate_response, to_str_bytes,
};

const SALT_BYTES_MAX: usize = 1024;

pub(in crate::api) fn handle_unexpected_sasl_handshake(
    _: &mut RequestContext<'_>,
    _: SaslHandshakeRequest,
) -> ResponseBuilder<SaslHandshakeResponse> {
    build_immediate_response(
        SaslHandshakeResponse::default().with_error_code(IllegalSaslState.code()),
    )
}

pub(in crate::api) fn handle_unexpected_sasl_authenticate(
    _: &mut RequestContext<'_>,
    _: SaslAuthenticateRequest,
) -> ResponseBuilder<SaslAuthenticateResponse> {
    let message = "this connection is already authenticated, or its listener does not use SASL";
    build_immediate_response(
        SaslAuthenticateResponse::default()
            .with_error_code(IllegalSaslState.code())
            .with_error_message(Some(message.into())),
    )
}

pub(in crate::api) fn handle_describe_user_scram_credentials(
    context: &mut RequestContext<'_>,
    request: DescribeUserScramCredentialsRequest,
) -> ResponseBuilder<DescribeUserScramCredentialsResponse> {
    let response = DescribeUserScramCredentialsResponse::default().with_error_message(None);
    let stored_credentials = &context.reactor.metadata.acl_index.access_metadata.credentials;
    if let Err(code) = context.authorizer.authorize_cluster(Operation::Describe) {
        return build_immediate_response(response.with_error_code(code.code()));
    }
    let mut occurrence_counts = BTreeMap::<&str, usize>::new();
    request
        .users
        .iter()
        .flatten()
        .for_each(|user| *occurrence_counts.entry(&user.name).or_default() += 1);
    if occurrence_counts.is_empty() {
        occurrence_counts.extend(stored_credentials.keys().map(|(name, _)| (&**name, 1)));
    }
    let results = occurrence_counts.into_iter().map(|(name, occurrence_count)| {
        let credentials = ScramHash::ALL
            .into_iter()
            .filter_map(|hash| stored_credentials.get(&(name.into(), hash)))
            .filter(|_| occurrence_count == 1);
        let credential_infos = Vec::from_iter(credentials.map(|credential| {
            CredentialInfo::default()
                .with_mechanism(credential.hash as i8)
                .with_iterations(credential.iterations as i32)
        }));
        let ErrorStatus { code, message } = ErrorStatus::new(match occurrence_count {
            1 => credential_infos.is_empty().then(|| {
                ApiError::new(ResourceNotFound, format_args!("user '{name:.100}' does not exist"))
            }),
            _ => Some(ApiError::new(
                DuplicateResource,
                format_args!("user '{name:.100}' occurs more than once in the request"),
            )),
        });
        DescribeUserScramCredentialsResult::default()
            .with_user(to_str_bytes(name))
            .with_error_code(code)
            .with_error_message(message)
            .with_credential_infos(credential_infos)
    });
    build_immediate_response(response.with_results(results.collect()))
}

/// Validates the `alterations` of the user `user_name`, and converts them to `AccessRecord`s. Each
/// alteration is a SCRAM mechanism id with the new credential, or with `None` for a deletion.
fn parse_credential_changes(
    context: &RequestContext<'_>,
    user_name: &str,
    alterations: &[(i8, Option<&ScramCredentialUpsertion>)],
) -> Result<Vec<AccessRecord>, ApiError> {
    let build_credential_error = |message: String| ApiError::new(UnacceptableCredential, message);
    if !is_valid_name(user_name) {
        return Err(build_credential_error(format!(
            "the user name has {} bytes; it must have 1 to {NAME_BYTES_MAX}",
            user_name.len()
        )));
    } else if context.reactor.shared.security.is_file_user(user_name) {
        return Err(build_invalid_request_error(format_args!(
            "user '{user_name}' is defined in sasl.users.file, and can be changed only there"
        )));
    } else if alterations.len() > ScramHash::ALL.len()
        || matches!(alterations, [(first_mechanism, _), (second_mechanism, _)] if first_mechanism == second_mechanism)
    {
        return Err(ApiError::new(
            DuplicateResource,
            format_args!("the request changes a credential of user '{user_name}' more than once"),
        ));
    }
    Iterator::collect(alterations.iter().map(|(mechanism, upsertion)| {
        let hash = ScramHash::from_mechanism_id(*mechanism)
            .ok_or_else(|| ApiError::new(UnsupportedSaslMechanism, format_args!("{mechanism} is not a SCRAM mechanism id")))?;
        match upsertion {
            None if !context
                .reactor
                .metadata
                .acl_index
                .access_metadata
                .credentials
                .contains_key(&(user_name.into(), hash)) =>
            {
                Err(ApiError::new(ResourceNotFound, format_args!("user '{user_name}' has no credential for SCRAM mechanism {mechanism}")))
            }
            Some(upsertion) if !ITERATION_RANGE.contains(&(upsertion.iterations as u32)) => {
                Err(build_credential_error(format!("iterations={} must be from {} to {}", upsertion.iterations, ITERATION_RANGE.start(), ITERATION_RANGE.end())))
            }
            Some(upsertion)
                if !(1..=SALT_BYTES_MAX).contains(&upsertion.salt.len())
                    || upsertion.salted_password.len() != hash.output_len() =>
            {
                Err(build_credential_error(format!("salt has {} bytes and salted_password {}; expected 1 to {SALT_BYTES_MAX} and {}", upsertion.salt.len(), upsertion.salted_password.len(), hash.output_len())))
            }
            _ => Ok(AccessRecord::User(
                user_name.into(),
                hash,
                upsertion.map(|upsertion| {
                    Credential::from_salted_password(
                        hash,
                        &upsertion.salted_password,
                        &upsertion.salt,
                        upsertion.iterations as u32,
                    )
                }),
            )),
        }
    }))
}

pub(in crate::api) fn handle_alter_user_scram_credentials(
    context: &mut RequestContext<'_>,
    request: AlterUserScramCredentialsRequest,
) -> ResponseBuilder<AlterUserScramCredentialsResponse> {
    let authorization_result = context.authorizer.authorize_cluster(Operation::Alter);
    let mut users = BTreeMap::<_, Vec<_>>::new();
    request.deletions.iter().for_each(|deletion| {
        users.entry(deletion.name.clone()).or_default().push((deletion.mechanism, None))
    });
    request.upsertions.iter().for_each(|upsertion| {
        users
            .entry(upsertion.name.clone())
            .or_default()
            .push((upsertion.mechanism, Some(upsertion)))
    });
    let entry_results = users
        .iter()
        .map(|(name, alterations)| {
            authorization_result
                .map_err(ApiError::from)
                .and_then(|()| parse_credential_changes(context, name, alterations))
        })
        .collect();
    let pending_changes = submit_access_changes(context, entry_results);
    let user_names = Vec::from_iter(users.into_keys());
    Box::new(|responses, _| {
        let results = user_names.into_iter().zip(pending_changes.into_statuses(responses)).map(
            |(name, ErrorStatus { code, message })| {
                AlterUserScramCredentialsResult::default()
                    .with_user(name)
                    .with_error_code(code)
                    .with_error_message(message)
            },
        );
        AlterUserScramCredentialsResponse::default().with_results(results.collect())
    })
}
