//! `uringlog configs`: describes and alters the dynamic settings of topics and brokers.

use std::fmt;
use std::process::ExitCode;

use anyhow::{Context, bail};
use uringlog_client::{ClusterClient, check_error_code};
use uringlog_config::{normalize_value, parse_key_value_list};
use uringlog_wire::messages::describe_configs_request::DescribeConfigsResource;
use uringlog_wire::messages::describe_configs_response::DescribeConfigsResourceResult;
use uringlog_wire::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use uringlog_wire::messages::{DescribeConfigsRequest, IncrementalAlterConfigsRequest};
use uringlog_wire::{Client, to_str_bytes};

use super::connection::ConnectionArguments;
use super::flags::{reject_inapplicable_flags, require_flags, select_action};
use super::output::{OutputFormat, row};
use crate::usage_error::UsageError;

/// The `config_source` of a topic's dynamic setting.
pub(super) const TOPIC_CONFIG_SOURCE: i8 = 1;
const BROKER_CONFIG_SOURCE: i8 = 2;
const BROKER_DEFAULT_CONFIG_SOURCE: i8 = 3;
const DELETE_CONFIG_OPERATION: i8 = 1;
const ENTITIES_PER_REQUEST_MAX: usize = 500;
/// The output name of each `config_source`.
const CONFIG_SOURCE_NAMES: [&str; 6] =
    ["unknown", "topic", "broker", "all brokers", "start", "default"];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum ConfigAction {
    Describe,
    Alter,
}

/// The type of a `ConfigEntity`. The discriminants are the Kafka protocol's resource type codes.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum EntityType {
    #[value(alias = "topic")]
    Topics = 2,
    #[value(alias = "broker")]
    Brokers = 4,
}

impl EntityType {
    fn name(self) -> &'static str {
        if self == Self::Topics { "topic" } else { "broker" }
    }
}

/// A topic or a broker whose settings are described or altered.
pub(super) struct ConfigEntity {
    entity_type: EntityType,
    /// A topic name or a node id. An empty string selects the cluster-wide broker defaults.
    name: String,
}

impl ConfigEntity {
    pub(super) fn from_topic(name: &str) -> Self {
        Self { entity_type: EntityType::Topics, name: name.into() }
    }

    fn get_display_name(&self) -> &str {
        if self.name.is_empty() { "default" } else { &self.name }
    }

    /// Returns the `config_source` of the entity's dynamic overrides.
    fn get_dynamic_source(&self) -> i8 {
        match self.entity_type {
            EntityType::Topics => TOPIC_CONFIG_SOURCE,
            EntityType::Brokers if self.name.is_empty() => BROKER_DEFAULT_CONFIG_SOURCE,
            EntityType::Brokers => BROKER_CONFIG_SOURCE,
        }
    }

    /// Returns the client for the entity's config requests: the bootstrap client, or for a single
    /// broker, a client connected to the node whose id is `name`.
    fn get_client<'a>(&self, cluster: &'a mut ClusterClient) -> anyhow::Result<&'a mut Client> {
        if self.entity_type == EntityType::Topics || self.name.is_empty() {
            return Ok(cluster.get_bootstrap_client()?);
        }
        let node_id = self
            .name
            .parse()
            .with_context(|| format!("broker '{}' is not a node id", self.name.escape_debug()))?;
        Ok(cluster.get_node_client(node_id)?)
    }
}

impl fmt::Display for ConfigEntity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.entity_type.name(), self.get_display_name())
    }
}

