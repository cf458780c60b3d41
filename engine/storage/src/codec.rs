//! Kafka's compression codecs, in the framings that its clients use. Decompression is bounded.

use std::cell::RefCell;
use std::io::{self, BufRead, Read, Write};
use std::str::FromStr;

/// The magic of xerial's snappy framing, which the Java client uses. Two version fields and
/// length-prefixed blocks follow the magic.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_BYTES: usize = 16;
/// The number of bytes that take as long to decompress as a decoder with 64 KiB of state takes to
/// create.
const DECODER_SETUP_BYTES: usize = 4 << 10;
/// The time to compress a byte, as a multiple of the time to decompress one.
pub(crate) const COMPRESSION_COST_FACTOR: usize = 16;

thread_local! {
    /// The zstd contexts are reused per thread, to avoid allocating one for each batch.
    static ZSTD_DECOMPRESSOR: RefCell<zstd::zstd_safe::DCtx<'static>> = RefCell::default();
    static ZSTD_COMPRESSOR: RefCell<zstd::bulk::Compressor<'static>> = RefCell::default();
}

/// The compression codec of a batch's records. Each discriminant is the codec id in the batch
/// attributes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Codec {
    #[default]
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

/// The reason why a batch's records could not be decompressed.
#[derive(Debug, thiserror::Error)]
pub enum DecompressError {
    /// The decompressed size exceeds `max.decompressed.batch.bytes`. The field is the value of that
    /// setting.
    #[error("the records decompress to more than {0} bytes (max.decompressed.batch.bytes)")]
    TooLarge(usize),
    /// The data is not valid for the codec.
    #[error("the records cannot be decompressed: {0}")]
    Malformed(#[from] io::Error),
}

impl Codec {
    /// All codecs, in the order of their ids.
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    /// Returns the codec's name in a producer's `compression.type` setting.
    pub fn name(self) -> &'static str {
        ["none", "gzip", "snappy", "lz4", "zstd"][self as usize]
    }

    /// Appends `input`, compressed at the codec's default level, to `output`.
    pub fn compress(self, input: &[u8], output: &mut Vec<u8>) {
        self.try_compress(input, output).expect("compressing a batch into memory cannot fail");
    }

    fn try_compress(self, input: &[u8], output: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Self::None => output.write_all(input),
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(output, Default::default());
                encoder.write_all(input).and_then(|()| encoder.try_finish())
            }
            Self::Snappy => output.write_all(&snap::raw::Encoder::new().compress_vec(input)?),
            Self::Lz4 => {
                let frame_info = lz4_flex::frame::FrameInfo::new();
                let frame = frame_info.block_size(lz4_flex::frame::BlockSize::Max64KB);
                let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(frame, output);
                encoder.write_all(input).and_then(|()| Ok(encoder.try_finish()?))
            }
            Self::Zstd => output.write_all(
                &ZSTD_COMPRESSOR.with_borrow_mut(|compressor| compressor.compress(input))?,
            ),
        }
    }

    /// Returns the cost of creating a decoder for `body`, as a number of decompressed bytes. The lz4
    /// decoder fills a block with zeroes, of the size that the frame declares.
    pub(crate) fn get_setup_cost_bytes(self, body: &[u8]) -> usize {
        match (self, body) {
            (Self::Lz4, [0x04, 0x22, 0x4D, 0x18, _, block_descriptor, ..]) => {
                DECODER_SETUP_BYTES << (2 * (block_descriptor >> 4 & 3))
            }
            // Any other lz4 frame has the legacy format, with blocks of 8 MiB.
            (Self::Lz4, _) => DECODER_SETUP_BYTES << 7,
            _ => DECODER_SETUP_BYTES,
        }
    }

    /// Returns `body` for `Codec::None`. Otherwise decompresses `body` into `scratch_buffer`, and
    /// fails with `TooLarge` if the output exceeds `max_bytes`.
    pub fn decompress<'a>(
        self,
        body: &'a [u8],
        max_bytes: usize,
        scratch_buffer: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], DecompressError> {
        scratch_buffer.clear();
        match self {
            Self::None => return Ok(body),
            Self::Gzip => read_to_end_bounded(
                flate2::bufread::MultiGzDecoder::new(body),
                max_bytes,
                scratch_buffer,
            )?,
            Self::Snappy if body.starts_with(XERIAL_MAGIC) => {
                read_xerial_blocks(body, max_bytes, scratch_buffer)?
            }
            Self::Snappy => read_snappy_block(body, max_bytes, scratch_buffer)?,
            Self::Lz4 => {
                let mut decoder = lz4_flex::frame::FrameDecoder::new(body);
                // The decoder stops at the end of the first lz4 frame. Trailing bytes are rejected,
                // because Kafka clients decode them inconsistently.
                copy_blocks_bounded(&mut decoder, max_bytes, scratch_buffer)?;
                if !decoder.get_ref().is_empty() {
                    return Err(io::Error::other("trailing bytes after the lz4 frame").into());
                }
            }
            Self::Zstd => ZSTD_DECOMPRESSOR.with_borrow_mut(|context| {
                // A decompression error leaves `context` in the middle of a frame. A session reset
                // cannot fail.
                let _ = context.reset(zstd::zstd_safe::ResetDirective::SessionOnly);
                read_to_end_bounded(
                    zstd::Decoder::with_context(body, context),
                    max_bytes,
                    scratch_buffer,
                )
            })?,
        }
        Ok(scratch_buffer)
    }
}

