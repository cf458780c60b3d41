//! The fault states of a partition, which determine the requests that it serves. Only `Stalled` can
//! transition back to `Serving`.

use std::sync::Arc;

use crate::error::Error;

#[derive(Clone, Debug)]
pub(crate) enum PartitionHealth {
    Serving,
    /// A write failed with a transient error. Appends are rejected until its retry succeeds.
    Stalled(Arc<str>),
    /// A write or a sync failed permanently. The partition is read-only until a restart.
    Failed(Arc<str>),
    /// The partition is corrupt or is being removed. Reads and writes fail with the given error.
    Offline(Error),
}

impl PartitionHealth {
    pub(crate) fn is_serving(&self) -> bool {
        matches!(self, Self::Serving)
    }

    pub(crate) fn is_stalled(&self) -> bool {
        matches!(self, Self::Stalled(_))
    }

    pub(crate) fn is_offline(&self) -> bool {
        matches!(self, Self::Offline(_))
    }

    /// Returns whether jobs may modify the partition's files.
    pub(crate) fn can_modify_files(&self) -> bool {
        matches!(self, Self::Serving | Self::Stalled(_))
    }

    /// Returns an error unless the state is `Serving`, the only state in which a new request may
    /// modify the log.
    #[inline(always)]
    pub(crate) fn check_writable(&self) -> Result<(), Error> {
        match self {
            Self::Serving => Ok(()),
            Self::Stalled(reason) => Err(Error::Unavailable(reason.clone())),
            Self::Failed(reason) => Err(Error::Failed(reason.clone())),
            Self::Offline(error) => Err(error.clone()),
        }
    }

    /// Like [`Self::check_writable`], but accepts a stalled partition.
    pub(crate) fn check_not_failed(&self) -> Result<(), Error> {
        if self.is_stalled() { Ok(()) } else { self.check_writable() }
    }

    /// Returns the error with which pending appends and trims fail, or `None` if the state is
    /// `Serving`.
    pub(crate) fn get_waiter_error(&self) -> Option<Error> {
        match self {
            Self::Serving => None,
            Self::Stalled(reason)
            | Self::Failed(reason)
            | Self::Offline(Error::Failed(reason) | Error::Corrupt(reason)) => {
                Some(Error::OutcomeUnknown(reason.clone()))
            }
            Self::Offline(error) => Some(error.clone()),
        }
    }

    /// Returns the error with which delayed reads fail, or `None` if the state is `Serving`.
    pub(crate) fn get_delayed_read_error(&self) -> Option<Error> {
        match self {
            Self::Serving => None,
            Self::Stalled(reason) | Self::Failed(reason) => {
                Some(Error::Unavailable(reason.clone()))
            }
            Self::Offline(error) => Some(error.clone()),
        }
    }
}
