//! The components of a partition's state.
//!
//! Each component has private fields, and changes only through methods that name its transitions.
//! No component holds a reference to another, or to the partition: the handlers in the parent
//! module pass values between them.

pub(super) mod append_queue;
pub(super) mod checkpointer;
pub(super) mod compactor;
pub(super) mod corruption;
mod deferred_task;
pub(super) mod durability;
pub(super) mod exclusive;
pub(super) mod health;
pub(super) mod pipeline_guard;
pub(super) mod reads;
pub(super) mod replica;
pub(super) mod truncation;
pub(super) mod waiters;
