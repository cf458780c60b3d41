//! ACL checks for handlers. A topic is authorized before a lookup error is reported, so that an
//! unauthorized client cannot learn whether a topic name exists.

use std::sync::Arc;

use uringlog_cluster::access::{Authorizer, CLUSTER_NAME, Operation, ResourceType};
use uringlog_wire::{ResponseError, TopicRef};

use crate::log_throttle::{self, LogCategory};
use crate::metadata::{Metadata, TopicInfo};

pub(crate) trait Authorize {
    /// Checks that `operation` is allowed on the resource `resource_name`. Otherwise logs the denial, and
    /// returns the authorization error code of `resource_type`.
    fn authorize(
        &self,
        operation: Operation,
        resource_type: ResourceType,
        resource_name: &str,
    ) -> Result<(), ResponseError>;

    fn authorize_cluster(&self, operation: Operation) -> Result<(), ResponseError> {
        self.authorize(operation, ResourceType::Cluster, CLUSTER_NAME)
    }

    /// Authorizes `operation` on `topic`, and returns its metadata.
    fn authorize_topic<'a>(
        &self,
        metadata: &'a Metadata,
        operation: Operation,
        topic: TopicRef<'_>,
    ) -> Result<&'a Arc<TopicInfo>, ResponseError>;

    /// Authorizes `operation` on the topic `name`, and returns the topic's metadata.
    fn authorize_topic_name<'a>(
        &self,
        metadata: &'a Metadata,
        operation: Operation,
        name: &str,
    ) -> Result<&'a Arc<TopicInfo>, ResponseError> {
        self.authorize_topic(metadata, operation, TopicRef::Name(name.as_bytes()))
    }

    /// Checks that `Operation::Create` is allowed on either the cluster or `topic`.
    fn authorize_topic_creation(&self, topic: &str) -> Result<(), ResponseError>;
}

impl Authorize for Authorizer {
    #[inline]
    fn authorize(
        &self,
        operation: Operation,
        resource_type: ResourceType,
        name: &str,
    ) -> Result<(), ResponseError> {
        if self.is_authorized(operation, resource_type, name) {
            Ok(())
        } else {
            Err(report_denial(self, operation, resource_type, name))
        }
    }

    #[inline]
    fn authorize_topic<'a>(
        &self,
        metadata: &'a Metadata,
        operation: Operation,
        topic: TopicRef<'_>,
    ) -> Result<&'a Arc<TopicInfo>, ResponseError> {
        let lookup_result = metadata.find_topic(topic);
        match (lookup_result, topic) {
            _ if self.is_unrestricted() => {}
            (Ok(topic_info), _) => {
                self.authorize(operation, ResourceType::Topic, &topic_info.record.name)?
            }
            (Err(_), TopicRef::Name(name)) => {
                self.authorize(operation, ResourceType::Topic, &String::from_utf8_lossy(name))?
            }
            (Err(_), TopicRef::Id(_)) => {}
        }
        lookup_result
    }

    fn authorize_topic_creation(&self, topic: &str) -> Result<(), ResponseError> {
        if self.is_authorized_on_cluster(Operation::Create) {
            Ok(())
        } else {
            self.authorize(Operation::Create, ResourceType::Topic, topic)
        }
    }
}

#[cold]
fn report_denial(
    authorizer: &Authorizer,
    operation: Operation,
    kind: ResourceType,
    name: &str,
) -> ResponseError {
    if let Some((principal, host)) = authorizer
        .get_principal_and_host()
        .filter(|_| log_throttle::try_acquire_log_permit(LogCategory::AccessDenied))
    {
        tracing::info!(principal, %host, ?operation, ?kind, name = format!("{name:.250}"), "operation denied by ACLs");
    }
    match kind {
        ResourceType::Topic => ResponseError::TopicAuthorizationFailed,
        ResourceType::Group => ResponseError::GroupAuthorizationFailed,
        ResourceType::TransactionalId => ResponseError::TransactionalIdAuthorizationFailed,
        _ => ResponseError::ClusterAuthorizationFailed,
    }
}
