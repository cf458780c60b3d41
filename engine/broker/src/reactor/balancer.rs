//! Decides which hash slots a reactor sends to another reactor.
//!
//! Waking another core costs about as much CPU time as a request, so a load that one reactor can
//! handle stays on one reactor. An overloaded reactor shares its load with the least loaded reactor.
//! A reactor whose load fits on a reactor with a lower index sends it all its slots.

use std::time::Duration;

use uringlog_storage::raw::PartitionId;

use super::load_meter::LoadMeter;
use crate::context::{CONTROLLER_CORE, ReactorContext, SlotTable};
use crate::metadata::HashSlot;
use crate::settings::PlacementPolicy;

/// The minimum interval between load samples.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(50);
/// The interval at which an idle reactor wakes to migrate its slots.
const IDLE_SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// The interval between migrations under `PlacementPolicy::Random`.
const RANDOM_MIGRATION_INTERVAL: Duration = Duration::from_millis(5);
const OVERLOAD_THRESHOLD: f32 = 0.8;
/// The time for which a reactor must be overloaded before it shares its load.
const OVERLOAD_DURATION_MIN: Duration = Duration::from_millis(100);
/// The minimum difference between two reactors' loads at which slots move.
const LOAD_DIFFERENCE_MIN: f32 = 0.2;
/// A slot moves only if its load is below this fraction of the difference between the reactors'
/// loads. A larger slot would only move the overload.
const SLOT_LOAD_FRACTION_MAX: f32 = 0.75;
/// The maximum combined load at which two reactors' slots are consolidated.
const CONSOLIDATED_LOAD_MAX: f32 = 0.7;
/// The time for which the loads must fit before they are consolidated.
const CONSOLIDATION_DELAY: Duration = Duration::from_secs(3);
/// The weight of a slot's previous cost in its moving average.
const COST_DECAY: f32 = 0.75;

#[derive(Debug, PartialEq)]
pub(super) struct MigrationPlan {
    pub(super) target_core: usize,
    pub(super) slots: Vec<HashSlot>,
}

/// The migration that a reactor's load requires, if that load persists.
#[derive(Clone, Copy, Debug, PartialEq)]
enum LoadState {
    Balanced,
    Overloaded { target_core: usize },
    Underloaded { target_core: usize },
}

impl LoadState {
    fn from_loads(core: usize, loads: &[f32]) -> Self {
        let load = loads[core];
        let least_loaded_core =
            (0..loads.len()).min_by(|left, right| loads[*left].total_cmp(&loads[*right]));
        if load >= OVERLOAD_THRESHOLD
            && let Some(target_core) =
                least_loaded_core.filter(|core| load - loads[*core] >= LOAD_DIFFERENCE_MIN)
        {
            return Self::Overloaded { target_core };
        }
        let target_core = (0..core).find(|core| loads[*core] + load <= CONSOLIDATED_LOAD_MAX);
        target_core.map_or(Self::Balanced, |target_core| Self::Underloaded { target_core })
    }
}

/// Selects, from the `slot_loads`, the slots that reduce `load_difference` the most. Also returns
/// their total load.
fn select_slots(
    mut slot_loads: Vec<(HashSlot, f32)>,
    mut load_difference: f32,
) -> (Vec<HashSlot>, f32) {
    slot_loads.sort_by(|(_, left), (_, right)| right.total_cmp(left));
    slot_loads.retain(|(_, load)| {
        let is_selected = *load > 0.0 && *load < load_difference * SLOT_LOAD_FRACTION_MAX;
        if is_selected {
            load_difference -= 2.0 * load;
        }
        is_selected
    });
    (
        slot_loads.iter().map(|(slot, _)| *slot).collect(),
        slot_loads.iter().map(|(_, load)| load).sum(),
    )
}

pub(super) struct LoadBalancer {
    is_random: bool,
    meter: LoadMeter,
    /// The moving average of each slot's cost on this reactor.
    slot_costs: Vec<f32>,
    /// The last `LoadState`, and the time since which its variant has applied.
    load_state: (LoadState, Duration),
    /// Whether the reactor has slots that it must migrate even if it is idle.
    needs_timer: bool,
}

