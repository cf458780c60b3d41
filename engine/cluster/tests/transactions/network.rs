//! A simulated network that loses, duplicates and delays packets.

use std::collections::BTreeMap;
use std::time::Duration;

pub(crate) struct SimulatedNetwork<P> {
    rng: fastrand::Rng,
    /// The probability of each fault: loss, duplication and delay.
    pub(crate) fault_probability: f64,
    /// In-flight packets, ordered by arrival time and then by send order.
    packets: BTreeMap<(Duration, u64), P>,
    sent_packet_count: u64,
}

impl<P: Clone> SimulatedNetwork<P> {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
            fault_probability: 0.0,
            packets: BTreeMap::new(),
            sent_packet_count: 0,
        }
    }

    pub(crate) fn send(&mut self, now: Duration, packet: P) {
        let [is_lost, is_duplicated] = [(); 2].map(|()| self.rng.f64() < self.fault_probability);
        for copy_index in usize::from(is_lost)..=usize::from(is_duplicated) {
            let is_delayed = copy_index > 0 || self.rng.f64() < self.fault_probability;
            let delay_ms = if is_delayed { self.rng.u64(..4000) >> self.rng.u32(..6) } else { 0 };
            self.sent_packet_count += 1;
            self.packets.insert(
                (now + Duration::from_millis(delay_ms), self.sent_packet_count),
                packet.clone(),
            );
        }
    }

    pub(crate) fn receive(&mut self, now: Duration) -> Option<P> {
        self.packets
            .first_entry()
            .filter(|packet_entry| packet_entry.key().0 <= now)
            .map(|packet_entry| packet_entry.remove())
    }

    pub(crate) fn retain(&mut self, predicate: impl Fn(&P) -> bool) {
        self.packets.retain(|_, packet| predicate(packet));
    }
}
