//! The handler for the Metadata API. The response is built after topic auto-creation completes, and
//! includes the new topics.

use foldhash::HashSet;
use uringlog_cluster::access::{Authorizer, CLUSTER_NAME, Operation, ResourceType};
use uringlog_cluster::admin::NewTopic;
use uringlog_cluster::image::{BrokerState, NodeId};
use uringlog_storage::raw::{check_topic_name, is_reserved_topic_name};
use uringlog_wire::messages::metadata_request::MetadataRequestTopic;
use uringlog_wire::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use uringlog_wire::messages::{BrokerId, MetadataRequest, MetadataResponse};
use uringlog_wire::{ResponseError, TopicRef};

use super::authorization::Authorize;
use super::internal::ResponseHandle;
use super::internal::commands::{self, CreatedTopic};
use super::request_context::{RequestContext, ResponseBuilder, to_str_bytes};
use crate::context::ReactorContext;
use crate::metadata::TopicInfo;

pub(super) fn handle_metadata(
    context: &mut RequestContext<'_>,
    mut request: MetadataRequest,
) -> ResponseBuilder<MetadataResponse> {
    let mut seen_topics = HashSet::default();
    // In Metadata version 0, an empty `topics` list requests every topic.
    let requested_topics =
        request.topics.take().filter(|topics| context.header.version > 0 || !topics.is_empty());
    let allows_auto_create =
        request.allow_auto_topic_creation && context.reactor.shared.settings.auto_create_topics;
    let requested_topics: Option<Vec<_>> = requested_topics.map(|topics| {
        let unique_topics = topics
            .into_iter()
            .filter(|topic| seen_topics.insert((topic.name.clone(), topic.topic_id)));
        unique_topics
            .map(|topic| {
                (
                    allows_auto_create.then(|| create_topic_if_missing(context, &topic)).flatten(),
                    topic,
                )
            })
            .collect()
    });
    let live_brokers = context.get_live_brokers();
    let version = context.header.version;
    let authorizer = context.authorizer.clone();

    Box::new(move |responses, reactor| {
        let mut topics: Vec<_> = match requested_topics {
            None => describe_all_topics(&authorizer, reactor),
            Some(requested_topics) => {
                Iterator::collect(requested_topics.into_iter().map(|(creation_handle, topic)| {
                    let creation_error = creation_handle
                        .and_then(|response_handle| responses.take(response_handle).err());
                    match authorizer.authorize_topic(
                        &reactor.metadata,
                        Operation::Describe,
                        get_topic_ref(&topic),
                    ) {
                        Ok(topic_info) => describe_topic(topic_info, reactor),
                        Err(code) => build_topic_error(
                            topic,
                            creation_error.map_or(code, |error| error.code),
                            version,
                        ),
                    }
                }))
            }
        };
        if request.include_topic_authorized_operations {
            for topic in topics
                .iter_mut()
                .filter(|topic| topic.error_code != ResponseError::TopicAuthorizationFailed.code())
            {
                topic.topic_authorized_operations = topic.name.as_ref().map_or(0, |topic_name| {
                    authorizer.get_authorized_operations(ResourceType::Topic, topic_name)
                });
            }
        }
        let brokers = live_brokers.into_iter().map(|broker| {
            MetadataResponseBroker::default()
                .with_node_id(broker.id)
                .with_host(to_str_bytes(broker.address.host))
                .with_port(broker.address.port.into())
                .with_rack(broker.rack)
        });
        // Every node accepts admin requests, so each reports itself as the controller.
        let mut response = MetadataResponse::default()
            .with_brokers(brokers.collect())
            .with_cluster_id(Some(to_str_bytes(&*reactor.metadata.cluster_id)))
            .with_controller_id(BrokerId(reactor.shared.settings.node_id))
            .with_topics(topics);
        if request.include_cluster_authorized_operations {
            response.cluster_authorized_operations = get_cluster_operations(&authorizer);
        }
        response
    })
}

/// Returns the `cluster_authorized_operations` bit field, which is 0 without Describe permission.
pub(super) fn get_cluster_operations(authorizer: &Authorizer) -> i32 {
    if authorizer.is_authorized_on_cluster(Operation::Describe) {
        authorizer.get_authorized_operations(ResourceType::Cluster, CLUSTER_NAME)
    } else {
        0
    }
}

