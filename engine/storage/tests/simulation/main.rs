//! Tests of the storage engine on a simulated disk, in virtual time. Each run is determined by its
//! seed.

mod compaction;
mod corrupt_reads;
mod corrupt_tail;
mod corruption;
mod crash_after_restart;
mod crashes;
mod descriptors;
mod faults;
mod fixture;
mod fuzzing;
mod journal;
mod model;
mod node;
mod properties;
mod repairs;
mod scenario;
mod simulation;
mod transactions;
