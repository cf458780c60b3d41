//! Handlers for DescribeCluster and DescribeLogDirs.

use uringlog_cluster::access::Operation;
use uringlog_wire::ResponseError;
use uringlog_wire::messages::describe_cluster_response::DescribeClusterBroker;
use uringlog_wire::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use uringlog_wire::messages::*;

use super::authorization::Authorize;
use super::internal::{commands, shard};
use super::metadata::get_cluster_operations;
use super::request_context::{
    RequestContext, ResponseBuilder, build_immediate_response, to_str_bytes,
};

const ENDPOINT_TYPE_BROKERS: i8 = 1;
const ENDPOINT_TYPE_CONTROLLERS: i8 = 2;

pub(super) fn handle_describe_cluster(
    context: &mut RequestContext<'_>,
    request: DescribeClusterRequest,
) -> ResponseBuilder<DescribeClusterResponse> {
    let build_error_response =
        |code: ResponseError| DescribeClusterResponse::default().with_error_code(code.code());
    let brokers = context.get_live_brokers().into_iter().map(|broker| {
        DescribeClusterBroker::default()
            .with_broker_id(broker.id)
            .with_host(to_str_bytes(broker.address.host))
            .with_port(broker.address.port.into())
            .with_rack(broker.rack)
    });
    build_immediate_response(match request.endpoint_type {
        ENDPOINT_TYPE_BROKERS => DescribeClusterResponse::default()
            .with_cluster_id(to_str_bytes(&*context.reactor.metadata.cluster_id))
            .with_controller_id(BrokerId(context.reactor.shared.settings.node_id))
            .with_brokers(brokers.collect())
            .with_cluster_authorized_operations(if request.include_cluster_authorized_operations {
                get_cluster_operations(context.authorizer)
            } else {
                i32::MIN
            }),
        ENDPOINT_TYPE_CONTROLLERS => build_error_response(ResponseError::MismatchedEndpointType),
        _ => build_error_response(ResponseError::UnsupportedEndpointType),
    })
}

pub(super) fn handle_describe_log_dirs(
    context: &mut RequestContext<'_>,
    request: DescribeLogDirsRequest,
) -> ResponseBuilder<DescribeLogDirsResponse> {
    if let Err(code) = context.authorizer.authorize_cluster(Operation::Describe) {
        // Before version 3, `DescribeLogDirsResponse` has no `error_code`, so an unauthorized
        // client gets only an empty `results` list.
        return build_immediate_response(
            DescribeLogDirsResponse::default().with_error_code(if context.header.version >= 3 {
                code.code()
            } else {
                0
            }),
        );
    }
    let metadata = context.reactor.metadata.clone();
    let requested_partitions = super::replicas::select_partitions(
        &metadata,
        request
            .topics
            .map(|topics| topics.into_iter().map(|topic| (topic.topic, topic.partitions))),
    );
    let mut pending_topics = Vec::new();
    for (name, partition_indexes) in requested_partitions {
        let response_handles =
            Vec::from_iter(partition_indexes.into_iter().map(|partition_index| {
                let route = metadata
                    .find_topic_by_name(&name)
                    .and_then(|topic| topic.get_local_route(partition_index));
                (
                    partition_index,
                    context.send_partition_request(route, shard::get_partition_size()),
                )
            }));
        pending_topics.push((name, response_handles));
    }
    let disk_handle = context.submit_command(Ok(commands::describe_disk_space()));
    Box::new(|responses, reactor| {
        // The response omits a partition whose size request failed because it is missing or
        // offline.
        let topics = pending_topics.into_iter().filter_map(|(name, response_handles)| {
            let partitions =
                Vec::from_iter(response_handles.into_iter().filter_map(|(index, handle)| {
                    let size_bytes = responses.take(handle).ok()?;
                    Some(
                        DescribeLogDirsPartition::default()
                            .with_partition_index(index)
                            .with_partition_size(size_bytes as i64),
                    )
                }));
            (!partitions.is_empty()).then(|| {
                DescribeLogDirsTopic::default()
                    .with_name(to_str_bytes(name).into())
                    .with_partitions(partitions)
            })
        });
        let data_directory = &reactor.shared.settings.data_directory;
        let result = DescribeLogDirsResult::default().with_topics(topics.collect()).with_log_dir(
            to_str_bytes(
                std::path::absolute(data_directory)
                    .as_ref()
                    .unwrap_or(data_directory)
                    .to_string_lossy(),
            ),
        );
        let result = match responses.take(disk_handle) {
            Ok(disk_usage) => result
                .with_total_bytes(disk_usage.total_bytes as i64)
                .with_usable_bytes(disk_usage.free_bytes as i64),
            Err(_) => result.with_error_code(ResponseError::KafkaStorageError.code()),
        };
        DescribeLogDirsResponse::default().with_results(vec![result])
    })
}
