//! Uses an `Engine` on tokio-uring. Its futures work on any executor.

use uringlog_storage::{Ack, Backend, Engine, Error, Start};

fn main() -> Result<(), Error> {
    let engine = Engine::open("uringlog-data")?;
    if engine.backend() != Backend::Ring {
        println!("tokio-uring cannot run, because io_uring is not available");
        return Ok(());
    }
    let log = engine.log("events")?;
    tokio_uring::start(async {
        let mut reader = log.reader(Start::Latest);
        let writer = tokio_uring::spawn(async move { log.append("hello", Ack::Durable)?.await });
        let read_offset = reader.next().await?.offset;
        assert_eq!(writer.await.expect("the writer task panicked")?, read_offset);
        println!("offset {read_offset} is durable and has been read");
        Ok(())
    })
}
