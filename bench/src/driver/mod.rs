//! Runs a cell through a client library, in a driver process.
//!
//! A driver only passes records between a socket and the library, and reads the clock. The schedule,
//! the records, their verification and the histograms are the same as for uringlog's own clients.

mod consumer;
mod producer;
mod properties;
mod protocol;

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;

use nix::unistd::Pid;
use tempfile::TempDir;

use self::consumer::GroupSequenceTracker;
use self::producer::RecordWriter;
pub use self::properties::ClientLibrary;
use self::properties::Properties;
use self::protocol::{BUFFER_BYTES, ClientRole, CommandWriter};
use crate::local::{ChildProcess, read_log_tail, set_process_affinity};
use crate::stats::{ClientTask, WorkerStats};
use crate::worker_context::LoadState;
use crate::{Error, Rate};

const SOCKET_FILE_NAME: &str = "socket";
const LOG_FILE_NAME: &str = "stderr";
/// The requested `SO_SNDBUF`, which bounds the records that are written ahead of their send times.
const SEND_BUFFER_BYTES: usize = 8 * BUFFER_BYTES;

/// A running driver, which serves any number of runs. The process is killed on drop.
pub struct DriverProcess {
    process: ChildProcess,
    library: ClientLibrary,
    version: String,
    directory: TempDir,
}

impl DriverProcess {
    /// Starts `command` on `cores`, with a socket path in `directory` as its last argument.
    pub fn start(
        library: ClientLibrary,
        mut command: Command,
        directory: TempDir,
        cores: &[usize],
    ) -> Result<Self, Error> {
        let log_path = directory.path().join(LOG_FILE_NAME);
        command
            .arg(directory.path().join(SOCKET_FILE_NAME))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(File::create(&log_path)?);
        let mut process = ChildProcess::spawn(&mut command, cores)?;
        let mut version = String::new();
        if BufReader::new(process.take_stdout()).read_line(&mut version)? == 0 {
            let message = format!("the driver did not start:\n{}", read_log_tail(&log_path));
            return Err(Error::ClientFailed(message));
        }
        Ok(Self { process, library, version: version.trim().into(), directory })
    }

    /// Returns the client library that the driver runs.
    pub fn library(&self) -> ClientLibrary {
        self.library
    }

    /// Returns the version of the client library.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// Moves the process to `cores`.
    pub fn move_to_cores(&self, cores: &[usize]) -> std::io::Result<()> {
        set_process_affinity(self.pid(), cores)
    }

    pub(crate) fn kill_process(&self) {
        self.process.kill_process();
    }

    pub(crate) fn pid(&self) -> Pid {
        self.process.pid()
    }

    /// Fails if the process has exited. The error includes the end of its stderr.
    pub(crate) fn check_running(&self) -> Result<(), Error> {
        self.process.check_process_running("the client driver").map_err(|error| {
            let log_tail = read_log_tail(&self.directory.path().join(LOG_FILE_NAME));
            Error::ClientFailed(format!("{error}\n{log_tail}").trim_end().into())
        })
    }
}

/// A driver, and the properties with which its clients connect to the cluster under test.
#[derive(Clone)]
pub struct ClientDriver<'a> {
    /// The process that runs the clients.
    pub process: &'a DriverProcess,
    /// The result of [`ClientLibrary::build_connection_properties`].
    pub connection_properties: Properties,
}

impl ClientDriver<'_> {
    fn create_client(
        &self,
        role: ClientRole,
        topic_name: &str,
        mut properties: Properties,
    ) -> Result<UnixStream, Error> {
        properties.extend(self.connection_properties.clone());
        let stream = UnixStream::connect(self.process.directory.path().join(SOCKET_FILE_NAME))?;
        CommandWriter(BufWriter::new(&stream)).write_setup(role, topic_name, properties.iter())?;
        Ok(stream)
    }
}

struct GroupClients {
    member_streams: Vec<UnixStream>,
    tracker: Mutex<GroupSequenceTracker>,
}

/// The connections to the producers and consumers of one load.
pub(crate) struct DriverClients {
    producer_streams: Vec<UnixStream>,
    /// The consumers of each of `LoadState::subscriptions`.
    groups: Vec<GroupClients>,
}

impl DriverClients {
    /// Creates the producers and consumers of `shared_state` in `driver`.
    pub(crate) fn create(
        driver: &ClientDriver<'_>,
        shared_state: &LoadState<'_>,
    ) -> Result<Self, Error> {
        let LoadState { cell, topics, .. } = *shared_state;
        cell.validate_for_driver()?;
        let library = driver.process.library;
        let mut clients = Self { producer_streams: Vec::new(), groups: Vec::new() };
        for producer_index in 0..cell.producer_count() {
            let transactional_id = format!("{}-p{producer_index}", topics.name_prefix);
            let stream = driver.create_client(
                ClientRole::Producer,
                &topics.topic_names[producer_index % topics.topic_names.len()],
                library.build_producer_properties(cell, transactional_id),
            )?;
            if shared_state.load.rate != Rate::Max {
                socket2::SockRef::from(&stream).set_send_buffer_size(SEND_BUFFER_BYTES)?;
            }
            clients.producer_streams.push(stream);
        }
        for subscription in &shared_state.subscriptions {
            let member_streams = subscription.members.iter().map(|_| {
                driver.create_client(
                    ClientRole::Consumer,
                    &topics.topic_names[subscription.topic_index],
                    library.build_consumer_properties(cell, &subscription.group_id),
                )
            });
            let member_streams = member_streams.collect::<Result<_, _>>()?;
            clients.groups.push(GroupClients { member_streams, tracker: Mutex::default() });
        }
        shared_state.starting_producer_count.store(cell.producer_count() as u64, SeqCst);
        shared_state.producing_thread_count.store(cell.producer_count() as u64, SeqCst);
        shared_state.consuming_thread_count.store(1, SeqCst);
        Ok(clients)
    }

    fn iter_consumer_streams(&self) -> impl Iterator<Item = &UnixStream> {
        self.groups.iter().flat_map(|group| &group.member_streams)
    }

    /// Builds the tasks that serve the clients' connections.
    pub(crate) fn build_tasks<'a>(
        &'a self,
        shared_state: &'a LoadState<'a>,
    ) -> Vec<ClientTask<'a>> {
        let mut tasks = Vec::<ClientTask<'a>>::new();
        for (producer_index, stream) in self.producer_streams.iter().enumerate() {
            tasks.push(Box::new(move || producer::read_acks(shared_state, stream)));
            tasks.push(Box::new(move || {
                RecordWriter::new(shared_state, stream, producer_index).write_records()
            }));
        }
        for (subscription, group) in shared_state.subscriptions.iter().zip(&self.groups) {
            for (assignment, stream) in subscription.members.iter().zip(&group.member_streams) {
                tasks.push(Box::new(move || {
                    consumer::read_records(
                        shared_state,
                        subscription,
                        assignment,
                        &group.tracker,
                        stream,
                    )
                }));
            }
        }
        tasks.push(Box::new(move || {
            consumer::close_consumers_at_end(shared_state, self.iter_consumer_streams())
                .map(|()| WorkerStats::default())
        }));
        tasks
    }

    /// Unblocks the tasks of a failed run.
    pub(crate) fn shut_down_connections(&self) {
        for stream in self.producer_streams.iter().chain(self.iter_consumer_streams()) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}
