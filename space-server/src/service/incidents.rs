//! Passes on the requests about sensors, remedies, incidents and quotes.

use super::admission::{Authorized, Idempotency};
use super::permission::can;
use space_core::error::{Result, refuse};
use space_core::state_machine::{GetQuotes, GetSensorHistory, ListIncidents, RequestRemedy};
use space_model::limits;
use space_model::wire::{Changed, IncidentList, QuoteList, QuoteRequest, SensorHistory};

impl Authorized<can::View> {
    pub async fn sensor_history(&self, taker: String) -> Result<SensorHistory> {
        self.ask(GetSensorHistory(taker)).await
    }

    pub async fn incidents(&self) -> Result<IncidentList> {
        self.ask(ListIncidents).await
    }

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

impl Authorized<can::Change> {
    pub async fn request_remedy(
        &self,
        taker: String,
        remedy: String,
        once: Idempotency<'_>,
    ) -> Result<Changed> {
        self.send(self.keyed(&once)?, RequestRemedy { taker, remedy }).await
    }
}
