//! Tests of `Shard`.

use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::support::*;

fn read_values(shard: &mut Shard, log: LogId) -> Vec<OffsetAndValue> {
    let mut reader = shard.reader(log, Start::Earliest);
    std::iter::from_fn(|| shard.try_next(&mut reader).unwrap().map(to_offset_value)).collect()
}

#[test]
fn staged_written_and_durable_states_are_distinct() {
    for (directory, options) in setup_backends() {
        let mut shard = Shard::open_with(&directory, &options).unwrap();
        let log = shard.log("log").unwrap();
        let offset = shard.append(log, "v").unwrap();
        let get_ack_states = |shard: &Shard| {
            [Ack::Written, Ack::Durable].map(|ack| shard.has_reached(log, offset, ack).unwrap())
        };
        assert_eq!(get_ack_states(&shard), [false, false]);
        shard.wait(log, offset, Ack::Written).unwrap();
        assert_eq!(get_ack_states(&shard), [true, false]);
        shard.wait(log, offset, Ack::Durable).unwrap();
        assert_eq!(get_ack_states(&shard), [true, true]);
        assert!(matches!(
            shard.wait(log, Offset(1), Ack::Durable),
            Err(Error::OffsetOutOfRange(_))
        ));
    }
}

#[test]
fn external_event_loop_polls_shard_descriptor_without_spinning() {
    for (directory, options) in setup_backends() {
        let mut shard = Shard::open_with(&directory, &options).unwrap();
        let log = shard.log("log").unwrap();
        let descriptor = shard.descriptor().unwrap();
        let is_readable = |timeout: Duration| {
            let mut poll_fds = [PollFd::new(descriptor.as_fd(), PollFlags::POLLIN)];
            poll(&mut poll_fds, PollTimeout::try_from(timeout).unwrap()).unwrap() > 0
        };
        let poll_until_idle = |shard: &mut Shard| {
            shard.poll().unwrap();
            while shard.timeout() == Some(Duration::ZERO) {
                shard.poll().unwrap();
            }
        };
        let handle = shard.handle(log);
        let writer_thread = std::thread::spawn(move || {
            (0..200).for_each(|_| _ = handle.append("v", Ack::Durable).unwrap().wait().unwrap());
        });
        poll_until_idle(&mut shard);
        while shard.has_reached(log, Offset(199), Ack::Durable) != Ok(true) {
            assert!(is_readable(TIMEOUT));
            poll_until_idle(&mut shard);
        }
        writer_thread.join().unwrap();
        let wakeups = (0..50).take_while(|_| {
            poll_until_idle(&mut shard);
            is_readable(Duration::from_millis(20))
        });
        assert!(wakeups.count() < 50);
    }
}

#[test]
fn full_queue_rejects_appends_until_drained_without_data_loss() {
    for (directory, mut options) in setup_backends() {
        options.memory_bytes = 512 << 10;
        let mut shard = Shard::open_with(&directory, &options).unwrap();
        let log = shard.log("log").unwrap();
        let mut expected_records = Vec::new();
        let mut rejection_count = 0;
        for (index, value_bytes) in
            [9, 1000, 40_000, 200_000, 900_000].into_iter().cycle().take(50).enumerate()
        {
            let value = vec![index as u8; value_bytes];
            while let Err(error) = shard.append(log, &value) {
                assert_eq!(error, Error::QueueFull);
                shard.poll().unwrap();
                rejection_count += 1;
            }
            expected_records.push((index as i64, value));
        }
        assert!(rejection_count >= 10 && read_values(&mut shard, log) == expected_records);

        let handle = shard.handle(log);
        let append_results = std::iter::repeat_with(|| handle.append(&[0; 1000], Ack::Written));
        assert!((300..525).contains(&append_results.take(1000).take_while(Result::is_ok).count()));
    }
}

#[test]
fn interleaved_keys_share_batches_and_preserve_order() {
    let directory = tempfile::tempdir().unwrap();
    let mut shard = Shard::open(&directory).unwrap();
    let topic = shard.topic("t", &TopicOptions::default().partitions(200)).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut expected = vec![Vec::new(); 200];
    for index in 0..20_000_u32 {
        let key = rng.u16(..).to_be_bytes();
        let value_bytes = if index % 1000 == 0 { 2000 } else { 4 };
        let value = index.to_be_bytes().repeat(value_bytes / 4);
        let offset =
            shard.append(*topic.log_for(Some(&key)), Record::new(&value).key(&key)).unwrap();
        expected[topic.route(Some(&key))].push((offset.0, value));
    }
    assert!(topic.logs().iter().map(|log| read_values(&mut shard, *log)).eq(expected));
    let get_segment_bytes =
        |index| directory.path().join(format!("t-{index}/{:020}.log", 0)).metadata().unwrap().len();
    assert!((0..200).map(get_segment_bytes).sum::<u64>() < 20_000 * 20);
}

