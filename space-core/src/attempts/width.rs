//! Corrects the charge of a job with a range of processes. It is booked with the most that its site allows, and may get fewer.

use super::Attempts;
use crate::error::Result;
use crate::table::{Live, Run};
use crate::tuples::{Holder, Rank};
use space_model::job::JobResult;
use space_model::spec::{Amount, Needs};

impl Attempts<'_, '_> {
    /// `run` must no longer be counted as running.
    pub(super) fn charge_for_width(
        &self,
        (rank, live): (Rank, &Live),
        (holder, run): (Option<Holder>, &mut Run),
        result: &JobResult,
    ) -> Result<()> {
        let Some(offer) =
            result.processes.and(holder).and_then(|holder| self.takers.get(holder)?.offer.as_ref())
        else {
            return Ok(());
        };
        let widest = self.table.queue_of(rank, live)?.needs.clone();
        let own = Needs::clone(&widest).with_processes(result.processes);
        let (charge, cores) = (&mut run.charge, own.cores(offer).max(1));
        let Some(booking) = charge.booking.as_mut().filter(|booking| Amount::whole(cores) < booking.cores)
        else {
            return Ok(());
        };
        let part = cores as f64 / booking.cores.as_f64();
        (booking.cores, booking.weight) =
            (Amount::whole(cores), Amount::from(part * booking.weight.as_f64()));
        charge.more_cores = cores - 1;
        charge.tell(&mut run.attempt);
        if widest.hourly_price(offer) > 0.0 {
            charge.rate *= own.hourly_price(offer) / widest.hourly_price(offer);
        }
        Ok(())
    }
}
