//! Resolves the host names of other nodes.
//!
//! Only the first dial of a name waits for the name server. Later dials use the cached addresses, and refresh them in
//! the background. Each name has at most one lookup in flight, and cancelling a dial does not cancel that lookup.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;
use uringlog_io::LogThrottle;
use uringlog_wire::Address;

use super::RETRY_LOG_THROTTLE;

/// The minimum time between the end of one lookup of a name and the start of the next.
const REFRESH_INTERVAL: Duration = Duration::from_millis(500);

type LookupFn = dyn Fn(&Address) -> io::Result<Vec<SocketAddr>> + Send + Sync;

struct CacheEntry {
    /// The last resolved addresses, or the last error if no lookup has succeeded. `None` until a lookup ends.
    result: Option<Result<Vec<SocketAddr>, String>>,
    is_resolving: bool,
    last_lookup_end_time: Option<Instant>,
    creation_time: Instant,
    failure_log_throttle: LogThrottle,
}

impl Default for CacheEntry {
    fn default() -> Self {
        Self {
            result: None,
            is_resolving: false,
            last_lookup_end_time: None,
            creation_time: Instant::now(),
            failure_log_throttle: RETRY_LOG_THROTTLE,
        }
    }
}

impl CacheEntry {
    /// If no lookup is in flight and none ended within `REFRESH_INTERVAL`, sets `is_resolving` and returns true.
    fn begin_lookup(&mut self) -> bool {
        let needs_lookup = !self.is_resolving
            && self
                .last_lookup_end_time
                .is_none_or(|end_time| end_time.elapsed() >= REFRESH_INTERVAL);
        self.is_resolving |= needs_lookup;
        needs_lookup
    }

    fn finish_lookup(&mut self, address: &Address, result: io::Result<Vec<SocketAddr>>) {
        let now = Instant::now();
        self.is_resolving = false;
        self.last_lookup_end_time = Some(now);
        match (result, &self.result) {
            (Ok(addresses), _) => {
                if self.failure_log_throttle.reset() {
                    tracing::info!("{} resolves again", address.host);
                }
                self.result = Some(Ok(addresses));
            }
            (Err(error), Some(Ok(cached_addresses))) => {
                let entry_age = now - self.creation_time;
                if self.failure_log_throttle.try_acquire(entry_age) {
                    let failure_duration =
                        self.failure_log_throttle.get_time_since_first_event(entry_age);
                    tracing::warn!(
                        "{} has not resolved for {failure_duration:.0?}, so its last addresses {cached_addresses:?} are used: {error}",
                        address.host
                    );
                }
            }
            // No address is cached, so `PeerConnector::dial_node` fails with `error` and logs it.
            (Err(error), _) => {
                self.result = Some(Err(format!("cannot resolve {}: {error}", address.host)))
            }
        }
    }
}

pub(super) struct Resolver {
    lookup: Arc<LookupFn>,
    cache: Mutex<BTreeMap<Address, watch::Sender<CacheEntry>>>,
}

impl Resolver {
    /// Creates a resolver with an empty cache. `lookup` may block, since it runs on Tokio's blocking thread pool.
    pub(super) fn new(
        lookup: impl Fn(&Address) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static,
    ) -> Self {
        Self { lookup: Arc::new(lookup), cache: Mutex::default() }
    }

    pub(super) async fn resolve_address(&self, address: &Address) -> io::Result<Vec<SocketAddr>> {
        if let Ok(ip) = address.host.parse() {
            return Ok(vec![SocketAddr::new(ip, address.port)]);
        }
        let entry_sender = {
            let mut cache = self.cache.lock().expect("a panic ends the quorum thread");
            cache.entry(address.clone()).or_default().clone()
        };
        let mut receiver = entry_sender.subscribe();
        if entry_sender.send_if_modified(CacheEntry::begin_lookup) {
            let lookup = self.lookup.clone();
            let address = address.clone();
            tokio::task::spawn_blocking(move || {
                let result = lookup(&address);
                entry_sender.send_modify(|entry| entry.finish_lookup(&address, result));
            });
        }
        let entry =
            receiver.wait_for(|entry| entry.result.is_some()).await.map_err(io::Error::other)?;
        entry.result.clone().expect("a lookup has ended").map_err(io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn cached_address_is_used_while_lookups_block_or_fail() {
        let node_address: Address = "node.invalid:1".parse().unwrap();
        let [old_addresses, new_addresses] = ["127.0.0.2:1", "127.0.0.3:1"]
            .map(|address_text| vec![address_text.parse::<SocketAddr>().unwrap()]);
        // A lookup blocks until the test sends its result.
        let (result_sender, receiver) = mpsc::channel();
        let receiver = Mutex::new(receiver);
        let resolver = Resolver::new(move |_| {
            receiver.lock().unwrap().recv().unwrap_or(Err(io::ErrorKind::Interrupted.into()))
        });
        result_sender.send(Ok(old_addresses.clone())).unwrap();
        assert_eq!(resolver.resolve_address(&node_address).await.unwrap(), old_addresses);

        tokio::time::sleep(REFRESH_INTERVAL).await;
        assert_eq!(resolver.resolve_address(&node_address).await.unwrap(), old_addresses);

        result_sender.send(Err(io::ErrorKind::TimedOut.into())).unwrap();
        result_sender.send(Ok(new_addresses.clone())).unwrap();
        let start_time = Instant::now();
        while let addresses = resolver.resolve_address(&node_address).await.unwrap()
            && addresses != new_addresses
        {
            assert_eq!(addresses, old_addresses);
            assert!(
                start_time.elapsed() < Duration::from_secs(60),
                "the address was never refreshed"
            );
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}
