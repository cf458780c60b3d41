//! Generates and verifies records. A value identifies its producer, sequence number and intended
//! send time, so a consumer can generate the record again, and detect loss, duplication and
//! corruption.
//!
//! A value is a 16-byte encoded `ValueMetadata` followed by a body. A *stream* is the records of one
//! producer with one `stream_index`. Consecutive records of a stream take consecutive slices of
//! `byte_pool`, or consecutive `ValueTemplates`. With compression, a batch does not contain one body
//! twice, which would overstate the compression ratio.

mod templates;

use std::ops::Range;

use uringlog_storage::batch::Codec;

use self::templates::ValueTemplates;
use crate::hash::{HASH_MULTIPLIER, compute_hash};
use crate::{CellConfig, Error, SizeDistribution, VALUE_METADATA_BYTES};

const POOL_BYTES: Range<usize> = 128 << 10..256 << 20;
/// The number of batches that the distinct bodies must fill, so that at most 1/64 of a batch is
/// repeated when a partitioner distributes a stream over many batches.
const DISTINCT_BATCH_COUNT: usize = 64;
/// The size of each block of `PayloadGenerator::byte_pool`. A block is random bytes followed by zeroes.
const BLOCK_BYTES: usize = 64;
/// The maximum size of a generated header's name and length fields.
const HEADER_OVERHEAD_BYTES_MAX: usize = 14;
const KEY_ID_BYTES: usize = size_of::<u64>();

/// The metadata encoded at the start of each record value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueMetadata {
    /// The producer's index within its topic.
    pub producer_index: u16,
    /// The record's index among its producer's records in the partition. Encoded in 40 bits.
    pub sequence_number: u64,
    /// The intended send time, relative to the start of the run. Encoded in 56 bits.
    pub intended_send_time_ns: u64,
}

impl ValueMetadata {
    /// The bit of `sequence_number` that marks a record in a transaction that will abort. The other
    /// bits then count the aborted records.
    pub(crate) const ABORTED_BIT: u64 = 1 << 39;
}

/// The reusable buffers in which a [`PayloadGenerator`] builds one record's fields.
#[derive(Default)]
pub(crate) struct RecordBuffers {
    pub(crate) key: Vec<u8>,
    pub(crate) body: Vec<u8>,
}

/// Generates and verifies the records of one run.
#[derive(Debug)]
pub struct PayloadGenerator {
    byte_pool: Vec<u8>,
    start_offset_mask: usize,
    /// The size of each body, unless `record_sizes` or `templates` is set.
    body_bytes: usize,
    record_sizes: Option<SizeDistribution>,
    templates: Option<ValueTemplates>,
    /// Whether each pass over `templates` permutes the byte values differently. A permutation keeps
    /// the compressibility of one pass, and leaves no match between two passes.
    permutes_templates: bool,
    key_sizes: Option<SizeDistribution>,
    header_counts: Option<SizeDistribution>,
    header_sizes: Option<SizeDistribution>,
    header_names: Vec<String>,
}

#[inline]
fn compute_stream_hash(value_metadata: ValueMetadata, stream_index: u32) -> u64 {
    (u64::from(value_metadata.producer_index) << 32 | u64::from(stream_index))
        .wrapping_mul(HASH_MULTIPLIER)
}

impl PayloadGenerator {
    /// Creates a generator of `record_size`-byte values, in which the fraction `compressibility` of
    /// the bytes is zero. A stream repeats no bytes within `distinct_bytes`.
    pub fn new(record_size: usize, distinct_bytes: usize, compressibility: f64, seed: u64) -> Self {
        let start_offset_count = (distinct_bytes + record_size)
            .clamp(POOL_BYTES.start, POOL_BYTES.end)
            .next_power_of_two();
        let random_bytes = (BLOCK_BYTES as f64 * (1.0 - compressibility)).round() as usize;
        let mut byte_pool = vec![0; start_offset_count + record_size];
        let mut rng = fastrand::Rng::with_seed(seed);
        for block in byte_pool.chunks_mut(BLOCK_BYTES) {
            let fill_length = random_bytes.min(block.len());
            rng.fill(&mut block[..fill_length]);
        }
        Self {
            byte_pool,
            start_offset_mask: start_offset_count - 1,
            body_bytes: record_size - VALUE_METADATA_BYTES,
            record_sizes: None,
            templates: None,
            permutes_templates: false,
            key_sizes: None,
            header_counts: None,
            header_sizes: None,
            header_names: Vec::new(),
        }
    }

