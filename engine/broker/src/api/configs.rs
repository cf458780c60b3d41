//! Handlers for DescribeConfigs, AlterConfigs and IncrementalAlterConfigs, on topics and brokers.

use std::collections::BTreeMap;

use foldhash::HashSet;
use uringlog_cluster::access;
use uringlog_cluster::admin::{ApiError, ConfigEdit, ConfigOperation, is_list_setting};
use uringlog_cluster::image::NodeId;
use uringlog_storage::config;
use uringlog_storage::raw::{TopicRecord, check_topic_name};
use uringlog_wire::ResponseError::{InvalidRequest, InvalidTopicException};
use uringlog_wire::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use uringlog_wire::messages::*;
use uringlog_wire::protocol::StrBytes;

use super::authorization::Authorize;
use super::errors::ErrorStatus;
use super::internal::ResponseHandle;
use super::internal::commands::{self, TypedCommand};
use super::request_context::{
    RequestContext, ResponseBuilder, build_immediate_response, to_str_bytes,
};
use super::topics::deduplicate_resources;
use crate::context::ReactorContext;
use crate::metadata::TopicInfo;
use crate::settings;

const RESOURCE_TYPE_TOPIC: i8 = 2;
const RESOURCE_TYPE_BROKER: i8 = 4;

// Kafka's `config_source` codes, from the highest precedence to the lowest.
const DYNAMIC_TOPIC_CONFIG: i8 = 1;
const DYNAMIC_BROKER_CONFIG: i8 = 2;
const DYNAMIC_DEFAULT_BROKER_CONFIG: i8 = 3;
const STATIC_BROKER_CONFIG: i8 = 4;
const DEFAULT_CONFIG: i8 = 5;

// Kafka's `config_type` codes.
const CONFIG_TYPE_BOOLEAN: i8 = 1;
const CONFIG_TYPE_STRING: i8 = 2;
const CONFIG_TYPE_LONG: i8 = 5;
const CONFIG_TYPE_DOUBLE: i8 = 6;
const CONFIG_TYPE_LIST: i8 = 7;

// Kafka's `config_operation` codes.
const OPERATION_SET: i8 = 0;
const OPERATION_DELETE: i8 = 1;
const OPERATION_APPEND: i8 = 2;
const OPERATION_SUBTRACT: i8 = 3;

/// A Kafka config synonym: the value of a setting at one `config_source`.
pub(super) struct ConfigValue {
    pub(super) source: i8,
    /// The name of the setting at `source`. A setting has different names at the topic and broker
    /// levels.
    name: &'static str,
    pub(super) value: String,
}

pub(super) struct ConfigDescription {
    pub(super) name: &'static str,
    is_dynamic: bool,
    /// The setting's value at each source, in order of precedence. The last entry is the default.
    values: Vec<ConfigValue>,
}

impl ConfigDescription {
    pub(super) fn get_effective_value(&self) -> &ConfigValue {
        &self.values[0]
    }

    /// Infers the Kafka config type code from `name` and the default value, which is the last of
    /// `values`.
    fn infer_config_type(&self) -> i8 {
        match &*self.values[self.values.len() - 1].value {
            _ if is_list_setting(self.name) => CONFIG_TYPE_LIST,
            "true" | "false" => CONFIG_TYPE_BOOLEAN,
            default_value if default_value.parse::<i64>().is_ok() => CONFIG_TYPE_LONG,
            default_value if default_value.parse::<f64>().is_ok() => CONFIG_TYPE_DOUBLE,
            _ => CONFIG_TYPE_STRING,
        }
    }

    fn build_response_entry(&self, include_synonyms: bool) -> DescribeConfigsResourceResult {
        let synonyms = self.values.iter().filter(|_| include_synonyms).map(|synonym| {
            DescribeConfigsSynonym::default()
                .with_name(synonym.name.into())
                .with_value(Some(to_str_bytes(&synonym.value)))
                .with_source(synonym.source)
        });
        let ConfigValue { source, value, .. } = self.get_effective_value();
        DescribeConfigsResourceResult::default()
            .with_name(self.name.into())
            .with_value(Some(to_str_bytes(value)))
            .with_read_only(!self.is_dynamic)
            .with_config_source(*source)
            .with_config_type(self.infer_config_type())
            .with_documentation(None)
            .with_synonyms(synonyms.collect())
    }
}

