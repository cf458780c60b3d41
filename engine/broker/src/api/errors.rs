//! Maps internal errors to Kafka error codes. Clients decide from the code whether to retry, so a
//! transient fault always maps to a retriable code.

use std::fmt::Debug;

use uringlog_cluster::admin::ApiError;
use uringlog_storage::Error;
use uringlog_storage::raw::ReplicationError;
use uringlog_wire::ResponseError;
use uringlog_wire::protocol::StrBytes;

/// The `error_code` and `error_message` fields of a response.
#[derive(Default)]
pub(super) struct ErrorStatus {
    pub(super) code: i16,
    pub(super) message: Option<StrBytes>,
}

impl From<ApiError> for ErrorStatus {
    fn from(error: ApiError) -> Self {
        Self { code: error.code.code(), message: error.message.map(StrBytes::from_string) }
    }
}

impl ErrorStatus {
    /// Converts `error` to a status. `None` becomes code 0 with no message.
    pub(super) fn new(error: Option<ApiError>) -> Self {
        error.map(Self::from).unwrap_or_default()
    }
}

/// Returns the `error_code` field for `result`, which is 0 on success.
pub(super) fn get_error_code<T>(result: &Result<T, ResponseError>) -> i16 {
    result.as_ref().map_or_else(ResponseError::code, |_| 0)
}

/// Logs that an internal request got the response `actual` instead of `expected`, which is a bug in
/// the broker. Returns the error code for the client.
#[cold]
pub(super) fn report_unexpected_response(expected: &str, actual: &dyn Debug) -> ResponseError {
    let actual = format!("{actual:?}");
    tracing::error!(
        expected,
        actual = format!("{actual:.200}"),
        "an internal request got a response of the wrong kind"
    );
    ResponseError::UnknownServerError
}

/// Maps a shard's `error` to a Kafka error code. As in Kafka, KAFKA_STORAGE_ERROR becomes
/// NOT_LEADER_OR_FOLLOWER if `supports_storage_error` is false.
pub(crate) fn map_storage_error(error: &Error, supports_storage_error: bool) -> ResponseError {
    match error {
        Error::UnknownPartition => ResponseError::UnknownTopicOrPartition,
        Error::OffsetOutOfRange(_) => ResponseError::OffsetOutOfRange,
        Error::OutOfOrderSequence { .. } => ResponseError::OutOfOrderSequenceNumber,
        Error::StaleProducerEpoch(_) => ResponseError::InvalidProducerEpoch,
        Error::InTransaction => ResponseError::InvalidTxnState,
        Error::Replication(ReplicationError::NotLeader) => ResponseError::NotLeaderOrFollower,
        Error::Replication(ReplicationError::TooFewReplicas) => ResponseError::NotEnoughReplicas,
        Error::Replication(ReplicationError::TooFewAfterAppend) => {
            ResponseError::NotEnoughReplicasAfterAppend
        }
        Error::Replication(ReplicationError::NotCaughtUp) => ResponseError::OffsetNotAvailable,
        // Consumers report CORRUPT_MESSAGE to the application, and would retry KAFKA_STORAGE_ERROR
        // silently.
        Error::CorruptRange(_) => ResponseError::CorruptMessage,
        // REQUEST_TIMED_OUT tells a producer that its batch may have been stored.
        Error::OutcomeUnknown(_) => ResponseError::RequestTimedOut,
        _ if supports_storage_error => ResponseError::KafkaStorageError,
        _ => ResponseError::NotLeaderOrFollower,
    }
}

/// Maps the error `code` of transaction verification to the error code for the client. Transient
/// coordinator errors become `retriable_code`.
pub(crate) fn map_verification_error(
    code: ResponseError,
    supports_abortable_error: bool,
    retriable_code: ResponseError,
) -> ResponseError {
    use ResponseError::*;
    match code {
        ProducerFenced => InvalidProducerEpoch,
        TransactionAbortable if !supports_abortable_error => InvalidTxnState,
        NotCoordinator | CoordinatorNotAvailable | ConcurrentTransactions => retriable_code,
        NotLeaderOrFollower if retriable_code == CoordinatorNotAvailable => NotCoordinator,
        unmapped_code => unmapped_code,
    }
}
