//! Errors that prevent a benchmark from running. Client errors during a run are in
//! `RunResult::errors`.

use std::io;

use uringlog_wire::{ClientError, ResponseError};

/// A failure to set up or tear down a run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The settings are invalid or inconsistent.
    #[error("{0}")]
    InvalidSettings(String),
    /// A request failed without a valid response from the broker.
    #[error(transparent)]
    Client(uringlog_client::Error),
    /// The cluster rejected a request, possibly because new metadata has not propagated yet.
    #[error("{0}")]
    RequestRejected(String),
    /// The cluster's ACLs deny a request.
    #[error("{0}")]
    Unauthorized(String),
    /// The broker that the benchmark started has failed.
    #[error("{0}")]
    BrokerFailed(String),
    /// A partition leader of an external cluster accepted no connection within the outage timeout.
    #[error("{0}")]
    ClusterUnreachable(String),
    /// A client library or its driver has failed.
    #[error("{0}")]
    ClientFailed(String),
    /// `ProgressListener::should_continue` returned false.
    #[error("interrupted")]
    Interrupted,
    /// A system call failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    /// Returns whether the error is `RequestRejected`, in which case a retry may succeed.
    pub(crate) fn is_rejection(&self) -> bool {
        matches!(self, Self::RequestRejected(_))
    }
}

impl From<uringlog_client::Error> for Error {
    fn from(error: uringlog_client::Error) -> Self {
        let Some(code) = error.code() else { return Self::Client(error) };
        let message = format!("the cluster rejected a request ({code}): {error}");
        match code {
            ResponseError::TopicAuthorizationFailed
            | ResponseError::ClusterAuthorizationFailed
            | ResponseError::GroupAuthorizationFailed
            | ResponseError::TransactionalIdAuthorizationFailed => Self::Unauthorized(format!(
                "{message}; the user needs ACLs for all operations on the topics, groups and transactional ids that start with uringlog-bench-"
            )),
            _ => Self::RequestRejected(message),
        }
    }
}

impl From<ClientError> for Error {
    fn from(error: ClientError) -> Self {
        Self::Client(error.into())
    }
}
