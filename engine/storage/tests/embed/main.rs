//! Tests of the embedding API, on the host file system and both I/O back ends.

mod engine;
mod follower;
mod readers;
mod recovery;
mod shard;
mod stored_files;
mod support;
