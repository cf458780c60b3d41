//! Starts and stops a broker's threads: one reactor per core, the quorum thread and the metrics server.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use arc_swap::ArcSwap;
use uringlog_io::{Backend, Io, IoCounters, IoOptions, Mailbox, Socket, cores, run_disk_job};
use uringlog_storage::raw::{
    Clock, DataDirectory, DirectoryMetadata, JournalSet, PartitionId, PartitionSpec,
    RequestReceiver, RequestSender,
};

use crate::context::{CrashGuard, QuorumEvent, ReactorMessage, SharedState};
use crate::error::BrokerError;
use crate::quotas::RateLimiterRegistry;
use crate::reactor::{Reactor, ReactorSummary};
use crate::security::{BrokerSecurity, HostConnectionCounts};
use crate::settings::Settings;
use crate::standalone::StandaloneController;
use crate::startup::{StartupState, bind_listener, check_features, log_startup_warnings};
use crate::volatile_storage;

/// The size limit of each reactor's request queue for the embedding API.
const EMBEDDER_QUEUE_BYTES: usize = 8 << 20;

/// Monitors or stops a broker from any thread.
#[derive(Clone)]
pub struct Handle(Arc<SharedState>);

impl Handle {
    /// Returns the number of syncs that the broker has started.
    pub fn syncs(&self) -> u64 {
        self.0.sync_count.load(Ordering::Relaxed)
    }

    /// Starts a graceful shutdown. The broker transfers leadership, responds to the requests that it has read,
    /// syncs all partitions, and ends its threads.
    pub fn stop(&self) {
        match &self.0.quorum {
            Some(quorum) => quorum.send(QuorumEvent::ControlledShutdown),
            None => self.0.stop_reactors(),
        }
    }
}

/// A running broker. Dropping a `Broker` starts a graceful shutdown and joins its threads.
pub struct Broker {
    pub(crate) shared: Arc<SharedState>,
    /// The bound address of each client listener.
    addresses: Vec<SocketAddr>,
    #[cfg(feature = "metrics")]
    metrics_server: Option<crate::metrics::MetricsServer>,
    io_options: IoOptions,
    directory: DataDirectory,
    reactor_threads: Vec<JoinHandle<io::Result<ReactorSummary>>>,
    /// The quorum thread, which returns the final `DirectoryMetadata` and the error that stopped
    /// the reactors, if any.
    quorum_thread: Option<JoinHandle<(DirectoryMetadata, Result<(), BrokerError>)>>,
    pub(crate) temporary_directory: Option<tempfile::TempDir>,
}

/// The mailbox, request receiver and partition specs that are moved into one reactor's thread.
struct ReactorInputs {
    mailbox: Mailbox<ReactorMessage>,
    request_receiver: RequestReceiver,
    partition_specs: Vec<PartitionSpec>,
}

