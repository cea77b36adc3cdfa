//! Checks and passes on the requests for quotes.

use super::admission::Authorized;
use super::permission::can;
use space_core::error::{Result, refuse};
use space_core::state_machine::GetQuotes;
use space_model::limits;
use space_model::wire::{QuoteList, QuoteRequest};

impl Authorized<can::View> {
    pub async fn quote(&self, request: QuoteRequest) -> Result<QuoteList> {
        request.goal.check()?;
        let is_odd = |seconds: f64| !(0.0..=space_model::units::LONGEST.as_secs_f64()).contains(&seconds);
        if request.groups.len() > limits::QUOTED_GROUPS || request.max_running == Some(0) {
            refuse!(
                Invalid,
                "a quote is for at most {} groups, and max_running is at least 1",
                limits::QUOTED_GROUPS
            );
        }
        for group in &request.groups {
            group.spec.check_spec_size().and_then(|()| group.spec.check())?;
            if group.jobs > limits::JOBS_PER_BATCH || group.estimate_seconds.is_some_and(is_odd) {
                refuse!(
                    Invalid,
                    "a group has at most {} jobs, and an estimate of up to 100 years",
                    limits::JOBS_PER_BATCH
                );
            }
        }
        self.ask(GetQuotes(request)).await
    }
}
