//! The HTTP endpoint for Prometheus metrics and health checks.
//!
//! Each reactor updates its own counters, with no atomic operation and no extra clock read. The HTTP thread requests
//! a snapshot through each reactor's mailbox, so a response also proves that the event loop is running.

mod exposition;
mod families;
mod http_server;

pub(crate) use self::http_server::MetricsServer;
