//! Parsers for the values in uringlog's flags, settings and files, and the inverse formatters.
//!
//! A value parser ignores surrounding whitespace. Its error is a phrase that states the expected
//! format; the caller adds the flag or setting name and the rejected value.
//!
//! Where two callers accept different syntax, each syntax has its own function:
//!
//! | Input | Settings and most flags | Alternative |
//! |---|---|---|
//! | `64`, `64G` or `64gb` as a size | [`parse_size`] reads bytes | [`strict::parse_size`] rejects it |
//! | `6m` as a duration | [`parse_duration`] reads minutes | [`strict::parse_duration`] rejects it |
//! | `100` as a rate | [`parse_byte_rate`] reads bytes/s | [`parse_load_rate`] reads records/s |
//! | `0.3` as a proportion | [`parse_percent`] reads 0.3% | [`strict::parse_fraction`] reads 30% |
//! | `key= value` | [`parse_key_value`] trims the value | [`parse_key_value_untrimmed`] does not |

mod axis;
mod cores;
#[cfg(feature = "text-io")]
mod files;
mod rates;
pub mod strict;
mod suggestion;
#[cfg(feature = "text-io")]
pub mod table;
mod units;
mod values;

pub use axis::split_axis;
pub use cores::CoreList;
#[cfg(feature = "text-io")]
pub use files::{
    FileError, PropertiesEncoding, Property, decode_stream, decode_stream_lossy, parse_properties,
    read_properties, read_text,
};
pub use rates::{LoadRate, parse_byte_rate, parse_load_rate};
pub use suggestion::{compute_edit_distance, find_nearest_name, format_suggestion};
pub use units::{
    format_exact_size, normalize_value, parse_duration, parse_duration_or_iso8601, parse_percent,
    parse_size, parse_size_as,
};
pub use values::{
    parse_bool, parse_choice, parse_integer, parse_key_value, parse_key_value_list,
    parse_key_value_untrimmed, parse_number, sanitize_text, split_list,
};
