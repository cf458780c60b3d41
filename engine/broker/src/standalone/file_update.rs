//! Stores a dynamic settings record or an access record by replacing the whole settings file or access file.
//!
//! At most one file update runs at a time. If the write fails, the metadata image is unchanged.

use std::collections::BTreeMap;
use std::io;

use uringlog_cluster::access::{AccessMetadata, AccessRecord};
use uringlog_cluster::admin::{ApiError, CommandOutput};
use uringlog_cluster::image::{MetadataRecord, NodeId};
use uringlog_storage::raw::{AccessFile, ShardRequest};
use uringlog_wire::ResponseError::KafkaStorageError;

use super::{ControllerJobResult, StandaloneController};
use crate::context::{RequestId, Requester, Router};

pub(super) struct FileUpdate {
    request_id: RequestId,
    /// The metadata record to apply to the image once the replaced file is durable.
    record: MetadataRecord,
    output: CommandOutput,
}

impl StandaloneController {
    /// Starts to store `settings` as the dynamic settings of `node`, or as the cluster-wide settings if `node` is
    /// `None`.
    pub(super) fn begin_settings_update(
        &mut self,
        request_id: RequestId,
        node: Option<NodeId>,
        settings: BTreeMap<String, String>,
        output: CommandOutput,
    ) {
        let mut dynamic_config = self.image.get_dynamic_config(Some(self.node_id));
        let config_layer = if node.is_some() {
            &mut dynamic_config.node_settings
        } else {
            &mut dynamic_config.cluster_settings
        };
        config_layer.clone_from(&settings);
        let record = MetadataRecord::DynamicConfig(node, settings);
        self.file_update = Some(FileUpdate { request_id, record, output });
        let shared_state = self.shared_state.clone();
        self.jobs.spawn(|disk| async move {
            ControllerJobResult::FileUpdate(
                dynamic_config.store(&disk, &shared_state.settings.data_directory).await,
            )
        });
    }

    pub(super) fn begin_access_update(
        &mut self,
        request_id: RequestId,
        access_records: Vec<AccessRecord>,
        output: CommandOutput,
    ) {
        let mut access_metadata = AccessMetadata::clone(&self.image.access);
        access_records.iter().cloned().for_each(|record| access_metadata.apply_record(record));
        let record = MetadataRecord::Access(access_records);
        self.file_update = Some(FileUpdate { request_id, record, output });
        let shared_state = self.shared_state.clone();
        self.jobs.spawn(|disk| async move {
            ControllerJobResult::FileUpdate(
                AccessFile(access_metadata)
                    .store(&disk, &shared_state.settings.data_directory)
                    .await,
            )
        });
    }

    pub(super) fn finish_file_update(&mut self, router: &mut Router, store_result: io::Result<()>) {
        let FileUpdate { request_id, record, output } =
            self.file_update.take().expect("`file_update` is set while its job runs");
        if let Err(error) = store_result {
            return self
                .pending_results
                .push((request_id, Err(ApiError::new(KafkaStorageError, error))));
        }
        let changes_defaults = matches!(record, MetadataRecord::DynamicConfig(..));
        self.apply_records(vec![record]);
        if changes_defaults {
            self.publish_metadata();
            self.configure_all_partitions(router);
        }
        self.pending_results.push((request_id, Ok(output)));
    }

    /// Sends every partition its configuration from the published metadata, without waiting for the responses.
    fn configure_all_partitions(&self, router: &mut Router) {
        let request_id = RequestId::new(router.core, Requester::Detached, 0);
        for topic in self.metadata.iter_topics() {
            for route in topic.iter_leader_routes() {
                router.send_partition_request(
                    request_id,
                    route,
                    ShardRequest::Configure(topic.config.clone()),
                );
            }
        }
    }
}
