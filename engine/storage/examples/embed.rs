//! A durable log, and a reader of it.

use uringlog_storage::{Ack, Engine, Error, Record, Start};

fn main() -> Result<(), Error> {
    let engine = Engine::open("uringlog-data")?;
    let log = engine.log("orders")?;

    let record = Record::new("paid").key("order-17");
    let offset = log.append(record, Ack::Durable)?.wait()?; // or .await, on any executor
    println!("offset {offset} is durable");

    let mut reader = log.reader(Start::Earliest);
    while let Some(entry) = reader.try_next()? {
        println!("{}: {}", entry.offset, entry.value.unwrap_or_default().escape_ascii());
    }
    engine.close()
}