#[derive(clap::Args)]
#[command(after_help = "An action can also be given as a flag, as in `--describe`.")]
pub(crate) struct ConfigsArguments {
    action: Option<ConfigAction>,
    #[arg(long, hide = true)]
    describe: bool,
    #[arg(long, hide = true)]
    alter: bool,
    /// Entity type. Without --entity-name, describe shows all entities of this type
    #[arg(long, value_name = "KIND", conflicts_with_all = ["topic", "broker", "broker_defaults"])]
    entity_type: Option<EntityType>,
    /// Topic name or node id
    #[arg(long, value_name = "NAME", requires = "entity_type")]
    entity_name: Option<String>,
    /// Select the cluster-wide broker defaults
    #[arg(long, requires = "entity_type", conflicts_with = "entity_name")]
    entity_default: bool,
    /// Short for --entity-type topics --entity-name NAME
    #[arg(long, value_name = "NAME", conflicts_with_all = ["broker", "broker_defaults"])]
    topic: Option<String>,
    /// Short for --entity-type brokers --entity-name N
    #[arg(long, value_name = "N", conflicts_with = "broker_defaults")]
    broker: Option<String>,
    /// Short for --entity-type brokers --entity-default
    #[arg(long)]
    broker_defaults: bool,
    /// Describe all settings, not only the dynamic overrides
    #[arg(long)]
    all: bool,
    /// Settings to set, such as retention.ms=72h,cleanup.policy=[compact,delete]
    #[arg(long, value_name = "LIST", value_parser = |text: &str| parse_key_value_list(text).map(ConfigPairs))]
    add_config: Vec<ConfigPairs>,
    /// Names of the dynamic overrides to delete
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    delete_config: Vec<String>,
    #[command(flatten)]
    output: OutputFormat,
    #[command(flatten)]
    connection: ConnectionArguments,
}

/// The value of one `--add-config`. clap would treat a bare `Vec` as multiple values.
#[derive(Clone)]
struct ConfigPairs(Vec<(String, String)>);

/// Returns the settings of each of `entities`, sorted by name. `entities` must be topics or a
/// single broker.
pub(super) fn describe_configs(
    cluster: &mut ClusterClient,
    entities: &[ConfigEntity],
) -> anyhow::Result<Vec<Vec<DescribeConfigsResourceResult>>> {
    let mut entity_configs = Vec::new();
    for entity_chunk in entities.chunks(ENTITIES_PER_REQUEST_MAX) {
        let resources = entity_chunk.iter().map(|ConfigEntity { entity_type, name }| {
            DescribeConfigsResource::default()
                .with_resource_type(*entity_type as i8)
                .with_resource_name(to_str_bytes(name))
                .with_configuration_keys(None)
        });
        let mut results = entity_chunk[0]
            .get_client(cluster)?
            .call(&DescribeConfigsRequest::default().with_resources(resources.collect()))?
            .results;
        for entity in entity_chunk {
            let index = results.iter().position(|result| *result.resource_name == entity.name);
            let mut result = results.swap_remove(
                index.with_context(|| format!("the DescribeConfigs response omits {entity}"))?,
            );
            check_error_code(entity, result.error_code, result.error_message.as_deref())?;
            result.configs.sort_by(|a, b| a.name.cmp(&b.name));
            entity_configs.push(result.configs);
        }
    }
    Ok(entity_configs)
}

pub(super) fn alter_configs(
    cluster: &mut ClusterClient,
    entity: &ConfigEntity,
    added_configs: &[(String, String)],
    deleted_config_names: &[String],
) -> anyhow::Result<()> {
    let build_config = |name: &str| AlterableConfig::default().with_name(to_str_bytes(name.trim()));
    let set_config_operations = added_configs.iter().map(|(name, value)| {
        build_config(name).with_value(Some(to_str_bytes(&normalize_value(name, value))))
    });
    let delete_config_operations = deleted_config_names.iter().map(|name| {
        build_config(name).with_config_operation(DELETE_CONFIG_OPERATION).with_value(None)
    });
    let resource = AlterConfigsResource::default()
        .with_resource_type(entity.entity_type as i8)
        .with_resource_name(to_str_bytes(&entity.name));
    let request = IncrementalAlterConfigsRequest::default().with_resources(vec![
        resource.with_configs(set_config_operations.chain(delete_config_operations).collect()),
    ]);
    for result in entity.get_client(cluster)?.call(&request)?.responses {
        check_error_code(entity, result.error_code, result.error_message.as_deref())?;
    }
    Ok(())
}

