//! Sends the taker's reports to the server and handles the replies, including the last exchange at shutdown.

use super::{Exchanged, POLL, SHUTDOWN_TIMEOUT, Taker};
use crate::Error;
use crate::executor::Control;
use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use space_client::Backoff;
use space_model::spec::ExpectedStart;
use space_model::units;
use space_model::wire::{Exchange, Orders, TakerState};
use std::time::Duration;
use tokio::time::Instant;

impl Taker {
    pub(super) fn next_exchange(&self) -> Option<Duration> {
        let due = self.core.next_exchange(!self.exchanges.is_empty())?;
        Some(self.outage.as_ref().map_or(due, |(until, _)| due.max(*until)))
    }

    pub(super) fn send(&mut self) {
        let (mut report, has_updates) = self.core.report(self.now());
        if has_updates {
            self.context.staging.cache.tell(&mut report.files, report.holding.is_some());
        }
        if let Some(offer) = &mut report.offer {
            offer.link = self.context.site.link.link();
            offer.disk = self.disk_to_offer().into_iter().chain(offer.disk).min();
            let ends = self
                .leaves
                .map(|leaves| self.began + leaves)
                .into_iter()
                .chain(self.admission.borrow().closes)
                .min();
            offer.seconds_left =
                ends.map(|ends| ends.saturating_duration_since(Instant::now()).as_secs_f64());
            offer.overtime = ends.is_some() && self.leaves.is_none();
            if let Some(queue) = &mut offer.queue {
                let expected = |(cpus, start): &(u64, Instant)| ExpectedStart {
                    cpus: *cpus,
                    seconds: start.saturating_duration_since(Instant::now()).as_secs_f64(),
                };
                queue.starts = self.starts_expected.borrow().iter().map(expected).collect();
            }
        }
        let wait = if has_updates { Duration::ZERO } else { POLL.min(self.lease / 3) };
        // The timeout must detect a dead connection before the leases expire, but allow extra time for large reports.
        let bytes: usize = report.finished.iter().map(|finished| finished.result.weight()).sum();
        let timeout = wait
            + (self.lease / 3).clamp(Duration::from_secs(2), POLL)
            + Duration::from_secs(bytes as u64 >> 15);
        let (client, exchange) = (
            self.context.client.clone(),
            Exchange { takers: vec![report], wait_seconds: wait.as_secs_f64() },
        );
        self.exchanges
            .push_back(Box::pin(async move { (has_updates, client.exchange(&exchange, timeout).await) }));
    }

