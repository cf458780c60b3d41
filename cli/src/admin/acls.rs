//! `uringlog acls`: lists, adds and removes ACLs.

use std::fmt::Debug;
use std::process::ExitCode;

use anyhow::ensure;
use serde_json::Value;
use uringlog_client::{ClusterClient, check_error_code};
use uringlog_cluster::access::{
    Acl, CLUSTER_NAME, FILTER_ANY, Operation, PatternType, Permission, ResourceType,
};
use uringlog_wire::messages::create_acls_request::AclCreation;
use uringlog_wire::messages::delete_acls_request::DeleteAclsFilter;
use uringlog_wire::messages::{CreateAclsRequest, DeleteAclsRequest, DescribeAclsRequest};
use uringlog_wire::to_str_bytes;

use super::connection::ConnectionArguments;
use super::flags::{reject_inapplicable_flags, require_flags, select_action};
use super::output::{OutputFormat, row};
use crate::usage_error::UsageError;

const COLUMN_NAMES: [&str; 7] =
    ["kind", "name", "pattern", "principal", "host", "operation", "permission"];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum AclAction {
    List,
    Add,
    /// Remove exactly the ACLs that the same flags would add
    Remove,
}

#[derive(clap::Args)]
#[command(
    after_help = "An action can also be given as a flag, as in `--add`. Principal, host and resource flags are repeatable."
)]
pub(crate) struct AclsArguments {
    action: Option<AclAction>,
    #[arg(long, hide = true)]
    list: bool,
    #[arg(long, hide = true)]
    add: bool,
    #[arg(long, hide = true)]
    remove: bool,
    /// Principal to allow, such as User:alice, User:CN=orders,O=Example or User:*
    #[arg(long, value_name = "PRINCIPAL")]
    allow_principal: Vec<String>,
    /// Principal to deny. A Deny ACL overrides any Allow ACL
    #[arg(long, value_name = "PRINCIPAL")]
    deny_principal: Vec<String>,
    /// IP address or network from which the principals are allowed [default: *]
    #[arg(long, value_name = "HOST", requires = "allow_principal")]
    allow_host: Vec<String>,
    /// IP address or network from which the principals are denied [default: *]
    #[arg(long, value_name = "HOST", requires = "deny_principal")]
    deny_host: Vec<String>,
    /// Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs, All, ...
    #[arg(long, value_delimiter = ',', value_parser = |variant_name: &str| parse_variant(Operation::ALL, variant_name))]
    operation: Vec<Operation>,
    /// Write, Describe and Create on the topics, and Write and Describe on the transactional ids
    #[arg(long, requires = "topic", conflicts_with_all = ["operation", "cluster"])]
    producer: bool,
    /// Read and Describe on the topics, and Read on the groups
    #[arg(long, requires_all = ["topic", "group"], conflicts_with_all = ["operation", "cluster"])]
    consumer: bool,
    /// Topic name, or * for all topics
    #[arg(long, value_name = "NAME")]
    topic: Vec<String>,
    /// Group id, or * for all groups
    #[arg(long, value_name = "NAME")]
    group: Vec<String>,
    /// Transactional id, or * for all transactional ids
    #[arg(long, value_name = "NAME")]
    transactional_id: Vec<String>,
    /// Select the cluster resource
    #[arg(long)]
    cluster: bool,
    /// Resource name matching: literal or prefixed [default: literal, or both for list]
    #[arg(long, value_name = "TYPE", value_parser = |variant_name: &str| parse_variant(PatternType::ALL, variant_name))]
    resource_pattern_type: Option<PatternType>,
    /// List only the ACLs of this principal
    #[arg(long)]
    principal: Vec<String>,
    #[command(flatten)]
    output: OutputFormat,
    #[command(flatten)]
    connection: ConnectionArguments,
}

fn parse_variant<T: Copy + Debug>(variants: &[T], variant_name: &str) -> Result<T, String> {
    let variant_name = variant_name.trim().replace(['_', '-'], "");
    let matching_variant =
        variants.iter().find(|variant| format!("{variant:?}").eq_ignore_ascii_case(&variant_name));
    matching_variant.copied().ok_or(format!("expected one of {variants:?}"))
}

/// Returns the name of `variant`, or the numeric `wire_code` if `variant` is an error.
fn format_variant<T: Debug>(variant: Result<T, String>, wire_code: i8) -> String {
    variant.map_or(wire_code.to_string(), |variant| format!("{variant:?}"))
}