enum ConfigResource<'a> {
    Topic(&'a std::sync::Arc<TopicInfo>),
    Node,
    Cluster,
}

fn authorize_resource(
    context: &RequestContext<'_>,
    operation: access::Operation,
    resource_type: i8,
    name: &str,
) -> Result<(), ApiError> {
    Ok(if resource_type == RESOURCE_TYPE_TOPIC {
        context.authorizer.authorize(operation, access::ResourceType::Topic, name)
    } else {
        context.authorizer.authorize_cluster(operation)
    }?)
}

fn resolve_resource<'a>(
    reactor: &'a ReactorContext,
    resource_type: i8,
    name: &str,
) -> Result<ConfigResource<'a>, ApiError> {
    let node_id = reactor.shared.settings.node_id;
    match resource_type {
        RESOURCE_TYPE_TOPIC => {
            check_topic_name(name)
                .map_err(|reason| ApiError::new(InvalidTopicException, reason))?;
            let build_unknown_topic_error = |error_code| {
                ApiError::new(error_code, format_args!("The topic '{name}' does not exist."))
            };
            reactor
                .metadata
                .find_topic_by_name(name)
                .map(ConfigResource::Topic)
                .map_err(build_unknown_topic_error)
        }
        RESOURCE_TYPE_BROKER if name.is_empty() => Ok(ConfigResource::Cluster),
        RESOURCE_TYPE_BROKER if name.parse() == Ok(node_id) => Ok(ConfigResource::Node),
        RESOURCE_TYPE_BROKER => Err(ApiError::new(
            InvalidRequest,
            format_args!(
                "broker resource name '{name:.100}' must be empty or this node's id, {node_id}"
            ),
        )),
        _ => Err(ApiError::new(
            InvalidRequest,
            format_args!(
                "resource type {resource_type} is not supported; use topic (2) or broker (4)"
            ),
        )),
    }
}

/// Returns the broker-level values of a topic `setting`, in order of precedence.
fn get_broker_config_values(
    reactor: &ReactorContext,
    setting: &config::TopicSetting,
) -> Vec<ConfigValue> {
    let dynamic_config = &reactor.metadata.dynamic_config;
    let name = setting.broker_name.unwrap_or(setting.name);
    let configured_values = [
        (DYNAMIC_BROKER_CONFIG, dynamic_config.node_settings.get(name)),
        (DYNAMIC_DEFAULT_BROKER_CONFIG, dynamic_config.cluster_settings.get(name)),
        (
            STATIC_BROKER_CONFIG,
            reactor.metadata.static_defaults.get(setting.name).filter(|value| {
                *value != setting.default
                    || reactor.shared.settings.topic_defaults.contains_key(setting.name)
            }),
        ),
    ];
    let configured_values = configured_values
        .into_iter()
        .filter_map(|(source, value)| Some(ConfigValue { source, name, value: value?.clone() }));
    configured_values
        .chain([ConfigValue { source: DEFAULT_CONFIG, name, value: setting.default.into() }])
        .collect()
}

pub(super) fn describe_topic_configs(
    reactor: &ReactorContext,
    topic: &TopicRecord,
) -> Vec<ConfigDescription> {
    let descriptions = config::SETTINGS.iter().filter_map(|setting| {
        let topic_value = topic.settings.get(setting.name).map(|value| ConfigValue {
            source: DYNAMIC_TOPIC_CONFIG,
            name: setting.name,
            value: value.clone(),
        });
        (topic_value.is_some() || !setting.name.starts_with("internal.")).then(|| {
            ConfigDescription {
                name: setting.name,
                is_dynamic: true,
                values: topic_value
                    .into_iter()
                    .chain(get_broker_config_values(reactor, setting))
                    .collect(),
            }
        })
    });
    descriptions.collect()
}

fn describe_broker_configs(reactor: &ReactorContext) -> Vec<ConfigDescription> {
    let dynamic_configs = config::SETTINGS.iter().filter_map(|setting| {
        Some(ConfigDescription {
            name: setting.broker_name?,
            is_dynamic: true,
            values: get_broker_config_values(reactor, setting),
        })
    });
    let static_configs = settings::list_setting_values(&reactor.shared.settings)
        .zip(settings::list_setting_values(&Default::default()))
        .map(|((name, value), (_, default_value))| {
            let static_value = (value != default_value).then_some(ConfigValue {
                source: STATIC_BROKER_CONFIG,
                name,
                value,
            });
            ConfigDescription {
                name,
                is_dynamic: false,
                values: static_value
                    .into_iter()
                    .chain([ConfigValue { source: DEFAULT_CONFIG, name, value: default_value }])
                    .collect(),
            }
        });
    dynamic_configs.chain(static_configs).collect()
}

