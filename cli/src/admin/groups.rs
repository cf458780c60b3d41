//! `uringlog groups`: lists, describes and deletes consumer groups, and resets their offsets.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::ensure;
use uringlog_client::{
    ClusterClient, GroupDescription, LATEST_TIMESTAMP, MemberDescription, check_error_code,
};
use uringlog_wire::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use uringlog_wire::messages::{DeleteGroupsRequest, OffsetDeleteRequest};
use uringlog_wire::{ResponseError, to_str_bytes};

use super::connection::{ConnectionArguments, get_error_code};
use super::flags::{reject_inapplicable_flags, require_flags, select_action};
use super::output::{OutputFormat, row};
use super::reset::{PartitionSelection, ResetArguments};
use crate::usage_error::UsageError;

const GROUP_STATE_NAMES: [&str; 7] = [
    "Empty",
    "PreparingRebalance",
    "CompletingRebalance",
    "Assigning",
    "Reconciling",
    "Stable",
    "Dead",
];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum GroupAction {
    List,
    Describe,
    ResetOffsets,
    DeleteOffsets,
    Delete,
}

#[derive(clap::Args)]
#[command(after_help = "An action can also be given as a flag, as in `--list`.")]
pub(crate) struct GroupsArguments {
    action: Option<GroupAction>,
    #[arg(long, hide = true)]
    list: bool,
    #[arg(long, hide = true)]
    describe: bool,
    #[arg(long, hide = true)]
    reset_offsets: bool,
    #[arg(long, hide = true)]
    delete_offsets: bool,
    #[arg(long, hide = true)]
    delete: bool,
    /// Group id. Repeatable
    #[arg(long, value_name = "NAME")]
    group: Vec<String>,
    /// Apply the action to all groups
    #[arg(long, conflicts_with = "group")]
    all_groups: bool,
    /// Show each group's state. With list, a LIST of states filters the groups
    #[arg(long, value_name = "LIST", num_args = 0..=1, value_delimiter = ',', value_parser = GROUP_STATE_NAMES, ignore_case = true)]
    state: Option<Vec<String>>,
    /// Describe the members
    #[arg(long, conflicts_with_all = ["state", "offsets"])]
    members: bool,
    /// Describe the offsets and the lag (the default)
    #[arg(long, conflicts_with = "state")]
    offsets: bool,
    /// Topic whose offsets to reset or delete, optionally with partitions, as in orders:0,2
    #[arg(long, value_name = "NAME[:LIST]")]
    topic: Vec<PartitionSelection>,
    /// Select every topic for which the group has committed offsets
    #[arg(long, conflicts_with = "topic")]
    all_topics: bool,
    #[command(flatten)]
    output: OutputFormat,
    #[command(flatten)]
    reset: ResetArguments,
    #[command(flatten)]
    connection: ConnectionArguments,
}

type TableRows = Vec<Vec<serde_json::Value>>;

fn build_lag_rows(
    cluster: &mut ClusterClient,
    group_id: &str,
    group: &GroupDescription,
) -> anyhow::Result<TableRows> {
    let committed_offsets = cluster.fetch_committed_offsets(group_id)?;
    let mut members_by_partition: BTreeMap<_, Option<&MemberDescription>> =
        committed_offsets.keys().map(|partition| (partition, None)).collect();
    for member in &group.members {
        members_by_partition
            .extend(member.partitions.iter().map(|partition| (partition, Some(member))));
    }
    let mut end_offsets = BTreeMap::new();
    let mut rows = Vec::new();
    for (partition @ (topic, partition_index), member) in members_by_partition {
        if !end_offsets.contains_key(topic) {
            let topic_end_offsets = match cluster.list_offsets(topic, LATEST_TIMESTAMP) {
                Err(error) if error.code() == Some(ResponseError::UnknownTopicOrPartition) => {
                    Vec::new()
                }
                result => result?,
            };
            end_offsets.insert(topic, topic_end_offsets);
        }
        let offset = committed_offsets.get(partition);
        let end_offset = end_offsets[topic].get(*partition_index as usize);
        let member_id = member.map(|member| &member.id);
        let host = member.map(|member| &member.host);
        let client_id = member.map(|member| &member.client_id);
        rows.push(row![
            group_id,
            topic,
            partition_index,
            offset,
            end_offset,
            end_offset.zip(offset).map(|(end_offset, offset)| end_offset - offset),
            member_id,
            host,
            client_id
        ]);
    }
    Ok(rows)
}

