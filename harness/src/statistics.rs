//! Confidence intervals over repeated runs. Noise is assumed to be multiplicative, so variances are
//! computed on logarithms.

use distrs::StudentsT;

/// The fewest samples for which a confidence interval is shown.
const INTERVAL_SAMPLES_MIN: usize = 3;
/// The highest ratio of a shown confidence interval's upper bound to its lower bound.
const INTERVAL_WIDTH_FACTOR_MAX: f64 = 4.0;

/// The lower and upper bounds that are shown with an estimate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spread {
    /// The 95% confidence interval.
    ConfidenceInterval([f64; 2]),
    /// The lowest and highest samples, because they are too few for a useful confidence interval.
    Range([f64; 2]),
}

impl Spread {
    /// Returns the lower and upper bounds.
    pub fn bounds(self) -> [f64; 2] {
        let (Self::ConfidenceInterval(bounds) | Self::Range(bounds)) = self;
        bounds
    }
}

/// A point estimate with its uncertainty.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    /// The point estimate.
    pub value: f64,
    /// The variance of `value.ln()` and its degrees of freedom, or `None` with only one sample.
    log_variance: Option<(f64, f64)>,
    sample_count: usize,
    /// The lowest and highest samples.
    sample_range: [f64; 2],
}

impl Estimate {
    /// Creates an estimate of `value`, with the uncertainty of the mean of `samples`.
    pub fn new(value: f64, samples: &[f64]) -> Self {
        let log_samples = samples.iter().map(|sample| sample.ln());
        let sample_count = samples.len() as f64;
        let mean = log_samples.clone().sum::<f64>() / sample_count;
        let variance = log_samples.map(|log_sample| (log_sample - mean).powi(2)).sum::<f64>()
            / (sample_count - 1.0)
            / sample_count;
        Self {
            value,
            log_variance: (sample_count > 1.0 && variance.is_finite())
                .then_some((variance, sample_count - 1.0)),
            sample_count: samples.len(),
            sample_range: [f64::min, f64::max]
                .map(|select| samples.iter().copied().reduce(select).unwrap_or(value)),
        }
    }

    /// Creates an estimate with no uncertainty.
    pub fn from_constant(value: f64) -> Self {
        Self { sample_count: usize::MAX, ..Self::new(value, &[value; 2]) }
    }

    /// Returns the mean of `samples`, or `None` if `samples` is empty.
    pub fn from_mean(samples: &[f64]) -> Option<Self> {
        (!samples.is_empty())
            .then(|| Self::new(samples.iter().sum::<f64>() / samples.len() as f64, samples))
    }

    /// Multiplies `value` by `factor`, and preserves the relative uncertainty.
    pub fn scale_by(self, factor: f64) -> Self {
        Self {
            value: self.value * factor,
            sample_range: self.sample_range.map(|sample| sample * factor),
            ..self
        }
    }

    /// Divides the estimate by the independent estimate `other`, with the Welch–Satterthwaite
    /// degrees of freedom.
    pub fn divide_by(self, other: Self) -> Self {
        let log_variance = self.log_variance.zip(other.log_variance).map(
            |((numerator_variance, numerator_df), (denominator_variance, denominator_df))| {
                let degrees_of_freedom = (numerator_variance + denominator_variance).powi(2)
                    / (numerator_variance.powi(2) / numerator_df
                        + denominator_variance.powi(2) / denominator_df);
                (
                    numerator_variance + denominator_variance,
                    if degrees_of_freedom.is_finite() { degrees_of_freedom.max(1.0) } else { 1.0 },
                )
            },
        );
        let [low, high] = self.sample_range;
        let [other_low, other_high] = other.sample_range;
        Self {
            value: self.value / other.value,
            log_variance,
            sample_count: self.sample_count.min(other.sample_count),
            sample_range: [low / other_high, high / other_low],
        }
    }

    /// Returns the bounds to show, or `None` with only one sample.
    pub fn compute_spread(self) -> Option<Spread> {
        let interval = self.compute_confidence_interval().filter(|[low, high]| {
            self.sample_count >= INTERVAL_SAMPLES_MIN && *high <= low * INTERVAL_WIDTH_FACTOR_MAX
        });
        let range = (self.sample_count > 1).then_some(Spread::Range(self.sample_range));
        interval.map(Spread::ConfidenceInterval).or(range)
    }

    /// Returns the 95% confidence interval, or `None` with only one sample.
    pub fn compute_confidence_interval(self) -> Option<[f64; 2]> {
        let (variance, degrees_of_freedom) = self.log_variance?;
        let factor = (StudentsT::ppf(0.975, degrees_of_freedom) * variance.sqrt()).exp();
        Some([self.value / factor, self.value * factor])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_few_repeats_give_the_range_instead_of_an_interval() {
        let estimate_mean = |samples: &[f64]| Estimate::from_mean(samples).unwrap();
        assert_eq!(
            estimate_mean(&[100.0, 101.0]).compute_spread(),
            Some(Spread::Range([100.0, 101.0]))
        );
        let noisy_estimate = estimate_mean(&[100.0, 90_000.0, 200.0]);
        assert_eq!(noisy_estimate.compute_spread(), Some(Spread::Range([100.0, 90_000.0])));
        let ratio = noisy_estimate.divide_by(estimate_mean(&[10.0, 20.0, 15.0]));
        assert_eq!(ratio.compute_spread(), Some(Spread::Range([5.0, 9000.0])));
        let steady_spread = estimate_mean(&[100.0, 101.0, 102.0]).compute_spread();
        assert!(matches!(
            steady_spread,
            Some(Spread::ConfidenceInterval([98.0..99.0, 103.0..104.0]))
        ));
        assert_eq!(estimate_mean(&[100.0]).compute_spread(), None);
    }

    #[test]
    fn ratio_confidence_interval_has_95_percent_coverage() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut sample_estimate = |true_value: f64, noise: f64, sample_count| {
            let sample_normal =
                |rng: &mut fastrand::Rng| (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0;
            Estimate::from_mean(
                &(0..sample_count)
                    .map(|_| true_value * (noise * sample_normal(&mut rng)).exp())
                    .collect::<Vec<_>>(),
            )
            .unwrap()
        };
        let contains_true_ratio = |[low, high]: [f64; 2]| (low..=high).contains(&3.0);
        let covered_count = (0..4000)
            .filter(|_| {
                contains_true_ratio(
                    sample_estimate(300.0, 0.05, 3)
                        .divide_by(sample_estimate(100.0, 0.1, 5))
                        .compute_confidence_interval()
                        .unwrap(),
                )
            })
            .count();
        assert!((3740..3900).contains(&covered_count), "{covered_count}");
        assert_eq!(Estimate::from_mean(&[5.0]).unwrap().compute_confidence_interval(), None);
    }
}