impl LoadBalancer {
    /// Returns the balancer of the calling thread's reactor, or `None` if no slot ever moves.
    pub(super) fn new(context: &ReactorContext) -> Option<Self> {
        let policy = context.shared.settings.get_placement_policy();
        (policy != PlacementPolicy::Static).then(|| Self {
            is_random: policy == PlacementPolicy::Random,
            meter: LoadMeter::new(&context.io, context.now.monotonic),
            slot_costs: vec![0.0; context.router.slot_mapping.iter_slots().len()],
            load_state: (LoadState::Balanced, context.now.monotonic),
            needs_timer: true,
        })
    }

    fn get_sample_time(&self, load_policy_interval: Duration) -> Duration {
        self.meter.get_sample_time()
            + if self.is_random { RANDOM_MIGRATION_INTERVAL } else { load_policy_interval }
    }

    pub(super) fn next_deadline(&self) -> Option<Duration> {
        self.needs_timer.then(|| self.get_sample_time(IDLE_SAMPLE_INTERVAL))
    }

    #[inline]
    pub(super) fn is_due(&self, context: &ReactorContext) -> bool {
        context.now.monotonic >= self.get_sample_time(SAMPLE_INTERVAL)
            || context.shared.slot_directory.has_pending_pins()
    }

    pub(super) fn record_import(&mut self, now: Duration) {
        self.load_state = (LoadState::Balanced, now);
        self.needs_timer = true;
    }

    /// Measures the load, which includes the utilization of the reactor's memory budgets, and
    /// updates `slot_costs`.
    fn sample_load(&mut self, context: &mut ReactorContext) -> f32 {
        for (slot, cost) in context.router.slot_mapping.iter_slots().zip(&mut self.slot_costs) {
            *cost = (*cost * COST_DECAY + context.router.take_slot_cost(slot) as f32).trunc();
        }
        let memory_load =
            context.admission.get_utilization().max(context.waiting_fetches.get_utilization());
        self.meter.measure_load(&context.io, context.now.monotonic).max(memory_load.min(1.0))
    }

    /// Reports the reactor's load if a sample is due. If `can_migrate` is true, returns the migration
    /// that the caller must start, if any.
    pub(super) fn plan_migration(
        &mut self,
        context: &mut ReactorContext,
        can_migrate: bool,
        list_loading_partitions: impl Fn() -> Vec<PartitionId>,
    ) -> Option<MigrationPlan> {
        let now = context.now.monotonic;
        let load =
            (now >= self.get_sample_time(SAMPLE_INTERVAL)).then(|| self.sample_load(context));
        let router = &context.router;
        let mut table = context.shared.slot_directory.lock_table();
        load.into_iter().for_each(|load| table.report_load(router.core, load, now));
        if !can_migrate
            || table.are_migrations_paused()
            || router.shard.iter_pending_creations().next().is_some()
        {
            return None;
        }
        // A slot with a long job is skipped, because its requests would wait for that job.
        let list_ready_slots = |table: &SlotTable| {
            let busy_partitions =
                router.shard.iter_busy_partitions().chain(list_loading_partitions());
            let busy_slots = Vec::from_iter(
                busy_partitions.map(|partition| router.slot_mapping.get_standalone_slot(partition)),
            );
            Vec::from_iter(
                table.iter_movable_slots(router.core).filter(|slot| !busy_slots.contains(slot)),
            )
        };
        let core_count = context.shared.settings.cores.len();
        let plan = match plan_pinned_migration(&table, router.core, core_count) {
            Some(plan) => plan,
            None if load.is_none() => return None,
            None if self.is_random => MigrationPlan {
                target_core: (router.core + fastrand::usize(1..core_count)) % core_count,
                slots: list_ready_slots(&table).into_iter().filter(|_| fastrand::bool()).collect(),
            },
            None => self.plan_by_load(&mut table, router.core, now, list_ready_slots)?,
        };
        table.begin_migration(&plan.slots);
        (!plan.slots.is_empty()).then_some(plan)
    }