impl GroupsArguments {
    fn validate_flags(&self, action: GroupAction) -> Result<(), UsageError> {
        use GroupAction::{DeleteOffsets, Describe, List, ResetOffsets};
        let has_topics = self.all_topics || !self.topic.is_empty();
        reject_inapplicable_flags(
            action,
            &[
                ("--topic or --all-topics", has_topics, &[ResetOffsets, DeleteOffsets]),
                ("--dry-run or --execute", !self.reset.is_mode_unspecified(), &[ResetOffsets]),
                ("a reset target", self.reset.has_target(), &[ResetOffsets]),
                ("--state", self.state.is_some(), &[List, Describe]),
                ("--members or --offsets", self.members || self.offsets, &[Describe]),
            ],
        )?;
        require_flags(
            action == List || self.all_groups || !self.group.is_empty(),
            "--group or --all-groups",
        )?;
        require_flags(
            has_topics || !matches!(action, ResetOffsets | DeleteOffsets),
            "--topic or --all-topics",
        )?;
        require_flags(
            self.reset.has_target() || action != ResetOffsets,
            "a reset target, such as --to-earliest",
        )
    }

    fn get_column_names(&self, action: GroupAction) -> &'static [&'static str] {
        match action {
            GroupAction::Describe if self.state.is_some() => {
                &["group", "state", "assignor", "members"]
            }
            GroupAction::Describe if self.members => {
                &["group", "consumer_id", "host", "client_id", "partitions"]
            }
            GroupAction::Describe => &[
                "group",
                "topic",
                "partition",
                "current_offset",
                "log_end_offset",
                "lag",
                "consumer_id",
                "host",
                "client_id",
            ],
            GroupAction::ResetOffsets => &["group", "topic", "partition", "new_offset"],
            _ => &[],
        }
    }

    fn build_description_rows(
        &self,
        cluster: &mut ClusterClient,
        group_id: &str,
    ) -> anyhow::Result<TableRows> {
        let group = cluster.describe_group(group_id)?;
        let build_member_row =
            |MemberDescription { id, client_id, host, partitions }: &MemberDescription| {
                row![
                    group_id,
                    id,
                    host,
                    client_id,
                    Vec::from_iter(
                        partitions
                            .iter()
                            .map(|(topic, partition_index)| format!("{topic}-{partition_index}"))
                    )
                ]
            };
        match self.members {
            true => Ok(group.members.iter().map(build_member_row).collect()),
            false if self.state.is_some() => {
                Ok(vec![row![group_id, group.state, group.assignor, group.members.len()]])
            }
            false => build_lag_rows(cluster, group_id, &group),
        }
    }

    /// Returns the partitions that `--topic` or `--all-topics` selects.
    fn select_partitions(
        &self,
        cluster: &mut ClusterClient,
        group: &str,
    ) -> anyhow::Result<Vec<(String, i32)>> {
        let mut partitions = if self.all_topics {
            cluster.fetch_committed_offsets(group)?.into_keys().collect()
        } else {
            Vec::new()
        };
        for selection in &self.topic {
            partitions.extend(selection.resolve_partitions(cluster)?);
        }
        ensure!(self.all_groups || !partitions.is_empty(), "group {group} has no offsets");
        Ok(partitions)
    }

    fn reset_offsets(
        &self,
        cluster: &mut ClusterClient,
        group_id: &str,
    ) -> anyhow::Result<TableRows> {
        match cluster.describe_group(group_id) {
            Err(error) if error.code() == Some(ResponseError::GroupIdNotFound) => {}
            group => ensure!(
                group?.members.is_empty(),
                "group {group_id} has members; stop them before resetting its offsets"
            ),
        }
        let partitions = self.select_partitions(cluster, group_id)?;
        let offsets = self.reset.reset_offsets(cluster, group_id, partitions)?;
        Ok(offsets
            .into_iter()
            .map(|((topic, partition_index), offset)| {
                row![group_id, topic, partition_index, offset]
            })
            .collect())
    }

    fn delete_offsets(&self, cluster: &mut ClusterClient, group_id: &str) -> anyhow::Result<()> {
        let partitions = self.select_partitions(cluster, group_id)?;
        let request_topics = partitions.chunk_by(|(a, _), (b, _)| a == b).map(|topic_partitions| {
            let (topic, _) = &topic_partitions[0];
            let partitions = topic_partitions.iter().map(|(_, partition_index)| {
                OffsetDeleteRequestPartition::default().with_partition_index(*partition_index)
            });
            OffsetDeleteRequestTopic::default()
                .with_name(to_str_bytes(topic).into())
                .with_partitions(partitions.collect())
        });
        let request = OffsetDeleteRequest::default()
            .with_group_id(to_str_bytes(group_id).into())
            .with_topics(request_topics.collect());
        cluster.retry_request(|cluster| {
            let response = cluster.get_coordinator_client(group_id)?.call(&request)?;
            check_error_code(format_args!("group {group_id}"), response.error_code, None)?;
            let mut partitions = response
                .topics
                .iter()
                .flat_map(|topic| topic.partitions.iter().map(move |partition| (topic, partition)));
            partitions.try_for_each(|(topic, partition)| {
                check_error_code(
                    format_args!("{}-{}", *topic.name, partition.partition_index),
                    partition.error_code,
                    None,
                )
            })
        })?;
        Ok(self.output.print_confirmation("Cleared", "group", group_id)?)
    }

    fn delete_group(&self, cluster: &mut ClusterClient, group_id: &str) -> anyhow::Result<()> {
        let request =
            DeleteGroupsRequest::default().with_groups_names(vec![to_str_bytes(group_id).into()]);
        cluster.retry_request(|cluster| {
            cluster.get_coordinator_client(group_id)?.call(&request)?.results.iter().try_for_each(
                |result| {
                    check_error_code(format_args!("group {group_id}"), result.error_code, None)
                },
            )
        })?;
        Ok(self.output.print_confirmation("Deleted", "group", group_id)?)
    }
}

