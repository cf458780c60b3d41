//! Tests that a staged append does not allocate. The test has its own binary because
//! `allocation_counter` replaces the global allocator.

use uringlog_storage::{Ack, Error, Record, Shard};

#[test]
fn staged_appends_never_allocate() {
    let directory = tempfile::tempdir().unwrap();
    let mut shard = Shard::open(&directory).unwrap();
    let logs = ["a", "b"].map(|log_name| shard.log(log_name).unwrap());
    let record = Record::new(&[7; 100]).key("key").headers(&[("name", None)]);
    for _ in 0..5 {
        let mut append_count = 0;
        let allocation_info = allocation_counter::measure(|| {
            while shard.append(logs[append_count / 500 % 2], record) != Err(Error::QueueFull) {
                append_count += 1;
            }
        });
        assert!(
            allocation_info.count_total == 0 && append_count > 60_000,
            "{allocation_info:?} in {append_count} appends"
        );
        assert!(allocation_counter::measure(|| shard.flush().unwrap()).count_total > 0);
    }
    let last_offset = shard.append(logs[0], record).unwrap();
    shard.wait(logs[0], last_offset, Ack::Durable).unwrap();
}
