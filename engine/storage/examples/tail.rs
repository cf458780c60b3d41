//! Tails a log from another process. The parent appends records, and spawns this executable again
//! to read them with a `Follower`.

use std::process::Command;
use std::time::Duration;

use uringlog_storage::{Ack, Engine, Follower, Start};

type BoxError = Box<dyn std::error::Error>;

/// Prints the existing records and then each new one, until a record has a null value.
fn follow_log() -> Result<(), BoxError> {
    let mut follower = Follower::open("uringlog-data", "ticks", 0, Start::Earliest)?;
    loop {
        let entry = follower.next_timeout(Duration::from_secs(60))?.ok_or("no record in 60 s")?;
        let Some(value) = entry.value else { return Ok(()) };
        println!("{}: {}", entry.offset, value.escape_ascii());
    }
}

fn main() -> Result<(), BoxError> {
    if std::env::args().len() > 1 {
        return follow_log();
    }
    let log = Engine::open("uringlog-data")?.log("ticks")?;
    log.trim(log.end()?.wait()?)?.wait()?;
    log.append("history", Ack::Written)?.wait()?;
    let mut follower = Command::new(std::env::current_exe()?).arg("follow").spawn()?;
    for tick in 0..5 {
        std::thread::sleep(Duration::from_millis(20));
        log.append(&format!("tick {tick}"), Ack::Written)?.wait()?;
    }
    log.append(uringlog_storage::Record::default(), Ack::Written)?.wait()?;
    if follower.wait()?.success() { Ok(()) } else { Err("the follower failed".into()) }
}