fn get_topic_ref(topic: &MetadataRequestTopic) -> TopicRef<'_> {
    match &topic.name {
        Some(name) if topic.topic_id.is_nil() => TopicRef::Name(name.as_bytes()),
        _ => TopicRef::Id(topic.topic_id),
    }
}

/// Submits a command to create `topic` if it does not exist and its name is not reserved.
fn create_topic_if_missing(
    context: &mut RequestContext<'_>,
    topic: &MetadataRequestTopic,
) -> Option<ResponseHandle<CreatedTopic>> {
    let is_topic_missing = context
        .authorizer
        .authorize_topic(&context.reactor.metadata, Operation::Describe, get_topic_ref(topic))
        .err()
        == Some(ResponseError::UnknownTopicOrPartition);
    let name =
        topic.name.as_ref().filter(|name| is_topic_missing && !is_reserved_topic_name(name))?;
    let command =
        commands::create_topic(NewTopic { name: name.to_string(), ..NewTopic::default() });
    let authorization_result = context.authorizer.authorize_topic_creation(name);
    Some(context.submit_command(authorization_result.map(|()| command).map_err(Into::into)))
}

/// Describes every topic on which `authorizer` allows `Operation::Describe`, sorted by name.
fn describe_all_topics(
    authorizer: &Authorizer,
    reactor: &ReactorContext,
) -> Vec<MetadataResponseTopic> {
    let mut authorized_topics = Vec::from_iter(reactor.metadata.iter_topics().filter(|topic| {
        authorizer.is_authorized(Operation::Describe, ResourceType::Topic, &topic.record.name)
    }));
    authorized_topics.sort_unstable_by_key(|topic| &topic.record.name);
    authorized_topics.into_iter().map(|topic| describe_topic(topic, reactor)).collect()
}

fn describe_topic(topic: &TopicInfo, reactor: &ReactorContext) -> MetadataResponseTopic {
    let convert_node_ids =
        |nodes: &[NodeId]| Vec::from_iter(nodes.iter().map(|node| BrokerId(node.0)));
    let describe_partition = |index: u32| {
        let partition = MetadataResponsePartition::default()
            .with_partition_index(index as i32)
            .with_leader_epoch(topic.get_leader_epoch(index).0);
        let registration = &topic.get_registrations()[index as usize];
        let offline_replicas =
            Vec::from_iter(registration.replicas.iter().copied().filter(|node| {
                reactor.metadata.image.get_broker_state(*node) == BrokerState::Fenced
            }));
        partition
            .with_error_code(
                registration.leader.map_or(ResponseError::LeaderNotAvailable.code(), |_| 0),
            )
            .with_leader_id(BrokerId(registration.leader.map_or(-1, |node| node.0)))
            .with_replica_nodes(convert_node_ids(&registration.replicas))
            .with_isr_nodes(convert_node_ids(&registration.isr))
            .with_offline_replicas(convert_node_ids(&offline_replicas))
    };
    MetadataResponseTopic::default()
        .with_name(Some(to_str_bytes(&topic.record.name).into()))
        .with_topic_id(topic.record.id.0)
        .with_is_internal(topic.is_internal())
        .with_partitions((0..topic.record.partition_count).map(describe_partition).collect())
}

fn build_topic_error(
    topic: MetadataRequestTopic,
    error_code: ResponseError,
    version: i16,
) -> MetadataResponseTopic {
    let code = match error_code {
        ResponseError::UnknownTopicId | ResponseError::TopicAuthorizationFailed => error_code,
        _ if topic.name.as_ref().is_some_and(|name| check_topic_name(name).is_err()) => {
            ResponseError::InvalidTopicException
        }
        // The topic was deleted after the create command returned TOPIC_ALREADY_EXISTS.
        ResponseError::TopicAlreadyExists => ResponseError::UnknownTopicOrPartition,
        ResponseError::KafkaStorageError | ResponseError::RequestTimedOut => {
            ResponseError::LeaderNotAvailable
        }
        _ => error_code,
    };
    let name = topic.name.or_else(|| (version < 12).then(Default::default));
    let response = MetadataResponseTopic::default().with_error_code(code.code());
    response.with_name(name).with_topic_id(topic.topic_id)
}
