//! Collects samples into Prometheus metric families, and encodes them in the text format.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};
use uringlog_io::DurationHistogram;

type Labels<'a> = &'a [(&'static str, &'a str)];

/// Metric families, sorted by name.
#[derive(Default)]
pub(super) struct MetricFamilies(BTreeMap<&'static str, MetricFamily>);

impl MetricFamilies {
    fn add_metric(
        &mut self,
        metric_name: &'static str,
        help_text: &str,
        metric_type: MetricType,
        labels: Labels<'_>,
        mut metric: Metric,
    ) {
        metric.set_label(Vec::from_iter(labels.iter().map(|(metric_name, value)| {
            let mut label_pair = LabelPair::default();
            label_pair.set_name((*metric_name).into());
            label_pair.set_value((*value).into());
            label_pair
        })));
        let family = self.0.entry(metric_name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(metric_name.into());
            family.set_help(help_text.into());
            family.set_field_type(metric_type);
            family
        });
        family.mut_metric().push(metric);
    }

    /// Adds a counter if `metric_name` ends with `_total`, and a gauge otherwise.
    pub(super) fn add_scalar_metric(
        &mut self,
        metric_name: &'static str,
        help_text: &str,
        labels: Labels<'_>,
        value: f64,
    ) {
        let mut metric = Metric::default();
        let metric_type = if metric_name.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
            MetricType::COUNTER
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
            MetricType::GAUGE
        };
        self.add_metric(metric_name, help_text, metric_type, labels, metric);
    }

    /// Adds the histogram `metric_name`, which merges all of `core_histograms`.
    pub(super) fn add_histogram(
        &mut self,
        metric_name: &'static str,
        help_text: &str,
        labels: Labels<'_>,
        core_histograms: impl Iterator<Item = DurationHistogram>,
    ) {
        let mut merged_histogram = DurationHistogram::default();
        core_histograms.for_each(|core_histogram| merged_histogram += core_histogram);
        let buckets = merged_histogram.iter_cumulative_buckets().map(|(upper_bound, count)| {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(upper_bound.as_secs_f64());
            bucket.set_cumulative_count(count);
            bucket
        });
        let mut histogram = Histogram::default();
        histogram.set_sample_count(merged_histogram.get_sample_count());
        histogram.set_sample_sum(merged_histogram.get_total_duration().as_secs_f64());
        histogram.set_bucket(buckets.collect());
        let mut metric = Metric::default();
        metric.set_histogram(histogram);
        self.add_metric(metric_name, help_text, MetricType::HISTOGRAM, labels, metric);
    }

    pub(super) fn encode_text(self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&Vec::from_iter(self.0.into_values()))
    }
}
