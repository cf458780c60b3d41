//! Handlers for DescribeClientQuotas and AlterClientQuotas.

use uringlog_cluster::access::{
    AccessRecord, EntityName, NAME_BYTES_MAX, Operation, QuotaEntity, QuotaType,
};
use uringlog_cluster::admin::ApiError;
use uringlog_wire::messages::alter_client_quotas_request::EntryData;
use uringlog_wire::messages::{
    alter_client_quotas_response as alter_response,
    describe_client_quotas_response as describe_response, *,
};
use uringlog_wire::protocol::StrBytes;

use super::{build_invalid_request_error, is_valid_name, submit_access_changes};
use crate::api::authorization::Authorize;
use crate::api::errors::ErrorStatus;
use crate::api::request_context::{
    RequestContext, ResponseBuilder, build_immediate_response, to_str_bytes,
};

// Kafka's `match_type` codes.
const MATCH_TYPE_EXACT: i8 = 0;
const MATCH_TYPE_DEFAULT: i8 = 1;
const MATCH_TYPE_SPECIFIED: i8 = 2;

/// Returns the values of `components`, each at the index of its entity type in
/// `QuotaEntity::TYPE_NAMES`.
fn index_by_entity_type<'a, T>(
    components: impl Iterator<Item = (&'a StrBytes, T)>,
) -> Result<[Option<T>; 2], ApiError> {
    let mut values_by_type = [None, None];
    for (entity_type, value) in components {
        let index = QuotaEntity::TYPE_NAMES
            .iter()
            .position(|supported_type| *supported_type == &**entity_type)
            .ok_or_else(|| {
                build_invalid_request_error(format_args!(
                    "entity type '{entity_type:.100}' is not supported; use user or client-id"
                ))
            })?;
        if values_by_type[index].replace(value).is_some() {
            return Err(build_invalid_request_error(format_args!(
                "entity type '{entity_type}' occurs more than once"
            )));
        }
    }
    Ok(values_by_type)
}

/// Returns a predicate that tests whether an entity matches the components of `request`.
fn build_entity_filter(
    request: &DescribeClientQuotasRequest,
) -> Result<impl Fn(&QuotaEntity) -> bool, ApiError> {
    // kafka-configs.sh also queries IP quotas, which are unsupported. A filter on the entity type
    // "ip" matches no entity.
    let is_ip_filter =
        matches!(&request.components[..], [component] if &*component.entity_type == "ip");
    let component_filters = index_by_entity_type(
        request.components.iter().filter(|_| !is_ip_filter).map(|component| {
            (&component.entity_type, (component.match_type, component._match.as_deref()))
        }),
    )?;
    if !component_filters.iter().flatten().all(|component| {
        matches!(
            component,
            (MATCH_TYPE_EXACT, Some(_)) | (MATCH_TYPE_DEFAULT | MATCH_TYPE_SPECIFIED, None)
        )
    }) {
        return Err(build_invalid_request_error(
            "a filter needs a name for match_type 0, and no name for match_type 1 or 2",
        ));
    }
    Ok(move |entity: &QuotaEntity| {
        !is_ip_filter
            && component_filters.iter().zip([&entity.user, &entity.client_id]).all(
                |filter_and_name| match filter_and_name {
                    (None, name) => !request.strict || *name == EntityName::Absent,
                    (Some((_, Some(expected_name))), EntityName::Exact(name)) => {
                        expected_name == name
                    }
                    (Some((MATCH_TYPE_DEFAULT, _)), EntityName::Default)
                    | (
                        Some((MATCH_TYPE_SPECIFIED, _)),
                        EntityName::Default | EntityName::Exact(_),
                    ) => true,
                    _ => false,
                },
            )
    })
}

