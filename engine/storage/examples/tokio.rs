//! Uses the library on Tokio: an `Engine` shared by many tasks, and a `Shard` driven by the
//! runtime's event loop.

use std::time::Duration;

use tokio::io::unix::AsyncFd;
use uringlog_storage::{Ack, Engine, Shard, Start};

type BoxError = Box<dyn std::error::Error>;

async fn run_engine_example() -> Result<(), BoxError> {
    let log = Engine::open("uringlog-data/engine")?.log("events")?;
    let mut reader = log.reader(Start::Latest);
    let mut tasks = tokio::task::JoinSet::new();
    for task_index in 0..16 {
        let log = log.clone();
        // These concurrent appends share syncs.
        tasks.spawn(
            async move { log.append(&format!("from task {task_index}"), Ack::Durable)?.await },
        );
    }
    for _ in 0..16 {
        let entry = reader.next().await?;
        println!("{}: {}", entry.offset, entry.value.unwrap_or_default().escape_ascii());
    }
    tasks.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
    Ok(())
}

async fn run_shard_example() -> Result<(), BoxError> {
    let mut shard = Shard::open("uringlog-data/shard")?;
    #[allow(
        deprecated,
        reason = "AsyncFd::new is sound for an owned descriptor, and its replacement is unsafe"
    )]
    let descriptor = AsyncFd::new(shard.descriptor()?)?;
    let log = shard.log("wal")?;
    let offset = shard.append(log, "staged on this thread")?;
    shard.sync(log);
    while !shard.has_reached(log, offset, Ack::Durable)? {
        let timeout = shard.timeout().unwrap_or(Duration::MAX);
        if !timeout.is_zero()
            && let Ok(ready_guard) = tokio::time::timeout(timeout, descriptor.readable()).await
        {
            ready_guard?.clear_ready();
        }
        shard.poll()?;
    }
    println!("offset {offset} is durable");
    Ok(shard.close()?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    run_engine_example().await?;
    run_shard_example().await
}
