//! Applies what a report says about the taker itself. `jobs/exchange.rs` applies what it says about jobs.

use super::Takers;
use crate::caller::Caller;
use crate::error::Result;
use crate::store::Now;
use crate::table::JobTable;
use crate::tuples::{Holder, Space};
use space_model::text::excerpt;
use space_model::units;
use space_model::wire::{Report, TakerState};

impl Takers {
    /// Takes the taker's state and offer out of a report. Returns false if the report is out of date, or if the taker must
    /// first list the leases that it holds.
    pub fn note_report(
        &mut self,
        table: &mut JobTable,
        space: &mut Space,
        holder: Holder,
        (caller, relay): (&Caller, Option<&str>),
        report: &mut Report,
        now: Now,
    ) -> Result<bool> {
        if matches!(report.state, TakerState::Draining | TakerState::Leaving) {
            self.note_pilot_leaving(table, holder, now);
        }
        let Some(taker) = self.all.get_mut(&holder).filter(|taker| report.number > taker.number) else {
            return Ok(false);
        };
        space.leases.renew(holder, None, now);
        (taker.number, taker.last_seen) = (report.number, now.monotonic);
        (taker.only_for, taker.relay) = (caller.serves.clone(), relay.map(String::from));
        taker.detector.note_report(now.monotonic, &self.terms);
        if taker.offer.is_none() && (report.offer.is_none() || report.holding.is_none()) {
            return Ok(false);
        }
        if let Some(reason) = report.reason.as_deref().filter(|_| report.state != taker.state) {
            tracing::warn!(taker = report.name, reason = %excerpt(reason), "a taker has set itself aside");
            taker.remark("taker-set-aside").because(Some(reason)).log(space)?;
        }
        // Jobs may have waited for this taker, and others must now have them.
        table.ready.changed |= report.state != taker.state;
        taker.state = report.state;
        taker.reason = report.reason.take().map(|reason| reason[..reason.floor_char_boundary(1000)].into());
        taker.site_queue.note(std::mem::take(&mut report.pending));
        taker.cached.note_report(&report.files, report.holding.is_some());
        report.offer.iter_mut().for_each(|offer| self.note_store(holder, offer));
        let Some(taker) = self.all.get_mut(&holder) else { return Ok(false) };
        let has_readings = report.offer.is_some() || report.sensors.is_some();
        if let Some(mut offer) = report.offer.take() {
            offer.space_limits = table.space_limits.names().clone();
            let is_new = taker.offer.is_none();
            if is_new {
                tracing::info!(
                    taker = report.name,
                    user = &*caller.user,
                    cpus = offer.resources.cpus,
                    "a taker joined"
                );
            }
            taker.leaves = offer.seconds_left.map(|seconds| now.monotonic + units::seconds(seconds));
            // A pilot that joins changes what its site should ask for.
            table.ready.changed |= is_new && offer.site.is_some();
            taker.selection.set_template(offer.template.as_deref());
            if offer.queue.is_some() || offer.wants_demand() {
                self.sites.insert(holder);
            }
            // Other takers may have left jobs to this one because of its earlier forecast.
            table.ready.changed |= taker.note_forecast(&offer, now);
            if *taker.processor.kind != offer.cpu_type {
                taker.processor.kind = offer.cpu_type.as_str().into();
            }
            taker.processor.stated_speed = offer.speed;
            // Other takers may have left it jobs, or a site may now want pilots for them.
            table.ready.changed |=
                taker.offer.as_ref().is_some_and(|earlier| earlier.folders != offer.folders);
            taker.offer = Some(offer);
            is_new.then(|| taker.remark("taker-joined").log(space)).transpose()?;
            is_new.then(|| self.tell_of_conflicts(holder));
            is_new.then(|| self.note_pilot_joining(table, holder, now));
        }
        if has_readings {
            self.note_readings(holder, report.sensors.take(), now);
        }
        Ok(true)
    }
}
