//! Fuzzes `CheckedBatch::new`: it must either reject the input, or return a batch that passes
//! validation again with identical bytes.

#![no_main]

use std::sync::LazyLock;

use uringlog_storage::batch::{
    BatchBuilder, CHECKSUM_COVERAGE_START, CheckedBatch, Codec, HEADER_BYTES,
};
use uringlog_storage::config::LogConfig;

static CONFIGS: LazyLock<[LogConfig; 3]> = LazyLock::new(|| {
    [("cleanup.policy", "delete"), ("cleanup.policy", "compact"), ("compression.type", "lz4")].map(
        |setting| LogConfig::new([setting, ("max.decompressed.batch.bytes", "1000000")]).unwrap(),
    )
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [selector, count_selector, payload @ ..] = input else { return };
    let codec = Codec::ALL[*selector as usize % 5];
    let config = &CONFIGS[*selector as usize / 5 % 3];
    let mut builder = BatchBuilder::default();
    (0..count_selector % 4 + 1).for_each(|_| builder.push(1, None, None, &[]));
    let mut batch = builder.finish(codec, None)[..HEADER_BYTES].to_vec();
    // `selector` determines whether `payload` is the uncompressed records, the compressed records,
    // or the complete batch.
    match selector / 15 % 3 {
        0 => codec.compress(payload, &mut batch),
        1 => batch.extend(payload),
        _ => batch = payload.into(),
    }
    if batch.len() >= HEADER_BYTES && *count_selector < 250 {
        let length = batch.len() as u32 - 12;
        let checksum = crc32c::crc32c(&batch[CHECKSUM_COVERAGE_START..]);
        batch[8..12].copy_from_slice(&length.to_be_bytes());
        batch[17..21].copy_from_slice(&checksum.to_be_bytes());
    }
    let Ok(checked_batch) = CheckedBatch::new(batch[..].into(), config, 0, &mut Vec::new()) else {
        return;
    };
    // `CheckedBatch::new` must accept `checked_batch.bytes()` and leave the bytes unchanged.
    let rechecked_batch =
        CheckedBatch::new(checked_batch.bytes().into(), config, 0, &mut Vec::new()).unwrap();
    assert_eq!(rechecked_batch.bytes(), checked_batch.bytes());
});
