//! Moves hash slots, with their partitions and coordinators, to another reactor.
//!
//! The steps are the variants of [`MigrationMessage`]. Messages between two reactors keep their
//! order, so the source has received every request that used the previous route once it has a fence
//! from every reactor. The target holds later requests until the handoff. A partition therefore has
//! one owner at a time, and handles each connection's requests in order.
//!
//! Only a slot's owner starts its migration, and a reactor is the source of one migration at a time.
//! Connections follow their slots afterwards, each between two of its requests.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use uringlog_cluster::CoordinatorExport;
use uringlog_storage::raw::{PartitionExport, ScrubOptions};

use super::balancer::MigrationPlan;
use super::{Reactor, ReactorPhase};
use crate::context::{MigrationMessage, ReactorMessage, RequestId, SlotHandoff};
use crate::metadata::HashSlot;

enum MigrationStep {
    /// The given number of reactors have not yet sent their fence.
    AwaitingFences(usize),
    /// The coordinators are exported, and some partitions may still have a job in progress.
    Exporting {
        partitions: PartitionExport<RequestId>,
        coordinators: CoordinatorExport<RequestId>,
        deletion_count: u64,
    },
    AwaitingCompletion,
}

pub(super) struct OutgoingMigration {
    target_core: usize,
    /// The slots, in ascending order.
    slots: Arc<[HashSlot]>,
    step: MigrationStep,
}

impl Reactor {
    fn send_migration_message(&mut self, core: usize, message: MigrationMessage) {
        self.context
            .router
            .send_message_to_core(core, ReactorMessage::Migration(Box::new(message)));
    }

    /// A migration needs a fence from every reactor, so none starts while a reactor is recovering.
    fn can_start_migration(&self) -> bool {
        let shared = &self.context.shared;
        self.phase == ReactorPhase::Serving
            && self.outgoing_migration.is_none()
            && shared.started_core_count.load(Ordering::SeqCst) == shared.settings.cores.len()
    }

    pub(super) fn get_balancer_deadline(&self) -> Option<Duration> {
        self.balancer.as_ref().filter(|_| self.can_start_migration())?.next_deadline()
    }

    /// Reports this reactor's load, and starts a migration if the balancer plans one.
    #[inline]
    pub(super) fn start_migration_if_due(&mut self) {
        let can_start_migration = self.can_start_migration();
        let Some(balancer) =
            self.balancer.as_mut().filter(|balancer| balancer.is_due(&self.context))
        else {
            return;
        };
        let list_loading_partitions =
            || Vec::from_iter(self.coordinator_runtime.iter_loading_partitions());
        let Some(MigrationPlan { target_core, mut slots }) = balancer.plan_migration(
            &mut self.context,
            can_start_migration,
            list_loading_partitions,
        ) else {
            return;
        };
        slots.sort_unstable();
        let slots: Arc<[HashSlot]> = slots.into();
        let source_core = self.context.router.core;
        tracing::debug!(source_core, target_core, slot_count = slots.len(), "migrating hash slots");
        self.send_migration_message(
            target_core,
            MigrationMessage::Offer { source_core, slots: slots.clone() },
        );
        let step = MigrationStep::AwaitingFences(self.context.shared.settings.cores.len());
        self.outgoing_migration = Some(OutgoingMigration { target_core, slots, step });
    }

    pub(super) fn handle_migration_message(&mut self, message: MigrationMessage) {
        match message {
            MigrationMessage::Offer { source_core, slots } => {
                self.context.router.hold_slot_messages(&slots);
                let target_core = self.context.router.core;
                for core in 0..self.context.shared.settings.cores.len() {
                    let slots = slots.clone();
                    self.send_migration_message(
                        core,
                        MigrationMessage::RouteUpdate { source_core, target_core, slots },
                    );
                }
            }
            MigrationMessage::RouteUpdate { source_core, target_core, slots } => {
                self.context.router.set_slot_owner(&slots, target_core);
                self.update_scrub_rate();
                self.send_migration_message(source_core, MigrationMessage::Fence);
            }
            MigrationMessage::Fence => match &mut self.outgoing_migration {
                Some(OutgoingMigration {
                    step: MigrationStep::AwaitingFences(fence_count),
                    ..
                }) => *fence_count -= 1,
                _ => unreachable!("a fence arrived although no migration awaits one"),
            },
            MigrationMessage::Handoff(handoff) => self.import_slots(handoff),
            MigrationMessage::Completed => self.outgoing_migration = None,
        }
    }