/// Describes the settings that have a cluster-wide dynamic default.
fn describe_cluster_configs(reactor: &ReactorContext) -> Vec<ConfigDescription> {
    let mut descriptions = describe_broker_configs(reactor);
    descriptions.retain_mut(|description| {
        description.values.retain(|value| value.source >= DYNAMIC_DEFAULT_BROKER_CONFIG);
        description.get_effective_value().source == DYNAMIC_DEFAULT_BROKER_CONFIG
    });
    descriptions
}

pub(super) fn handle_describe_configs(
    context: &mut RequestContext<'_>,
    mut request: DescribeConfigsRequest,
) -> ResponseBuilder<DescribeConfigsResponse> {
    // Each result can list every setting, so duplicates in `request.resources` are dropped to bound
    // the response size.
    let mut seen_resources = HashSet::default();
    request.resources.retain(|requested_resource| {
        seen_resources
            .insert((requested_resource.resource_type, requested_resource.resource_name.clone()))
    });
    let results = request.resources.into_iter().map(|requested_resource| {
        let resource_type = requested_resource.resource_type;
        let name = &requested_resource.resource_name;
        let result = DescribeConfigsResult::default()
            .with_resource_type(resource_type)
            .with_resource_name(name.clone());
        let resource =
            authorize_resource(context, access::Operation::DescribeConfigs, resource_type, name)
                .and_then(|()| resolve_resource(context.reactor, resource_type, name));
        let descriptions = match resource.map_err(ErrorStatus::from) {
            Ok(ConfigResource::Topic(topic)) => {
                describe_topic_configs(context.reactor, &topic.record)
            }
            Ok(ConfigResource::Node) => describe_broker_configs(context.reactor),
            Ok(ConfigResource::Cluster) => describe_cluster_configs(context.reactor),
            Err(ErrorStatus { code, message }) => {
                return result.with_error_code(code).with_error_message(message);
            }
        };
        let requested_keys: HashSet<_> =
            requested_resource.configuration_keys.iter().flatten().map(StrBytes::as_str).collect();
        let config_entries = descriptions
            .iter()
            .filter(|config| requested_keys.is_empty() || requested_keys.contains(config.name))
            .map(|config| config.build_response_entry(request.include_synonyms));
        result.with_configs(config_entries.collect())
    });
    build_immediate_response(DescribeConfigsResponse::default().with_results(results.collect()))
}

/// The requested change to one setting, before validation.
struct RequestedConfigChange {
    name: StrBytes,
    operation: i8,
    value: Option<StrBytes>,
}

/// The requested changes to one resource, from either AlterConfigs or IncrementalAlterConfigs.
struct ResourceAlteration {
    resource_type: i8,
    name: StrBytes,
    changes: Vec<RequestedConfigChange>,
}

struct PendingAlteration {
    resource_type: i8,
    name: StrBytes,
    handle: ResponseHandle<()>,
}

fn parse_config_operations(
    changes: Vec<RequestedConfigChange>,
) -> Result<BTreeMap<String, ConfigOperation>, ApiError> {
    let mut operations = BTreeMap::new();
    for RequestedConfigChange { name, operation, value } in changes {
        let build_error = |reason: &str| {
            ApiError::new(InvalidRequest, format_args!("config {name:.100} {reason}"))
        };
        let operation = match (operation, value.map(|value| value.to_string())) {
            (OPERATION_DELETE, _) => ConfigOperation::Delete,
            (OPERATION_SET, Some(value)) => ConfigOperation::Set(value),
            (OPERATION_APPEND, Some(value)) => ConfigOperation::Append(value),
            (OPERATION_SUBTRACT, Some(value)) => ConfigOperation::Subtract(value),
            (OPERATION_SET | OPERATION_APPEND | OPERATION_SUBTRACT, None) => {
                return Err(build_error("has a null value"));
            }
            _ => return Err(build_error(&format!("has unknown operation {operation}"))),
        };
        if operations.insert(name.to_string(), operation).is_some() {
            return Err(build_error("occurs more than once in the request"));
        }
    }
    Ok(operations)
}

