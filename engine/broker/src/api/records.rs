//! The handler for DeleteRecords.

use uringlog_cluster::access::Operation;
use uringlog_storage::Offset;
use uringlog_wire::ResponseError;
use uringlog_wire::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use uringlog_wire::messages::{DeleteRecordsRequest, DeleteRecordsResponse};

use super::authorization::Authorize;
use super::errors::get_error_code;
use super::internal::shard;
use super::request_context::{RequestContext, ResponseBuilder};

/// The sentinel offset that requests deletion up to the high watermark.
const HIGH_WATERMARK_SENTINEL: i64 = -1;

pub(super) fn handle_delete_records(
    context: &mut RequestContext<'_>,
    request: DeleteRecordsRequest,
) -> ResponseBuilder<DeleteRecordsResponse> {
    context.set_timeout(request.timeout_ms);
    let metadata = context.reactor.metadata.clone();
    let mut pending_topics = Vec::new();
    for topic in request.topics {
        let response_handles = Vec::from_iter(topic.partitions.iter().map(|partition| {
            let route = context
                .authorizer
                .authorize_topic_name(&metadata, Operation::Delete, &topic.name)
                .and_then(|topic| {
                    let route = topic.get_leader_route(partition.partition_index, -1)?;
                    (!topic.config.is_compact_only())
                        .then_some(route)
                        .ok_or(ResponseError::PolicyViolation)
                });
            let offset =
                (partition.offset != HIGH_WATERMARK_SENTINEL).then_some(Offset(partition.offset));
            let response_handle =
                context.send_partition_request(route, shard::delete_records(offset));
            (partition.partition_index, response_handle)
        }));
        pending_topics.push((topic.name, response_handles));
    }
    Box::new(|responses, _| {
        let topic_results = pending_topics.into_iter().map(|(name, response_handles)| {
            let partition_results = response_handles.into_iter().map(|(index, response_handle)| {
                let result = responses.take_with_error_code(response_handle);
                DeleteRecordsPartitionResult::default()
                    .with_partition_index(index)
                    .with_low_watermark(
                        result.ok().flatten().map_or(-1, |log_start_offset| log_start_offset.0),
                    )
                    .with_error_code(get_error_code(&result))
            });
            DeleteRecordsTopicResult::default()
                .with_name(name)
                .with_partitions(partition_results.collect())
        });
        DeleteRecordsResponse::default().with_topics(topic_results.collect())
    })
}
