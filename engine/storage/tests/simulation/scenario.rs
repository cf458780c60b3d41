//! The actions of a storage simulation, their random generation, and scripted scenarios.

use fastrand::Rng;

/// One step of a simulation. `topic_index` identifies a topic, and `partition` is an index modulo
/// the number of existing partitions.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    CreateTopic {
        topic_index: u8,
        partition_count: u32,
        retention_bytes: Option<usize>,
    },
    DeleteTopic {
        topic_index: u8,
    },
    Append {
        partition: usize,
        record_count: usize,
        value_bytes: usize,
        is_durable: bool,
    },
    /// Durably appends one 20-byte record to every partition, which exercises the journal.
    AppendToAllPartitions,
    /// Resends the last batch of `partition`, which must be detected as a duplicate.
    ResendLastBatch {
        partition: usize,
    },
    /// Advances the log start offset of `partition`. In every variant, `fraction` selects an offset
    /// from the log start (0) to the log end (255).
    Trim {
        partition: usize,
        fraction: u8,
    },
    Truncate {
        partition: usize,
        fraction: u8,
    },
    Read {
        partition: usize,
        fraction: u8,
        max_bytes: usize,
    },
    FindByTimestamp {
        partition: usize,
        fraction: u8,
    },
    /// Moves `partition` to the next shard.
    Migrate {
        partition: usize,
    },
    ReserveProducerIds,
    /// Runs the given number of event loop iterations.
    RunIterations(u8),
    /// Advances the clock by the given number of milliseconds.
    AdvanceClock(u16),
    RunUntilIdle,
}

impl Action {
    pub(crate) fn generate_random(rng: &mut Rng) -> Self {
        let partition = rng.usize(..60);
        let fraction = rng.u8(..);
        match rng.u8(..100) {
            0..3 => Self::CreateTopic {
                topic_index: rng.u8(..3),
                partition_count: rng.u32(1..6),
                retention_bytes: rng.bool().then(|| rng.usize(1..3000)),
            },
            3 => Self::DeleteTopic { topic_index: rng.u8(..3) },
            4..34 => {
                let max_value_bytes = [30, 30, 300, 3000][rng.usize(..4)];
                Self::Append {
                    partition,
                    record_count: rng.usize(1..4),
                    value_bytes: rng.usize(..max_value_bytes),
                    is_durable: rng.bool(),
                }
            }
            34..44 => Self::AppendToAllPartitions,
            44..47 => Self::ResendLastBatch { partition },
            47..49 => Self::Trim { partition, fraction },
            49..55 => Self::Read { partition, fraction, max_bytes: rng.usize(..1500) },
            55..58 => Self::FindByTimestamp { partition, fraction },
            58 => Self::ReserveProducerIds,
            59..61 => Self::Truncate { partition, fraction },
            61..66 => Self::Migrate { partition },
            66..88 => Self::RunIterations(rng.u8(1..12)),
            88..94 => Self::AdvanceClock([10, 800, 6000][rng.usize(..3)]),
            _ => Self::RunUntilIdle,
        }
    }
}

/// Returns five scripted action sequences that together cover every code path that modifies the
/// disk.
pub(crate) fn build_scripted_scenarios() -> Vec<Vec<Action>> {
    use Action::*;
    let build_create_action = |partition_count, retention_bytes| CreateTopic {
        topic_index: 0,
        partition_count,
        retention_bytes,
    };
    let build_append_action =
        |value_bytes, is_durable| Append { partition: 0, record_count: 2, value_bytes, is_durable };
    vec![
        // Syncs of a single partition, across segment rolls and a checkpoint.
        vec![
            build_create_action(1, None),
            build_append_action(200, true),
            RunUntilIdle,
            build_append_action(200, false),
            build_append_action(200, true),
            RunUntilIdle,
            AdvanceClock(6000),
            build_append_action(200, true),
            RunIterations(3),
            build_append_action(9, false),
            RunUntilIdle,
        ],
        // Journal commits, across journal file rotations and segment rolls.
        vec![
            build_create_action(3, None),
            AppendToAllPartitions,
            RunUntilIdle,
            AppendToAllPartitions,
            RunUntilIdle,
            build_append_action(400, false),
            AppendToAllPartitions,
            RunIterations(4),
            AppendToAllPartitions,
            RunUntilIdle,
            AdvanceClock(6000),
            AppendToAllPartitions,
            RunUntilIdle,
        ],
        // Retention, a trim to the middle of a segment, and a trim to the log end.
        vec![
            build_create_action(1, Some(500)),
            build_append_action(200, true),
            build_append_action(200, true),
            RunUntilIdle,
            build_append_action(200, true),
            build_append_action(200, true),
            RunUntilIdle,
            Trim { partition: 0, fraction: 200 },
            RunUntilIdle,
            Trim { partition: 0, fraction: 255 },
            build_append_action(9, true),
            RunUntilIdle,
        ],
        // A truncation within a batch, which removes later segments and journal entries.
        vec![
            build_create_action(3, None),
            build_append_action(200, false),
            build_append_action(200, true),
            build_append_action(200, true),
            AppendToAllPartitions,
            RunUntilIdle,
            AppendToAllPartitions,
            Truncate { partition: 0, fraction: 100 },
            build_append_action(9, true),
            RunUntilIdle,
        ],
        // A topic that is deleted while it has journal entries, and then recreated.
        vec![
            build_create_action(3, None),
            AppendToAllPartitions,
            RunUntilIdle,
            AppendToAllPartitions,
            RunUntilIdle,
            DeleteTopic { topic_index: 0 },
            build_create_action(1, None),
            build_append_action(9, true),
            ReserveProducerIds,
            RunUntilIdle,
        ],
    ]
}
