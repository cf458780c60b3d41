//! `uringlog quotas`: lists, sets and deletes byte rate quotas.

use std::process::ExitCode;

use uringlog_client::{ClusterClient, check_error_code};
use uringlog_cluster::access::{QuotaEntity, QuotaType};
use uringlog_config::parse_byte_rate;
use uringlog_wire::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use uringlog_wire::messages::{AlterClientQuotasRequest, DescribeClientQuotasRequest};
use uringlog_wire::to_str_bytes;

use super::connection::ConnectionArguments;
use super::flags::{reject_inapplicable_flags, require_flags};
use super::output::{OutputFormat, row};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum QuotaAction {
    List,
    Set,
    /// Delete both the producer and the consumer byte rate
    Delete,
}

#[derive(clap::Args)]
pub(crate) struct QuotasArguments {
    action: QuotaAction,
    /// User name. Without a client id, all of the user's clients share the quota
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Select the default for users without their own quota
    #[arg(long, conflicts_with = "user")]
    user_defaults: bool,
    /// Client id
    #[arg(long, value_name = "ID")]
    client: Option<String>,
    /// Select the default for client ids without their own quota
    #[arg(long, conflicts_with = "client")]
    client_defaults: bool,
    /// Maximum produce rate per node, such as 10MB/s
    #[arg(long, value_name = "RATE", value_parser = parse_byte_rate)]
    producer_byte_rate: Option<u64>,
    /// Maximum fetch rate per node
    #[arg(long, value_name = "RATE", value_parser = parse_byte_rate)]
    consumer_byte_rate: Option<u64>,
    #[command(flatten)]
    output: OutputFormat,
    #[command(flatten)]
    connection: ConnectionArguments,
}

fn list_quotas(cluster: &mut ClusterClient, output: OutputFormat) -> anyhow::Result<()> {
    let response = cluster.send_request(&DescribeClientQuotasRequest::default())?;
    check_error_code(
        "DescribeClientQuotas",
        response.error_code,
        response.error_message.as_deref(),
    )?;
    let rows = response.entries.iter().flatten().map(|quota_entry| {
        let [user, client] = QuotaEntity::TYPE_NAMES.map(|entity_type| {
            quota_entry
                .entity
                .iter()
                .find(|component| &*component.entity_type == entity_type)
                .map(|component| component.entity_name.as_deref().unwrap_or("<default>"))
        });
        let [produce_rate, fetch_rate] = QuotaType::ALL.map(|quota_type| {
            quota_entry
                .values
                .iter()
                .find(|quota| &*quota.key == quota_type.config_key())
                .map(|quota| quota.value as u64)
        });
        row![user, client, produce_rate, fetch_rate]
    });
    Ok(output.print_table(
        &["user", "client", QuotaType::Produce.config_key(), QuotaType::Fetch.config_key()],
        rows.collect(),
    )?)
}

pub(crate) fn run_quotas(arguments: &QuotasArguments) -> anyhow::Result<ExitCode> {
    let action = arguments.action;
    let byte_rates = [arguments.producer_byte_rate, arguments.consumer_byte_rate];
    let entity_names = QuotaEntity::TYPE_NAMES.into_iter().zip([
        (&arguments.user, arguments.user_defaults),
        (&arguments.client, arguments.client_defaults),
    ]);
    let entity_names = Vec::from_iter(
        entity_names
            .filter(|(_, (name, is_default))| name.is_some() || *is_default)
            .map(|(entity_type, (name, _))| (entity_type, name.as_deref())),
    );
    let has_rates = byte_rates != [None; 2];
    reject_inapplicable_flags(
        action,
        &[
            ("--producer-byte-rate or --consumer-byte-rate", has_rates, &[QuotaAction::Set]),
            (
                "--user, --client, --user-defaults or --client-defaults",
                !entity_names.is_empty(),
                &[QuotaAction::Set, QuotaAction::Delete],
            ),
        ],
    )?;
    require_flags(
        action == QuotaAction::List || !entity_names.is_empty(),
        "--user, --client, --user-defaults or --client-defaults",
    )?;
    require_flags(
        action != QuotaAction::Set || has_rates,
        "--producer-byte-rate or --consumer-byte-rate",
    )?;
    let cluster = &mut arguments.connection.connect()?;
    if action == QuotaAction::List {
        return list_quotas(cluster, arguments.output).map(|()| ExitCode::SUCCESS);
    }
    let quota_changes = QuotaType::ALL
        .into_iter()
        .zip(byte_rates)
        .filter(|(_, rate)| rate.is_some() || action == QuotaAction::Delete);
    let quota_changes = quota_changes.map(|(quota_type, rate)| {
        OpData::default()
            .with_key(quota_type.config_key().into())
            .with_value(rate.unwrap_or(0) as f64)
            .with_remove(rate.is_none())
    });
    let entity = entity_names.iter().map(|(entity_type, name)| {
        EntityData::default()
            .with_entity_type((*entity_type).into())
            .with_entity_name(name.map(to_str_bytes))
    });
    let entry =
        EntryData::default().with_entity(entity.collect()).with_ops(quota_changes.collect());
    for result in cluster
        .send_request(&AlterClientQuotasRequest::default().with_entries(vec![entry]))?
        .entries
    {
        check_error_code("AlterClientQuotas", result.error_code, result.error_message.as_deref())?;
    }
    let entity_labels = Vec::from_iter(
        entity_names
            .iter()
            .map(|(entity_type, name)| format!("{entity_type}={}", name.unwrap_or("<default>"))),
    );
    arguments.output.print_confirmation(
        if action == QuotaAction::Set { "Set" } else { "Deleted" },
        "quota",
        &entity_labels.join(","),
    )?;
    Ok(ExitCode::SUCCESS)
}
