//! Latency histograms in nanoseconds, which serialize and merge losslessly.

use base64::prelude::{BASE64_STANDARD, Engine};
use hdrhistogram::Histogram;
use hdrhistogram::serialization::{self, Serializer as _, V2DeflateSerializer};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

/// Latency percentiles in microseconds, over all `count` records of the measurement window.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct LatencyPercentiles {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
    pub count: u64,
}

/// An HDR histogram of latencies, serialized as base64 of HdrHistogram's V2 deflate format.
#[derive(Clone, Debug, PartialEq)]
pub struct LatencyHistogram(pub(crate) Histogram<u64>);

impl Default for LatencyHistogram {
    fn default() -> Self {
        Self::with_significant_digits(3)
    }
}

impl LatencyHistogram {
    pub(crate) fn with_significant_digits(significant_digits: u8) -> Self {
        Self(Histogram::new(significant_digits).expect("significant_digits is at most 5"))
    }

    /// Records one latency sample.
    #[inline]
    pub fn record(&mut self, latency_ns: u64) {
        self.0.record(latency_ns).expect("the histogram auto-resizes");
    }

    /// Adds all samples of `other`.
    pub fn merge(&mut self, other: &Self) {
        self.0.add(&other.0).expect("the histogram auto-resizes");
    }

    /// Merges each of `other_histograms` into the entry of `histograms` at the same index.
    pub(crate) fn merge_each(histograms: &mut [Self], other_histograms: &[Self]) {
        histograms
            .iter_mut()
            .zip(other_histograms)
            .for_each(|(histogram, other)| histogram.merge(other));
    }

    /// Returns the samples with two significant digits, which serialize to a fifth of the size.
    pub fn reduce_precision(&self) -> Self {
        let mut reduced_histogram = Self::with_significant_digits(2);
        reduced_histogram.merge(self);
        reduced_histogram
    }

    /// Returns the latency at `quantile` in microseconds, or `None` if there are no samples.
    pub fn get_quantile_us(&self, quantile: f64) -> Option<f64> {
        (!self.0.is_empty()).then(|| self.0.value_at_quantile(quantile) as f64 / 1e3)
    }

    /// Returns p50, p90, p99, p99.9 and the maximum latency, or `None` if there are no samples.
    pub fn compute_percentiles(&self) -> Option<LatencyPercentiles> {
        let [p50, p90, p99, p999, max] =
            [0.5, 0.9, 0.99, 0.999, 1.0].map(|quantile| self.get_quantile_us(quantile));
        Some(LatencyPercentiles {
            p50: p50?,
            p90: p90?,
            p99: p99?,
            p999: p999?,
            max: max?,
            count: self.0.len(),
        })
    }
}

impl Serialize for LatencyHistogram {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut serialized_bytes = Vec::new();
        V2DeflateSerializer::new()
            .serialize(&self.0, &mut serialized_bytes)
            .map_err(ser::Error::custom)?;
        serializer.serialize_str(&BASE64_STANDARD.encode(serialized_bytes))
    }
}

impl<'de> Deserialize<'de> for LatencyHistogram {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let serialized_bytes = BASE64_STANDARD
            .decode(String::deserialize(deserializer)?)
            .map_err(de::Error::custom)?;
        let decode_result =
            serialization::Deserializer::new().deserialize(&mut &serialized_bytes[..]);
        let mut histogram: Histogram<u64> = decode_result.map_err(de::Error::custom)?;
        histogram.auto(true);
        Ok(Self(histogram))
    }
}