pub(crate) fn run_groups(arguments: &GroupsArguments) -> anyhow::Result<ExitCode> {
    let GroupsArguments { list, describe, reset_offsets, delete_offsets, delete, output, .. } =
        *arguments;
    let action =
        select_action(arguments.action, &[list, describe, reset_offsets, delete_offsets, delete])?;
    arguments.validate_flags(action)?;
    let cluster = &mut arguments.connection.connect()?;
    if let GroupAction::List = action {
        match &arguments.state {
            Some(states) => output.print_table(
                &["group", "state"],
                cluster
                    .list_groups(states)?
                    .iter()
                    .map(|(name, state)| row![name, state])
                    .collect(),
            )?,
            None => output.print_names(cluster.list_groups(&[])?.into_keys().collect())?,
        }
        return Ok(ExitCode::SUCCESS);
    }
    let group_ids = if arguments.all_groups {
        cluster.list_groups(&[])?.into_keys().collect()
    } else {
        arguments.group.clone()
    };
    let mut rows = Vec::new();
    let mut failure_count = 0;
    for group_id in &group_ids {
        let result = match action {
            GroupAction::Describe => arguments.build_description_rows(cluster, group_id),
            GroupAction::ResetOffsets => arguments.reset_offsets(cluster, group_id),
            GroupAction::DeleteOffsets => {
                arguments.delete_offsets(cluster, group_id).map(|()| Vec::new())
            }
            GroupAction::Delete | GroupAction::List => {
                arguments.delete_group(cluster, group_id).map(|()| Vec::new())
            }
        };
        match result {
            Ok(group_rows) => rows.extend(group_rows),
            // An error code for one group does not stop the action on the remaining groups.
            Err(error) if get_error_code(&error).is_some() && group_ids.len() > 1 => {
                eprintln!("error: {error}");
                failure_count += 1;
            }
            Err(error) => return Err(error),
        }
    }
    if !arguments.get_column_names(action).is_empty() {
        output.print_table(arguments.get_column_names(action), rows)?;
    }
    if matches!(action, GroupAction::ResetOffsets) && arguments.reset.is_mode_unspecified() {
        eprintln!("Dry run: no offset was changed. Add --execute to commit these offsets.");
    }
    Ok(ExitCode::from(u8::from(failure_count > 0)))
}