pub(in crate::api) fn handle_describe_client_quotas(
    context: &mut RequestContext<'_>,
    request: DescribeClientQuotasRequest,
) -> ResponseBuilder<DescribeClientQuotasResponse> {
    let filter = context
        .authorizer
        .authorize_cluster(Operation::DescribeConfigs)
        .map_err(ApiError::from)
        .and_then(|()| build_entity_filter(&request));
    let quota_entries = filter.as_ref().ok().map(|matches_filter| {
        let matching_quotas = Vec::from_iter(
            context
                .reactor
                .metadata
                .acl_index
                .access_metadata
                .quotas
                .iter()
                .filter(|((entity, _), _)| matches_filter(entity)),
        );
        Vec::from_iter(
            matching_quotas
                .chunk_by(|((left_entity, _), _), ((right_entity, _), _)| {
                    left_entity == right_entity
                })
                .map(|quotas| {
                    let ((QuotaEntity { user, client_id }, _), _) = quotas[0];
                    let components = QuotaEntity::TYPE_NAMES
                        .into_iter()
                        .zip([user, client_id])
                        .filter(|(_, name)| **name != EntityName::Absent)
                        .map(|(entity_type, name)| {
                            describe_response::EntityData::default()
                                .with_entity_type(entity_type.into())
                                .with_entity_name(if let EntityName::Exact(name) = name {
                                    Some(to_str_bytes(name))
                                } else {
                                    None
                                })
                        });
                    let quota_values = quotas.iter().map(|((_, quota_type), rate)| {
                        describe_response::ValueData::default()
                            .with_key(quota_type.config_key().into())
                            .with_value(**rate)
                    });
                    describe_response::EntryData::default()
                        .with_entity(components.collect())
                        .with_values(quota_values.collect())
                }),
        )
    });
    let ErrorStatus { code, message } = ErrorStatus::new(filter.err());
    build_immediate_response(
        DescribeClientQuotasResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_entries(quota_entries),
    )
}

fn parse_quota_changes(quota_entry: &EntryData) -> Result<Vec<AccessRecord>, ApiError> {
    let entity_names = index_by_entity_type(
        quota_entry
            .entity
            .iter()
            .map(|component| (&component.entity_type, component.entity_name.as_deref())),
    )?;
    if quota_entry.entity.is_empty()
        || !entity_names.iter().flatten().flatten().all(|name| is_valid_name(name))
    {
        return Err(build_invalid_request_error(format_args!(
            "a quota needs an entity, with names of 1 to {NAME_BYTES_MAX} bytes"
        )));
    }
    let [user, client_id_name] = entity_names.map(|name| {
        name.map_or(EntityName::Absent, |name| {
            name.map_or(EntityName::Default, |name| EntityName::Exact(name.into()))
        })
    });
    Iterator::collect(quota_entry.ops.iter().map(|operation| {
        let quota_type = QuotaType::ALL
            .into_iter()
            .find(|candidate_type| candidate_type.config_key() == &*operation.key)
            .ok_or_else(|| build_invalid_request_error(format_args!(
                "quota '{:.100}' is not supported; use producer_byte_rate or consumer_byte_rate", operation.key
            )))?;
        if !operation.remove && !(1.0..=i64::MAX as f64).contains(&operation.value) {
            return Err(build_invalid_request_error(format_args!("{}={} is invalid; it must be from 1 to {} bytes per second", operation.key, operation.value, i64::MAX)));
        }
        Ok(AccessRecord::Quota(
            QuotaEntity { user: user.clone(), client_id: client_id_name.clone() },
            quota_type,
            (!operation.remove).then_some(operation.value),
        ))
    }))
}

pub(in crate::api) fn handle_alter_client_quotas(
    context: &mut RequestContext<'_>,
    request: AlterClientQuotasRequest,
) -> ResponseBuilder<AlterClientQuotasResponse> {
    let authorization_result = context.authorizer.authorize_cluster(Operation::AlterConfigs);
    let entries = request.entries.iter().map(|entry| {
        authorization_result?;
        parse_quota_changes(entry)
            .map(|changes| if request.validate_only { Vec::new() } else { changes })
    });
    let pending_changes = submit_access_changes(context, entries.collect());
    Box::new(|responses, _| {
        let entries =
            request.entries.into_iter().zip(pending_changes.into_statuses(responses)).map(
                |(entry, ErrorStatus { code, message })| {
                    let components = entry.entity.into_iter().map(|component| {
                        alter_response::EntityData::default()
                            .with_entity_type(component.entity_type)
                            .with_entity_name(component.entity_name)
                    });
                    alter_response::EntryData::default()
                        .with_error_code(code)
                        .with_error_message(message)
                        .with_entity(components.collect())
                },
            );
        AlterClientQuotasResponse::default().with_entries(entries.collect())
    })
}
