//! Keeps a load's routing table current, and detects an unreachable partition leader.
//!
//! The kernel still accepts connections for a suspended broker, so it is not reported here: its
//! stall appears in the measured latency.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use crate::ClusterAdmin;
use crate::cluster::ProducerIdentity;
use crate::runner::MONITOR_INTERVAL;
use crate::worker_context::LoadState;

const PROBE_INTERVAL: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// The time in which a proxy closes a connection that it cannot forward.
const PROXY_CLOSE_TIMEOUT: Duration = Duration::from_millis(50);

/// Fails unless `address` accepts a connection and keeps it open.
fn probe_address(address: SocketAddr) -> io::Result<()> {
    let stream = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?;
    stream.set_read_timeout(Some(PROXY_CLOSE_TIMEOUT))?;
    match stream.peek(&mut [0]) {
        Ok(0) => Err(io::Error::other("the connection was closed")),
        Err(error) if error.kind() == ErrorKind::ConnectionReset => Err(error),
        _ => Ok(()),
    }
}

/// Returns the reason that the first unreachable leader of `shared_state` is unreachable.
fn probe_leaders(shared_state: &LoadState<'_>) -> Option<String> {
    shared_state.routes.load_full().leader_nodes.iter().find_map(|leader_node| {
        let address = leader_node.endpoint.address;
        Some(format!("the broker at {address} is unreachable: {}", probe_address(address).err()?))
    })
}

/// Refreshes `routes` whenever `are_routes_stale` is set. Sets `leader_failure` after each
/// `PROBE_INTERVAL` in which the routes were stale or no record made progress. Runs on a dedicated
/// thread, because its requests block.
pub(crate) fn monitor_cluster(
    cluster: &ClusterAdmin,
    shared_state: &LoadState<'_>,
    identities: &[ProducerIdentity],
) {
    let mut previous_record_count = 0;
    let mut were_routes_stale = false;
    let mut last_check_time = Instant::now();
    while !shared_state.timeline.is_stopped() {
        if last_check_time.elapsed() >= PROBE_INTERVAL {
            last_check_time = Instant::now();
            let record_count = shared_state.delivered_record_count.load(Relaxed)
                + shared_state.received_record_count.load(Relaxed);
            let is_stalled =
                std::mem::replace(&mut previous_record_count, record_count) == record_count;
            let should_probe = std::mem::take(&mut were_routes_stale) || is_stalled;
            let reason = should_probe.then(|| probe_leaders(shared_state)).flatten();
            shared_state.are_routes_stale.fetch_or(reason.is_some(), Relaxed);
            *shared_state.leader_failure.lock().unwrap_or_else(PoisonError::into_inner) = reason;
        }
        if shared_state.are_routes_stale.swap(false, Relaxed) {
            were_routes_stale = true;
            let LoadState { topics, cell, .. } = shared_state;
            if let Ok(routes) = cluster.fetch_routes(&topics.topic_names, cell.partitions) {
                shared_state.routes.store(Arc::new(routes));
                // Ignore a `refresh_coordinators` error: a producer whose coordinator request fails
                // sets `are_routes_stale` again.
                let _ = cluster.refresh_coordinators(identities);
            }
        }
        std::thread::park_timeout(MONITOR_INTERVAL);
    }
}
