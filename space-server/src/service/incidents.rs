//! Passes on the requests about sensors, remedies and incidents.

use super::admission::{Authorized, Idempotency};
use super::permission::can;
use space_core::error::Result;
use space_core::state_machine::{GetSensorHistory, ListIncidents, RequestRemedy};
use space_model::wire::{Changed, IncidentList, SensorHistory};

impl Authorized<can::View> {
    pub async fn sensor_history(&self, taker: String) -> Result<SensorHistory> {
        self.ask(GetSensorHistory(taker)).await
    }

    pub async fn incidents(&self) -> Result<IncidentList> {
        self.ask(ListIncidents).await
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