/// Builds a row from a resource and an ACL entry of a DescribeAcls or DeleteAcls response.
macro_rules! acl_row {
    ($resource:expr, $entry:expr) => {
        row![
            format_variant(
                ResourceType::from_code($resource.resource_type),
                $resource.resource_type
            ),
            &*$resource.resource_name,
            format_variant(PatternType::from_code($resource.pattern_type), $resource.pattern_type),
            &*$entry.principal,
            &*$entry.host,
            format_variant(Operation::from_code($entry.operation), $entry.operation),
            format_variant(Permission::from_code($entry.permission_type), $entry.permission_type),
        ]
    };
}

impl AclsArguments {
    fn collect_resources(&self) -> Vec<(ResourceType, &str)> {
        let names_by_resource_type = [
            (ResourceType::Topic, &self.topic),
            (ResourceType::Group, &self.group),
            (ResourceType::TransactionalId, &self.transactional_id),
        ];
        let named_resources =
            names_by_resource_type.into_iter().flat_map(|(resource_type, names)| {
                names.iter().map(move |resource_name| (resource_type, resource_name.trim()))
            });
        named_resources
            .chain(self.cluster.then_some((ResourceType::Cluster, CLUSTER_NAME)))
            .collect()
    }

    fn get_operations(&self, resource_type: ResourceType) -> Vec<Operation> {
        use Operation::*;
        match (resource_type, self.producer, self.consumer) {
            (ResourceType::Topic, true, true) => vec![Read, Write, Describe, Create],
            (ResourceType::Topic, true, _) => vec![Write, Describe, Create],
            (ResourceType::Topic, _, true) => vec![Read, Describe],
            (ResourceType::TransactionalId, true, _) => vec![Write, Describe],
            (ResourceType::Group, _, true) => vec![Read],
            _ => self.operation.clone(),
        }
    }

    fn build_acls(&self) -> anyhow::Result<Vec<Acl>> {
        let mut acls = Vec::new();
        let wildcard_hosts = ["*".to_string()];
        let permission_rules = [
            (Permission::Allow, &self.allow_principal, &self.allow_host),
            (Permission::Deny, &self.deny_principal, &self.deny_host),
        ];
        for (resource_type, name) in self.collect_resources() {
            require_flags(
                !self.get_operations(resource_type).is_empty(),
                "--operation, --producer or --consumer, for each resource",
            )?;
            let pattern_type = self
                .resource_pattern_type
                .filter(|_| resource_type != ResourceType::Cluster)
                .unwrap_or(PatternType::Literal);
            for (permission, principals, hosts) in permission_rules {
                let hosts = if hosts.is_empty() { &wildcard_hosts[..] } else { hosts };
                for (principal, host) in principals
                    .iter()
                    .flat_map(|principal| hosts.iter().map(move |host| (principal, host)))
                {
                    let build_acl = |operation| Acl {
                        resource_type,
                        name: name.into(),
                        pattern_type,
                        principal: principal.trim().into(),
                        host: host.trim().into(),
                        operation,
                        permission,
                    };
                    acls.extend(self.get_operations(resource_type).into_iter().map(build_acl));
                }
            }
        }
        require_flags(
            !acls.is_empty(),
            "--allow-principal or --deny-principal, and --topic, --group, --transactional-id or --cluster",
        )?;
        Ok(acls)
    }

    fn list_acls(&self, cluster: &mut ClusterClient) -> anyhow::Result<Vec<Vec<Value>>> {
        let request = DescribeAclsRequest::default()
            .with_resource_name_filter(None)
            .with_principal_filter(None)
            .with_host_filter(None);
        let request = request
            .with_resource_type_filter(FILTER_ANY)
            .with_operation(FILTER_ANY)
            .with_permission_type(FILTER_ANY);
        let response = cluster.send_request(&request.with_pattern_type_filter(
            self.resource_pattern_type.map_or(FILTER_ANY, |pattern_type| pattern_type as i8),
        ))?;
        check_error_code("DescribeAcls", response.error_code, response.error_message.as_deref())?;
        let requested_resources = self.collect_resources();
        let resources = response.resources.iter().filter(|resource| {
            requested_resources.is_empty()
                || requested_resources.iter().any(|(resource_type, name)| {
                    (*resource_type as i8, *name)
                        == (resource.resource_type, &*resource.resource_name)
                })
        });
        let acl_entries =
            resources.flat_map(|resource| resource.acls.iter().map(move |entry| (resource, entry)));
        let entries = acl_entries.filter(|(_, entry)| {
            self.principal.is_empty() || self.principal.iter().any(|name| *name == *entry.principal)
        });
        Ok(entries.map(|(resource, entry)| acl_row!(resource, entry)).collect())
    }
}

