//! `uringlog verify` and `uringlog repair`: offline checks of a data directory.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{bail, ensure};
use indicatif::HumanCount;
use uringlog_io::Io;
use uringlog_storage::inspect::{Finding, Inspection};
use uringlog_storage::raw::Clock;

use crate::process;

#[derive(clap::Args)]
pub(crate) struct VerifyArguments {
    /// The data directory of a broker that is not running
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

#[derive(clap::Args)]
pub(crate) struct RepairArguments {
    #[command(flatten)]
    target: VerifyArguments,
    /// Skip the confirmation prompt
    #[arg(long, short)]
    yes: bool,
    /// Repair a cluster node's directory, if its corrupt partitions have no valid replica elsewhere
    #[arg(long)]
    only_copy: bool,
}

const CLUSTER_NODE_HINT: &str = "This directory belongs to a cluster node: delete the directories of the corrupt partitions, and the node \
 replicates them from their leaders. If they have no other replica, run uringlog repair --only-copy";

fn inspect_directory(directory: &Path) -> anyhow::Result<(Io, Inspection)> {
    process::raise_open_file_limit()?;
    let mut io = process::create_file_io()?;
    let inspection = Inspection::new(&mut io, directory, Clock::default().now().unix_ms)?;
    Ok((io, inspection))
}

fn count_corruptions(inspection: &Inspection) -> usize {
    inspection.iter_findings().filter(|finding| finding.is_corruption).count()
}

pub(crate) fn run_verify(arguments: &VerifyArguments) -> anyhow::Result<ExitCode> {
    let (_, inspection) = inspect_directory(&arguments.directory)?;
    let mut output = io::stdout();
    for finding in inspection.iter_findings() {
        match finding {
            Finding { is_corruption: true, .. } => writeln!(output, "damaged: {finding}")?,
            Finding { lost_range: Some(_), .. } => {
                writeln!(
                    output,
                    "note: {finding}; this is past the recovery point, so the next startup repairs it"
                )?;
            }
            _ => writeln!(output, "note: {finding}")?,
        }
    }
    let totals = inspection.totals;
    let corruption_count = count_corruptions(&inspection);
    writeln!(
        output,
        "Valid: {} records in {} segments of {} partitions, {}. Corrupt regions: {corruption_count}.",
        HumanCount(totals.record_count),
        HumanCount(totals.segment_count),
        HumanCount(totals.partition_count),
        bytesize::ByteSize(totals.byte_count),
    )?;
    if corruption_count > 0 && inspection.is_cluster_node() {
        writeln!(output, "{CLUSTER_NODE_HINT}.")?;
        return Ok(ExitCode::FAILURE);
    } else if corruption_count > 0 {
        writeln!(output, "Restore the files from a backup, or run uringlog repair.")?;
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

fn write_repair_plan(output: &mut impl Write, inspection: &Inspection) -> io::Result<()> {
    let directory_findings =
        inspection.directory_findings.iter().filter(|finding| finding.is_corruption);
    for finding in directory_findings
        .chain(inspection.iter_corrupt_partitions().flat_map(|(_, findings)| findings))
    {
        writeln!(output, "{finding}")?;
        let Some((byte_range, offset_range)) = &finding.lost_range else { continue };
        let records_description = match offset_range.end.0 - offset_range.start.0 {
            ..=0 => format!("any records from offset {} on in that file", offset_range.start),
            offset_count => format!(
                "offsets {} to {} ({offset_count} in all)",
                offset_range.start,
                offset_range.end.0 - 1
            ),
        };
        match byte_range.end - byte_range.start {
            0 => writeln!(output, "  would skip {records_description}")?,
            size_bytes => writeln!(
                output,
                "  would drop {records_description}, and keep their {size_bytes} bytes in a .cut file"
            )?,
        }
    }
    Ok(())
}

pub(crate) fn run_repair(arguments: &RepairArguments) -> anyhow::Result<ExitCode> {
    let (mut io, inspection) = inspect_directory(&arguments.target.directory)?;
    let mut output = io::stdout();
    if count_corruptions(&inspection) == 0 {
        writeln!(output, "No corruption was found, so nothing was changed.")?;
        return Ok(ExitCode::SUCCESS);
    }
    write_repair_plan(&mut output, &inspection)?;
    ensure!(
        !inspection.is_cluster_node() || arguments.only_copy,
        "nothing was changed, since the cluster would treat a repaired replica as complete. {CLUSTER_NODE_HINT}"
    );
    if !arguments.yes {
        write!(output, "Repair? [y/N] ").and_then(|()| output.flush())?;
        let mut confirmation = String::new();
        io::stdin().read_line(&mut confirmation)?;
        if !matches!(&*confirmation.trim().to_ascii_lowercase(), "y" | "yes") {
            bail!("nothing was changed; enter yes, or pass --yes");
        }
    }
    let unrepaired_findings = inspection.repair(&mut io, Clock::default().now().unix_ms)?;
    unrepaired_findings
        .iter()
        .try_for_each(|finding| writeln!(output, "not repaired: {finding}"))?;
    ensure!(
        unrepaired_findings.is_empty(),
        "partitions that could not be repaired: {}",
        unrepaired_findings.len()
    );
    writeln!(output, "Repaired. Consumers skip the dropped offsets.")?;
    Ok(ExitCode::SUCCESS)
}
