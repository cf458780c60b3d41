//! Handlers for DescribeAcls, CreateAcls and DeleteAcls.

use uringlog_cluster::access::{
    AccessRecord, Acl, AclFilter, Operation, PatternType, Permission, ResourceType,
};
use uringlog_cluster::admin::ApiError;
use uringlog_wire::ResponseError;
use uringlog_wire::messages::create_acls_request::AclCreation;
use uringlog_wire::messages::create_acls_response::AclCreationResult;
use uringlog_wire::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use uringlog_wire::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use uringlog_wire::messages::*;

use super::{build_invalid_request_error, submit_access_changes};
use crate::api::authorization::Authorize;
use crate::api::errors::ErrorStatus;
use crate::api::internal::commands;
use crate::api::request_context::{
    RequestContext, ResponseBuilder, build_immediate_response, to_str_bytes,
};

/// The maximum of `filter_count * acl_count` in a DeleteAcls request, which compares every filter
/// with every ACL.
const ACL_COMPARISONS_MAX: usize = 100_000_000;

/// Builds and validates an `AclFilter` from `$fields`. This is a macro because DescribeAcls and
/// DeleteAcls have distinct types with identical fields.
macro_rules! parse_acl_filter {
    ($fields:expr) => {{
        let filter = AclFilter {
            resource_type: $fields.resource_type_filter,
            name: $fields.resource_name_filter.as_deref().map(String::from),
            pattern_type: $fields.pattern_type_filter,
            principal: $fields.principal_filter.as_deref().map(String::from),
            host: $fields.host_filter.as_deref().map(String::from),
            operation: $fields.operation,
            permission: $fields.permission_type,
        };
        filter.validate().map(|()| filter).map_err(build_invalid_request_error)
    }};
}

fn authorize_acl_request(
    context: &RequestContext<'_>,
    operation: Operation,
) -> Result<(), ApiError> {
    context.authorizer.authorize_cluster(operation)?;
    let message = "ACLs are disabled: no listener authenticates clients, and authorizer.class.name is not set";
    context
        .reactor
        .shared
        .security
        .has_authorizer
        .then_some(())
        .ok_or(ApiError::new(ResponseError::SecurityDisabled, message))
}

pub(in crate::api) fn handle_describe_acls(
    context: &mut RequestContext<'_>,
    request: DescribeAclsRequest,
) -> ResponseBuilder<DescribeAclsResponse> {
    let filter = authorize_acl_request(context, Operation::Describe)
        .and_then(|()| parse_acl_filter!(request));
    let matching_acls =
        Vec::from_iter(filter.iter().flat_map(|filter| {
            context.reactor.metadata.acl_index.access_metadata.find_acls(filter)
        }));
    let resources = matching_acls
        .chunk_by(|left_acl, right_acl| {
            (left_acl.resource_type, &left_acl.name, left_acl.pattern_type)
                == (right_acl.resource_type, &right_acl.name, right_acl.pattern_type)
        })
        .map(|acls| {
            let acl_descriptions = acls.iter().map(|acl| {
                AclDescription::default()
                    .with_principal(to_str_bytes(&acl.principal))
                    .with_host(to_str_bytes(&acl.host))
                    .with_operation(acl.operation as i8)
                    .with_permission_type(acl.permission as i8)
            });
            DescribeAclsResource::default()
                .with_resource_type(acls[0].resource_type as i8)
                .with_resource_name(to_str_bytes(&acls[0].name))
                .with_pattern_type(acls[0].pattern_type as i8)
                .with_acls(acl_descriptions.collect())
        });
    let response = DescribeAclsResponse::default().with_resources(resources.collect());
    let ErrorStatus { code, message } = ErrorStatus::new(filter.err());
    build_immediate_response(response.with_error_code(code).with_error_message(message))
}

fn parse_acl(acl_creation: &AclCreation) -> Result<Acl, String> {
    let acl = Acl {
        resource_type: ResourceType::from_code(acl_creation.resource_type)?,
        name: acl_creation.resource_name.to_string(),
        pattern_type: PatternType::from_code(acl_creation.resource_pattern_type)?,
        principal: acl_creation.principal.to_string(),
        host: acl_creation.host.to_string(),
        operation: Operation::from_code(acl_creation.operation)?,
        permission: Permission::from_code(acl_creation.permission_type)?,
    };
    acl.validate().map(|()| acl)
}

pub(in crate::api) fn handle_create_acls(
    context: &mut RequestContext<'_>,
    request: CreateAclsRequest,
) -> ResponseBuilder<CreateAclsResponse> {
    let authorization_result = authorize_acl_request(context, Operation::Alter);
    let entries = request.creations.iter().map(|creation| {
        authorization_result.clone().and_then(|()| {
            Ok(vec![AccessRecord::AddAcl(
                parse_acl(creation).map_err(build_invalid_request_error)?,
            )])
        })
    });
    let pending_changes = submit_access_changes(context, entries.collect());
    Box::new(|responses, _| {
        let results = pending_changes.into_statuses(responses).into_iter().map(
            |ErrorStatus { code, message }| {
                AclCreationResult::default().with_error_code(code).with_error_message(message)
            },
        );
        CreateAclsResponse::default().with_results(results.collect())
    })
}

fn build_matching_acl(acl: Acl) -> DeleteAclsMatchingAcl {
    DeleteAclsMatchingAcl::default()
        .with_error_message(None)
        .with_resource_type(acl.resource_type as i8)
        .with_resource_name(to_str_bytes(acl.name))
        .with_pattern_type(acl.pattern_type as i8)
        .with_principal(to_str_bytes(acl.principal))
        .with_host(to_str_bytes(acl.host))
        .with_operation(acl.operation as i8)
        .with_permission_type(acl.permission as i8)
}

pub(in crate::api) fn handle_delete_acls(
    context: &mut RequestContext<'_>,
    request: DeleteAclsRequest,
) -> ResponseBuilder<DeleteAclsResponse> {
    let filter_count = request.filters.len();
    let acl_count = context.reactor.metadata.acl_index.access_metadata.acls.len();
    let validation_result = authorize_acl_request(context, Operation::Alter).and_then(|()| {
        if filter_count * acl_count > ACL_COMPARISONS_MAX {
            return Err(build_invalid_request_error(format_args!(
                "{filter_count} filters on {acl_count} ACLs exceed the limit of {ACL_COMPARISONS_MAX} \
                 comparisons; send fewer filters in each request"
            )));
        }
        Ok(())
    });
    let filters = Vec::from_iter(request.filters.iter().map(|requested_filter| {
        validation_result.clone().and_then(|()| parse_acl_filter!(requested_filter))
    }));
    let valid_filters = filters.iter().flatten().cloned().collect();
    let response_handle =
        context.submit_command(validation_result.map(|()| commands::delete_acls(valid_filters)));
    Box::new(|responses, _| {
        // `commands::delete_acls` yields one list of ACLs for each of `valid_filters`.
        let mut removed_acls = responses.take(response_handle).map(Vec::into_iter);
        let results = filters.into_iter().map(|filter| {
            let filter_result = filter.and_then(|_| {
                Ok(removed_acls.as_mut().map_err(|error| error.clone())?.next().unwrap_or_default())
            });
            let ErrorStatus { code, message } =
                ErrorStatus::new(filter_result.as_ref().err().cloned());
            DeleteAclsFilterResult::default()
                .with_error_code(code)
                .with_error_message(message)
                .with_matching_acls(
                    filter_result.into_iter().flatten().map(build_matching_acl).collect(),
                )
        });
        DeleteAclsResponse::default().with_filter_results(results.collect())
    })
}