impl FromStr for Codec {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let codec = Self::ALL.into_iter().find(|codec| codec.name().eq_ignore_ascii_case(name));
        codec.ok_or_else(|| "expected none, gzip, snappy, lz4 or zstd".into())
    }
}

fn read_to_end_bounded(
    reader: impl Read,
    max_bytes: usize,
    output: &mut Vec<u8>,
) -> Result<(), DecompressError> {
    if reader.take((max_bytes as u64).saturating_add(1)).read_to_end(output)? > max_bytes {
        return Err(DecompressError::TooLarge(max_bytes));
    }
    Ok(())
}

/// Like `read_to_end_bounded`, but does not first fill the spare capacity of `output` with zeroes.
fn copy_blocks_bounded(
    reader: &mut impl BufRead,
    max_bytes: usize,
    output: &mut Vec<u8>,
) -> Result<(), DecompressError> {
    while let block @ [_, ..] = reader.fill_buf()? {
        let block_length = block.len();
        // As in `read_to_end_bounded`, `output` shows how many bytes a failure has decompressed.
        output.extend_from_slice(block);
        if output.len() > max_bytes {
            return Err(DecompressError::TooLarge(max_bytes));
        }
        reader.consume(block_length);
    }
    Ok(())
}

fn read_xerial_blocks(
    body: &[u8],
    max_bytes: usize,
    output: &mut Vec<u8>,
) -> Result<(), DecompressError> {
    let build_eof_error = || io::Error::from(io::ErrorKind::UnexpectedEof);
    let mut remaining_blocks = body.get(XERIAL_HEADER_BYTES..).ok_or_else(build_eof_error)?;
    while !remaining_blocks.is_empty() {
        let (length_prefix, remaining_bytes) =
            remaining_blocks.split_first_chunk().ok_or_else(build_eof_error)?;
        let block_length = u32::from_be_bytes(*length_prefix) as usize;
        let block;
        (block, remaining_blocks) =
            remaining_bytes.split_at_checked(block_length).ok_or_else(build_eof_error)?;
        read_snappy_block(block, max_bytes, output)?;
    }
    Ok(())
}

fn read_snappy_block(
    block: &[u8],
    max_bytes: usize,
    output: &mut Vec<u8>,
) -> Result<(), DecompressError> {
    let start_position = output.len();
    let decompressed_length = snap::raw::decompress_len(block).map_err(io::Error::from)?;
    if decompressed_length > max_bytes - start_position {
        return Err(DecompressError::TooLarge(max_bytes));
    }
    // Snappy expands 3 bytes to at most 64, so a `decompressed_length` above 22 times `block.len()`
    // is invalid.
    if decompressed_length / 22 > block.len() {
        let message = format!(
            "a snappy block of {} bytes cannot expand to {decompressed_length}",
            block.len()
        );
        return Err(io::Error::other(message).into());
    }
    output.resize(start_position + decompressed_length, 0);
    snap::raw::Decoder::new()
        .decompress(block, &mut output[start_position..])
        .map_err(io::Error::from)?;
    Ok(())
}