impl Broker {
    /// Recovers the data directory, and returns once the broker is listening. A cluster node serves clients only
    /// after it has joined the cluster.
    pub fn start(mut settings: Settings) -> Result<Self, BrokerError> {
        check_features(&settings)?;
        cores::check_cores_allowed(&settings.cores)?;
        if settings.cores.is_empty() {
            settings.cores = cores::select_cores_within_quota()?;
        }
        settings.is_volatile =
            !settings.temporary && volatile_storage::is_in_memory(&settings.data_directory);
        let mut security = BrokerSecurity::new(&settings)?;
        let listeners: Vec<_> = security
            .listeners
            .iter_mut()
            .map(|listener| bind_listener(listener, settings.allow_anonymous))
            .collect::<Result<_, _>>()?;
        let addresses = listeners.iter().map(Socket::local_address).collect::<io::Result<_>>()?;
        #[cfg(feature = "metrics")]
        let metrics_socket = (settings.metrics.as_ref())
            .map(|address| crate::listen::bind_address(address, None))
            .transpose()?;
        volatile_storage::check_default_durability(
            &settings,
            &settings.topic_defaults,
            "the broker",
        )
        .map_err(BrokerError::VolatileDirectory)?;
        let backend = settings.backend.unwrap_or_else(Backend::select_backend);
        let io_options =
            IoOptions { backend, allows_fallback: settings.backend.is_none(), ..settings.io };
        let startup_state = StartupState::open(&settings, &security)?;

        let (mailbox_sender, mailboxes) = uringlog_io::create_mailboxes(settings.cores.len())?;
        let mut request_senders = Vec::new();
        let mut reactor_inputs = Vec::new();
        for (mailbox, partition_specs) in
            mailboxes.into_iter().zip(startup_state.partitions_by_core)
        {
            let (request_sender, request_receiver) =
                RequestSender::new(mailbox.notifier(), EMBEDDER_QUEUE_BYTES);
            request_senders.push(request_sender);
            reactor_inputs.push(ReactorInputs { mailbox, request_receiver, partition_specs });
        }
        let shared = Arc::new(SharedState {
            connection_counts: settings.cores.iter().map(|_| AtomicUsize::new(0)).collect(),
            settings,
            security,
            connections_per_ip: HostConnectionCounts::default(),
            rate_limiters: RateLimiterRegistry::default(),
            #[cfg(feature = "cluster")]
            quorum: startup_state
                .quorum_node
                .as_ref()
                .map(|quorum_node| quorum_node.create_handle()),
            #[cfg(not(feature = "cluster"))]
            quorum: None,
            metadata: ArcSwap::from_pointee(startup_state.metadata),
            slot_directory: startup_state.slot_directory,
            clock: Clock::default(),
            validation_pool: Default::default(),
            sync_count: AtomicU64::new(0),
            is_stopping: AtomicBool::new(false),
            started_core_count: AtomicUsize::new(0),
            drained_core_count: AtomicUsize::new(0),
            has_crashed: AtomicBool::new(false),
            mailbox_sender,
            request_senders,
        });
        let mut broker = Self {
            shared: shared.clone(),
            addresses,
            #[cfg(feature = "metrics")]
            metrics_server: None,
            io_options,
            directory: startup_state.directory,
            reactor_threads: Vec::new(),
            quorum_thread: None,
            temporary_directory: None,
        };

        // After an error, `crash_guard` stops the reactors before the drop of `broker` joins their
        // threads.
        let mut crash_guard = CrashGuard::new(shared.clone());
        #[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
        let online_partitions = broker.start_reactors(reactor_inputs, listeners)?;
        #[cfg(feature = "cluster")]
        if let Some(quorum_node) = startup_state.quorum_node {
            broker.quorum_thread = Some(quorum_node.start(shared.clone(), online_partitions)?);
        }
        crash_guard.disarm();
        #[cfg(feature = "metrics")]
        if let Some(socket) = metrics_socket {
            broker.metrics_server =
                Some(crate::metrics::MetricsServer::start(&socket, shared.clone())?);
        }
        log_startup_warnings(&shared);
        Ok(broker)
    }

    /// Starts the reactors and waits for their recovery. Returns the partitions that are online.
    fn start_reactors(
        &mut self,
        reactor_inputs: Vec<ReactorInputs>,
        listeners: Vec<Socket>,
    ) -> Result<BTreeSet<PartitionId>, BrokerError> {
        let data_directory = &self.directory.path;
        let journals =
            Arc::new(run_disk_job(async |disk| JournalSet::read(disk, data_directory).await)?);
        let mut online_partitions = BTreeSet::new();
        let (ready_sender, ready_receiver) = mpsc::channel();
        let mut controller_inputs = Some((listeners, self.directory.metadata.clone()));
        for (index, thread_inputs) in reactor_inputs.into_iter().enumerate() {
            let ReactorInputs { mailbox, request_receiver, partition_specs } = thread_inputs;
            online_partitions.extend(partition_specs.iter().map(|spec| spec.id));
            let shared = self.shared.clone();
            let ready_sender = ready_sender.clone();
            let io_options = self.io_options;
            let journals = journals.clone();
            // Only the first reactor accepts connections and runs the standalone controller.
            let controller_inputs = controller_inputs.take();
            let run_reactor = move || {
                let mut crash_guard = CrashGuard::new(shared.clone());
                cores::pin_current_thread(shared.settings.cores[index])?;
                cores::set_short_time_slice();
                let io = Io::new(io_options)?;
                let backend = io.backend();
                let (mut reactor, offline_partitions) = Reactor::recover_from_disk(
                    index,
                    shared.clone(),
                    mailbox,
                    request_receiver,
                    io,
                    &journals,
                    &partition_specs,
                )?;
                drop(journals);
                drop(partition_specs);
                if let Some((listeners, directory_metadata)) = controller_inputs {
                    let controller = (!shared.settings.is_clustered())
                        .then(|| StandaloneController::new(shared, directory_metadata));
                    reactor.assign_controller_role(listeners, controller);
                }
                let _ = ready_sender.send((offline_partitions, backend));
                drop(ready_sender);
                reactor.run_event_loop().inspect(|_| crash_guard.disarm())
            };
            self.reactor_threads
                .push(thread::Builder::new().name(format!("uringlog-{index}")).spawn(run_reactor)?);
        }
        drop(ready_sender);
        // A request for a reactor that is still recovering waits in that reactor's mailbox.
        let (offline_partitions, backends): (Vec<_>, Vec<_>) = ready_receiver.iter().unzip();
        if backends.contains(&Backend::Plain) {
            self.io_options.backend = Backend::Plain;
        }
        if offline_partitions.len() < self.reactor_threads.len() {
            return Err(self.join_threads().err().unwrap_or(BrokerError::Crashed));
        }
        let offline_partitions = offline_partitions.concat();
        run_disk_job(async |disk| {
            self.directory.complete_startup(disk, &journals, &offline_partitions).await;
            io::Result::Ok(())
        })?;
        offline_partitions
            .iter()
            .for_each(|partition_id| _ = online_partitions.remove(partition_id));
        Ok(online_partitions)
    }