fn add_acls(cluster: &mut ClusterClient, acls: &[Acl]) -> anyhow::Result<Vec<Vec<Value>>> {
    acls.iter().try_for_each(Acl::validate).map_err(UsageError)?;
    let acl_creations = acls.iter().map(|acl| {
        AclCreation::default()
            .with_resource_type(acl.resource_type as i8)
            .with_resource_name(to_str_bytes(&acl.name))
            .with_resource_pattern_type(acl.pattern_type as i8)
            .with_principal(to_str_bytes(&acl.principal))
            .with_host(to_str_bytes(&acl.host))
            .with_operation(acl.operation as i8)
            .with_permission_type(acl.permission as i8)
    });
    for result in cluster
        .send_request(&CreateAclsRequest::default().with_creations(acl_creations.collect()))?
        .results
    {
        check_error_code("CreateAcls", result.error_code, result.error_message.as_deref())?;
    }
    let format_debug = |variant: &dyn Debug| format!("{variant:?}");
    Ok(acls
        .iter()
        .map(|acl| {
            row![
                format_debug(&acl.resource_type),
                acl.name,
                format_debug(&acl.pattern_type),
                acl.principal,
                acl.host,
                format_debug(&acl.operation),
                format_debug(&acl.permission)
            ]
        })
        .collect())
}

fn remove_acls(cluster: &mut ClusterClient, acls: &[Acl]) -> anyhow::Result<Vec<Vec<Value>>> {
    let acl_filters = acls.iter().map(|acl| {
        DeleteAclsFilter::default()
            .with_resource_type_filter(acl.resource_type as i8)
            .with_resource_name_filter(Some(to_str_bytes(&acl.name)))
            .with_pattern_type_filter(acl.pattern_type as i8)
            .with_principal_filter(Some(to_str_bytes(&acl.principal)))
            .with_host_filter(Some(to_str_bytes(&acl.host)))
            .with_operation(acl.operation as i8)
            .with_permission_type(acl.permission as i8)
    });
    let mut rows = Vec::new();
    for result in cluster
        .send_request(&DeleteAclsRequest::default().with_filters(acl_filters.collect()))?
        .filter_results
    {
        check_error_code("DeleteAcls", result.error_code, result.error_message.as_deref())?;
        for acl in result.matching_acls {
            check_error_code("DeleteAcls", acl.error_code, acl.error_message.as_deref())?;
            rows.push(acl_row!(acl, acl));
        }
    }
    ensure!(
        !rows.is_empty(),
        "there is no such ACL; run `uringlog acls list` to see the existing ACLs"
    );
    Ok(rows)
}

pub(crate) fn run_acls(arguments: &AclsArguments) -> anyhow::Result<ExitCode> {
    let action =
        select_action(arguments.action, &[arguments.list, arguments.add, arguments.remove])?;
    let has_acl_entry_flags = !arguments.allow_principal.is_empty()
        || !arguments.deny_principal.is_empty()
        || !arguments.operation.is_empty()
        || arguments.producer
        || arguments.consumer;
    reject_inapplicable_flags(
        action,
        &[
            (
                "--allow-principal, --deny-principal, --operation, --producer or --consumer",
                has_acl_entry_flags,
                &[AclAction::Add, AclAction::Remove],
            ),
            ("--principal", !arguments.principal.is_empty(), &[AclAction::List]),
        ],
    )?;
    let acls = if action == AclAction::List { Vec::new() } else { arguments.build_acls()? };
    let cluster = &mut arguments.connection.connect()?;
    let rows = match action {
        AclAction::List => arguments.list_acls(cluster)?,
        AclAction::Add => add_acls(cluster, &acls)?,
        AclAction::Remove => remove_acls(cluster, &acls)?,
    };
    arguments.output.print_table(&COLUMN_NAMES, rows)?;
    Ok(ExitCode::SUCCESS)
}
