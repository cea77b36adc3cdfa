//! Checks and passes on the takers' exchanges, and lists and stops takers.

use super::admission::{Authorized, Idempotency};
use super::permission::can;
use super::stored_files::outputs_of;
use crate::blobs::mentions;
use space_core::error::{Kind, Result, refuse};
use space_core::state_machine::{self, CheckFolders, ListTakers, StopTakers};
use space_model::id::check_name;
use space_model::job::{Cause, JobResult};
use space_model::spec::{Offer, SharedFolders, check_shared_folders};
use space_model::template::Template;
use space_model::wire::{Changed, Exchange, ExchangeReply, FolderSightings, Stop, TakerList};
use space_model::{limits, units};

impl Authorized<can::Exchange> {
    fn check_offer(&self, offer: &Offer) -> Result<()> {
        if self.caller.is_taker() && !offer.many_owners {
            refuse!(
                Forbidden,
                "a taker with the taker role runs the jobs of many owners, so its site file needs either [accounts], which maps them to local accounts, or shared_account = true"
            );
        } else if serde_json::to_vec(offer).is_ok_and(|bytes| bytes.len() > limits::OFFER_BYTES) {
            refuse!(
                TooLarge,
                "a taker's offer passes the limit of {} bytes; list fewer owners, applications or tags",
                limits::OFFER_BYTES
            );
        }
        offer.check()?;
        let template = offer.template.as_ref().map(|text| Template::read(text.as_bytes()));
        template.transpose().map_err(|error| error.within("the taker's template"))?;
        Ok(())
    }

    /// Turns an invalid result into a failure. Refusing the exchange would only make the taker resend it for ever.
    async fn check_or_replace(&self, result: &mut JobResult) -> Result<()> {
        match self.check_result(result).await {
            Err(error) if error.kind == Kind::Invalid => {
                let (exit_code, signal) = (result.exit_code, result.signal);
                *result =
                    JobResult::failure(Cause::Staging, format!("the taker's result was refused: {error}"));
                (result.exit_code, result.signal) = (exit_code, signal);
                Ok(())
            }
            checked => checked,
        }
    }

    /// Takes the takers' reports, which came through the relay of this name, and waits for orders for them.
    pub async fn exchange(&self, exchange: Exchange, relay: Option<String>) -> Result<ExchangeReply> {
        let Exchange { takers: mut reports, wait_seconds } = exchange;
        relay.iter().try_for_each(|name| check_name("relay's name", name))?;
        if reports.len() > limits::TAKERS_PER_EXCHANGE {
            refuse!(TooLarge, "an exchange speaks for at most {} takers", limits::TAKERS_PER_EXCHANGE);
        }
        let finished = reports.iter().flat_map(|report| &report.finished);
        let sent = reports
            .iter()
            .flat_map(|report| &report.files.sent)
            .flat_map(|file| mentions(file.hash.as_bytes()));
        let holds =
            self.hold_files(finished.flat_map(|finished| outputs_of(&finished.result)).chain(sent))?;
        for report in &mut reports {
            check_name("taker's name", &report.name)?;
            check_name("incarnation", &report.incarnation)?;
            report.offer.iter().try_for_each(|offer| self.check_offer(offer))?;
            self.check_sent(&mut report.files).await?;
            for finished in &mut report.finished {
                self.check_or_replace(&mut finished.result).await?;
            }
        }
        let (wait, request) = (units::seconds(wait_seconds), state_machine::Exchange { reports, relay });
        let reply = self.space()?.engine.call(self.caller.clone(), None, wait, request).await?;
        // A taker that is told to resync sends its results again, so their files must stay pinned.
        if !reply.takers.iter().any(|orders| orders.resync) {
            self.unpin(holds, true).await;
        }
        Ok(reply)
    }
}

impl Authorized<can::View> {
    pub async fn takers(&self) -> Result<TakerList> {
        self.ask(ListTakers).await
    }
}

impl Authorized<can::Control> {
    /// Has the takers of this name finish their jobs and leave.
    pub async fn drain_takers(&self, name: String, once: Idempotency<'_>) -> Result<Changed> {
        self.send(self.keyed(&once)?, StopTakers(name, Stop::Drain)).await
    }
}

impl Authorized<can::Change> {
    /// Has the takers of this name give their jobs back and leave.
    pub async fn stop_takers(&self, name: String, once: Idempotency<'_>) -> Result<Changed> {
        self.send(self.keyed(&once)?, StopTakers(name, Stop::Now)).await
    }

    /// Asks which takers see these folders of the caller's.
    pub async fn check_folders(
        &self,
        folders: SharedFolders,
        once: Idempotency<'_>,
    ) -> Result<FolderSightings> {
        check_shared_folders(&folders)?;
        self.send(self.keyed(&once)?, CheckFolders(folders)).await
    }
}
