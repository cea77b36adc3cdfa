//! Defines the options for a batch's deadline and budget.

use crate::{Goal, JobSpec};
use clap::Args;
use space_model::units::parse_duration;

#[doc = concat!("A batch's deadline and budget.")]
#[derive(Args, Debug, Clone, Default)]
#[non_exhaustive]
pub struct GoalOptions {
    /// When the batch should be finished: a duration such as 2h, or a time such as '2027-01-31 18:00'
    #[arg(long, value_name = "DURATION|TIME", value_parser = deadline)]
    pub deadline: Option<String>,
    /// The wanted probability of meeting the deadline, as in 0.99 or 99% [default: 0.9]
    #[arg(long, value_name = "P", value_parser = probability)]
    pub probability: Option<f64>,
    /// The most that the batch may cost, in the unit of the sites' prices
    #[arg(long, value_name = "AMOUNT")]
    pub budget: Option<f64>,
}

/// A time without a zone is converted here, because the server does not know this machine's time zone.
fn deadline(text: &str) -> Result<String, String> {
    if parse_duration(text).is_ok() || text.parse::<jiff::Timestamp>().is_ok() {
        return Ok(text.into());
    }
    let local =
        text.parse::<jiff::civil::DateTime>().and_then(|time| time.to_zoned(jiff::tz::TimeZone::system()));
    local
        .map(|time| time.timestamp().to_string())
        .map_err(|_| "give a duration such as 2h, or a time such as '2027-01-31 18:00'".into())
}

fn probability(text: &str) -> Result<f64, std::num::ParseFloatError> {
    text.strip_suffix('%')
        .map_or_else(|| text.parse(), |percent| percent.parse().map(|percent: f64| percent / 100.0))
}

impl GoalOptions {
    /// Options win over what a JSDL file says.
    pub(crate) fn apply(&self, spec: &mut JobSpec) {
        spec.goal.deadline = self.deadline.clone().or(spec.goal.deadline.take());
        (spec.goal.probability, spec.goal.budget) =
            (self.probability.or(spec.goal.probability), self.budget.or(spec.goal.budget));
    }

    /// The goal for [`crate::Client::set_goal`], or None if no option is set.
    pub fn goal(&self) -> Option<Goal> {
        let mut spec = JobSpec::default();
        self.apply(&mut spec);
        spec.goal()
    }
}
