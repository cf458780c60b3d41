//! Counts each host's connections, for `max.connections.per.ip`.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

#[derive(Clone, Debug, Default)]
pub(crate) struct HostConnectionCounts(Arc<Mutex<HashMap<IpAddr, usize>>>);

/// A permit for one connection from `host`. Dropping the permit decrements the entry in `counts`.
#[derive(Debug)]
pub(crate) struct ConnectionPermit {
    connection_counts: HostConnectionCounts,
    host: IpAddr,
}

impl HostConnectionCounts {
    /// Returns a permit for one connection from `host`, or `None` if `host` already has `connections_max`
    /// connections.
    pub(crate) fn try_acquire(
        &self,
        host: IpAddr,
        connections_max: usize,
    ) -> Option<ConnectionPermit> {
        let mut counts = self.0.lock().expect("the connection count mutex is not poisoned");
        let connection_count = counts.entry(host).or_default();
        if *connection_count >= connections_max {
            return None;
        }
        *connection_count += 1;
        Some(ConnectionPermit { connection_counts: self.clone(), host })
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut counts =
            self.connection_counts.0.lock().expect("the connection count mutex is not poisoned");
        if let Some(count @ 2..) = counts.remove(&self.host) {
            counts.insert(self.host, count - 1);
        }
    }
}
