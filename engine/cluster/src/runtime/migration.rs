//! Moves coordinators and verification guards to another core, together with their partitions.
//! Their members, pending requests and timers are preserved, so clients observe no change.

use std::fmt;
use std::time::Duration;

use uringlog_storage::raw::PartitionId;

use super::{CoordinatorContext, CoordinatorManager};
use crate::transactions::GuardExport;

/// The coordinators and verification guards that are leaving a core.
pub struct CoordinatorExport<T> {
    coordinators: Vec<(PartitionId, CoordinatorContext<T>)>,
    guards: GuardExport<T>,
}

impl<T> fmt::Debug for CoordinatorExport<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_list()
            .entries(self.coordinators.iter().map(|(partition, _)| partition))
            .finish()
    }
}

impl<T: Copy + Send + 'static> CoordinatorManager<T> {
    /// Iterates over the partitions that are being loaded, whose export would wait for the load.
    pub fn iter_loading_partitions(&self) -> impl Iterator<Item = PartitionId> {
        let loading_coordinators =
            self.coordinators.iter().filter(|(_, coordinator)| coordinator.is_loading());
        loading_coordinators.map(|(partition, _)| *partition)
    }

    /// Removes the state of the partitions that match `is_selected`. Returns `None` while one of
    /// them has a storage request in flight.
    pub fn try_export(
        &mut self,
        is_selected: impl Fn(PartitionId) -> bool,
    ) -> Option<CoordinatorExport<T>> {
        let mut pending_operations = self.shared_state.pending_operations.iter();
        if pending_operations.any(|(_, (partition, _))| is_selected(*partition)) {
            return None;
        }
        Some(CoordinatorExport {
            coordinators: self
                .coordinators
                .extract_if(.., |partition, _| is_selected(*partition))
                .collect(),
            guards: self.guards.export_guards(&is_selected),
        })
    }

    /// Resumes the coordinators and guards of `export`, whose manager used the same monotonic clock.
    pub fn import_coordinators(&mut self, export: CoordinatorExport<T>) {
        self.coordinators.extend(export.coordinators);
        self.guards.import_guards(export.guards);
        self.next_deadline = Some(Duration::ZERO);
    }
}