    pub(crate) fn is_running(&self) -> bool {
        !self.reactor_threads.iter().any(JoinHandle::is_finished)
    }

    /// Returns the address of the first listener.
    pub fn address(&self) -> SocketAddr {
        self.addresses[0]
    }

    /// Returns the address of each listener, in the order of `listeners`.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Returns the address of the metrics and health check server, if one is configured.
    #[cfg(feature = "metrics")]
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.metrics_server.as_ref().map(|server| server.address)
    }

    /// Returns the I/O backend, which is `Backend::Plain` if any reactor has fallen back to
    /// `Plain`.
    pub fn backend(&self) -> Backend {
        self.io_options.backend
    }

    /// Returns the CPU core that each reactor is pinned to.
    pub fn cores(&self) -> &[usize] {
        &self.shared.settings.cores
    }

    /// Returns a handle that can stop the broker while another thread [waits](Self::wait).
    pub fn handle(&self) -> Handle {
        Handle(self.shared.clone())
    }

    /// Stops the broker, and returns the sum of the reactors' I/O counters.
    pub fn stop(self) -> Result<IoCounters, BrokerError> {
        self.handle().stop();
        self.wait()
    }

    /// Waits until the broker has stopped or failed, and returns the sum of the reactors' I/O counters.
    pub fn wait(mut self) -> Result<IoCounters, BrokerError> {
        self.join_threads()
    }

    fn join_threads(&mut self) -> Result<IoCounters, BrokerError> {
        let reactor_results: Vec<_> =
            self.reactor_threads.drain(..).map(JoinHandle::join).collect();
        let mut io_counters = IoCounters::default();
        let mut is_synced = true;
        self.shared.quorum.iter().for_each(|quorum| quorum.send(QuorumEvent::Terminate));
        let quorum_result = self
            .quorum_thread
            .take()
            .map(JoinHandle::join)
            .transpose()
            .map_err(|_| BrokerError::Crashed)?;
        let (mut directory_metadata, result) =
            quorum_result.unwrap_or_else(|| (self.directory.metadata.clone(), Ok(())));
        for reactor_summary in reactor_results {
            let summary = reactor_summary.map_err(|_| BrokerError::Crashed)??;
            io_counters += summary.counters;
            is_synced &= summary.is_synced;
            directory_metadata = summary.directory_metadata.unwrap_or(directory_metadata);
        }
        if self.shared.has_crashed.load(Ordering::SeqCst) {
            return Err(BrokerError::Crashed);
        }
        if !is_synced {
            return Err(BrokerError::Unsynced);
        }
        directory_metadata.is_clean_shutdown = true;
        run_disk_job(async |disk| directory_metadata.store(disk, &self.directory.path).await)?;
        result.map(|()| io_counters)
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        if !self.reactor_threads.is_empty() {
            self.handle().stop();
            if let Err(error) = self.join_threads() {
                tracing::error!("{error}");
            }
        }
    }
}
