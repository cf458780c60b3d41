//! [`ApiError`], and its conversions from the errors of the storage engine and the controller.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use uringlog_storage::batch::{BatchError, DecompressError};
use uringlog_storage::config::SettingError;
use uringlog_storage::topic_rules::TopicRuleError;
use uringlog_wire::ResponseError;

use crate::controller::ControllerError;

/// A Kafka error code with its message and record indexes. The type is sent between nodes in
/// postcard format, so the field order is fixed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ApiError {
    /// The `error_code` of the response.
    #[serde(serialize_with = "serialize_error_code", deserialize_with = "deserialize_error_code")]
    pub code: ResponseError,
    /// The `error_message`, for the API versions that have that field.
    pub message: Option<String>,
    /// The indexes within a produced batch of the records that failed validation.
    pub record_indexes: Vec<i32>,
}

fn serialize_error_code<S: Serializer>(
    code: &ResponseError,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    code.code().serialize(serializer)
}

fn deserialize_error_code<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<ResponseError, D::Error> {
    Ok(ResponseError::try_from_code(i16::deserialize(deserializer)?)
        .unwrap_or(ResponseError::UnknownServerError))
}

impl From<ControllerError> for ApiError {
    fn from(error: ControllerError) -> Self {
        let code = match error {
            ControllerError::TooFewNodes { .. } => ResponseError::InvalidReplicationFactor,
            ControllerError::UnknownPartition(_) => ResponseError::UnknownTopicOrPartition,
            ControllerError::NoReassignmentInProgress(_) => ResponseError::NoReassignmentInProgress,
        };
        Self::new(code, error)
    }
}

impl From<SettingError> for ApiError {
    fn from(error: SettingError) -> Self {
        Self::new(ResponseError::InvalidConfig, error)
    }
}

impl ApiError {
    /// Creates an error with `code` and `message`.
    pub fn new(code: ResponseError, message: impl ToString) -> Self {
        Self { message: Some(message.to_string()), ..code.into() }
    }
}

impl From<ResponseError> for ApiError {
    fn from(code: ResponseError) -> Self {
        Self { code, message: None, record_indexes: Vec::new() }
    }
}

impl From<BatchError> for ApiError {
    fn from(error: BatchError) -> Self {
        let code = match error {
            BatchError::Records(record_error, record_indexes) => {
                return Self { record_indexes, ..(*record_error).into() };
            }
            BatchError::Corrupt(_) => ResponseError::CorruptMessage,
            BatchError::Invalid(_) | BatchError::Decompress(DecompressError::Malformed(_)) => {
                ResponseError::InvalidRecord
            }
            BatchError::TooLarge { .. } | BatchError::Decompress(DecompressError::TooLarge(_)) => {
                ResponseError::MessageTooLarge
            }
            BatchError::LargerThanSegment => ResponseError::RecordListTooLarge,
            BatchError::Timestamp(_) | BatchError::TimestampType => ResponseError::InvalidTimestamp,
        };
        Self::new(code, error)
    }
}

impl From<TopicRuleError> for ApiError {
    fn from(error: TopicRuleError) -> Self {
        let code = match error {
            TopicRuleError::InvalidName(_) | TopicRuleError::NameCollision { .. } => {
                ResponseError::InvalidTopicException
            }
            TopicRuleError::ReservedName(_) | TopicRuleError::InternalTopic => {
                ResponseError::InvalidRequest
            }
            TopicRuleError::AlreadyExists(_) => ResponseError::TopicAlreadyExists,
            TopicRuleError::NoPartitions | TopicRuleError::PartitionCountNotIncreased { .. } => {
                ResponseError::InvalidPartitions
            }
            TopicRuleError::PartitionLimit { .. } | TopicRuleError::DeleteNotAllowed => {
                ResponseError::PolicyViolation
            }
            TopicRuleError::InternalCleanupPolicy
            | TopicRuleError::VolatileDirectory { .. }
            | TopicRuleError::Setting(_) => ResponseError::InvalidConfig,
        };
        Self::new(code, error)
    }
}
