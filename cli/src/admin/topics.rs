//! `uringlog topics`: lists, creates, describes, alters and deletes topics.

use std::collections::BTreeMap;
use std::process::ExitCode;

use uringlog_client::{ClusterClient, check_error_code};
use uringlog_config::{normalize_value, parse_key_value};
use uringlog_wire::messages::create_partitions_request::CreatePartitionsTopic;
use uringlog_wire::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use uringlog_wire::messages::*;
use uringlog_wire::{ResponseError, to_str_bytes};

use super::configs::{self, ConfigEntity};
use super::connection::{ConnectionArguments, get_error_code};
use super::flags::{reject_inapplicable_flags, require_flags, select_action};
use super::output::{OutputFormat, row};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum TopicAction {
    List,
    Create,
    Describe,
    Alter,
    Delete,
}

#[derive(clap::Args)]
#[command(after_help = "An action can also be given as a flag, as in `--list`.")]
pub(crate) struct TopicsArguments {
    action: Option<TopicAction>,
    #[arg(long, hide = true)]
    list: bool,
    #[arg(long, hide = true)]
    create: bool,
    #[arg(long, hide = true)]
    describe: bool,
    #[arg(long, hide = true)]
    alter: bool,
    #[arg(long, hide = true)]
    delete: bool,
    /// Topic name [default for list and describe: all topics]
    #[arg(long, value_name = "NAME")]
    topic: Option<String>,
    /// Number of partitions [default: the broker's num.partitions]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// Replicas per partition [default: the broker's default.replication.factor]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// A topic setting. Repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    config: Vec<(String, String)>,
    /// Succeed if the topic to create already exists
    #[arg(long)]
    if_not_exists: bool,
    /// Succeed if the topic to describe, alter or delete does not exist
    #[arg(long)]
    if_exists: bool,
    /// Omit internal topics, such as __consumer_offsets
    #[arg(long)]
    exclude_internal: bool,
    #[command(flatten)]
    output: OutputFormat,
    #[command(flatten)]
    connection: ConnectionArguments,
}

impl TopicsArguments {
    fn select_topics(
        &self,
        cluster: &mut ClusterClient,
    ) -> anyhow::Result<Vec<(String, metadata_response::MetadataResponseTopic)>> {
        let requested_names = self.topic.as_deref().map(|topic_name| [topic_name]);
        let topics = cluster
            .fetch_metadata(requested_names.as_ref().map(|name| &name[..]), false)?
            .into_iter()
            .filter(|topic| !(topic.is_internal && self.exclude_internal));
        let named_topics = topics.map(|topic| {
            let name = topic.name.as_ref().map_or(String::new(), |name| name.to_string());
            check_error_code(format_args!("topic {name}"), topic.error_code, None)
                .map(|()| (name, topic))
        });
        Ok(named_topics.collect::<Result<_, _>>()?)
    }

    fn describe_topics(&self, cluster: &mut ClusterClient) -> anyhow::Result<()> {
        let topics = self.select_topics(cluster)?;
        let mut rows = Vec::new();
        let config_entities: Vec<_> =
            topics.iter().map(|(name, _)| ConfigEntity::from_topic(name)).collect();
        for ((name, topic), settings) in
            topics.iter().zip(configs::describe_configs(cluster, &config_entities)?)
        {
            let overrides = settings
                .iter()
                .filter(|setting| setting.config_source == configs::TOPIC_CONFIG_SOURCE);
            let overrides: BTreeMap<_, _> =
                overrides.map(|setting| (&*setting.name, setting.value.as_deref())).collect();
            for partition in &topic.partitions {
                let [replicas, isr] = [&partition.replica_nodes, &partition.isr_nodes]
                    .map(|node_ids| Vec::from_iter(node_ids.iter().map(|node_id| node_id.0)));
                rows.push(row![
                    name,
                    partition.partition_index,
                    partition.leader_id.0,
                    replicas,
                    isr,
                    overrides
                ]);
            }
        }
        Ok(self
            .output
            .print_table(&["topic", "partition", "leader", "replicas", "isr", "configs"], rows)?)
    }

