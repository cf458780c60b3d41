//! The commands that act as clients of a uringlog or Kafka cluster: administration, and the console
//! producer and consumer. The flag names match the flags of Kafka's scripts.

pub(crate) mod acls;
pub(crate) mod configs;
mod connection;
pub(crate) mod consume;
mod flags;
mod format;
pub(crate) mod groups;
mod output;
pub(crate) mod produce;
pub(crate) mod quotas;
mod reset;
pub(crate) mod topics;
pub(crate) mod users;
