//! The owner of each hash slot and the load of each reactor, which the reactors share to decide
//! migrations. Requests do not use it: each reactor routes them with its own copy of the owners.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use super::CONTROLLER_CORE;
use crate::metadata::{HashSlot, SlotMapping};
use crate::settings::{PlacementPolicy, Settings};

/// The age at which a load report is ignored, because a reactor reports only while it is running.
const REPORT_AGE_MAX: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
struct SlotEntry {
    /// The core that serves the slot. `None` during a migration.
    owner: Option<usize>,
    /// Whether the slot must move to its home core and stay there.
    is_pinned: bool,
}

pub(crate) struct SlotTable {
    mapping: SlotMapping,
    slots: Vec<SlotEntry>,
    /// The last load that each reactor reported, as a fraction of its capacity, and the time of
    /// that report.
    load_reports: Vec<(f32, Duration)>,
    /// The number of live `MigrationPause` guards.
    pause_count: usize,
}

/// A guard that prevents migrations from starting until it is dropped.
pub(crate) struct MigrationPause<'a>(&'a SlotDirectory);

impl MigrationPause<'_> {
    /// Returns whether a migration that started before the pause has not yet finished.
    pub(crate) fn has_running_migration(&self) -> bool {
        self.0.lock_table().slots.iter().any(|entry| entry.owner.is_none())
    }
}

impl Drop for MigrationPause<'_> {
    fn drop(&mut self) {
        self.0.lock_table().pause_count -= 1;
    }
}

pub(crate) struct SlotDirectory {
    /// The owners at startup. A reactor that starts late must not see the later owners, because it
    /// applies each change when the change's message arrives.
    pub(crate) initial_owners: Vec<usize>,
    table: Mutex<SlotTable>,
    /// The number of pinned slots that are not served by their home core.
    pending_pin_count: AtomicUsize,
}

impl SlotDirectory {
    /// Assigns each slot to its home core. Under `PlacementPolicy::Load`, only the `non_empty_slots`
    /// start there, so that recovery runs in parallel, and all others start on the first core.
    pub(crate) fn new(
        settings: &Settings,
        non_empty_slots: impl IntoIterator<Item = HashSlot>,
    ) -> Self {
        let core_count = settings.cores.len();
        let is_consolidated = settings.get_placement_policy() == PlacementPolicy::Load;
        let get_initial_owner = |slot: HashSlot| {
            if is_consolidated { CONTROLLER_CORE } else { slot.get_home_core(core_count) }
        };
        let mapping = SlotMapping::new(settings);
        let mut initial_owners = Vec::from_iter(mapping.iter_slots().map(get_initial_owner));
        for slot in non_empty_slots {
            initial_owners[slot.to_index()] = slot.get_home_core(core_count);
        }
        let slots =
            initial_owners.iter().map(|owner| SlotEntry { owner: Some(*owner), is_pinned: false });
        let table = SlotTable {
            mapping,
            slots: slots.collect(),
            load_reports: vec![Default::default(); core_count],
            pause_count: 0,
        };
        Self { initial_owners, table: Mutex::new(table), pending_pin_count: AtomicUsize::new(0) }
    }

    /// Locks the table. A reactor holds the lock for microseconds, a few times per second.
    pub(crate) fn lock_table(&self) -> MutexGuard<'_, SlotTable> {
        self.table.lock().expect("a thread panicked while it held the slot table")
    }

    #[inline]
    pub(crate) fn has_pending_pins(&self) -> bool {
        self.pending_pin_count.load(Ordering::Relaxed) > 0
    }

    /// Pins `slots` to their home cores for the lifetime of the broker. Returns whether those cores
    /// already serve them all.
    pub(crate) fn pin_slots(&self, slots: &[HashSlot]) -> bool {
        let mut table = self.lock_table();
        slots.iter().for_each(|slot| table.slots[slot.to_index()].is_pinned = true);
        self.count_pending_pins(&table);
        !slots.iter().any(|slot| table.is_pin_pending(*slot))
    }

    pub(crate) fn pause_migrations(&self) -> MigrationPause<'_> {
        self.lock_table().pause_count += 1;
        MigrationPause(self)
    }

    /// Records that `core` has imported `slots`.
    pub(crate) fn finish_migration(&self, slots: &[HashSlot], core: usize) {
        let mut table = self.lock_table();
        slots.iter().for_each(|slot| table.slots[slot.to_index()].owner = Some(core));
        self.count_pending_pins(&table);
    }

    fn count_pending_pins(&self, table: &SlotTable) {
        let pending_slots = table.mapping.iter_slots().filter(|slot| table.is_pin_pending(*slot));
        self.pending_pin_count.store(pending_slots.count(), Ordering::Relaxed);
    }
}

impl SlotTable {
    pub(crate) fn are_migrations_paused(&self) -> bool {
        self.pause_count > 0
    }

    fn is_pin_pending(&self, slot: HashSlot) -> bool {
        let entry = self.slots[slot.to_index()];
        entry.is_pinned && entry.owner != Some(slot.get_home_core(self.load_reports.len()))
    }

    /// Iterates over the pinned slots that `core` must send to their home cores.
    pub(crate) fn iter_pending_pins(&self, core: usize) -> impl Iterator<Item = HashSlot> {
        self.mapping.iter_slots().filter(move |slot| {
            self.slots[slot.to_index()].owner == Some(core) && self.is_pin_pending(*slot)
        })
    }

    /// Iterates over the slots that `core` serves and may send to any core.
    pub(crate) fn iter_movable_slots(&self, core: usize) -> impl Iterator<Item = HashSlot> {
        self.mapping.iter_slots().filter(move |slot| {
            let entry = self.slots[slot.to_index()];
            entry.owner == Some(core) && !entry.is_pinned
        })
    }

    pub(crate) fn begin_migration(&mut self, slots: &[HashSlot]) {
        slots.iter().for_each(|slot| self.slots[slot.to_index()].owner = None);
    }

    pub(crate) fn report_load(&mut self, core: usize, load: f32, now: Duration) {
        self.load_reports[core] = (load, now);
    }

    /// Returns the load of each reactor.
    pub(crate) fn list_loads(&self, now: Duration) -> Vec<f32> {
        let get_load =
            |&(load, report_time)| if now < report_time + REPORT_AGE_MAX { load } else { 0.0 };
        self.load_reports.iter().map(get_load).collect()
    }
}
