//! Benchmarks building and validating a record batch with each compression codec.

#![allow(missing_docs, reason = "criterion's macros generate public functions")]

use bytes::BytesMut;
use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use uringlog_bench::{PayloadGenerator, ValueMetadata};
use uringlog_storage::batch::{BatchBuilder, CheckedBatch, Codec};
use uringlog_storage::config::LogConfig;

const BATCH_BYTES: usize = 16 << 10;

fn build_batch(payload_generator: &PayloadGenerator, codec: Codec) -> Vec<u8> {
    let mut builder = BatchBuilder::with_capacity(2 * BATCH_BYTES);
    let mut body_buffer = Vec::new();
    while builder.size() < BATCH_BYTES {
        let value_metadata = ValueMetadata {
            producer_index: 0,
            sequence_number: builder.record_count() as u64,
            intended_send_time_ns: 0,
        };
        let (metadata_bytes, body) =
            payload_generator.generate_value(value_metadata, 0, None, &mut body_buffer);
        builder.push_parts(0, None, [&metadata_bytes, body]);
    }
    builder.finish(codec, None)
}

fn bench_batches(criterion: &mut Criterion) {
    let config = LogConfig::new([]).expect("the defaults are valid");
    for record_size in [100, 1024] {
        let payload_generator = PayloadGenerator::new(record_size, BATCH_BYTES, 0.5, 1);
        let mut benchmark_group =
            criterion.benchmark_group(format!("16 KiB of {record_size} B records"));
        benchmark_group.throughput(Throughput::Bytes(BATCH_BYTES as u64));
        for codec in Codec::ALL {
            benchmark_group.bench_function(format!("build {}", codec.name()), |bencher| {
                bencher.iter(|| build_batch(&payload_generator, codec));
            });
            let batch = build_batch(&payload_generator, codec);
            let mut decompression_buffer = Vec::new();
            benchmark_group.bench_function(format!("check {}", codec.name()), |bencher| {
                let validate_batch = |batch_bytes| {
                    CheckedBatch::new(batch_bytes, &config, 0, &mut decompression_buffer)
                        .expect("build_batch returns a valid batch")
                };
                bencher.iter_batched(
                    || BytesMut::from(&batch[..]),
                    validate_batch,
                    BatchSize::NumIterations(16),
                );
            });
        }
    }
}

criterion_group!(benches, bench_batches);
criterion_main!(benches);