#[test]
fn panic_in_append_with_callback_appends_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let mut shard = Shard::open(&directory).unwrap();
    let log = shard.log("log").unwrap();
    for value in ["first", "second"] {
        let run_panicking_append = || {
            shard
                .append_with(log, Record::default(), 9, |_| std::panic::resume_unwind(Box::new(())))
        };
        assert!(
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(run_panicking_append)).is_err()
        );
        shard.append(log, value).unwrap();
    }
    drop(shard);
    let log = Engine::open(&directory).unwrap().log("log").unwrap();
    assert_eq!(read_all_records(&log), [(0, "first".into()), (1, "second".into())]);
}

#[test]
fn blocking_on_handle_from_shard_thread_is_rejected() {
    let directory = tempfile::tempdir().unwrap();
    let mut shard = Shard::open(&directory).unwrap();
    let log = shard.log("log").unwrap();
    assert!(matches!(shard.reader(log, Start::Earliest).try_next(), Err(Error::Invalid(_))));
    let pending_append = shard.handle(log).append("v", Ack::Durable).unwrap();
    assert_eq!(shard.block_on(pending_append), Ok(Ok(Offset(0))));
    assert_eq!(
        (shard.append(log, "w"), shard.bounds(log)),
        (Ok(Offset(1)), Ok(Offset(0)..Offset(2)))
    );
}

#[test]
fn full_disk_rejects_append_before_offset_assignment() {
    let directory = tempfile::tempdir().unwrap();
    let mut options = Options::default();
    Shard::open(&directory).unwrap().log("log").unwrap();
    options.min_free_bytes = Some(u64::MAX);
    let mut shard = Shard::open_with(&directory, &options).unwrap();
    let log = shard.log("log").unwrap();
    assert_eq!(
        (shard.append(log, "v"), shard.log("other")),
        (Err(Error::DiskFull), Err(Error::DiskFull))
    );
}

#[test]
fn direct_appends_are_ordered_with_handle_calls() {
    let directory = tempfile::tempdir().unwrap();
    let mut shard = Shard::open(&directory).unwrap();
    let log = shard.log("log").unwrap();
    let handle = shard.handle(log);
    assert_eq!(shard.append(log, "first"), Ok(Offset(0)));
    let second_append = handle.append("second", Ack::Written).unwrap();
    assert_eq!(shard.append(log, "third"), Ok(Offset(2)));
    assert_eq!(shard.block_on(second_append).unwrap(), Ok(Offset(1)));

    let pending_truncation = handle.cut(Offset(1)).unwrap();
    assert!(matches!(shard.append(log, "would be truncated"), Err(Error::Unavailable(_))));
    shard.block_on(pending_truncation).unwrap().unwrap();
    assert_eq!(shard.append(log, "kept"), Ok(Offset(1)));
    assert!(matches!(handle.end().unwrap().wait(), Err(Error::Invalid(_))));
}

#[test]
fn flush_fails_while_records_of_failed_write_are_pending() {
    for (directory, options) in setup_backends() {
        let mut shard = Shard::open_with(&directory, &options).unwrap();
        let failing_log = shard.log("log").unwrap();
        let healthy_log = shard.log("other").unwrap();
        std::fs::remove_file(directory.path().join("log-0/00000000000000000000.log")).unwrap();
        shard.append(failing_log, "lost").unwrap();
        for _ in 0..2 {
            shard.append(healthy_log, "kept").unwrap();
            assert!(matches!(shard.flush(), Err(Error::OutcomeUnknown(_))));
        }
        assert_eq!(read_values(&mut shard, healthy_log).len(), 2);
        assert_eq!(shard.bounds(healthy_log), Ok(Offset(0)..Offset(2)));
        assert_eq!(shard.trim(healthy_log, Offset(1)), Ok(Offset(1)));
    }
}

#[test]
fn flush_succeeds_only_after_enospc_write_is_retried() {
    for (directory, options) in setup_backends() {
        let mut shard = Shard::open_with(&directory, &options).unwrap();
        let log = shard.log("log").unwrap();
        let segment_path = directory.path().join("log-0/00000000000000000000.log");
        let moved_segment_path = directory.path().join("moved");
        std::fs::rename(&segment_path, &moved_segment_path).unwrap();
        std::os::unix::fs::symlink("/dev/full", &segment_path).unwrap();
        let offset = shard.append(log, "delayed").unwrap();
        assert!(matches!(shard.flush(), Err(Error::OutcomeUnknown(_))));

        std::fs::rename(&moved_segment_path, &segment_path).unwrap();
        let deadline = std::time::Instant::now() + TIMEOUT;
        while shard.flush().is_err() {
            assert!(std::time::Instant::now() < deadline, "the write was not retried");
            std::thread::sleep(Duration::from_millis(5));
            shard.poll().unwrap();
        }
        assert_eq!(shard.has_reached(log, offset, Ack::Written), Ok(true));
    }
}
