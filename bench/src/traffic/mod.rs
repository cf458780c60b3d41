//! The settings that shape traffic: the distributions of field sizes, the content of values, and the
//! send times of records.

mod distribution;
mod rate;

use std::path::PathBuf;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub use self::distribution::SizeDistribution;
pub use self::rate::{Arrivals, RateShape};

/// The content of generated values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum PayloadFormat {
    /// Random bytes and zeroes, in the proportion that --compressibility sets
    #[default]
    Random,
    /// Distinct JSON order events of about 500 bytes
    Json,
}

/// The settings that make a cell's records and send times non-uniform. With the default value, all
/// records have one size, 8-byte keys if any, and no headers, and are evenly spaced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TrafficShape {
    /// The distribution of value sizes, whose mean is `CellConfig::record_size`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub record_sizes: Option<SizeDistribution>,
    /// The distribution of key sizes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_size: Option<SizeDistribution>,
    /// The distribution of the number of headers per record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub headers: Option<SizeDistribution>,
    /// The distribution of header value sizes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub header_size: Option<SizeDistribution>,
    /// A text file whose lines follow the `ValueMetadata` of consecutive values.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload_lines: Option<PathBuf>,
    /// The content of generated values.
    #[serde(skip_serializing_if = "is_default")]
    pub payload: PayloadFormat,
    /// The spacing of records at a fixed rate.
    #[serde(skip_serializing_if = "is_default")]
    pub arrivals: Arrivals,
    /// The variation of a fixed rate over time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate_shape: Option<RateShape>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl TrafficShape {
    /// Returns whether records are evenly spaced at a constant rate.
    pub fn has_uniform_schedule(&self) -> bool {
        self.arrivals == Arrivals::Even && self.rate_shape.is_none()
    }
}

/// Implements the conversions that serialize `$type` with its `Display` and `FromStr`.
macro_rules! impl_string_conversions {
    ($type:ty) => {
        impl TryFrom<String> for $type {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }

        impl From<$type> for String {
            fn from(value: $type) -> Self {
                value.to_string()
            }
        }
    };
}

impl_string_conversions!(SizeDistribution);
impl_string_conversions!(RateShape);
