//! Authorization by the rules of Kafka's `StandardAuthorizer`: a `Deny` ACL overrides any `Allow` ACL, and an
//! operation that no ACL allows is denied.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::{AccessMetadata, CLUSTER_NAME, Operation, PatternType, Permission, ResourceType};

#[derive(Debug)]
struct AclEntry {
    network: Option<IpNet>,
    operation: Operation,
    permission: Permission,
}

/// The ACL entries of one resource, by principal.
type EntriesByPrincipal = HashMap<String, Vec<AclEntry>>;

/// The ACL entries of one resource type, by resource name.
#[derive(Debug, Default)]
struct ResourceIndex {
    literal_resources: HashMap<String, EntriesByPrincipal>,
    prefixed_resources: HashMap<String, EntriesByPrincipal>,
    prefix_lengths: BTreeSet<usize>,
}

/// An index of the ACLs in an [`AccessMetadata`], which makes the cost of authorization independent
/// of the ACL count.
#[derive(Debug, Default)]
pub struct AclIndex {
    /// The `AccessMetadata` from which this index was built.
    pub access_metadata: Arc<AccessMetadata>,
    resource_indexes: [ResourceIndex; ResourceType::ALL.len()],
}

fn get_type_index(resource_type: ResourceType) -> usize {
    resource_type as usize - ResourceType::Topic as usize
}

impl AclIndex {
    /// Builds the index of `access_metadata`.
    pub fn new(access_metadata: Arc<AccessMetadata>) -> Self {
        let mut resource_indexes = Self::default().resource_indexes;
        for acl in &access_metadata.acls {
            let ResourceIndex { literal_resources, prefixed_resources, prefix_lengths } =
                &mut resource_indexes[get_type_index(acl.resource_type)];
            prefix_lengths
                .extend((acl.pattern_type == PatternType::Prefixed).then_some(acl.name.len()));
            let resources = if acl.pattern_type == PatternType::Literal {
                literal_resources
            } else {
                prefixed_resources
            };
            let acl_entry = AclEntry {
                network: acl.parse_network(),
                operation: acl.operation,
                permission: acl.permission,
            };
            resources
                .entry(acl.name.clone())
                .or_default()
                .entry(acl.principal.clone())
                .or_default()
                .push(acl_entry);
        }
        Self { access_metadata, resource_indexes }
    }
}

#[derive(Debug)]
struct AuthorizationContext {
    acl_index: Arc<AclIndex>,
    principal: String,
    host: IpAddr,
    /// The value of `allow.everyone.if.no.acl.found`.
    allows_if_no_acl: bool,
}

/// Authorizes the operations of one client. The default value allows every operation.
#[derive(Clone, Debug, Default)]
pub struct Authorizer(Option<Arc<AuthorizationContext>>);

/// Compares by identity: two authorizers are equal if both are unrestricted, or one is a clone of the other.
impl PartialEq for Authorizer {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }
}

impl Authorizer {
    /// Creates the authorizer for `principal` connecting from `host`.
    pub fn new(
        acl_index: Arc<AclIndex>,
        principal: String,
        host: IpAddr,
        allows_if_no_acl: bool,
    ) -> Self {
        Self(Some(Arc::new(AuthorizationContext { acl_index, principal, host, allows_if_no_acl })))
    }

    /// Returns the client's principal and host, or `None` if the authorizer is unrestricted.
    pub fn get_principal_and_host(&self) -> Option<(&str, IpAddr)> {
        self.0.as_ref().map(|context| (&*context.principal, context.host))
    }

    /// Whether every operation is allowed without consulting the ACLs.
    #[inline]
    pub fn is_unrestricted(&self) -> bool {
        self.0.is_none()
    }

    /// Whether the client may perform `operation` on the resource `resource_name`.
    #[inline]
    pub fn is_authorized(
        &self,
        operation: Operation,
        resource_type: ResourceType,
        resource_name: &str,
    ) -> bool {
        self.0.as_ref().is_none_or(|context| {
            context.is_authorized(operation, resource_type, resource_name, true)
        })
    }

