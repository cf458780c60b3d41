//! The error type of starting and stopping a broker.

use std::io;

use uringlog_storage::config::SettingError;
use uringlog_storage::raw::DirectoryError;
use uringlog_wire::Address;

/// The reason that a broker failed to start or to stop cleanly.
#[derive(Debug, thiserror::Error)]
pub enum BrokerError {
    /// `setting` needs a Cargo feature that this build lacks.
    #[error("{setting} is set, but uringlog-broker was built without the `{feature}` feature")]
    MissingFeature {
        /// The name of the setting.
        setting: &'static str,
        /// The name of the Cargo feature.
        feature: &'static str,
    },
    /// A listener without authentication has a non-loopback address, and `allow_anonymous` is not set.
    #[error(
        "listener {0} is reachable from other hosts and requires no authentication; use a SASL_SSL listener or \
         ssl.client.auth=required, or pass --allow-anonymous to accept unauthenticated clients"
    )]
    Anonymous(Address),
    /// The keys, certificates, users or ACLs are invalid or unusable.
    #[error("{0}")]
    Security(String),
    /// The listener's address could not be resolved or bound.
    #[error("cannot listen on {0}: {1}")]
    Listen(Address, io::Error),
    /// The advertised address has no host or port that a client can connect to.
    #[error("cannot advertise {0}: clients need a host and a port that they can connect to")]
    Advertise(Address),
    /// The data directory could not be opened.
    #[error(transparent)]
    Directory(#[from] DirectoryError),
    /// The data directory is on tmpfs or ramfs, and `sync.before.ack` is true.
    #[error("{0}")]
    VolatileDirectory(String),
    /// A stored topic has a setting that this release rejects. The first field is the topic name.
    #[error("topic {0}: {1}")]
    Topic(String, SettingError),
    /// A replication setting is above 1 in standalone mode. The field is the setting name.
    #[error(
        "{0} is above 1, but in standalone mode one node holds one replica; pass --voters to form a cluster"
    )]
    StandaloneReplication(&'static str),
    /// The node cannot join or remain in the configured cluster.
    #[error("{0}")]
    Cluster(String),
    /// An I/O error that no other variant covers.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A reactor thread or the quorum thread failed or panicked.
    #[error("a broker thread crashed; acknowledged records are recovered at the next startup")]
    Crashed,
    /// A disk error prevented a partition's final sync at shutdown.
    #[error(
        "a disk error left writes unsynced at shutdown; the next startup recovers the records that reached the disk"
    )]
    Unsynced,
}
