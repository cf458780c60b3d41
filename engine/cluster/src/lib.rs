//! The broker's state machines. They access no clock, socket or file: each takes the current time
//! and an input, and returns the records to store and the responses to send after the records are
//! stored.
//!
//! [`CoordinatorManager`] runs one core's [`groups`] and [`transactions`] coordinators on their
//! partitions. In a cluster, the [`controller`] generates each change to the metadata [`image`],
//! and each core's [`replicas`] apply the change.

pub mod access;
pub mod admin;
pub mod controller;
mod encoding;
pub mod groups;
pub mod image;
mod pattern;
pub mod replicas;
mod runtime;
mod topics;
pub mod transactions;

pub use self::encoding::RecordDecodeError;
pub use self::runtime::{
    CoordinatorConfig, CoordinatorExport, CoordinatorManager, CoordinatorMessage,
    CoordinatorOutput, CoordinatorResponse, CoordinatorSpec,
};
pub use self::topics::{
    OFFSETS_TOPIC, TRANSACTIONS_TOPIC, TopicLookup, find_coordinator_partition,
};
pub use self::transactions::{TxnMessage, TxnWrite, TxnWritePayload};
