//! Records each transaction's writes and outcome, and checks that consumers observe each
//! transaction atomically.

use std::collections::{BTreeMap, BTreeSet};

use uringlog_storage::batch::{BatchHeader, HEADER_BYTES, RecordIter, TransactionMarker};
use uringlog_storage::raw::{AbortedTransaction, PartitionId};
use uringlog_wire::fetch::AbortFilter;
use uringlog_wire::messages::fetch_response;

use crate::node::get_partition_id;

/// An invariant violation. Each `usize` is an index into `AtomicityChecker::transactions`.
#[derive(Debug)]
#[allow(dead_code, reason = "the fields are read only by Debug, in failure messages")]
pub(crate) enum Violation {
    AbortedRead(usize),
    /// A `read_committed` consumer reads a strict subset of the transaction's writes, or a
    /// duplicate write.
    PartialCommit(usize),
    /// The transaction was acknowledged or read, but is missing from the final logs.
    LostCommit(usize),
    StalledLastStableOffset(PartitionId),
}

#[derive(Default)]
pub(crate) struct Transaction {
    pub(crate) transactional_id: &'static str,
    pub(crate) written_partitions: Vec<PartitionId>,
    pub(crate) has_offsets: bool,
    pub(crate) is_commit_requested: bool,
    pub(crate) is_acknowledged: bool,
}

#[derive(Default)]
pub(crate) struct AtomicityChecker {
    pub(crate) transactions: Vec<Transaction>,
    /// Number of requests rejected because their transactional id had been evicted.
    pub(crate) evicted_request_count: usize,
    read_transaction_indexes: BTreeSet<usize>,
}

/// Returns the transaction index of each record that a `read_committed` consumer gets from `bytes`,
/// and the next fetch offset.
pub(crate) fn parse_committed_records(
    mut bytes: &[u8],
    start_offset: i64,
    aborted_transactions: &[AbortedTransaction],
) -> (Vec<usize>, i64) {
    let build_wire_entry = |aborted_transaction: &AbortedTransaction| {
        fetch_response::AbortedTransaction::default()
            .with_producer_id(aborted_transaction.producer_id.0.into())
            .with_first_offset(aborted_transaction.first_offset.0)
    };
    let mut abort_filter =
        AbortFilter::new(aborted_transactions.iter().map(build_wire_entry).collect());
    let mut transaction_indexes = Vec::new();
    let mut end_offset = start_offset;
    while let Some(header) = BatchHeader::parse(bytes)
        && let Some(batch) = bytes.split_off(..header.size())
    {
        let is_abort_marker =
            TransactionMarker::from_batch(&header, batch).is_some_and(|marker| !marker.is_commit);
        let producer = header.producer().filter(|_| header.is_transactional());
        let is_aborted = producer.is_some_and(|producer| {
            abort_filter.is_aborted(producer.id.0, header.last_offset().0, is_abort_marker)
        });
        let records = RecordIter::new(&batch[HEADER_BYTES..]).flatten();
        let visible_records = records.filter(|_| {
            !is_aborted && !header.is_control() && header.base_offset.0 >= start_offset
        });
        transaction_indexes.extend(
            visible_records
                .map(|record| usize::from_be_bytes(record.value.unwrap().try_into().unwrap())),
        );
        end_offset = header.end_offset().0;
    }
    (transaction_indexes, end_offset)
}

impl AtomicityChecker {
    /// Records that a `read_committed` consumer has read a record or group offset of the
    /// transaction at `transaction_index`. Fails if no commit was requested for the transaction.
    pub(crate) fn record_read(&mut self, transaction_index: usize) -> Result<(), Violation> {
        self.read_transaction_indexes.insert(transaction_index);
        self.transactions[transaction_index]
            .is_commit_requested
            .then_some(())
            .ok_or(Violation::AbortedRead(transaction_index))
    }

    /// Checks `logs` and `group_offsets` against `transactions` after all transactions have ended.
    /// Returns the number of committed transactions.
    pub(crate) fn check_atomicity(
        &self,
        logs: &BTreeMap<PartitionId, Vec<usize>>,
        group_offsets: &BTreeMap<&str, usize>,
    ) -> Result<usize, Violation> {
        let uncompacted_partitions = [0, 1].map(|index| get_partition_id("plain", index));
        let visible_transaction_indexes: BTreeSet<_> =
            logs.values().flatten().chain(group_offsets.values()).copied().collect();
        for (transaction_index, transaction) in self.transactions.iter().enumerate() {
            if !visible_transaction_indexes.contains(&transaction_index) {
                let must_be_visible = transaction.is_acknowledged
                    || self.read_transaction_indexes.contains(&transaction_index);
                (!must_be_visible).then_some(()).ok_or(Violation::LostCommit(transaction_index))?;
                continue;
            }
            // Compacted partitions and group offsets keep only the last value, which must be at
            // least `transaction_index`.
            let is_last_value_current = |last_index: Option<&usize>| {
                last_index.is_some_and(|last_index| *last_index >= transaction_index)
            };
            let is_complete = logs.iter().all(|(partition, log)| {
                let write_count = transaction
                    .written_partitions
                    .iter()
                    .filter(|written_partition| *written_partition == partition)
                    .count();
                match uncompacted_partitions.contains(partition) {
                    true => {
                        log.iter()
                            .filter(|record_transaction_index| {
                                **record_transaction_index == transaction_index
                            })
                            .count()
                            == write_count
                    }
                    false => {
                        write_count == 0
                            || is_last_value_current(log.iter().rfind(|record_transaction_index| {
                                self.transactions[**record_transaction_index].transactional_id
                                    == transaction.transactional_id
                            }))
                    }
                }
            });
            if !is_complete
                || (transaction.has_offsets
                    && !is_last_value_current(group_offsets.get(transaction.transactional_id)))
            {
                return Err(Violation::PartialCommit(transaction_index));
            }
        }
        Ok(visible_transaction_indexes.len())
    }
}
