//! The Kafka-protocol front end: connections, routing between cores, and a handler for each API.
//!
//! ```
//! use uringlog_broker::{Broker, Settings};
//!
//! let directory = tempfile::tempdir()?;
//! let mut settings = Settings::new([("listeners", "127.0.0.1:0")])?;
//! settings.data_directory = directory.path().into();
//! let broker = Broker::start(settings)?;
//! println!("clients can connect to {}", broker.address());
//! broker.stop()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Cargo features
//!
//! The `cluster` and `metrics` features are enabled by default. A broker that is built without a
//! feature rejects the settings that need the feature.
//!
//! | Feature | Adds |
//! |---|---|
//! | `cluster` | The Raft quorum, for `controller.quorum.voters` |
//! | `metrics` | The HTTP server for Prometheus metrics and health checks |
//!
//! # Layers
//!
//! A module imports only modules of earlier rows, or of its own row without a cycle.
//!
//! | Modules | Responsibility |
//! |---|---|
//! | `error`, `settings`, `security`, `quotas` and small helpers | Configuration, credentials and rate limits |
//! | `metadata` | The immutable snapshot of topics and partition owners |
//! | `context` | Shared state, routing, messages, admission control and client sessions |
//! | `api` | Request handlers |
//! | `connection` | Framing, login and response order for one client |
//! | `standalone` | The controller of a broker that is in no cluster |
//! | `quorum`, `reactor`, `metrics` | The threads: the cluster node, each core's event loop, and the HTTP server |
//! | `startup`, `server`, `embedding` | Startup, shutdown and the public API |

// With `cluster` or `metrics` disabled, the reactor code that exchanges messages with the quorum or
// metrics thread is compiled but unused.
#![cfg_attr(not(all(feature = "cluster", feature = "metrics")), allow(dead_code, unused_imports))]

mod admin_config;
mod api;
mod connection;
mod context;
mod embedding;
mod error;
mod internal_topics;
mod listen;
mod log_throttle;
mod metadata;
#[cfg(feature = "metrics")]
mod metrics;
#[cfg(feature = "cluster")]
mod quorum;
mod quotas;
mod reactor;
mod security;
mod server;
pub mod settings;
mod standalone;
mod startup;
mod volatile_storage;

pub use error::BrokerError;
pub use security::users_file;
pub use server::{Broker, Handle};
pub use settings::Settings;
pub use volatile_storage::is_in_memory;
