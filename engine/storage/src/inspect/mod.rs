//! Offline verification, repair and dumping of a data directory.

mod catalog;
mod dump;
mod lost_markers;
mod repair;
mod verify;

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use uringlog_io::{Io, block_on, run_jobs};

use self::catalog::DirectoryCatalog;
pub use self::dump::{DumpError, StoredBatch, dump_batches};
use crate::directory::DirectoryError;
use crate::ids::Offset;
use crate::journal::JournalSet;
use crate::topic::PartitionSpec;

const PARTITION_CONCURRENCY: usize = 8;

/// A corruption or an effect of a crash that verification found in a file or directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// The path of the affected file or directory.
    pub path: PathBuf,
    /// A description of the corruption or the effect of the crash.
    pub reason: String,
    /// Whether the finding is corruption. False for the expected effects of a crash, from which the
    /// next startup recovers.
    pub is_corruption: bool,
    /// The segment's byte range that contains no valid batch, and the offsets known to be lost with
    /// it.
    pub lost_range: Option<(Range<u64>, Range<Offset>)>,
}

impl Finding {
    fn new_corruption(path: &Path, reason: impl ToString) -> Self {
        Self {
            path: path.into(),
            reason: reason.to_string(),
            is_corruption: true,
            lost_range: None,
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.path.display())?;
        if let Some((bytes, offsets)) = &self.lost_range {
            write!(formatter, " at byte {}, offset {}", bytes.start, offsets.start)?;
        }
        write!(formatter, ": {}", self.reason)
    }
}

/// The numbers of partitions, segments, valid records and valid bytes that an inspection read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct InspectionTotals {
    pub partition_count: u64,
    pub segment_count: u64,
    pub record_count: u64,
    pub byte_count: u64,
}

/// The result of verifying a data directory. It holds the directory's lock.
pub struct Inspection {
    catalog: DirectoryCatalog,
    journals: JournalSet,
    /// The findings that do not belong to a partition.
    pub directory_findings: Vec<Finding>,
    /// The spec and findings of each partition with at least one finding, sorted by path.
    pub partition_findings: Vec<(PartitionSpec, Vec<Finding>)>,
    /// The partition, segment, record and byte counts of the whole data directory.
    pub totals: InspectionTotals,
}

impl Inspection {
    /// Verifies all files of the data directory `data_directory`, without modifying them.
    pub fn new(io: &mut Io, data_directory: &Path, now_ms: i64) -> Result<Self, DirectoryError> {
        let catalog =
            block_on(io, async |disk| DirectoryCatalog::read(disk, data_directory, now_ms).await)??;
        let journals = block_on(io, async |disk| JournalSet::read(disk, data_directory).await)??;
        let mut directory_findings = catalog.findings.clone();
        directory_findings.extend(journals.corrupt_files.iter().map(|(path, position)| {
            Finding::new_corruption(
                path,
                format_args!("the commit at byte {position} is corrupt, but later ones are valid"),
            )
        }));
        let verify_partition = async |disk: &_, spec: PartitionSpec| {
            let inspection =
                verify::verify_partition(disk, &spec, journals.get_partition_journal(spec.id))
                    .await;
            let report_unreadable_partition = |error| {
                (vec![Finding::new_corruption(&spec.path, error)], InspectionTotals::default())
            };
            let report = inspection.map_or_else(report_unreadable_partition, |inspection| {
                (inspection.findings, inspection.totals)
            });
            (spec, report)
        };
        let mut partitions = Vec::new();
        let mut totals = InspectionTotals::default();
        for (spec, (findings, partition_totals)) in
            run_jobs(io, PARTITION_CONCURRENCY, catalog.iter_partition_specs(), verify_partition)?
        {
            totals.partition_count += 1;
            totals.segment_count += partition_totals.segment_count;
            totals.record_count += partition_totals.record_count;
            totals.byte_count += partition_totals.byte_count;
            partitions.extend((!findings.is_empty()).then_some((spec, findings)));
        }
        partitions.sort_by(|(left, _), (right, _)| left.path.cmp(&right.path));
        Ok(Self { catalog, journals, directory_findings, partition_findings: partitions, totals })
    }

    /// Whether the directory belongs to a cluster node, whose partitions may have valid replicas
    /// elsewhere.
    pub fn is_cluster_node(&self) -> bool {
        self.catalog.replica_specs.is_some()
    }

    /// Iterates over the directory findings, then the partition findings.
    pub fn iter_findings(&self) -> impl Iterator<Item = &Finding> {
        self.directory_findings
            .iter()
            .chain(self.partition_findings.iter().flat_map(|(_, findings)| findings))
    }

    /// Iterates over the partitions that a repair would modify.
    pub fn iter_corrupt_partitions(&self) -> impl Iterator<Item = &(PartitionSpec, Vec<Finding>)> {
        self.partition_findings
            .iter()
            .filter(|(_, findings)| findings.iter().any(|finding| finding.is_corruption))
    }

    /// Repairs the data directory. Only the byte ranges in the findings are dropped, and they are
    /// preserved in `.cut` files. Lost offsets remain as gaps, and the next start increments the
    /// leader epoch.
    ///
    /// Returns a finding for each partition that could not be repaired. An interrupted repair can
    /// be rerun.
    pub fn repair(mut self, io: &mut Io, now_ms: i64) -> Result<Vec<Finding>, DirectoryError> {
        block_on(io, async |disk| self.catalog.restore_metadata(disk).await)??;
        let repair_partition = async |disk: &_, (spec, _): &(PartitionSpec, _)| {
            let result = repair::repair_partition(
                disk,
                spec,
                self.journals.get_partition_journal(spec.id),
                now_ms,
            )
            .await;
            result.err().map(|error| Finding::new_corruption(&spec.path, error))
        };
        let failures =
            run_jobs(io, PARTITION_CONCURRENCY, self.iter_corrupt_partitions(), repair_partition)?;
        if !self.journals.corrupt_files.is_empty() {
            // Sync every partition, because the records of a corrupt journal commit may exist only
            // in the page cache.
            let sync_partition =
                async |disk: &_, spec: PartitionSpec| repair::sync_segments(disk, &spec.path).await;
            run_jobs(
                io,
                PARTITION_CONCURRENCY,
                self.catalog.iter_partition_specs(),
                sync_partition,
            )?
            .into_iter()
            .collect::<Result<(), _>>()?;
        }
        block_on(io, async |disk| self.journals.rewrite_corrupt_files(disk).await)??;
        Ok(failures.into_iter().flatten().collect())
    }
}