impl ConfigsArguments {
    /// Returns the `EntityType`, and the entity name unless `--entity-type` selects all entities of
    /// the type.
    fn resolve_entity(&self) -> anyhow::Result<(EntityType, Option<String>)> {
        Ok(match (self.entity_type, &self.topic, &self.broker) {
            (Some(EntityType::Topics), ..) if self.entity_default => {
                bail!(UsageError(
                    "topic defaults are broker settings; use --broker-defaults".into()
                ))
            }
            (Some(entity_type), ..) => {
                (entity_type, self.entity_name.clone().or(self.entity_default.then(String::new)))
            }
            (_, Some(topic), _) => (EntityType::Topics, Some(topic.clone())),
            (.., Some(broker)) => (EntityType::Brokers, Some(broker.clone())),
            _ if self.broker_defaults => (EntityType::Brokers, Some(String::new())),
            _ => bail!(UsageError(
                "this action requires --topic, --broker, --broker-defaults or --entity-type".into()
            )),
        })
    }

    fn print_configs(
        &self,
        cluster: &mut ClusterClient,
        entity_type: EntityType,
        name: Option<String>,
    ) -> anyhow::Result<()> {
        let entity_names = match (name, entity_type) {
            (Some(name), _) => vec![name],
            (None, EntityType::Topics) => cluster
                .fetch_metadata(None, false)?
                .into_iter()
                .filter_map(|topic| Some(topic.name?.to_string()))
                .collect(),
            (None, EntityType::Brokers) => {
                cluster.nodes().keys().map(i32::to_string).chain([String::new()]).collect()
            }
        };
        let entities =
            Vec::from_iter(entity_names.into_iter().map(|name| ConfigEntity { entity_type, name }));
        let mut rows = Vec::new();
        for entity_chunk in
            entities.chunks(if entity_type == EntityType::Topics { usize::MAX } else { 1 })
        {
            for (entity, settings) in
                entity_chunk.iter().zip(describe_configs(cluster, entity_chunk)?)
            {
                let dynamic_source = entity.get_dynamic_source();
                for setting in settings
                    .iter()
                    .filter(|setting| self.all || setting.config_source == dynamic_source)
                {
                    let source = CONFIG_SOURCE_NAMES
                        .get(setting.config_source as usize)
                        .unwrap_or(&CONFIG_SOURCE_NAMES[0]);
                    rows.push(row![
                        entity.get_display_name(),
                        &*setting.name,
                        setting.value.as_deref(),
                        source
                    ]);
                }
            }
        }
        Ok(self.output.print_table(&[entity_type.name(), "name", "value", "source"], rows)?)
    }
}

pub(crate) fn run_configs(arguments: &ConfigsArguments) -> anyhow::Result<ExitCode> {
    let action = select_action(arguments.action, &[arguments.describe, arguments.alter])?;
    let (entity_type, name) = arguments.resolve_entity()?;
    let has_changes = !arguments.add_config.is_empty() || !arguments.delete_config.is_empty();
    reject_inapplicable_flags(
        action,
        &[("--add-config or --delete-config", has_changes, &[ConfigAction::Alter])],
    )?;
    require_flags(
        action == ConfigAction::Describe || has_changes,
        "--add-config or --delete-config",
    )?;
    require_flags(
        action == ConfigAction::Describe || name.is_some(),
        "--entity-name or --entity-default",
    )?;
    let cluster = &mut arguments.connection.connect()?;
    match action {
        ConfigAction::Describe => arguments.print_configs(cluster, entity_type, name)?,
        ConfigAction::Alter => {
            let entity = ConfigEntity { entity_type, name: name.unwrap_or_default() };
            let added_configs: Vec<_> =
                arguments.add_config.iter().flat_map(|pairs| pairs.0.clone()).collect();
            if entity_type == EntityType::Topics && !arguments.delete_config.is_empty() {
                let current_configs =
                    describe_configs(cluster, std::slice::from_ref(&entity))?.concat();
                let has_config = |name: &&String| {
                    current_configs.iter().any(|setting| *setting.name == *name.trim())
                };
                if let Some(name) = arguments.delete_config.iter().find(|name| !has_config(name)) {
                    bail!("{entity} has no setting '{}'", name.escape_debug());
                }
            }
            alter_configs(cluster, &entity, &added_configs, &arguments.delete_config)?;
            arguments.output.print_confirmation(
                "Altered",
                entity_type.name(),
                entity.get_display_name(),
            )?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
