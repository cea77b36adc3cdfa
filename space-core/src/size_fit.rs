//! Learns how a job's run time or memory grows with its size.
//!
//! It fits a power law and a straight line, and uses the one with the smaller relative error. The line suits programs with a
//! fixed cost, such as loading a database, and the power law those that are worse than linear.

use serde::{Deserialize, Serialize};

/// Each run multiplies the weight of the earlier ones by this. It forgets slowly, since jobs often run in the order of their size.
const FADING: f64 = 1.0 - 1.0 / 512.0;
/// The weight of the assumption that cost is proportional to size. Sizes whose logarithms scatter by less than this say little.
const PRIOR: f64 = 0.1;
const HIGHEST_POWER: f64 = 4.0;

/// Weighted means, and the sums of products of the deviations from them.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
struct Moments {
    weight: f64,
    x: f64,
    y: f64,
    xx: f64,
    xy: f64,
    yy: f64,
}

impl Moments {
    fn add(&mut self, x: f64, y: f64, weight: f64) {
        self.weight = self.weight * FADING + weight;
        let (dx, dy) = (x - self.x, y - self.y);
        self.x += dx * weight / self.weight;
        self.y += dy * weight / self.weight;
        self.xx = self.xx * FADING + weight * dx * (x - self.x);
        self.xy = self.xy * FADING + weight * dx * (y - self.y);
        self.yy = self.yy * FADING + weight * dy * (y - self.y);
    }

    /// The weighted sum of the squared errors of a line with this slope.
    fn error(&self, slope: f64) -> f64 {
        (self.yy - 2.0 * slope * self.xy + slope * slope * self.xx).max(0.0)
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct SizeFit {
    logarithms: Moments,
    /// Weighted so that its errors are relative, like those of the logarithms.
    line: Moments,
}

pub struct Prediction {
    pub mean: f64,
    /// The standard deviation, as a share of the mean.
    pub variation: f64,
}

impl SizeFit {
    pub fn note(&mut self, size: f64, cost: f64) {
        // The bounds keep the squares finite.
        let (size, cost) = (size.clamp(1e-100, 1e100), cost.max(1e-3));
        self.logarithms.add(size.ln(), cost.ln(), 1.0);
        self.line.add(size, cost, cost.powi(-2));
    }

    pub fn runs(&self) -> u32 {
        self.logarithms.weight.round() as u32
    }

    /// Whether the sizes have differed, and account for most of the differences in cost.
    pub fn explains_cost(&self) -> bool {
        let logarithms = &self.logarithms;
        logarithms.xx > PRIOR && logarithms.error(self.power()) < logarithms.yy / 2.0
    }

    fn power(&self) -> f64 {
        ((self.logarithms.xy + PRIOR) / (self.logarithms.xx + PRIOR)).clamp(0.0, HIGHEST_POWER)
    }

    /// None if it knows no more than a plain mean would, since all runs had about this size.
    pub fn predict(&self, size: f64) -> Option<Prediction> {
        let Self { logarithms, line } = self;
        let (runs, distance, power) = (logarithms.weight, size.ln() - logarithms.x, self.power());
        if runs == 0.0 || logarithms.xx <= PRIOR && distance.abs() < 0.1 {
            return None;
        }
        let slope = line.xy / line.xx;
        let (intercept, power_error) = (line.y - slope * line.x, logarithms.error(power));
        let is_line = runs > 2.5
            && logarithms.xx > PRIOR
            && slope >= 0.0
            && intercept >= 0.0
            && line.error(slope) < (0.7 * power_error).min(0.1 * runs);
        let (mean, error) = match is_line {
            true => (intercept + slope * size, line.error(slope)),
            false => ((logarithms.y + power * distance + power_error / runs / 2.0).exp(), power_error),
        };
        // A few runs that agree do not prove that all will, and less so for a size far from theirs.
        let variance = (error / runs).max((2.0 * runs).powi(-2));
        let variation = (variance * (1.0 + distance * distance / (logarithms.xx + PRIOR))).sqrt().min(2.0);
        (mean.is_finite() && variation.is_finite()).then_some(Prediction { mean, variation })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn learned(cost: impl Fn(f64) -> f64, noise: f64) -> SizeFit {
        let (mut fit, mut random) = (SizeFit::default(), fastrand::Rng::with_seed(1));
        for _ in 0..60 {
            let size = 1e6 * 100f64.powf(random.f64());
            fit.note(size, cost(size) * (1.0 + noise * (2.0 * random.f64() - 1.0)));
        }
        fit
    }

    #[test]
    fn it_finds_lines_powers_and_constants() {
        let costs: [fn(f64) -> f64; 4] =
            [|size| size / 1e5, |size| 60.0 + size / 1e6, |size| (size / 1e6).powi(2), |_| 7.0];
        for (cost, size) in costs.into_iter().flat_map(|cost| [1e6, 2e7, 3e8].map(|size| (cost, size))) {
            let predicted = learned(cost, 0.1).predict(size).unwrap();
            assert!((predicted.mean / cost(size) - 1.0).abs() < 0.1, "{} for {}", predicted.mean, cost(size));
            assert!(predicted.variation < 0.15);
        }
        assert!(learned(costs[1], 0.1).explains_cost() && !learned(costs[3], 0.1).explains_cost());
    }

    #[test]
    fn one_run_gives_a_proportional_and_uncertain_guess() {
        let mut fit = SizeFit::default();
        assert!(fit.predict(1.0).is_none());
        fit.note(10.0, 3.0);
        let predicted = fit.predict(100.0).unwrap();
        assert!((predicted.mean - 30.0).abs() < 1e-6 && predicted.variation > 1.0);
        assert!(fit.predict(10.0).is_none());
    }
}
