//! The handler for FindCoordinator.

use uringlog_cluster::access::{Operation, ResourceType};
use uringlog_cluster::find_coordinator_partition;
use uringlog_wire::ResponseError;
use uringlog_wire::messages::find_coordinator_response::Coordinator;
use uringlog_wire::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use uringlog_wire::protocol::StrBytes;

use super::authorization::Authorize;
use super::internal::commands;
use super::request_context::{RequestContext, ResponseBuilder, to_str_bytes};
use crate::context::ReactorContext;
use crate::internal_topics;

/// Handles FindCoordinator, and creates the internal topics on first use. A group needs
/// `OFFSETS_TOPIC`. A transactional id also needs `TRANSACTIONS_TOPIC`.
pub(super) fn handle_find_coordinator(
    context: &mut RequestContext<'_>,
    request: FindCoordinatorRequest,
) -> ResponseBuilder<FindCoordinatorResponse> {
    let required_topic_names = match request.key_type {
        0 => &internal_topics::INTERNAL_TOPIC_NAMES[..1],
        1 => &internal_topics::INTERNAL_TOPIC_NAMES,
        _ => &[],
    };
    let authorizer = context.authorizer.clone();
    let version = context.header.version;
    let resource_type =
        if request.key_type == 1 { ResourceType::TransactionalId } else { ResourceType::Group };
    let coordinator_keys = if version >= 4 {
        &request.coordinator_keys[..]
    } else {
        std::slice::from_ref(&request.key)
    };
    let is_authorized = authorizer.is_unrestricted()
        || coordinator_keys
            .iter()
            .any(|key| authorizer.is_authorized(Operation::Describe, resource_type, key));
    let mut creation_handles = Vec::new();
    for topic_name in required_topic_names {
        if is_authorized && context.reactor.metadata.find_topic_by_name(topic_name).is_err() {
            let topic =
                internal_topics::build_internal_topic(topic_name, &context.reactor.shared.settings);
            creation_handles.push(context.submit_command(Ok(commands::create_topic(topic))));
        }
    }
    let brokers = context.get_live_brokers();
    Box::new(move |responses, reactor| {
        let creation_error_message = creation_handles
            .into_iter()
            .filter_map(|response_handle| responses.take(response_handle).err())
            .find(|error| error.code != ResponseError::TopicAlreadyExists)
            .and_then(|error| error.message);
        let message =
            to_str_bytes(creation_error_message.unwrap_or_else(
                || match required_topic_names.last() {
                    Some(topic) => format!("the coordinator's partition of {topic} has no leader"),
                    None => format!(
                        "key_type {} is not supported; this broker has no share groups",
                        request.key_type
                    ),
                },
            ));
        let resolve_coordinator = |key: StrBytes| {
            let node_id = find_coordinator_node(reactor, required_topic_names, &key);
            let broker = brokers
                .iter()
                .find(|broker| Some(broker.id.0) == node_id)
                .ok_or(ResponseError::CoordinatorNotAvailable);
            let result = authorizer.authorize(Operation::Describe, resource_type, &key).and(broker);
            let coordinator = Coordinator::default().with_key(key).with_error_message(None);
            match result {
                Ok(broker) => coordinator
                    .with_node_id(broker.id)
                    .with_host(to_str_bytes(&broker.address.host))
                    .with_port(broker.address.port.into()),
                Err(code) => coordinator
                    .with_error_code(code.code())
                    .with_error_message(code.is_retriable().then(|| message.clone()))
                    .with_node_id((-1).into())
                    .with_port(-1),
            }
        };
        let response = FindCoordinatorResponse::default();
        if version >= 4 {
            return response.with_coordinators(
                request.coordinator_keys.into_iter().map(resolve_coordinator).collect(),
            );
        }
        let coordinator = resolve_coordinator(request.key);
        let response = response
            .with_error_code(coordinator.error_code)
            .with_error_message(coordinator.error_message);
        response
            .with_node_id(coordinator.node_id)
            .with_host(coordinator.host)
            .with_port(coordinator.port)
    })
}

/// Returns the id of the node that leads the partition for `key` in the last of `required_topic_names`.
/// Returns `None` if any of `required_topic_names` is missing, or the partition has no leader.
fn find_coordinator_node(
    reactor: &ReactorContext,
    required_topic_names: &[&str],
    key: &str,
) -> Option<i32> {
    let metadata = &*reactor.metadata;
    if required_topic_names.iter().any(|name| metadata.find_topic_by_name(name).is_err()) {
        return None;
    }
    let partition = find_coordinator_partition(metadata, required_topic_names.last()?, key)?;
    metadata
        .find_leader_route(partition)
        .map(|_| reactor.shared.settings.node_id)
        .or_else(|| Some(metadata.find_leader_connection(partition)?.0.node.0))
}