    /// Creates the generator for `cell`, and reads its `payload_file` or `payload_lines`.
    pub fn from_cell(cell: &CellConfig) -> Result<Self, Error> {
        let shape = &cell.shape;
        let is_compressed = cell.producer.compression != Codec::None;
        let distinct_bytes =
            cell.producer.batch_size * if is_compressed { DISTINCT_BATCH_COUNT } else { 1 };
        let max_field_bytes = [&shape.record_sizes, &shape.key_size, &shape.header_size]
            .into_iter()
            .flatten()
            .map(SizeDistribution::max)
            .fold(cell.record_size, usize::max);
        let templates = ValueTemplates::from_cell(cell)?;
        let max_header_count = shape.headers.as_ref().map_or(0, SizeDistribution::max);
        Ok(Self {
            body_bytes: cell.record_size - VALUE_METADATA_BYTES,
            record_sizes: shape.record_sizes.clone(),
            permutes_templates: is_compressed
                && templates
                    .as_ref()
                    .is_some_and(|templates| templates.bytes.len() < distinct_bytes),
            templates,
            key_sizes: shape.key_size.clone(),
            header_counts: shape.headers.clone(),
            header_sizes: shape.header_size.clone(),
            header_names: (0..max_header_count).map(|index| format!("header-{index}")).collect(),
            ..Self::new(max_field_bytes, distinct_bytes, cell.compressibility, cell.seed)
        })
    }

    /// Returns the mean size of the values that `cell` takes from its `payload_lines` or generated
    /// documents, or else `cell.record_size`.
    pub fn measure_mean_value_bytes(cell: &CellConfig) -> Result<usize, Error> {
        Ok(ValueTemplates::from_cell(cell)?.map_or(cell.record_size, |templates| {
            let mean_body_bytes = templates.bytes.len() as f64 / templates.len() as f64;
            VALUE_METADATA_BYTES + mean_body_bytes.round() as usize
        }))
    }

    /// Returns an upper bound on the size of a record's key, value and headers.
    pub(crate) fn compute_max_record_bytes(&self) -> usize {
        let get_max =
            |sizes: &Option<SizeDistribution>| sizes.as_ref().map_or(0, SizeDistribution::max);
        let header_bytes =
            self.header_names.len() * (HEADER_OVERHEAD_BYTES_MAX + get_max(&self.header_sizes));
        let max_template_bytes = self.templates.iter().flat_map(|templates| {
            (0..templates.len()).map(|index| VALUE_METADATA_BYTES + templates.get_body(index).len())
        });
        max_template_bytes
            .chain(self.record_sizes.as_ref().map(SizeDistribution::max))
            .fold(VALUE_METADATA_BYTES + self.body_bytes, usize::max)
            + get_max(&self.key_sizes)
            + header_bytes
    }

    #[inline]
    fn get_pool_slice(&self, position: usize, length: usize) -> &[u8] {
        &self.byte_pool[position & self.start_offset_mask..][..length]
    }

