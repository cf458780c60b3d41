//! A `read_committed` consumer. Like Kafka's clients, it filters records by the aborted transaction
//! list of each fetch response.

use std::collections::BTreeSet;

use uringlog_storage::Offset;
use uringlog_storage::batch::TransactionMarker;
use uringlog_storage::raw::{
    ClockReading, FetchIsolation, LeaderEpoch, PartitionId, ReadRecords, ReadRequest, ReadResult,
    ReplicaRole, ShardRequest, ShardResponse,
};

use crate::checker::{ReplicaLog, parse_batches, parse_records};
use crate::node::{NodeProcess, Requester};

const FETCH_MAX_BYTES: usize = 1500;

impl NodeProcess {
    fn call_shard(
        &mut self,
        now: ClockReading,
        id: PartitionId,
        request: ShardRequest,
    ) -> ShardResponse {
        self.shard.handle_request(Requester::Reader, id, request);
        loop {
            let mut responses = self.run_shard_iteration(now).unwrap().into_iter();
            if let Some((_, response)) =
                responses.find(|(requester, _)| *requester == Requester::Reader)
            {
                return response.unwrap();
            }
        }
    }

    /// Returns the committed records of partition `id` from `offset`. Makes this replica the leader
    /// with epoch `i32::MAX`, so replication cannot continue afterwards.
    pub(crate) fn read_committed(
        &mut self,
        now: ClockReading,
        id: PartitionId,
        mut offset: Offset,
    ) -> ReplicaLog {
        self.shard.set_role(id, ReplicaRole::Leader(LeaderEpoch(i32::MAX)));
        let mut log = ReplicaLog::new();
        loop {
            let read_request = ReadRequest {
                offset,
                start_position: None,
                max_bytes: FETCH_MAX_BYTES,
                allows_seek: true,
                isolation: FetchIsolation::LastStable,
                wait_condition: None,
            };
            let ShardResponse::Read(read_result) =
                self.call_shard(now, id, ShardRequest::Read(read_request))
            else {
                panic!("expected ShardResponse::Read for ShardRequest::Read");
            };
            let ReadResult {
                records: ReadRecords::Slice { slice, end_offset, .. },
                mut aborted_transactions,
                ..
            } = *read_result
            else {
                return log;
            };
            let ShardResponse::SliceLoaded(bytes) =
                self.call_shard(now, id, ShardRequest::LoadSlice(slice))
            else {
                panic!("expected ShardResponse::SliceLoaded for ShardRequest::LoadSlice");
            };
            let mut aborting_producers = BTreeSet::new();
            for (header, batch) in parse_batches(&bytes) {
                let started_transactions = aborted_transactions
                    .extract_if(.., |aborted_transaction| {
                        aborted_transaction.first_offset <= header.last_offset()
                    });
                aborting_producers.extend(
                    started_transactions.map(|aborted_transaction| aborted_transaction.producer_id),
                );
                let producer = header.producer().filter(|_| header.is_transactional());
                match TransactionMarker::from_batch(&header, batch) {
                    Some(marker) if !marker.is_commit => {
                        _ = aborting_producers.remove(&marker.producer_id)
                    }
                    Some(_) => {}
                    None if producer
                        .is_some_and(|producer| aborting_producers.contains(&producer.id)) => {}
                    None => log.extend(
                        parse_records(&header, batch)
                            .filter(|(record_offset, _)| *record_offset >= offset.0),
                    ),
                }
            }
            offset = end_offset;
        }
    }
}