    /// Whether the client may perform `operation` on the cluster resource.
    pub fn is_authorized_on_cluster(&self, operation: Operation) -> bool {
        self.is_authorized(operation, ResourceType::Cluster, CLUSTER_NAME)
    }

    /// Whether the client may perform `operation` on at least one possible resource of `resource_type`.
    pub fn is_authorized_by_resource_type(
        &self,
        operation: Operation,
        resource_type: ResourceType,
    ) -> bool {
        let Some(context) = &self.0 else { return true };
        let ResourceIndex { literal_resources, prefixed_resources, .. } =
            &context.acl_index.resource_indexes[get_type_index(resource_type)];
        let has_matching_entry = |(_, entries_by_principal): &(_, &EntriesByPrincipal)| {
            context.find_matching_entries(entries_by_principal).next().is_some()
        };
        // No ACL has an empty name, so the empty name represents a resource that only wildcard ACLs match.
        context.is_authorized(operation, resource_type, "", true)
            || literal_resources.iter().filter(has_matching_entry).any(|(resource_name, _)| {
                context.is_authorized(operation, resource_type, resource_name, true)
            })
            || prefixed_resources.iter().filter(has_matching_entry).any(|(resource_name, _)| {
                context.is_authorized(operation, resource_type, resource_name, false)
            })
    }

    /// Returns the operations allowed on the resource `resource_name`, as a bit set indexed by Kafka's operation codes.
    pub fn get_authorized_operations(
        &self,
        resource_type: ResourceType,
        resource_name: &str,
    ) -> i32 {
        use Operation::*;
        let supported_operations: &[_] = match resource_type {
            ResourceType::Topic => {
                &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs]
            }
            ResourceType::Group => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            _ => &[
                Create,
                Alter,
                Describe,
                ClusterAction,
                DescribeConfigs,
                AlterConfigs,
                IdempotentWrite,
            ],
        };
        supported_operations
            .iter()
            .filter(|operation| self.is_authorized(**operation, resource_type, resource_name))
            .map(|operation| 1 << *operation as i32)
            .sum()
    }
}

impl AuthorizationContext {
    fn find_matching_entries<'a>(
        &self,
        entries_by_principal: &'a EntriesByPrincipal,
    ) -> impl Iterator<Item = &'a AclEntry> {
        let principal_entries = [&*self.principal, "User:*"]
            .into_iter()
            .filter_map(|resource_name| entries_by_principal.get(resource_name));
        principal_entries
            .flatten()
            .filter(|entry| entry.network.is_none_or(|network| network.contains(&self.host)))
    }

    /// Whether the ACLs allow `operation` on the resource `resource_name`. If `is_exact_name` is false,
    /// `resource_name` is a prefix, and literal ACLs for `resource_name` are ignored.
    fn is_authorized(
        &self,
        operation: Operation,
        resource_type: ResourceType,
        resource_name: &str,
        is_exact_name: bool,
    ) -> bool {
        use Operation::*;
        let ResourceIndex { literal_resources, prefixed_resources, prefix_lengths } =
            &self.acl_index.resource_indexes[get_type_index(resource_type)];
        let prefixed_entries =
            prefix_lengths.range(..=resource_name.len()).filter_map(|prefix_length| {
                prefixed_resources.get(resource_name.get(..*prefix_length)?)
            });
        let mut has_acl = false;
        let mut is_allowed = false;
        for entries in literal_resources
            .get(resource_name)
            .filter(|_| is_exact_name)
            .into_iter()
            .chain(literal_resources.get("*"))
            .chain(prefixed_entries)
        {
            has_acl = true;
            for entry in self.find_matching_entries(entries) {
                let matches_operation = entry.operation == All || entry.operation == operation;
                let is_implied = matches!(
                    (entry.operation, operation),
                    (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
                );
                match entry.permission {
                    Permission::Deny if matches_operation => return false,
                    Permission::Deny => {}
                    Permission::Allow => is_allowed |= matches_operation || is_implied,
                }
            }
        }
        is_allowed || (self.allows_if_no_acl && !has_acl)
    }
}