    /// Returns the key of `key_id`: up to 8 of its low bytes, followed by bytes of `byte_pool`.
    #[inline]
    pub(crate) fn generate_key<'a>(&self, key_id: u64, buffer: &'a mut Vec<u8>) -> &'a [u8] {
        buffer.clear();
        let id_bytes = key_id.to_be_bytes();
        let Some(key_sizes) = &self.key_sizes else {
            buffer.extend_from_slice(&id_bytes);
            return buffer;
        };
        let hash = compute_hash(0, key_id);
        let key_bytes = key_sizes.select_value(hash);
        buffer.extend_from_slice(&id_bytes[KEY_ID_BYTES.saturating_sub(key_bytes)..]);
        buffer.extend_from_slice(
            self.get_pool_slice(hash as usize, key_bytes.saturating_sub(KEY_ID_BYTES)),
        );
        buffer
    }

    /// Returns a record value as the encoded `value_metadata` and a body, which may be built in
    /// `buffer`. The checksum in the encoded metadata also covers `stream_index` and `key_id`.
    #[inline]
    pub fn generate_value<'a>(
        &'a self,
        value_metadata: ValueMetadata,
        stream_index: u32,
        key_id: Option<u64>,
        buffer: &'a mut Vec<u8>,
    ) -> ([u8; VALUE_METADATA_BYTES], &'a [u8]) {
        let stream_hash = compute_stream_hash(value_metadata, stream_index);
        let checksum_fields = [
            value_metadata.sequence_number,
            value_metadata.intended_send_time_ns,
            key_id.map_or(0, |key_id| !key_id),
        ];
        let hash_field =
            |hash: u64, field: u64| (hash.rotate_left(29) ^ field).wrapping_mul(HASH_MULTIPLIER);
        let checksum = checksum_fields.into_iter().fold(stream_hash, hash_field) >> 48;
        let packed_metadata = u128::from(value_metadata.producer_index) << 112
            | u128::from(value_metadata.sequence_number) << 72
            | u128::from(value_metadata.intended_send_time_ns) << 16
            | u128::from(checksum);
        let body_index = value_metadata.sequence_number as usize + (stream_hash >> 32) as usize;
        let body = match (&self.templates, &self.record_sizes) {
            (Some(templates), _) => self.generate_template_body(templates, body_index, buffer),
            (None, Some(record_sizes)) => {
                let hash = compute_hash(stream_hash, value_metadata.sequence_number);
                let body_bytes = record_sizes.select_value(hash) - VALUE_METADATA_BYTES;
                self.get_pool_slice(compute_hash(hash, 1) as usize, body_bytes)
            }
            (None, None) => {
                self.get_pool_slice(body_index.wrapping_mul(self.body_bytes), self.body_bytes)
            }
        };
        (packed_metadata.to_be_bytes(), body)
    }

    fn generate_template_body<'a>(
        &self,
        templates: &'a ValueTemplates,
        body_index: usize,
        buffer: &'a mut Vec<u8>,
    ) -> &'a [u8] {
        // Each pass starts at another template, so that a partitioner with a period does not send the
        // same few templates to a partition.
        let pass_index = body_index / templates.len();
        let rotation = compute_hash(0, pass_index as u64) as usize % templates.len();
        let body = templates.get_body((body_index + rotation) % templates.len());
        if !self.permutes_templates {
            return body;
        }
        // With an odd `multiplier`, the affine map is a permutation of the byte values.
        let multiplier = (pass_index << 1 | 1) as u8;
        let addend = (pass_index >> 7) as u8;
        buffer.clear();
        buffer.extend(body.iter().map(|byte| byte.wrapping_mul(multiplier).wrapping_add(addend)));
        buffer
    }

    /// Returns whether any record has a header.
    pub(crate) fn has_headers(&self) -> bool {
        !self.header_names.is_empty()
    }

    /// Iterates over the name and value of each header of the record with `value_metadata`.
    pub(crate) fn iter_headers(
        &self,
        value_metadata: ValueMetadata,
        stream_index: u32,
    ) -> impl ExactSizeIterator<Item = (&[u8], Option<&[u8]>)> {
        let stream_hash = compute_stream_hash(value_metadata, stream_index);
        let record_hash = compute_hash(!stream_hash, value_metadata.sequence_number);
        let header_count =
            self.header_counts.as_ref().map_or(0, |counts| counts.select_value(record_hash));
        self.header_names[..header_count].iter().enumerate().map(move |(index, name)| {
            let hash = compute_hash(record_hash, index as u64);
            let value_bytes =
                self.header_sizes.as_ref().map_or(0, |sizes| sizes.select_value(hash));
            (
                name.as_bytes(),
                Some(self.get_pool_slice(compute_hash(hash, 1) as usize, value_bytes)),
            )
        })
    }

    /// Returns the `ValueMetadata` of a record of `stream_index`, or `None` if `key`, `value` or
    /// `headers` is corrupt.
    #[inline]
    pub(crate) fn verify_record<'a>(
        &'a self,
        stream_index: u32,
        key: Option<&[u8]>,
        value: &[u8],
        mut headers: impl Iterator<Item = (&'a [u8], Option<&'a [u8]>)>,
        buffers: &mut RecordBuffers,
    ) -> Option<ValueMetadata> {
        let (metadata_bytes, body) = value.split_first_chunk()?;
        let packed_metadata = u128::from_be_bytes(*metadata_bytes);
        let value_metadata = ValueMetadata {
            producer_index: (packed_metadata >> 112) as u16,
            sequence_number: (packed_metadata >> 72) as u64 & ((1 << 40) - 1),
            intended_send_time_ns: (packed_metadata >> 16) as u64 & ((1 << 56) - 1),
        };
        let key_id = key.map(|key| {
            key.iter().take(KEY_ID_BYTES).fold(0, |key_id, byte| key_id << 8 | u64::from(*byte))
        });
        let are_headers_valid = match self.has_headers() {
            true => headers.eq(self.iter_headers(value_metadata, stream_index)),
            false => headers.next().is_none(),
        };
        let is_valid = are_headers_valid
            && key == key_id.map(|key_id| self.generate_key(key_id, &mut buffers.key))
            && self.generate_value(value_metadata, stream_index, key_id, &mut buffers.body)
                == (*metadata_bytes, body);
        is_valid.then_some(value_metadata)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl PayloadGenerator {
        fn verify_value(
            &self,
            stream_index: u32,
            key: Option<&[u8]>,
            value: &[u8],
        ) -> Option<ValueMetadata> {
            let buffers = &mut RecordBuffers::default();
            self.verify_record(stream_index, key, value, std::iter::empty(), buffers)
        }
    }

    fn build_value(
        payload_generator: &PayloadGenerator,
        value_metadata: ValueMetadata,
        key: Option<u64>,
    ) -> Vec<u8> {
        let mut buffer = Vec::new();
        let (metadata_bytes, body) =
            payload_generator.generate_value(value_metadata, 3, key, &mut buffer);
        [&metadata_bytes, body].concat()
    }

    #[test]
    fn bit_flip_or_mismatched_key_or_partition_fails_verification() {
        let payload_generator = PayloadGenerator::new(100, 1000, 0.5, 7);
        let value_metadata = ValueMetadata {
            producer_index: 9,
            sequence_number: 12_345,
            intended_send_time_ns: 1 << 40,
        };
        let value = build_value(&payload_generator, value_metadata, Some(5));
        let key = 5_u64.to_be_bytes();
        assert_eq!(payload_generator.verify_value(3, Some(&key), &value), Some(value_metadata));
        assert_eq!(payload_generator.verify_value(4, Some(&key), &value), None);
        assert_eq!(payload_generator.verify_value(3, None, &value), None);
        assert_eq!(payload_generator.verify_value(3, Some(&key[1..]), &value), None);
        let unexpected_headers = [(&b"name"[..], None)].into_iter();
        let buffers = &mut RecordBuffers::default();
        assert_eq!(
            payload_generator.verify_record(3, Some(&key), &value, unexpected_headers, buffers),
            None
        );
        assert_eq!(payload_generator.verify_value(3, Some(&key), &value[..99]), None);
        for bit_index in 0..800 {
            let mut corrupted_value = value.clone();
            corrupted_value[bit_index / 8] ^= 1 << (bit_index % 8);
            assert_eq!(
                payload_generator.verify_value(3, Some(&key), &corrupted_value),
                None,
                "bit {bit_index}"
            );
        }
    }

    #[test]
    fn batch_compression_matches_configured_compressibility() {
        for compressibility in [0.0, 0.5, 0.75] {
            let payload_generator = PayloadGenerator::new(1024, 1 << 20, compressibility, 1);
            let build_metadata = |sequence_number| ValueMetadata {
                producer_index: 0,
                sequence_number,
                intended_send_time_ns: 0,
            };
            let uncompressed_bytes: Vec<_> = (0..1024)
                .flat_map(|sequence_number| {
                    build_value(&payload_generator, build_metadata(sequence_number), None)
                })
                .collect();
            let mut compressed_bytes = Vec::new();
            Codec::Zstd.compress(&uncompressed_bytes, &mut compressed_bytes);
            let space_savings =
                1.0 - compressed_bytes.len() as f64 / uncompressed_bytes.len() as f64;
            assert!(
                (space_savings - compressibility).abs() < 0.07,
                "{space_savings} for {compressibility}"
            );
        }
    }
}
