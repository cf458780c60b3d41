//! One reactor's client connections: scheduling, timers, migration and removal.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use slab::Slab;
use uringlog_cluster::access::AclIndex;

use crate::connection::{Connection, STALL_TIMEOUT};
use crate::context::{ConnectionHandoff, ReactorContext, ReactorMessage};

#[derive(Default)]
pub(super) struct ClientConnections {
    connections: Slab<Connection>,
    /// The keys of the connections that have had an event since they were last served.
    scheduled_keys: Vec<u32>,
    /// The time at which `close_idle_or_slow_connection` was last called on all connections.
    last_idle_check_time: Duration,
    /// The snapshot of users and ACLs that every connection has been checked against.
    acl_index: Arc<AclIndex>,
}

impl ClientConnections {
    pub(super) fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }

    pub(super) fn add_connection(
        &mut self,
        context: &mut ReactorContext,
        handoff: ConnectionHandoff,
    ) {
        let key = self.connections.vacant_key() as u32;
        self.connections.insert(Connection::new(context, key, handoff));
        context.admission.connection_count = self.connections.len();
        self.schedule_connection(key);
    }

    /// Schedules the connection `key` to be served in this event loop iteration, and returns it if it still exists.
    pub(super) fn schedule_connection(&mut self, key: u32) -> Option<&mut Connection> {
        let connection = self.connections.get_mut(key as usize)?;
        if !std::mem::replace(&mut connection.is_scheduled, true) {
            self.scheduled_keys.push(key);
        }
        Some(connection)
    }

    pub(super) fn schedule_all_connections(
        &mut self,
        mut visit_connection: impl FnMut(&mut Connection),
    ) {
        let connection_keys: Vec<_> = self.connections.iter().map(|(key, _)| key as u32).collect();
        connection_keys.into_iter().for_each(|key| {
            self.schedule_connection(key).into_iter().for_each(&mut visit_connection)
        });
    }

    /// Serves the memory waiters and `scheduled_keys`, migrates each connection that has a
    /// migration target, and removes closed connections. Returns whether any connection was
    /// scheduled.
    pub(super) fn serve_scheduled_connections(&mut self, context: &mut ReactorContext) -> bool {
        if !Arc::ptr_eq(&self.acl_index, &context.metadata.acl_index) {
            // Schedules every connection, so that `serve_connection` closes the connections of
            // deleted users.
            self.acl_index = context.metadata.acl_index.clone();
            self.schedule_all_connections(|_| {});
        }
        // `memory_waiters` are served before `scheduled_keys`, so that the connection that released
        // memory cannot reacquire it and starve the waiters.
        let memory_waiters = context.admission.take_memory_waiters();
        let made_progress = !memory_waiters.is_empty() || !self.scheduled_keys.is_empty();
        let mut scheduled_keys = std::mem::take(&mut self.scheduled_keys);
        for &key in &memory_waiters {
            if let Some(connection) = self.connections.get_mut(key as usize) {
                connection.end_memory_wait(context.now.monotonic);
            }
        }
        for key in memory_waiters.into_iter().chain(scheduled_keys.drain(..)) {
            let Some(connection) = self.connections.get_mut(key as usize) else { continue };
            connection.is_scheduled = false;
            let mut target_core = connection.get_migration_target(context);
            if target_core.is_none() {
                connection.serve_connection(context);
                target_core = connection.get_migration_target(context);
            }
            if target_core.is_some() || connection.can_be_removed() {
                self.remove_connection(context, key, target_core);
            }
        }
        self.scheduled_keys = scheduled_keys;
        made_progress
    }

    /// Removes the connection `key`, and sends it to `target_core` if that is `Some`.
    fn remove_connection(
        &mut self,
        context: &mut ReactorContext,
        key: u32,
        target_core: Option<usize>,
    ) {
        let mut connection = self.connections.remove(key as usize);
        context.admission.connection_count = self.connections.len();
        context.shared.connection_counts[context.router.core].fetch_sub(1, Ordering::Relaxed);
        let Some(core) = target_core else { return connection.close_fetch_session(context) };
        context.shared.connection_counts[core].fetch_add(1, Ordering::Relaxed);
        let handoff = Box::new(connection.into_handoff(context));
        context.router.send_message_to_core(core, ReactorMessage::AssignConnection(handoff));
    }

    pub(super) fn next_deadline(&self, context: &ReactorContext) -> Option<Duration> {
        let earliest_deadline = context.deadlines.first().map(|(deadline, _)| *deadline);
        earliest_deadline.into_iter().chain(self.get_next_idle_check_time(context)).min()
    }

    fn get_next_idle_check_time(&self, context: &ReactorContext) -> Option<Duration> {
        let idle_interval = context.shared.settings.idle_timeout / 4;
        let is_memory_exhausted = context.admission.is_any_pool_exhausted();
        let check_interval =
            if is_memory_exhausted { idle_interval.min(STALL_TIMEOUT / 4) } else { idle_interval };
        (!self.connections.is_empty()).then_some(self.last_idle_check_time + check_interval)
    }

    pub(super) fn handle_timeouts(&mut self, context: &mut ReactorContext) {
        let now = context.now.monotonic;
        while context.deadlines.first().is_some_and(|(deadline, _)| *deadline <= now)
            && let Some((_, key)) = context.deadlines.pop_first()
        {
            self.schedule_connection(key);
        }
        if context.waiting_fetches.poll_eviction(now) {
            self.connections
                .iter_mut()
                .for_each(|(_, connection)| connection.evict_idle_fetch_session(context));
        }
        if self
            .get_next_idle_check_time(context)
            .is_some_and(|idle_check_time| idle_check_time <= now)
        {
            self.last_idle_check_time = now;
            self.schedule_all_connections(|connection| {
                connection.close_idle_or_slow_connection(context)
            });
        }
    }
}
