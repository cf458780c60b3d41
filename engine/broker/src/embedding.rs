//! The embedding API: in-process access to a broker's topics, for a service or a test.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use uringlog_cluster::admin::{
    AdminCommand, ApiError, CommandOutput, CommandResult, ConfigEdit, ConfigOperation, NewTopic,
};
use uringlog_storage::raw::is_reserved_topic_name;
use uringlog_storage::{Error, Log, Topic, TopicOptions};
use uringlog_wire::ResponseError;

use crate::context::{CONTROLLER_CORE, EmbedderCommand, ReactorMessage};
use crate::error::BrokerError;
use crate::metadata::HashSlot;
use crate::server::Broker;
use crate::settings::Settings;

/// The interval at which `execute_command` checks that the reactors are still running.
const LIVENESS_CHECK_INTERVAL: Duration = Duration::from_millis(10);
const PIN_CHECK_INTERVAL: Duration = Duration::from_millis(1);

impl Broker {
    /// Starts a broker on a free loopback port and one core. Its data directory is deleted when it is dropped.
    ///
    /// ```
    /// let broker = uringlog_broker::Broker::start_temporary()?;
    /// let bootstrap_servers = broker.address().to_string();
    /// # Ok::<(), uringlog_broker::BrokerError>(())
    /// ```
    pub fn start_temporary() -> Result<Self, BrokerError> {
        let directory = tempfile::Builder::new().prefix("uringlog-").tempdir()?;
        let mut settings =
            Settings::new([("listeners", "127.0.0.1:0")]).expect("the listener address is valid");
        settings.data_directory = directory.path().into();
        settings.temporary = true;
        settings.cores.extend(fastrand::choice(uringlog_io::cores::get_allowed_cores()?));
        let mut broker = Self::start(settings)?;
        broker.temporary_directory = Some(directory);
        Ok(broker)
    }

    /// Returns the log of the single-partition topic `name`, and creates the topic if it does not exist. The caller
    /// appends and reads without a socket, while Kafka clients use the same log.
    ///
    /// ```
    /// # use uringlog_storage::Ack;
    /// # let broker = uringlog_broker::Broker::start_temporary().unwrap();
    /// let offset = broker.log("orders")?.append("paid", Ack::Durable)?.wait()?;
    /// # Ok::<(), uringlog_storage::Error>(())
    /// ```
    pub fn log(&self, name: &str) -> Result<Log, Error> {
        Ok(self.topic(name, &TopicOptions::default().partitions(1))?.logs()[0].clone())
    }

    /// Returns the topic `name`, after creating it or updating its settings according to `options`.
    ///
    /// A setting that `options` omits follows the broker's default, including retention. The logs of an internal
    /// topic are read-only.
    pub fn topic(&self, name: &str, options: &TopicOptions) -> Result<Topic, Error> {
        let partition_count = options.partitions;
        let settings = options.settings.clone();
        if self.shared.settings.is_clustered() {
            return Err(Error::Invalid(format!("cannot open topic {name} in process: a cluster node may not be its leader; use a Kafka client").into()));
        }
        let new_topic =
            NewTopic { name: name.into(), partition_count, settings, ..NewTopic::default() };
        let mut result = self.execute_command(AdminCommand::CreateTopic(new_topic))?;
        let is_existing_topic_error = |error: &ApiError| {
            error.code == ResponseError::TopicAlreadyExists || is_reserved_topic_name(name)
        };
        if result.as_ref().is_err_and(is_existing_topic_error)
            && let Ok(topic) = self.shared.metadata.load().find_topic_by_name(name).cloned()
        {
            options.check_existing_topic(&topic.record)?;
            let config_operations = options
                .settings
                .iter()
                .map(|(name, value)| (name.clone(), ConfigOperation::Set(value.clone())));
            result = self.execute_command(AdminCommand::ConfigureTopic(
                topic.record.id,
                ConfigEdit { operations: config_operations.collect(), ..ConfigEdit::default() },
            ))?;
        }
        let topic = match result {
            Ok(CommandOutput::Topic(record, _)) => self
                .shared
                .metadata
                .load()
                .find_topic_by_id(record.id)
                .cloned()
                .ok_or(Error::UnknownPartition)?,
            Ok(unexpected_output) => {
                unreachable!("unexpected output of a topic command: {unexpected_output:?}")
            }
            Err(error) => {
                let message = error.message.unwrap_or(error.code.to_string()).into();
                let is_retriable = error.code.is_retriable();
                return Err(if is_retriable {
                    Error::Unavailable(message)
                } else {
                    Error::Invalid(message)
                });
            }
        };
        self.pin_slots(&Vec::from_iter(topic.iter_leader_routes().map(|route| route.slot)))?;
        let request_senders = &self.shared.request_senders;
        let partition_logs = topic.iter_leader_routes().map(|route| {
            request_senders[route.slot.get_home_core(request_senders.len())]
                .create_log(route.partition, topic.config.clone())
        });
        Ok(Topic::new(partition_logs, options))
    }

    /// Blocks until `slots` are on their home cores, where they stay, because a `Log` sends its
    /// requests to one reactor.
    fn pin_slots(&self, slots: &[HashSlot]) -> Result<(), Error> {
        while !self.shared.slot_directory.pin_slots(slots) {
            if !self.is_running() {
                return Err(Error::Closed);
            }
            self.shared.mailbox_sender.notify_all();
            std::thread::sleep(PIN_CHECK_INTERVAL);
        }
        Ok(())
    }

    /// Sends `command` to the controller and blocks for its result. Retries while the mailbox is full.
    fn execute_command(&self, command: AdminCommand) -> Result<CommandResult, Error> {
        let (result_sender, receiver) = mpsc::channel();
        let command = Box::new(EmbedderCommand { command, result_sender });
        let mut message = Some(ReactorMessage::EmbedderCommand(command));
        while self.is_running() {
            message = message.and_then(|message| {
                self.shared.mailbox_sender.send(CONTROLLER_CORE, message).err()
            });
            match receiver.recv_timeout(LIVENESS_CHECK_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => {}
                result => return result.map_err(|_| Error::Closed),
            }
        }
        Err(Error::Closed)
    }
}