    fn create_topic(&self, cluster: &mut ClusterClient, topic_name: &str) -> anyhow::Result<()> {
        let topic_configs = self.config.iter().map(|(name, value)| {
            CreatableTopicConfig::default()
                .with_name(to_str_bytes(name))
                .with_value(Some(to_str_bytes(&normalize_value(name, value))))
        });
        let topic = CreatableTopic::default()
            .with_name(to_str_bytes(topic_name).into())
            .with_num_partitions(self.partitions.unwrap_or(-1))
            .with_replication_factor(self.replication_factor.unwrap_or(-1))
            .with_configs(topic_configs.collect());
        let request = CreateTopicsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(cluster.config().timeout_ms());
        cluster.send_request(&request)?.topics.iter().try_for_each(|result| {
            check_error_code(
                format_args!("topic {topic_name}"),
                result.error_code,
                result.error_message.as_deref(),
            )
        })?;
        // Kafka responds to CreateTopics before the metadata propagates to its brokers. Retry until
        // `topic_name` has leaders, so that a subsequent command finds the topic.
        cluster.retry_until_topic_exists(|cluster| cluster.fetch_leaders(topic_name, false))?;
        Ok(self.output.print_confirmation("Created", "topic", topic_name)?)
    }

    fn alter_topic(&self, cluster: &mut ClusterClient, topic_name: &str) -> anyhow::Result<()> {
        require_flags(
            self.partitions.is_some() || !self.config.is_empty(),
            "--partitions or --config",
        )?;
        // Adding partitions is irreversible, so validate CreatePartitions first and apply it last.
        if !self.config.is_empty() {
            self.create_partitions(cluster, topic_name, true)?;
            configs::alter_configs(
                cluster,
                &ConfigEntity::from_topic(topic_name),
                &self.config,
                &[],
            )?;
        }
        self.create_partitions(cluster, topic_name, false)?;
        Ok(self.output.print_confirmation("Altered", "topic", topic_name)?)
    }

    fn create_partitions(
        &self,
        cluster: &mut ClusterClient,
        name: &str,
        is_validate_only: bool,
    ) -> anyhow::Result<()> {
        if let Some(partition_count) = self.partitions {
            let topic = CreatePartitionsTopic::default()
                .with_name(to_str_bytes(name).into())
                .with_count(partition_count)
                .with_assignments(None);
            let request = CreatePartitionsRequest::default()
                .with_validate_only(is_validate_only)
                .with_topics(vec![topic])
                .with_timeout_ms(cluster.config().timeout_ms());
            cluster.send_request(&request)?.results.iter().try_for_each(|result| {
                check_error_code(
                    format_args!("topic {name}"),
                    result.error_code,
                    result.error_message.as_deref(),
                )
            })?;
        }
        Ok(())
    }

    fn delete_topic(&self, cluster: &mut ClusterClient, topic_name: &str) -> anyhow::Result<()> {
        let request = DeleteTopicsRequest::default()
            .with_topic_names(vec![to_str_bytes(topic_name).into()])
            .with_timeout_ms(cluster.config().timeout_ms());
        let results = cluster.get_bootstrap_client()?.call_with_max_version(&request, 5)?.responses;
        results.iter().try_for_each(|result| {
            check_error_code(
                format_args!("topic {topic_name}"),
                result.error_code,
                result.error_message.as_deref(),
            )
        })?;
        Ok(self.output.print_confirmation("Deleted", "topic", topic_name)?)
    }
}

pub(crate) fn run_topics(arguments: &TopicsArguments) -> anyhow::Result<ExitCode> {
    let TopicsArguments { list, create, describe, alter, delete, .. } = *arguments;
    let action = select_action(arguments.action, &[list, create, describe, alter, delete])?;
    reject_inapplicable_flags(
        action,
        &[
            (
                "--partitions",
                arguments.partitions.is_some(),
                &[TopicAction::Create, TopicAction::Alter],
            ),
            ("--config", !arguments.config.is_empty(), &[TopicAction::Create, TopicAction::Alter]),
            (
                "--replication-factor",
                arguments.replication_factor.is_some(),
                &[TopicAction::Create],
            ),
        ],
    )?;
    require_flags(
        arguments.topic.is_some() || matches!(action, TopicAction::List | TopicAction::Describe),
        "--topic",
    )?;
    let cluster = &mut arguments.connection.connect()?;
    let name = arguments.topic.as_deref().unwrap_or_default();
    let result = match action {
        TopicAction::List => arguments.select_topics(cluster).and_then(|topics| {
            Ok(arguments.output.print_names(topics.into_iter().map(|(name, _)| name).collect())?)
        }),
        TopicAction::Create => arguments.create_topic(cluster, name),
        TopicAction::Describe => arguments.describe_topics(cluster),
        TopicAction::Alter => arguments.alter_topic(cluster, name),
        TopicAction::Delete => arguments.delete_topic(cluster, name),
    };
    match result.as_ref().err().and_then(get_error_code) {
        Some(ResponseError::TopicAlreadyExists) if arguments.if_not_exists => {}
        Some(ResponseError::UnknownTopicOrPartition) if arguments.if_exists => {}
        _ => result?,
    }
    Ok(ExitCode::SUCCESS)
}
