//! Typed requests to the shard that owns a partition.

use uringlog_cluster::admin::ApiError;
use uringlog_storage::Offset;
use uringlog_storage::raw::{
    LeaderEpoch, OffsetLookupResult, OffsetQuery, ProducerState, ShardRequest, ShardResponse,
};

use super::{TypedRequest, reject_response};
use crate::api::errors::map_storage_error;
use crate::context::InternalResponse;

pub(in crate::api) type TypedShardRequest<T> = TypedRequest<ShardRequest, T>;

fn decode_shard_response(response: InternalResponse) -> Result<ShardResponse, ApiError> {
    match response {
        InternalResponse::Shard(result) => {
            result.map_err(|error| map_storage_error(&error, true).into())
        }
        unexpected_response => {
            Err(reject_response("InternalResponse::Shard", &unexpected_response))
        }
    }
}

/// Builds a request that yields the offset that `query` selects, or `None` if no record matches.
pub(in crate::api) fn find_offset(
    query: OffsetQuery,
) -> TypedShardRequest<Option<OffsetLookupResult>> {
    pair_with_response!(
        ShardRequest::FindOffset(query),
        decode_shard_response,
        ShardResponse::OffsetLookup(lookup) => lookup
    )
}

/// Builds a request that yields the end offset of `epoch`, or `None` if `epoch` is unknown.
pub(in crate::api) fn find_epoch_end_offset(
    epoch: LeaderEpoch,
) -> TypedShardRequest<Option<OffsetLookupResult>> {
    pair_with_response!(
        ShardRequest::FindEpochEnd(epoch),
        decode_shard_response,
        ShardResponse::OffsetLookup(lookup) => lookup
    )
}

/// Builds a request that deletes the records below `offset`, or below the high watermark if
/// `offset` is `None`, and yields the new log start offset.
pub(in crate::api) fn delete_records(offset: Option<Offset>) -> TypedShardRequest<Option<Offset>> {
    pair_with_response!(
        ShardRequest::Trim(offset),
        decode_shard_response,
        ShardResponse::OffsetLookup(lookup) => lookup.map(|log_start| log_start.offset)
    )
}

/// Builds a request that yields the size of a partition in bytes.
pub(in crate::api) fn get_partition_size() -> TypedShardRequest<u64> {
    pair_with_response!(
        ShardRequest::GetSize,
        decode_shard_response,
        ShardResponse::Size(size_bytes) => size_bytes
    )
}

pub(in crate::api) fn describe_producers() -> TypedShardRequest<Vec<ProducerState>> {
    pair_with_response!(
        ShardRequest::DescribeProducers,
        decode_shard_response,
        ShardResponse::Producers(producers) => producers
    )
}