    fn plan_by_load(
        &mut self,
        table: &mut SlotTable,
        core: usize,
        now: Duration,
        list_ready_slots: impl Fn(&SlotTable) -> Vec<HashSlot>,
    ) -> Option<MigrationPlan> {
        let loads = table.list_loads(now);
        self.needs_timer =
            core != CONTROLLER_CORE && table.iter_movable_slots(core).next().is_some();
        let state = LoadState::from_loads(core, &loads);
        let (previous_state, start_time) = self.load_state;
        let is_unchanged =
            std::mem::discriminant(&state) == std::mem::discriminant(&previous_state);
        self.load_state = (state, if is_unchanged { start_time } else { now });
        let duration = now - self.load_state.1;
        let (target_core, slots, moved_load) = match state {
            LoadState::Overloaded { target_core } if duration >= OVERLOAD_DURATION_MIN => {
                let load_per_cost = loads[core] / self.slot_costs.iter().sum::<f32>().max(1.0);
                let slot_loads = list_ready_slots(table)
                    .into_iter()
                    .map(|slot| (slot, self.slot_costs[slot.to_index()] * load_per_cost));
                let (slots, moved_load) =
                    select_slots(slot_loads.collect(), loads[core] - loads[target_core]);
                (target_core, slots, moved_load)
            }
            LoadState::Underloaded { target_core }
                if duration >= CONSOLIDATION_DELAY && self.needs_timer =>
            {
                (target_core, list_ready_slots(table), loads[core])
            }
            _ => return None,
        };
        // Other reactors must not select the target by its load before this migration.
        table.report_load(target_core, loads[target_core] + moved_load, now);
        self.load_state = (LoadState::Balanced, now);
        Some(MigrationPlan { target_core, slots })
    }
}

/// Returns the migration of the pinned slots of `core` that have the same home core as the first.
fn plan_pinned_migration(
    table: &SlotTable,
    core: usize,
    core_count: usize,
) -> Option<MigrationPlan> {
    let target_core = table.iter_pending_pins(core).next()?.get_home_core(core_count);
    let slots =
        table.iter_pending_pins(core).filter(|slot| slot.get_home_core(core_count) == target_core);
    Some(MigrationPlan { target_core, slots: slots.collect() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn load_state_depends_on_the_loads_of_both_reactors() {
        use LoadState::{Balanced, Overloaded, Underloaded};
        for (core, loads, expected) in [
            (0, [0.6, 0.0, 0.0], Balanced),
            (0, [0.9, 0.4, 0.1], Overloaded { target_core: 2 }),
            (0, [0.9, 0.8, 0.85], Balanced),
            (2, [0.1, 0.1, 0.3], Underloaded { target_core: 0 }),
            (2, [0.6, 0.1, 0.3], Underloaded { target_core: 1 }),
            (1, [0.6, 0.3, 0.0], Balanced),
        ] {
            assert_eq!(LoadState::from_loads(core, &loads), expected, "core {core} of {loads:?}");
        }
    }

    #[test]
    fn selected_slots_reduce_the_load_difference() {
        let select_indexes = |loads: &[f32], load_difference| {
            let slot_loads = (0..).map(HashSlot).zip(loads.iter().copied()).collect();
            Vec::from_iter(
                select_slots(slot_loads, load_difference).0.into_iter().map(HashSlot::to_index),
            )
        };
        assert_eq!(select_indexes(&[0.5, 0.5, 0.0], 1.0), [0], "two busy slots are separated");
        assert_eq!(select_indexes(&[0.9, 0.06, 0.04], 1.0), [1, 2], "a dominant slot stays");
        assert_eq!(select_indexes(&[0.125; 8], 1.0), [0, 1, 2, 3]);
        assert_eq!(select_indexes(&[0.5, 0.5], 0.25), []);
    }
}
