//! Tests that the simulated disk loses exactly the state that its crash model allows.

use std::collections::BTreeSet;
use std::path::Path;

use bytes::Bytes;
use uringlog_io::simulated::{CrashKind, FaultConfig, SimulatedDisk};
use uringlog_io::{Disk, OpenMode, block_on};

/// Returns the distinct contents of `/f` after `job` and a crash of `crash_kind`, over 300 seeds.
fn collect_crash_states(
    crash_kind: CrashKind,
    job: impl AsyncFn(&Disk, &SimulatedDisk) -> std::io::Result<()>,
) -> BTreeSet<Option<Vec<u8>>> {
    let run_seed = |seed| {
        let simulated_disk = SimulatedDisk::new(seed);
        block_on(&mut simulated_disk.create_io(), async |disk| job(disk, &simulated_disk).await)
            .unwrap()
            .unwrap();
        simulated_disk.simulate_crash(crash_kind);
        simulated_disk.read_contents(Path::new("/f"))
    };
    assert!((0..20).all(|seed| run_seed(seed) == run_seed(seed)));
    (0..300).map(run_seed).collect()
}

async fn create_synced_file(disk: &Disk) -> std::io::Result<uringlog_io::File> {
    let file = disk.open(Path::new("/f"), OpenMode::Create).await?;
    disk.write(&file, 0, Bytes::from(vec![1; 100])).await?;
    disk.sync(&file).await.map(|()| file)
}

#[test]
fn directory_entry_is_not_durable_before_directory_sync() {
    let job = async |disk: &Disk, _: &SimulatedDisk| create_synced_file(disk).await.map(drop);
    assert_eq!(collect_crash_states(CrashKind::PowerLoss, job), [None, Some(vec![1; 100])].into());
    assert_eq!(collect_crash_states(CrashKind::Process, job), [Some(vec![1; 100])].into());
}

#[test]
fn power_loss_tears_unsynced_tail_but_preserves_synced_bytes() {
    let crash_states = collect_crash_states(CrashKind::PowerLoss, async |disk, _| {
        let file = create_synced_file(disk).await?;
        disk.sync_directory(Path::new("/")).await?;
        disk.write(&file, 100, Bytes::from(vec![2; 300])).await
    });
    let crash_states: Vec<_> = crash_states.into_iter().map(Option::unwrap).collect();
    assert!(crash_states.iter().all(|bytes| bytes[..100] == [1; 100]));
    assert!(
        crash_states.iter().any(|bytes| bytes.len() == 100)
            && crash_states.iter().any(|bytes| bytes[100..] == [2; 300])
    );
    assert!(
        crash_states
            .iter()
            .any(|bytes| bytes.len() == 400 && bytes[399] == 2 && bytes.contains(&0))
    );
    assert!(crash_states.iter().any(|bytes| bytes.iter().any(|byte| *byte > 2)));
}

#[test]
fn retried_sync_succeeds_without_persisting_lost_pages() {
    let crash_states = collect_crash_states(CrashKind::PowerLoss, async |disk, simulated_disk| {
        let file = create_synced_file(disk).await?;
        disk.write(&file, 100, Bytes::from(vec![2; 300])).await?;
        simulated_disk
            .set_faults(FaultConfig { sync_error_probability: 1.0, ..FaultConfig::default() });
        disk.sync(&file).await.unwrap_err();
        simulated_disk.set_faults(FaultConfig::default());
        disk.sync(&file).await?;
        assert_eq!(disk.read(&file, 100, 300).await?, vec![2; 300]);
        disk.sync_directory(Path::new("/")).await
    });
    assert!(crash_states.iter().flatten().any(|bytes| bytes.contains(&0)));
}

#[test]
fn short_writes_resume_until_the_disk_is_full() {
    let crash_states = collect_crash_states(CrashKind::Process, async |disk, simulated_disk| {
        simulated_disk.set_faults(FaultConfig {
            short_write_probability: 0.9,
            capacity_bytes: Some(150),
            ..FaultConfig::default()
        });
        let file = create_synced_file(disk).await?;
        let error = disk.write(&file, 100, Bytes::from(vec![1; 100])).await.unwrap_err();
        assert_eq!(
            (error.kind(), disk.get_disk_space(&file).await?.free_bytes),
            (std::io::ErrorKind::StorageFull, 0)
        );
        Ok(())
    });
    assert_eq!(crash_states, [Some(vec![1; 150])].into());
}
