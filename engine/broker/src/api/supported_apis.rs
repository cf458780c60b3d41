//! The `SUPPORTED_APIS` table. Frame validation, the ApiVersions response and dispatch all use the
//! table, so every advertised or accepted API has a handler.

use std::ops::RangeInclusive;

use uringlog_wire::ProtocolError;
use uringlog_wire::messages::ApiKey;
use uringlog_wire::protocol::Request;

use super::request_context::{FanOutRequest, RequestContext, ResponseBuilder};
use super::{
    access, cluster, configs, coordinator, groups, metadata, offsets, records, replicas, topics,
    transactions, versions,
};

/// The maximum frame length of APIs whose requests have only a fixed set of fields.
const SMALL_FRAME_BYTES: usize = 64 << 10;
/// The maximum frame length of APIs whose requests list names or contain group member metadata.
const MEDIUM_FRAME_BYTES: usize = 1 << 20;
/// The maximum frame length of APIs whose requests may list every topic or partition.
const LARGE_FRAME_BYTES: usize = 8 << 20;

pub(super) const PRODUCE_VERSIONS: RangeInclusive<i16> = 3..=13;

pub(super) struct ApiSpec {
    pub(super) key: ApiKey,
    pub(super) versions: RangeInclusive<i16>,
    pub(super) frame_bytes_max: usize,
    pub(super) handler: Handler,
}

