//! Forwards admin commands to the controller, and handles `AllocateProducerId` and `DescribeDiskSpace` on this node.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use uringlog_cluster::admin::{
    AdminCommand, ApiError, CommandOutput, CommandResult, PRODUCER_ID_BLOCK_SIZE,
};
use uringlog_io::{DiskSpace, OpenMode, run_disk_job};
use uringlog_storage::raw::ProducerId;
use uringlog_wire::ResponseError;

use super::{QuorumNode, wait_until};
use crate::host::Callback;
use crate::rpc::{PeerClient, PeerRequest, PeerResponse};

/// The maximum duration of retries while no controller accepts a request.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(5);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(20);
/// The additional timeout for a command response after the controller has changed or shutdown has
/// started.
const RESPONSE_GRACE_PERIOD: Duration = Duration::from_secs(1);
const RETRY_BACKOFF: Duration = Duration::from_millis(50);

impl QuorumNode {
    pub(super) async fn forward_commands(
        self: Arc<Self>,
        requests: Vec<(AdminCommand, Callback<CommandResult>)>,
    ) {
        let (commands, callbacks): (_, Vec<_>) = requests.into_iter().unzip();
        let results = self
            .send_to_controller(commands)
            .await
            .unwrap_or_else(|error| vec![Err(error); callbacks.len()]);
        for (on_complete, result) in callbacks.into_iter().zip(results) {
            on_complete(result).await;
        }
    }

    /// Sends `commands` to the controller, and returns their results. Retries for up to `DISCOVERY_TIMEOUT`, but only
    /// if the previous attempt is known to have had no effect.
    async fn send_to_controller(
        &self,
        commands: Vec<AdminCommand>,
    ) -> Result<Vec<CommandResult>, ApiError> {
        let request = PeerRequest::Commands(commands);
        let start_time = Instant::now();
        while start_time.elapsed() < DISCOVERY_TIMEOUT && !self.host.is_stopping() {
            if let Some(controller) = self.get_controller_id()
                && let mut client = PeerClient::new(&self.connector, controller)
                && client.connect().await.is_ok()
            {
                // A controller that is partitioned from the network may never respond.
                let should_abort = || {
                    self.get_controller_id().is_some_and(|node| node != controller)
                        || self.host.is_stopping()
                };
                let abort_signal = async {
                    wait_until(RESPONSE_TIMEOUT, should_abort).await;
                    sleep(RESPONSE_GRACE_PERIOD).await;
                };
                let response = tokio::select! {
                    result = client.send_request(&request, RESPONSE_TIMEOUT) => result.ok(),
                    () = abort_signal => None,
                };
                match response {
                    Some(PeerResponse::CommandResults(results)) => return Ok(results),
                    Some(_) => {}
                    None => {
                        return Err(ApiError::new(
                            ResponseError::RequestTimedOut,
                            format!(
                                "the controller, node {controller}, did not respond, so the change may or may not have been applied"
                            ),
                        ));
                    }
                }
            }
            sleep(RETRY_BACKOFF).await;
        }
        let voter_count = self.config.voters.len();
        Err(ApiError::new(
            ResponseError::RequestTimedOut,
            format!(
                "the cluster has no controller; a majority of its {voter_count} voters must be running"
            ),
        ))
    }

    /// Returns the next id from `available_producer_ids`. If the range is exhausted, first requests a new block from the
    /// controller.
    pub(super) async fn allocate_producer_id(&self) -> CommandResult {
        let unavailable_error = ResponseError::CoordinatorLoadInProgress;
        let mut available_ids = timeout(DISCOVERY_TIMEOUT, self.available_producer_ids.lock())
            .await
            .or(Err(unavailable_error))?;
        if available_ids.is_empty()
            && let Ok(results) =
                self.send_to_controller(vec![AdminCommand::AllocateProducerId]).await
            && let [Ok(CommandOutput::ProducerId(ProducerId(first_id)))] = results[..]
        {
            *available_ids = first_id..first_id + PRODUCER_ID_BLOCK_SIZE;
        }
        Ok(CommandOutput::ProducerId(ProducerId(available_ids.next().ok_or(unavailable_error)?)))
    }

    pub(super) async fn describe_disk_space(&self) -> CommandResult {
        let data_directory = self.config.data_directory.clone();
        let query_task = tokio::task::spawn_blocking(move || {
            run_disk_job(async |disk| {
                disk.get_disk_space(&disk.open(&data_directory, OpenMode::Read).await?).await
            })
        });
        match query_task.await {
            Ok(Ok(DiskSpace { total_bytes, free_bytes })) => {
                Ok(CommandOutput::DiskSpace { total_bytes, free_bytes })
            }
            _ => Err(ResponseError::KafkaStorageError.into()),
        }
    }
}
