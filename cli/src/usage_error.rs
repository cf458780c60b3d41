//! The error that makes the command exit with code 2, as an argument parsing error does.

/// An invalid combination of arguments that clap cannot detect.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct UsageError(pub(crate) String);