/// The handler of an API. The Produce and Fetch handlers are called directly, to avoid an indirect
/// call.
#[derive(Clone, Copy)]
pub(super) enum Handler {
    /// `handle_produce`, which `Connection` calls itself because it pipelines Produce requests.
    Produce,
    /// `PendingFetch::handle_fetch`, which `dispatch_api_request` calls.
    Fetch,
    /// A function that decodes the request and sends its internal requests.
    FanOut(fn(RequestContext<'_>) -> Result<FanOutRequest, ProtocolError>),
}

/// Builds the [`ApiSpec`] of `ApiKey::$key`. Compilation fails unless `$handler` takes that API's
/// request type and builds its response type.
macro_rules! define_api {
    ($key:ident, $versions:expr, $frame_bytes_max:expr, $handler:path) => {
        ApiSpec {
            key: check_handler_key(ApiKey::$key, $handler),
            versions: $versions,
            frame_bytes_max: $frame_bytes_max,
            handler: Handler::FanOut(|context| context.run_handler($handler)),
        }
    };
}

/// Returns `key`, after asserting that it is the API key of the handler's request type `R`.
const fn check_handler_key<R: Request>(
    key: ApiKey,
    _handler: fn(&mut RequestContext<'_>, R) -> ResponseBuilder<R::Response>,
) -> ApiKey {
    assert!(key as i16 == R::KEY, "the handler's request type belongs to another API key");
    key
}

/// The versions, frame limit and handler of each API. `find_api_spec` searches linearly, so the most
/// frequent APIs are first.
pub(super) static SUPPORTED_APIS: &[ApiSpec] = &[
    ApiSpec {
        key: ApiKey::Produce,
        versions: PRODUCE_VERSIONS,
        frame_bytes_max: usize::MAX,
        handler: Handler::Produce,
    },
    ApiSpec {
        key: ApiKey::Fetch,
        versions: 4..=18,
        frame_bytes_max: LARGE_FRAME_BYTES,
        handler: Handler::Fetch,
    },
    define_api!(ListOffsets, 1..=11, LARGE_FRAME_BYTES, offsets::handle_list_offsets),
    define_api!(Metadata, 0..=13, LARGE_FRAME_BYTES, metadata::handle_metadata),
    define_api!(FindCoordinator, 0..=6, MEDIUM_FRAME_BYTES, coordinator::handle_find_coordinator),
    ApiSpec {
        key: ApiKey::ApiVersions,
        versions: 0..=5,
        frame_bytes_max: SMALL_FRAME_BYTES,
        handler: Handler::FanOut(versions::handle_api_versions),
    },
    define_api!(CreateTopics, 2..=7, LARGE_FRAME_BYTES, topics::handle_create_topics),
    define_api!(DeleteTopics, 1..=6, LARGE_FRAME_BYTES, topics::handle_delete_topics),
    define_api!(DeleteRecords, 0..=2, LARGE_FRAME_BYTES, records::handle_delete_records),
    define_api!(
        InitProducerId,
        0..=5,
        SMALL_FRAME_BYTES,
        transactions::producers::handle_init_producer_id
    ),
    define_api!(
        OffsetForLeaderEpoch,
        2..=4,
        LARGE_FRAME_BYTES,
        offsets::handle_offset_for_leader_epoch
    ),
    define_api!(CreatePartitions, 0..=3, LARGE_FRAME_BYTES, topics::handle_create_partitions),
    define_api!(DescribeConfigs, 1..=4, LARGE_FRAME_BYTES, configs::handle_describe_configs),
    define_api!(AlterConfigs, 0..=2, LARGE_FRAME_BYTES, configs::handle_alter_configs),
    define_api!(
        IncrementalAlterConfigs,
        0..=1,
        LARGE_FRAME_BYTES,
        configs::handle_incremental_alter_configs
    ),
    define_api!(DescribeCluster, 0..=2, SMALL_FRAME_BYTES, cluster::handle_describe_cluster),
    define_api!(DescribeLogDirs, 1..=5, LARGE_FRAME_BYTES, cluster::handle_describe_log_dirs),
    define_api!(JoinGroup, 0..=9, MEDIUM_FRAME_BYTES, groups::members::handle_join_group),
    define_api!(SyncGroup, 0..=5, LARGE_FRAME_BYTES, groups::members::handle_sync_group),
    define_api!(Heartbeat, 0..=4, MEDIUM_FRAME_BYTES, groups::members::handle_heartbeat),
    define_api!(LeaveGroup, 0..=5, MEDIUM_FRAME_BYTES, groups::members::handle_leave_group),
    define_api!(
        ConsumerGroupHeartbeat,
        0..=1,
        LARGE_FRAME_BYTES,
        groups::members::handle_consumer_group_heartbeat
    ),
    define_api!(OffsetCommit, 2..=10, LARGE_FRAME_BYTES, groups::offsets::handle_offset_commit),
    define_api!(OffsetFetch, 1..=10, LARGE_FRAME_BYTES, groups::offsets::handle_offset_fetch),
    define_api!(OffsetDelete, 0..=0, LARGE_FRAME_BYTES, groups::offsets::handle_offset_delete),
    define_api!(ListGroups, 0..=5, SMALL_FRAME_BYTES, groups::admin::handle_list_groups),
    define_api!(DescribeGroups, 0..=6, LARGE_FRAME_BYTES, groups::admin::handle_describe_groups),
    define_api!(
        ConsumerGroupDescribe,
        0..=1,
        LARGE_FRAME_BYTES,
        groups::admin::handle_consumer_group_describe
    ),
    define_api!(DeleteGroups, 0..=3, LARGE_FRAME_BYTES, groups::admin::handle_delete_groups),
    define_api!(
        AddPartitionsToTxn,
        0..=3,
        LARGE_FRAME_BYTES,
        transactions::producers::handle_add_partitions_to_txn
    ),
    define_api!(
        AddOffsetsToTxn,
        0..=4,
        MEDIUM_FRAME_BYTES,
        transactions::offsets::handle_add_offsets_to_txn
    ),
    define_api!(EndTxn, 0..=5, SMALL_FRAME_BYTES, transactions::producers::handle_end_txn),
    define_api!(
        TxnOffsetCommit,
        0..=6,
        LARGE_FRAME_BYTES,
        transactions::offsets::handle_txn_offset_commit
    ),
    define_api!(
        WriteTxnMarkers,
        1..=2,
        LARGE_FRAME_BYTES,
        transactions::admin::handle_write_txn_markers
    ),
    define_api!(
        DescribeProducers,
        0..=0,
        LARGE_FRAME_BYTES,
        transactions::admin::handle_describe_producers
    ),
    define_api!(
        DescribeTransactions,
        0..=0,
        LARGE_FRAME_BYTES,
        transactions::admin::handle_describe_transactions
    ),
    define_api!(
        ListTransactions,
        0..=2,
        MEDIUM_FRAME_BYTES,
        transactions::admin::handle_list_transactions
    ),
    define_api!(ElectLeaders, 0..=2, LARGE_FRAME_BYTES, replicas::handle_elect_leaders),
    define_api!(
        AlterPartitionReassignments,
        0..=1,
        LARGE_FRAME_BYTES,
        replicas::handle_alter_partition_reassignments
    ),
    define_api!(
        ListPartitionReassignments,
        0..=0,
        LARGE_FRAME_BYTES,
        replicas::handle_list_partition_reassignments
    ),
    define_api!(
        SaslHandshake,
        0..=1,
        SMALL_FRAME_BYTES,
        access::users::handle_unexpected_sasl_handshake
    ),
    define_api!(
        SaslAuthenticate,
        0..=2,
        SMALL_FRAME_BYTES,
        access::users::handle_unexpected_sasl_authenticate
    ),
    define_api!(DescribeAcls, 1..=3, SMALL_FRAME_BYTES, access::acls::handle_describe_acls),
    define_api!(CreateAcls, 1..=3, LARGE_FRAME_BYTES, access::acls::handle_create_acls),
    define_api!(DeleteAcls, 1..=3, MEDIUM_FRAME_BYTES, access::acls::handle_delete_acls),
    define_api!(
        DescribeUserScramCredentials,
        0..=0,
        MEDIUM_FRAME_BYTES,
        access::users::handle_describe_user_scram_credentials
    ),
    define_api!(
        AlterUserScramCredentials,
        0..=0,
        MEDIUM_FRAME_BYTES,
        access::users::handle_alter_user_scram_credentials
    ),
    define_api!(
        DescribeClientQuotas,
        0..=1,
        SMALL_FRAME_BYTES,
        access::quotas::handle_describe_client_quotas
    ),
    define_api!(
        AlterClientQuotas,
        0..=1,
        MEDIUM_FRAME_BYTES,
        access::quotas::handle_alter_client_quotas
    ),
];

#[inline]
pub(super) fn find_api_spec(key: ApiKey) -> Option<&'static ApiSpec> {
    SUPPORTED_APIS.iter().find(|api_spec| api_spec.key == key)
}
