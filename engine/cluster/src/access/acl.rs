//! Kafka's ACL bindings, and the filters of DescribeAcls and DeleteAcls.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::NAME_BYTES_MAX;

/// The resource name of the cluster.
pub const CLUSTER_NAME: &str = "kafka-cluster";
/// The filter code that matches any value.
pub const FILTER_ANY: i8 = 1;
/// The filter pattern type that matches every ACL that applies to the named resource.
const PATTERN_MATCH: i8 = 2;

/// Defines an enum whose discriminants are Kafka's consecutive protocol codes.
macro_rules! define_code_enum {
    ($doc:literal $name:ident, $label:literal: $first:ident = $first_code:literal, $($variant:ident),*) => {
        #[doc = $doc]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[allow(missing_docs)]
        pub enum $name { $first = $first_code, $($variant),* }

        impl $name {
            /// All variants, in the order of their codes.
            pub const ALL: &[Self] = &[Self::$first, $(Self::$variant),*];

            /// Returns the variant with Kafka's `code`.
            pub fn from_code(code: i8) -> Result<Self, String> {
                let variant = Self::ALL.iter().find(|variant| **variant as i8 == code);
                variant.copied().ok_or_else(|| format!("unknown ACL {} code {code}", $label))
            }
        }
    };
}

define_code_enum!("The type of resource that an ACL applies to."
    ResourceType, "resource type": Topic = 2, Group, Cluster, TransactionalId, DelegationToken, User);
define_code_enum!("How an ACL's name matches resource names. The literal name `*` matches all."
    PatternType, "pattern type": Literal = 3, Prefixed);
define_code_enum!("Whether an ACL allows or denies its operation."
    Permission, "permission type": Deny = 2, Allow);
define_code_enum!("An operation on a resource."
    Operation, "operation": All = 2, Read, Write, Create, Delete, Alter, Describe, ClusterAction, DescribeConfigs,
    AlterConfigs, IdempotentWrite, CreateTokens, DescribeTokens, TwoPhaseCommit);

/// Allows or denies one operation on a resource pattern, for one principal and host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Acl {
    pub resource_type: ResourceType,
    pub name: String,
    pub pattern_type: PatternType,
    /// The principal as `TYPE:NAME`, such as `User:alice`, or `User:*` for all users.
    pub principal: String,
    /// The client host: an IP address, a network in CIDR notation, or `*` for all hosts.
    pub host: String,
    pub operation: Operation,
    pub permission: Permission,
}

impl Acl {
    /// Rejects an ACL whose `name`, `principal` or `host` could never match, since a `Deny` ACL
    /// with such a value would have no effect.
    pub fn validate(&self) -> Result<(), String> {
        let Self { name, principal, host, .. } = self;
        let longest_name_bytes = name.len().max(principal.len());
        if name.is_empty() {
            Err("the ACL's resource name is empty".into())
        } else if longest_name_bytes > NAME_BYTES_MAX {
            Err(format!(
                "the ACL's resource name or principal has {longest_name_bytes} bytes; the limit is {NAME_BYTES_MAX}"
            ))
        } else if self.resource_type == ResourceType::Cluster && name != CLUSTER_NAME {
            Err(format!(
                "the name of the cluster resource must be {CLUSTER_NAME}, not '{name:.100}'"
            ))
        } else if !principal.contains(':') {
            Err(format!(
                "invalid principal '{principal:.100}': expected TYPE:NAME, such as User:alice"
            ))
        } else if host != "*" && self.parse_network().is_none() {
            Err(format!(
                "invalid host '{host:.100}': expected *, an IP address or a network such as 10.0.0.0/8"
            ))
        } else {
            Ok(())
        }
    }

    /// Returns the network that `host` names, or `None` for `*` or an invalid value.
    pub(super) fn parse_network(&self) -> Option<IpNet> {
        self.host.parse().ok().or(self
            .host
            .parse::<IpAddr>()
            .ok()
            .map(|host| host.to_canonical().into()))
    }
}

/// A DescribeAcls or DeleteAcls filter. The `i8` fields hold Kafka's protocol codes. A `name`,
/// `principal` or `host` of `None` matches any value.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct AclFilter {
    pub resource_type: i8,
    pub name: Option<String>,
    pub pattern_type: i8,
    pub principal: Option<String>,
    pub host: Option<String>,
    pub operation: i8,
    pub permission: i8,
}

impl AclFilter {
    /// Checks that `resource_type`, `pattern_type`, `operation` and `permission` are valid protocol
    /// codes.
    pub fn validate(&self) -> Result<(), String> {
        let parse_filter_code = |code: i8| Some(code).filter(|code| *code != FILTER_ANY);
        parse_filter_code(self.resource_type).map(ResourceType::from_code).transpose()?;
        parse_filter_code(self.pattern_type)
            .filter(|code| *code != PATTERN_MATCH)
            .map(PatternType::from_code)
            .transpose()?;
        parse_filter_code(self.operation).map(Operation::from_code).transpose()?;
        parse_filter_code(self.permission).map(Permission::from_code).transpose().map(drop)
    }

    pub(super) fn matches(&self, acl: &Acl) -> bool {
        let matches_code =
            |filter_code: i8, code: i8| filter_code == FILTER_ANY || filter_code == code;
        let matches_name = |filter_name: &Option<String>, name: &str| {
            filter_name.as_ref().is_none_or(|filter_name| filter_name == name)
        };
        let matches_resource = match (self.pattern_type, &self.name, acl.pattern_type) {
            (PATTERN_MATCH, None, _) => true,
            (PATTERN_MATCH, Some(name), PatternType::Literal) => {
                acl.name == *name || acl.name == "*"
            }
            (PATTERN_MATCH, Some(name), PatternType::Prefixed) => name.starts_with(&acl.name),
            (pattern_type, name, _) => {
                matches_code(pattern_type, acl.pattern_type as i8) && matches_name(name, &acl.name)
            }
        };
        matches_resource
            && matches_code(self.resource_type, acl.resource_type as i8)
            && matches_code(self.operation, acl.operation as i8)
            && matches_code(self.permission, acl.permission as i8)
            && matches_name(&self.principal, &acl.principal)
            && matches_name(&self.host, &acl.host)
    }
}
