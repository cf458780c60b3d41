//! Request errors, and their classification for retries.

use std::fmt::Display;

use uringlog_config::sanitize_text;
use uringlog_wire::{Address, ClientError, ResponseError};

/// An error from a request to a cluster.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    /// The connection failed, or the broker sent no valid response.
    #[error(transparent)]
    Connection(#[from] ClientError),
    /// A node that the metadata lists is unreachable.
    #[error("node {node_id}: {error}")]
    NodeConnection { node_id: i32, error: ClientError },
    /// The response has an error code. `message` names the resource and the reason.
    #[error("{message}")]
    Rejected { code: ResponseError, message: String },
    /// A request cannot be encoded, or the response does not match the request.
    #[error("{0}")]
    Protocol(String),
    /// `ClientConfig::bootstrap_servers` is empty.
    #[error("no bootstrap server is configured")]
    NoBootstrapServers,
    /// The broker at `address` lists `node_count` nodes in its metadata, fewer than `expected_count`.
    #[error("the broker at {address} lists only {node_count} of {expected_count} nodes")]
    MissingNodes { address: Address, node_count: usize, expected_count: usize },
}

impl Error {
    /// Returns the Kafka error code, if the cluster rejected the request.
    pub fn code(&self) -> Option<ResponseError> {
        match self {
            Self::Rejected { code, .. } => Some(*code),
            _ => None,
        }
    }

    /// Returns whether a group member can recover from this error by rejoining its group.
    pub fn requires_rejoin(&self) -> bool {
        use ResponseError::{
            IllegalGeneration, MemberIdRequired, RebalanceInProgress, UnknownMemberId,
        };
        matches!(
            self.code(),
            Some(RebalanceInProgress | IllegalGeneration | UnknownMemberId | MemberIdRequired)
        )
    }

    pub(crate) fn is_disconnect(&self) -> bool {
        matches!(
            self,
            Self::Connection(ClientError::Io(..))
                | Self::NodeConnection { error: ClientError::Io(..), .. }
        )
    }

    /// Returns whether a retry can succeed. Unlike in Kafka, `CorruptMessage` is not retriable, since each attempt
    /// sends the same batch.
    pub(crate) fn is_retriable(&self) -> bool {
        let is_retriable_code =
            |code: ResponseError| code.is_retriable() && code != ResponseError::CorruptMessage;
        self.is_disconnect() || self.code().is_some_and(is_retriable_code)
    }
}

/// Returns [`Error::Rejected`] unless `error_code` is 0.
///
/// `resource` names the subject of the request, such as "topic orders". `error_message` is the
/// broker's text, if the response has one.
pub fn check_error_code(
    resource: impl Display,
    error_code: i16,
    error_message: Option<&str>,
) -> Result<(), Error> {
    let Some(code) = ResponseError::try_from_code(error_code) else { return Ok(()) };
    let reason = error_message
        .filter(|message| !message.is_empty())
        .map_or_else(|| describe_error_code(code), String::from);
    Err(Error::Rejected { code, message: sanitize_text(&format!("{resource}: {reason}")) })
}

fn describe_error_code(code: ResponseError) -> String {
    match code {
        ResponseError::UnknownTopicOrPartition | ResponseError::GroupIdNotFound => {
            "it does not exist".into()
        }
        ResponseError::InconsistentGroupProtocol => {
            "the group's members do not use the classic protocol with the range assignor".into()
        }
        ResponseError::TopicAuthorizationFailed
        | ResponseError::GroupAuthorizationFailed
        | ResponseError::ClusterAuthorizationFailed => {
            format!("no ACL allows this user to perform the operation ({code:?})")
        }
        ResponseError::NonEmptyGroup => "the group still has members".into(),
        ResponseError::GroupSubscribedToTopic => "the group is subscribed to the topic".into(),
        _ => format!("{code:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn error_names_the_resource_and_sanitizes_the_broker_message() {
        assert!(check_error_code("topic t", 0, None).is_ok());
        let error_code = ResponseError::UnknownTopicOrPartition.code();
        for (error_message, expected) in
            [(Some(""), "topic t: it does not exist"), (Some("a\x1b\nb"), "topic t: a  b")]
        {
            let error = check_error_code("topic t", error_code, error_message).unwrap_err();
            assert_eq!(error.to_string(), expected);
        }
    }

    #[test]
    fn only_transient_error_codes_are_retriable() {
        for (code, expected) in [
            (ResponseError::NotLeaderOrFollower, true),
            (ResponseError::CoordinatorNotAvailable, true),
            (ResponseError::CorruptMessage, false),
            (ResponseError::TopicAuthorizationFailed, false),
        ] {
            let error = check_error_code("t-0", code.code(), None).unwrap_err();
            assert_eq!(error.is_retriable(), expected, "{code:?}");
        }
    }
}