    /// Handles an exchange's reply or error. Returns true if the server has acknowledged that this taker is leaving.
    pub(super) fn apply_reply(&mut self, (had_updates, reply): Exchanged) -> Result<bool, Error> {
        let (now, failure) = (self.now(), reply.as_ref().err());
        let code = failure.filter(|error| !error.is_specific_to_url()).and_then(space_client::Error::status);
        let is_retryable = failure
            .is_some_and(|error| self.context.client.is_retryable(error, &mut self.network_failures, true));
        self.token_refused_since =
            matches!(code, Some(401 | 403)).then(|| self.token_refused_since.unwrap_or(now));
        let mut reply = match reply {
            Ok(reply) => reply,
            // A wrong token or space is fatal only before the taker has joined. Later, the same error may be temporary.
            Err(error) if !self.joined && !is_retryable => {
                return Err(error.into());
            }
            // The token file may still be updated, so give up only after one lease term. By then the jobs have gone to others.
            Err(error) if self.token_refused_since.is_some_and(|since| now > since + self.lease) => {
                return Err(error.into());
            }
            Err(error) => {
                if std::mem::replace(&mut self.last_error, error.to_string()) != self.last_error {
                    tracing::warn!("{error}; jobs keep running, and the taker keeps trying");
                }
                if had_updates && error.status() == Some(413) {
                    self.core.refused(&self.last_error);
                }
                let longest = (self.lease / 8).min(Duration::from_secs(5));
                let asked = self.context.client.requested_pause(&error).min(self.lease / 4);
                let mut backoff = self.outage.take().map_or(Backoff::up_to(longest), |(_, backoff)| backoff);
                self.outage = Some((now + asked + backoff.pause(), backoff));
                self.start_over();
                self.spool_results();
                return Ok(false);
            }
        };
        if self.outage.take().is_some() || !self.joined {
            tracing::info!("connected to the server");
            self.last_error.clear();
            self.store.next_listing = self.managed_store().map(|_| now);
        }
        (self.joined, self.lease) = (true, units::seconds(reply.lease_seconds));
        let orders = reply.takers.pop().unwrap_or(Orders { resync: true, ..Orders::default() });
        let Some(actions) = self.core.apply_reply(orders, had_updates, self.now()) else {
            self.start_over();
            return Ok(false);
        };
        let ask = |leases: &[String], order: fn(&mut Control)| {
            leases
                .iter()
                .filter_map(|lease| self.controls.get(lease))
                .for_each(|control| control.send_modify(order))
        };
        ask(&actions.end, |control| control.end = true);
        ask(&actions.follow, |control| control.follow = true);
        ask(&actions.recall, |control| control.recall = true);
        actions.folders.into_iter().for_each(|question| self.look_for_folder(question));
        actions.notices.iter().for_each(|notice| tracing::warn!("{notice}"));
        self.follow_file_orders(actions.files);
        actions.remedies.into_iter().for_each(|remedy| self.health.request(remedy));
        self.context.site.leases.note_reply(self.lease);
        self.order = self.order.max(actions.stop);
        actions.demand.into_iter().for_each(|demand| _ = self.demand.send_replace(Some(demand)));
        actions.delivered.into_iter().for_each(|lease| self.context.spool.forget(lease));
        Ok(actions.left)
    }

    fn start_over(&mut self) {
        self.exchanges = FuturesOrdered::new();
        self.core.require_resync();
        self.demand.send_replace(None);
    }

    /// Shuts the taker down. Running jobs are killed before they are given back, so that no job runs twice at once.
    pub(super) async fn leave(&mut self) {
        let has_updates = !self.core.is_idle();
        self.tasks.clear();
        self.pilots = None;
        // A taker that has never joined leaves its adopted batch jobs to the next taker.
        if let Some(cluster) = self.cluster.as_ref().filter(|_| self.joined) {
            cluster.close().await;
        }
        for context in self.retired.iter().chain([&self.context]) {
            context.spawner.close().await;
        }
        for lease in
            std::mem::take(&mut self.controls).into_keys().filter(|lease| !self.uploading.contains(lease))
        {
            self.core.note_kill(lease, self.now());
        }
        // Reporting `Leaving` would make the server take back the finished jobs whose outputs are still being uploaded.
        let has_uploads = !self.uploading.is_empty();
        self.core.state = if has_uploads { TakerState::Draining } else { TakerState::Leaving };
        self.start_over();
        let last_exchanges = async {
            while self.joined {
                self.start_jobs();
                self.send();
                let Some(exchanged) = self.exchanges.next().await else { break };
                let failed = exchanged.1.is_err();
                let Ok(has_left) = self.apply_reply(exchanged) else { break };
                if has_left || failed && !has_updates {
                    return true;
                } else if has_uploads && !failed && self.core.undelivered() == 0 {
                    break;
                } else if failed {
                    tokio::time::sleep(SHUTDOWN_TIMEOUT / 20).await;
                }
            }
            !has_updates
        };
        let all_delivered =
            tokio::time::timeout(SHUTDOWN_TIMEOUT, last_exchanges).await.unwrap_or(!has_updates);
        if !all_delivered {
            let undelivered = self.core.undelivered() + self.uploading.len();
            tracing::warn!(
                undelivered,
                "leaving before the server has heard all; the next taker that starts here delivers the spool, or else its jobs run again"
            );
            self.spool_results();
            self.context.spool.sync();
        }
        self.context.spool.close(all_delivered).await;
    }
}
