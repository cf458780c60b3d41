//! Allocates producer ids. A block of ids is reserved durably before any of them is returned, so no id is allocated
//! twice, even across a crash.

use std::io;
use std::ops::Range;

use uringlog_cluster::admin::{AdminCommand, CommandOutput};
use uringlog_cluster::image::MetadataRecord;
use uringlog_storage::raw::ProducerId;
use uringlog_wire::ResponseError;

use super::{ControllerJobResult, StandaloneController};
use crate::context::RequestId;

pub(super) struct ProducerIdAllocator {
    available_ids: Range<i64>,
    /// The requests that wait for the next block of producer ids. Non-empty if and only if a block
    /// reservation is in progress.
    pending_requests: Vec<RequestId>,
}

impl ProducerIdAllocator {
    /// Creates an allocator with no available ids, since an earlier process may have allocated any id below the stored
    /// `producer_id_limit`.
    pub(super) fn new(producer_id_limit: i64) -> Self {
        Self { available_ids: producer_id_limit..producer_id_limit, pending_requests: Vec::new() }
    }
}

impl StandaloneController {
    pub(super) fn allocate_producer_id(&mut self, request_id: RequestId) {
        if let Some(id) = self.producer_id_allocator.available_ids.next() {
            return self
                .pending_results
                .push((request_id, Ok(CommandOutput::ProducerId(ProducerId(id)))));
        }
        self.producer_id_allocator.pending_requests.push(request_id);
        if self.producer_id_allocator.pending_requests.len() == 1 {
            self.begin_block_reservation();
        }
    }

    fn begin_block_reservation(&mut self) {
        let (records, _) = self.decide_command(AdminCommand::AllocateProducerId);
        let [MetadataRecord::ProducerIds(producer_id_limit)] = records[..] else {
            unreachable!("AllocateProducerId must produce one ProducerIds record, not {records:?}")
        };
        self.directory_metadata.producer_id_limit = producer_id_limit;
        let directory_metadata = self.directory_metadata.clone();
        let shared_state = self.shared_state.clone();
        self.jobs.spawn(move |disk| async move {
            let result =
                directory_metadata.store(&disk, &shared_state.settings.data_directory).await;
            ControllerJobResult::ProducerIdLimit(producer_id_limit, result)
        });
    }

    pub(super) fn finish_block_reservation(
        &mut self,
        producer_id_limit: i64,
        store_result: io::Result<()>,
    ) {
        let pending_requests = std::mem::take(&mut self.producer_id_allocator.pending_requests);
        if let Err(error) = store_result {
            tracing::warn!("cannot reserve the producer ids below {producer_id_limit}: {error}");
            let build_retriable_error =
                |request_id| (request_id, Err(ResponseError::CoordinatorLoadInProgress.into()));
            return self
                .pending_results
                .extend(pending_requests.into_iter().map(build_retriable_error));
        }
        self.apply_records(vec![MetadataRecord::ProducerIds(producer_id_limit)]);
        self.producer_id_allocator.available_ids.end = producer_id_limit;
        pending_requests.into_iter().for_each(|request_id| self.allocate_producer_id(request_id));
    }
}
