//! Handlers for ListOffsets and OffsetForLeaderEpoch.

use foldhash::HashMap;
use uringlog_cluster::access::Operation;
use uringlog_storage::raw::{LeaderEpoch, OffsetLookupResult, OffsetQuery};
use uringlog_wire::ResponseError;
use uringlog_wire::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use uringlog_wire::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use uringlog_wire::messages::{
    ListOffsetsRequest, ListOffsetsResponse, OffsetForLeaderEpochRequest,
    OffsetForLeaderEpochResponse,
};

use super::authorization::Authorize;
use super::internal::{InternalResponses, ResponseHandle, shard};
use super::request_context::{RequestContext, ResponseBuilder};

/// Converts the `timestamp` of a ListOffsets request to an `OffsetQuery`. Each negative sentinel
/// has a minimum `version`. Returns `None` for a tiered storage query, which never matches an
/// offset.
fn parse_offset_query(timestamp: i64, version: i16) -> Result<Option<OffsetQuery>, ResponseError> {
    Ok(match (timestamp, version) {
        (0.., _) => Some(OffsetQuery::Timestamp(timestamp)),
        (-1, _) => Some(OffsetQuery::Latest),
        (-2, _) | (-4, 8..) => Some(OffsetQuery::Earliest),
        (-3, 7..) => Some(OffsetQuery::MaxTimestamp),
        // -5 requests the latest tiered offset, and -6 the earliest offset pending upload.
        (-5, 9..) | (-6, 11..) => None,
        _ => return Err(ResponseError::UnsupportedVersion),
    })
}

type LookupResult = Result<Option<OffsetLookupResult>, ResponseError>;

/// Applies `read_committed` isolation: limits `lookup_result`, the result for `timestamp`, to the
/// last stable offset in `last_stable_lookup`.
fn limit_to_last_stable_offset(
    timestamp: i64,
    lookup_result: LookupResult,
    last_stable_lookup: LookupResult,
) -> LookupResult {
    let end_offset = lookup_result.and(last_stable_lookup)?;
    Ok(match timestamp {
        -1 => end_offset,
        -2 | -4 => lookup_result?,
        _ => lookup_result?.filter(|lookup| {
            end_offset.is_some_and(|end_offset| lookup.offset < end_offset.offset)
        }),
    })
}

/// The outstanding lookups for one partition of a ListOffsets request.
struct PendingOffsetLookup {
    partition_index: i32,
    timestamp: i64,
    lookup: ResponseHandle<Option<OffsetLookupResult>>,
    /// The lookup of the last stable offset. `Some` only under `read_committed` isolation.
    last_stable_lookup: Option<ResponseHandle<Option<OffsetLookupResult>>>,
}

impl PendingOffsetLookup {
    fn build_response(
        self,
        responses: &mut InternalResponses,
        version: i16,
    ) -> ListOffsetsPartitionResponse {
        let mut result = responses.take_with_error_code(self.lookup);
        if let Some(last_stable_lookup) = self.last_stable_lookup {
            result = limit_to_last_stable_offset(
                self.timestamp,
                result,
                responses.take_with_error_code(last_stable_lookup),
            );
        }
        let response =
            ListOffsetsPartitionResponse::default().with_partition_index(self.partition_index);
        match result {
            Err(ResponseError::OffsetNotAvailable) if version < 5 => {
                response.with_error_code(ResponseError::LeaderNotAvailable.code())
            }
            Err(code) => response.with_error_code(code.code()),
            Ok(Some(lookup)) if parse_offset_query(self.timestamp, version) != Ok(None) => response
                .with_offset(lookup.offset.0)
                .with_timestamp(lookup.timestamp_ms.unwrap_or(-1))
                .with_leader_epoch(if version >= 4 { lookup.leader_epoch.0 } else { -1 }),
            Ok(_) => response,
        }
    }
}

pub(super) fn handle_list_offsets(
    context: &mut RequestContext<'_>,
    request: ListOffsetsRequest,
) -> ResponseBuilder<ListOffsetsResponse> {
    context.set_timeout(request.timeout_ms);
    let metadata = context.reactor.metadata.clone();
    let version = context.header.version;
    let is_read_committed = request.isolation_level == 1;
    let mut occurrence_counts = HashMap::<_, usize>::default();
    for topic in &request.topics {
        for partition in &topic.partitions {
            *occurrence_counts.entry((&topic.name, partition.partition_index)).or_default() += 1;
        }
    }
    let mut pending_topics = Vec::new();
    for topic in &request.topics {
        let pending_lookups = topic.partitions.iter().map(|partition| {
            let partition_index = partition.partition_index;
            let query = parse_offset_query(partition.timestamp, version);
            let route = match query {
                _ if occurrence_counts[&(&topic.name, partition_index)] > 1 => {
                    Err(ResponseError::InvalidRequest)
                }
                Err(code) => Err(code),
                Ok(_) => context
                    .authorizer
                    .authorize_topic_name(&metadata, Operation::Describe, &topic.name)
                    .and_then(|topic| {
                        topic.get_leader_route(partition_index, partition.current_leader_epoch)
                    }),
            };
            let query = query.ok().flatten().unwrap_or(OffsetQuery::Latest);
            let lookup = context.send_partition_request(route, shard::find_offset(query));
            let last_stable_lookup = is_read_committed.then(|| {
                context.send_partition_request(route, shard::find_offset(OffsetQuery::LastStable))
            });
            PendingOffsetLookup {
                partition_index,
                timestamp: partition.timestamp,
                lookup,
                last_stable_lookup,
            }
        });
        pending_topics.push((topic.name.clone(), Vec::from_iter(pending_lookups)));
    }
    Box::new(move |responses, _| {
        let topic_responses = pending_topics.into_iter().map(|(name, lookups)| {
            let partition_responses =
                lookups.into_iter().map(|lookup| lookup.build_response(responses, version));
            ListOffsetsTopicResponse::default()
                .with_name(name)
                .with_partitions(partition_responses.collect())
        });
        ListOffsetsResponse::default().with_topics(topic_responses.collect())
    })
}

pub(super) fn handle_offset_for_leader_epoch(
    context: &mut RequestContext<'_>,
    request: OffsetForLeaderEpochRequest,
) -> ResponseBuilder<OffsetForLeaderEpochResponse> {
    let metadata = context.reactor.metadata.clone();
    let mut pending_topics = Vec::new();
    for topic in request.topics {
        let response_handles = Vec::from_iter(topic.partitions.iter().map(|partition| {
            let route = context
                .authorizer
                .authorize_topic_name(&metadata, Operation::Describe, &topic.topic)
                .and_then(|topic| {
                    topic.get_leader_route(partition.partition, partition.current_leader_epoch)
                });
            let lookup_request = shard::find_epoch_end_offset(LeaderEpoch(partition.leader_epoch));
            (partition.partition, context.send_partition_request(route, lookup_request))
        }));
        pending_topics.push((topic.topic, response_handles));
    }
    Box::new(|responses, _| {
        let topics = pending_topics.into_iter().map(|(name, response_handles)| {
            let partitions = response_handles.into_iter().map(|(index, handle)| {
                let response = EpochEndOffset::default().with_partition(index);
                match responses.take_with_error_code(handle) {
                    Err(code) => response.with_error_code(code.code()),
                    Ok(Some(epoch_end)) => response
                        .with_leader_epoch(epoch_end.leader_epoch.0)
                        .with_end_offset(epoch_end.offset.0),
                    Ok(None) => response,
                }
            });
            OffsetForLeaderTopicResult::default()
                .with_topic(name)
                .with_partitions(partitions.collect())
        });
        OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
    })
}
