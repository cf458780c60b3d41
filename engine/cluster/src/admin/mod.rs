//! Admin commands, and [`decide`], which validates them for both the standalone controller and the
//! cluster controller.
//!
//! [`decide`] validates a command against a metadata image, and returns metadata records. It performs no I/O. The
//! cluster's controller commits the records through Raft, and the standalone controller stores them as files in the
//! data directory. The rules for topics are in [`uringlog_storage::topic_rules`], which the embedding API shares.

mod access;
mod broker_config;
mod command;
mod config_edit;
mod context;
mod decision;
mod error;
#[cfg(test)]
mod tests;
mod topics;

pub use self::command::{AdminCommand, CommandOutput, CommandResult, NewTopic};
pub use self::config_edit::{ConfigEdit, ConfigOperation, is_list_setting};
pub use self::context::{AdminConfig, ControllerMode, TopicReservations};
pub use self::decision::{PRODUCER_ID_BLOCK_SIZE, decide};
pub use self::error::ApiError;
pub use self::topics::expand_internal_topic_replicas;