    /// Exports the state of `outgoing_migration` once it is fenced, and sends the state once no job
    /// refers to it. Returns whether the migration has advanced.
    #[inline]
    pub(super) fn advance_migration(&mut self) -> bool {
        let Some(migration) = &mut self.outgoing_migration else { return false };
        let router = &mut self.context.router;
        let slot_mapping = router.slot_mapping;
        let is_selected = |partition| {
            migration.slots.binary_search(&slot_mapping.get_standalone_slot(partition)).is_ok()
        };
        let mut has_advanced = false;
        migration.step =
            match std::mem::replace(&mut migration.step, MigrationStep::AwaitingCompletion) {
                MigrationStep::AwaitingFences(0)
                    if !router.shard.iter_pending_creations().any(is_selected)
                        && let Some((coordinators, deletion_count)) =
                            self.coordinator_runtime.try_export(is_selected) =>
                {
                    has_advanced = true;
                    let partitions = router.shard.begin_export(is_selected);
                    MigrationStep::Exporting { partitions, coordinators, deletion_count }
                }
                MigrationStep::Exporting { mut partitions, coordinators, deletion_count } => {
                    if router.shard.poll_export(&mut partitions) {
                        let slots = migration.slots.clone();
                        let handoff = SlotHandoff {
                            source_core: router.core,
                            slots,
                            partitions,
                            coordinators,
                            deletion_count,
                        };
                        let target_core = migration.target_core;
                        self.send_migration_message(
                            target_core,
                            MigrationMessage::Handoff(handoff),
                        );
                        return true;
                    }
                    MigrationStep::Exporting { partitions, coordinators, deletion_count }
                }
                step => step,
            };
        has_advanced
    }

    fn import_slots(&mut self, handoff: SlotHandoff) {
        let SlotHandoff { source_core, slots, partitions, coordinators, deletion_count } = handoff;
        self.propagate_metadata();
        let context = &mut self.context;
        // The source may have read the clock after this iteration started.
        context.now = context.shared.clock.now();
        context.router.shard.set_time(context.now);
        context.router.shard.import_partitions(partitions);
        let held_messages = context.router.release_held_messages(&slots);
        self.coordinator_runtime.import_coordinators(context, coordinators, deletion_count);
        context.shared.slot_directory.finish_migration(&slots, context.router.core);
        context.metrics.migration_count += 1;
        self.balancer.iter_mut().for_each(|balancer| balancer.record_import(context.now.monotonic));
        held_messages.into_iter().for_each(|message| self.dispatch_message(message));
        self.send_migration_message(source_core, MigrationMessage::Completed);
    }

    /// Gives this reactor's shard the share of `log.scrub.rate.bytes` that it has of the slots.
    pub(super) fn update_scrub_rate(&mut self) {
        let settings = &self.context.shared.settings;
        let router = &mut self.context.router;
        let slots = router.slot_mapping.iter_slots();
        let owned_slot_count =
            slots.clone().filter(|slot| router.get_slot_owner(*slot) == router.core).count();
        let bytes_per_second = (settings.scrub_bytes_per_second * owned_slot_count.max(1) as u64)
            .div_ceil(slots.len() as u64);
        router.shard.set_scrub_interval(
            ScrubOptions::with_rate(bytes_per_second, settings.scrub_interval).burst_interval,
        );
    }
}
