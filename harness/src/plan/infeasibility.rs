//! Explains why no node count can meet a plan's targets.

use super::input::NODES_MAX;
use super::sizing::{ClusterSizer, LimitingResource, format_ms};
use crate::report::format_number;

impl ClusterSizer<'_> {
    /// Lists the reasons why no node count supports `ingress`, or returns an empty list if the plan
    /// is feasible.
    pub(super) fn list_infeasibility_reasons(&self, ingress: f64) -> Vec<String> {
        let reasons = [
            self.explain_replica_loss(),
            self.explain_latency_miss(),
            self.explain_partition_overload(ingress)
                .or_else(|| self.explain_node_overload(ingress)),
        ];
        reasons.into_iter().flatten().collect()
    }

    fn explain_replica_loss(&self) -> Option<String> {
        let down_node_count = self.input.get_down_node_count();
        let replica_count = self.input.get_replica_count();
        (down_node_count >= replica_count).then(|| {
            format!(
                "With --nodes-down {down_node_count} and replication factor {replica_count}, a \
                 partition can lose every replica. Raise --replication."
            )
        })
    }

    fn explain_latency_miss(&self) -> Option<String> {
        let latency_target = self.input.latency?;
        let (_, min_latency_s) = *self.build_latency_curve().first()?;
        if self.find_max_utilization_for_target().is_some() {
            return None;
        }
        let [linger_s, replication_s] = self.estimate_added_latencies_s();
        let is_synced = self.input.build_load_profile(self.model, 1.0, 1.0).is_synced;
        let sync_note =
            self.model.sync_time.filter(|_| is_synced).map_or(String::new(), |sync_time_s| {
                format!(", where one sync takes {}", format_ms(sync_time_s))
            });
        Some(format!(
            "{latency_target} cannot be met: the minimum latency is {}, from {} of linger, {} for \
             followers, and {} on an idle broker{sync_note}.",
            format_ms(min_latency_s),
            format_ms(linger_s),
            format_ms(replication_s),
            format_ms(min_latency_s - linger_s - replication_s)
        ))
    }

    fn explain_partition_overload(&self, ingress: f64) -> Option<String> {
        if self.is_within_limit(LimitingResource::Partition, NODES_MAX, ingress) {
            return None;
        }
        let write_rate_limit = self.get_partition_write_limit();
        let read_rate_limit = self.get_partition_read_limit();
        let partition_rate_limit = write_rate_limit.min(read_rate_limit);
        let usable_rate = partition_rate_limit * self.get_max_utilization();
        let needs_more_partitions =
            self.input.partitions.is_some() && ingress * self.hot_key_fraction < usable_rate;
        let (fraction, hotspot, advice) = if needs_more_partitions {
            (self.get_busiest_partition_fraction(), "The busiest partition", "Raise --partitions.")
        } else {
            (self.hot_key_fraction, "The hottest key", "More nodes do not help: split the key.")
        };
        Some(format!(
            "{hotspot} receives {} MB/s, but one {} handles at most {} MB/s, or {} MB/s with \
             headroom. {advice}",
            format_number(ingress * fraction / 1e6),
            if write_rate_limit <= read_rate_limit { "core" } else { "consumer" },
            format_number(partition_rate_limit / 1e6),
            format_number(usable_rate / 1e6)
        ))
    }

    fn explain_node_overload(&self, ingress: f64) -> Option<String> {
        if self.input.nodes.is_some() || self.find_required_node_count(ingress).is_some() {
            return None;
        }
        let is_always_exceeded = |resource: &LimitingResource| {
            !(self.get_min_node_count()..=NODES_MAX)
                .any(|node_count| self.is_within_limit(*resource, node_count, ingress))
        };
        let resource = LimitingResource::ALL
            .into_iter()
            .find(is_always_exceeded)
            .or(self.find_exceeded_resource(NODES_MAX, ingress))?;
        let skew_note = match self.get_busiest_partition_fraction() {
            0.0 => String::new(),
            fraction => format!(
                " The hottest key or partition receives {}% of the ingress, and cannot be split \
                 across nodes.",
                format_number(fraction * 100.0)
            ),
        };
        Some(format!(
            "With any node count up to {NODES_MAX}, the busiest node exceeds its {} \
             limit.{skew_note}",
            resource.name()
        ))
    }
}
