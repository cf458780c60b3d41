//! The requests and responses of a group coordinator. Every request except `List` addresses one
//! group.

use serde::{Deserialize, Serialize};
use uringlog_storage::raw::ProducerId;
use uringlog_wire::ResponseError;
use uringlog_wire::messages::offset_fetch_request::OffsetFetchRequestGroup;
use uringlog_wire::messages::offset_fetch_response::OffsetFetchResponseTopics;
use uringlog_wire::messages::*;
use uringlog_wire::protocol::StrBytes;

use crate::access::Authorizer;

/// The client that sent a request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientInfo {
    /// The client id from the request header.
    pub id: String,
    /// The client address in Kafka's format: `/127.0.0.1`.
    pub host: String,
}

/// A `GroupRequest`, with its API version and client identity.
#[derive(Clone, Debug)]
pub struct GroupEnvelope {
    /// The sending client. Only requests that can add a member use this field.
    pub client: ClientInfo,
    /// The version of the request's API.
    pub version: i16,
    /// The request body.
    pub request: GroupRequest,
}

/// A Kafka request, or the part of a batched request that addresses one group.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum GroupRequest {
    Join(JoinGroupRequest),
    Sync(SyncGroupRequest),
    Heartbeat(HeartbeatRequest),
    /// A LeaveGroup request, whose `members` field must be set for every API version.
    Leave(LeaveGroupRequest),
    /// A ConsumerGroupHeartbeat request, and the authorizer that restricts the member's regex to
    /// the topics on which the client has the Describe permission.
    ConsumerHeartbeat(ConsumerGroupHeartbeatRequest, Authorizer),
    CommitOffsets(OffsetCommitRequest),
    /// A TxnOffsetCommit request, with the id of its transactional producer. The response is
    /// [`GroupResponse::Commit`].
    TxnCommitOffsets(ProducerId, OffsetCommitRequest),
    /// An OffsetFetch request and its `require_stable` flag. If the flag is true, an offset with a
    /// pending transactional commit returns `UnstableOffsetCommit`.
    FetchOffsets(OffsetFetchRequestGroup, bool),
    DeleteOffsets(OffsetDeleteRequest),
    Describe(GroupId),
    DescribeConsumer(GroupId),
    Delete(GroupId),
    List(ListGroupsRequest),
}

impl GroupRequest {
    /// Returns the addressed group, or `None` for `List`.
    pub fn group_id(&self) -> Option<&GroupId> {
        Some(match self {
            Self::Join(JoinGroupRequest { group_id, .. })
            | Self::Sync(SyncGroupRequest { group_id, .. })
            | Self::Heartbeat(HeartbeatRequest { group_id, .. })
            | Self::Leave(LeaveGroupRequest { group_id, .. })
            | Self::ConsumerHeartbeat(ConsumerGroupHeartbeatRequest { group_id, .. }, _)
            | Self::CommitOffsets(OffsetCommitRequest { group_id, .. })
            | Self::TxnCommitOffsets(_, OffsetCommitRequest { group_id, .. })
            | Self::FetchOffsets(OffsetFetchRequestGroup { group_id, .. }, _)
            | Self::DeleteOffsets(OffsetDeleteRequest { group_id, .. })
            | Self::Describe(group_id)
            | Self::DescribeConsumer(group_id)
            | Self::Delete(group_id) => group_id,
            Self::List(_) => return None,
        })
    }
}

/// The response to the [`GroupRequest`] of the same name. `Heartbeat` and `Delete` get `Success`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum GroupResponse {
    Join(JoinGroupResponse),
    Sync(SyncGroupResponse),
    Leave(LeaveGroupResponse),
    ConsumerHeartbeat(ConsumerGroupHeartbeatResponse),
    Commit(OffsetCommitResponse),
    Fetch(Vec<OffsetFetchResponseTopics>),
    DeleteOffsets(OffsetDeleteResponse),
    Describe(describe_groups_response::DescribedGroup),
    DescribeConsumer(consumer_group_describe_response::DescribedGroup),
    List(Vec<list_groups_response::ListedGroup>),
    Success,
}

/// A top-level error of a group request.
#[derive(Clone, Debug)]
pub struct GroupError {
    /// The Kafka error code.
    pub code: ResponseError,
    /// The error message, for API versions that have that field.
    pub message: Option<String>,
}

impl GroupError {
    /// Creates an error from the Kafka error `code` and `message`.
    pub fn new(code: ResponseError, message: impl ToString) -> Self {
        Self { code, message: Some(message.to_string()) }
    }
}

impl From<ResponseError> for GroupError {
    fn from(code: ResponseError) -> Self {
        Self { code, message: None }
    }
}

/// The committed offsets of one group for one topic.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct GroupTopicOffsets {
    pub group_id: String,
    pub topic: String,
    /// Each partition's index, with the committed offset.
    pub offsets: Vec<(i32, i64)>,
}

/// The result of a [`GroupRequest`].
pub type GroupResult = Result<GroupResponse, GroupError>;

pub(super) fn to_str_bytes(text: &str) -> StrBytes {
    StrBytes::from_string(text.into())
}

/// Copies `text`, since a `StrBytes` reference would prevent the whole request buffer from being
/// freed.
pub(super) fn to_owned_string(text: &Option<StrBytes>) -> Option<String> {
    text.as_deref().map(String::from)
}

pub(super) fn to_error_code<T>(result: &Result<T, ResponseError>) -> i16 {
    result.as_ref().map_or_else(ResponseError::code, |_| 0)
}