fn build_config_command(
    reactor: &ReactorContext,
    resource_type: i8,
    name: &str,
    edit: ConfigEdit,
) -> Result<TypedCommand<()>, ApiError> {
    match resolve_resource(reactor, resource_type, name) {
        Ok(ConfigResource::Topic(topic)) => Ok(commands::configure_topic(topic.record.id, edit)),
        Ok(ConfigResource::Node) => {
            Ok(commands::configure_broker(Some(NodeId(reactor.shared.settings.node_id)), edit))
        }
        Ok(ConfigResource::Cluster) => Ok(commands::configure_broker(None, edit)),
        // As in Kafka, an invalid config takes precedence over an unknown topic.
        Err(error) if resource_type == RESOURCE_TYPE_TOPIC => {
            edit.validate_for_topic().and(Err(error))
        }
        Err(error) => Err(error),
    }
}

/// Submits one controller command for each distinct resource in `alterations`. If `replaces_all` is
/// true, the settings that an alteration omits are deleted.
fn submit_alterations(
    context: &mut RequestContext<'_>,
    alterations: Vec<ResourceAlteration>,
    replaces_all: bool,
    validate_only: bool,
) -> Vec<PendingAlteration> {
    let alterations = deduplicate_resources(alterations, |alteration| {
        (alteration.resource_type, alteration.name.clone())
    });
    let mut pending_alterations = Vec::new();
    for (ResourceAlteration { resource_type, name, changes }, uniqueness_result) in alterations {
        let command = uniqueness_result.and_then(|()| {
            authorize_resource(context, access::Operation::AlterConfigs, resource_type, &name)?;
            let edit = ConfigEdit {
                operations: parse_config_operations(changes)?,
                replaces_all_settings: replaces_all,
                validate_only,
            };
            build_config_command(context.reactor, resource_type, &name, edit)
        });
        let handle = context.submit_command(command);
        pending_alterations.push(PendingAlteration { resource_type, name, handle });
    }
    pending_alterations
}

/// Returns the `ResponseBuilder` for `$pending_alterations`. A macro is needed because AlterConfigs
/// and IncrementalAlterConfigs have distinct response types with identical fields.
macro_rules! build_alter_response {
    ($pending_alterations:ident, $response_type:ident, $response_module:ident) => {
        Box::new(|responses, _| {
            let results = $pending_alterations.into_iter().map(|alteration| {
                let status = ErrorStatus::new(responses.take(alteration.handle).err());
                $response_module::AlterConfigsResourceResponse::default()
                    .with_resource_type(alteration.resource_type)
                    .with_resource_name(alteration.name)
                    .with_error_code(status.code)
                    .with_error_message(status.message)
            });
            $response_type::default().with_responses(results.collect())
        })
    };
}

pub(super) fn handle_alter_configs(
    context: &mut RequestContext<'_>,
    request: AlterConfigsRequest,
) -> ResponseBuilder<AlterConfigsResponse> {
    let alterations = request.resources.into_iter().map(|resource| {
        let changes = resource.configs.into_iter().map(|config| RequestedConfigChange {
            name: config.name,
            operation: OPERATION_SET,
            value: config.value,
        });
        ResourceAlteration {
            resource_type: resource.resource_type,
            name: resource.resource_name,
            changes: changes.collect(),
        }
    });
    let pending_alterations =
        submit_alterations(context, alterations.collect(), true, request.validate_only);
    build_alter_response!(pending_alterations, AlterConfigsResponse, alter_configs_response)
}

pub(super) fn handle_incremental_alter_configs(
    context: &mut RequestContext<'_>,
    request: IncrementalAlterConfigsRequest,
) -> ResponseBuilder<IncrementalAlterConfigsResponse> {
    let alterations = request.resources.into_iter().map(|resource| {
        let changes = resource.configs.into_iter().map(|config| RequestedConfigChange {
            name: config.name,
            operation: config.config_operation,
            value: config.value,
        });
        ResourceAlteration {
            resource_type: resource.resource_type,
            name: resource.resource_name,
            changes: changes.collect(),
        }
    });
    let pending_alterations =
        submit_alterations(context, alterations.collect(), false, request.validate_only);
    build_alter_response!(
        pending_alterations,
        IncrementalAlterConfigsResponse,
        incremental_alter_configs_response
    )
}
