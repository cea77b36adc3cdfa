//! Gets a running pilot more time. Its nodes ask through the mailbox, and the head node asks the batch system.

use super::allocation::Allocation;
use super::mailbox::{EXTENDED, Mailbox, WANTS};
use super::scheduler::BatchError;
use crate::os::disk::off_thread;
use crate::site::{Lifetime, Pilots, TimeWanted};
use space_model::units::format_duration;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::time::{Instant, sleep};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How many polls the head node lets pass after a question that got no clear answer.
const RETRY_POLLS: u32 = 3;
/// The most nodes' wishes that are read at once, since the pilot's account can write any number of files.
const MOST_WISHES: usize = 1000;

/// Runs on a pilot's node. Tells the head node when the jobs need more time, and takes what it grants to any of the nodes.
pub async fn ask(mailbox: &Mailbox, node: &str, lifetime: Option<Arc<Lifetime>>) -> Infallible {
    let Some(lifetime) = lifetime else { return std::future::pending().await };
    loop {
        sleep(POLL_INTERVAL).await;
        if !lifetime.is_ending(Instant::now()) {
            continue;
        }
        let (mailbox, name, lifetime) = (mailbox.clone(), format!("{WANTS}{node}"), lifetime.clone());
        let asking = off_thread(move || {
            if mailbox.look()?.has(EXTENDED) {
                lifetime.extend(Pilots::life_of(mailbox.get(EXTENDED)?));
            }
            let wanted = lifetime.wanted(Instant::now()).filter(|_| lifetime.is_ending(Instant::now()));
            wanted.map_or(Ok(()), |wanted| mailbox.put(&name, &wanted))
        });
        asking.await.unwrap_or_else(|error| tracing::debug!("{error}"));
    }
}

/// The head node's view of one pilot's time.
pub struct Extension(Mutex<State>);

struct State {
    time: Duration,
    is_refused: bool,
    unmet: Option<(u64, Duration)>,
}

/// The time to ask for, or None if the pilot has enough or can get no more. It grows by at least half, so that a pilot asks rarely.
fn longer(pilots: &Pilots, time: Duration, life: Duration) -> Option<Duration> {
    let longer = pilots.time_for(life).max(time.saturating_add(time / 2)).min(pilots.longest());
    (life > Pilots::life_of(time) && longer > time).then_some(longer)
}

impl Extension {
    pub fn new(time: Duration) -> Self {
        Self(State { time, is_refused: false, unmet: None }.into())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn time(&self) -> Duration {
        self.state().time
    }

    /// The batch and the run time of the latest job for which the pilot could get no more time.
    pub fn take_unmet(&self) -> Option<(u64, Duration)> {
        self.state().unmet.take()
    }

    /// Completes with the pilot's new time once the batch system has granted more, and the pilot has been told.
    pub async fn next(&self, allocation: &Allocation) -> Duration {
        let (cluster, folder) = (&allocation.cluster, &allocation.folder);
        while self.time() < cluster.site.pilots.longest() {
            sleep((self.time() / 100).clamp(POLL_INTERVAL, 10 * POLL_INTERVAL)).await;
            let reading = folder.with_mailbox(|mailbox| {
                let listing = mailbox.look()?;
                let read = |node| mailbox.get_up_to::<TimeWanted>(&format!("{WANTS}{node}"), 1 << 10).ok();
                Ok(listing
                    .ending_after(WANTS)
                    .take(MOST_WISHES)
                    .filter_map(read)
                    .max_by_key(|wanted| wanted.life))
            });
            let Ok(Some(wanted)) = reading.await else { continue };
            let Some(time) = longer(&cluster.site.pilots, self.time(), wanted.life) else { continue };
            if !self.state().is_refused {
                let (id, asked) = (folder.id(), format_duration(time));
                match cluster.client.extend(&folder.name, time).await {
                    Ok(())
                        if folder.with_mailbox(move |mailbox| mailbox.put(EXTENDED, &time)).await.is_ok() =>
                    {
                        tracing::info!(id, time = asked, "a pilot has got more time");
                        self.state().time = time;
                        return time;
                    }
                    Ok(()) | Err(BatchError::Unreachable(_)) => {
                        sleep(cluster.site.batch.poll * RETRY_POLLS).await
                    }
                    Err(error) => {
                        tracing::info!(
                            id,
                            asked,
                            "a pilot gets no more time, so the next will be longer: {error}"
                        );
                        self.state().is_refused = true;
                    }
                }
            }
            self.state().unmet = Some((wanted.batch, wanted.run));
        }
        std::future::pending().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pilot_asks_for_what_its_jobs_need_within_the_sites_bound() {
        let minutes = |count: u64| Duration::from_secs(60 * count);
        let pilots = Pilots { max_time: Some(minutes(240)), ..Pilots::default() };
        let asked = [minutes(57), minutes(58), minutes(120), Duration::MAX]
            .map(|life| longer(&pilots, minutes(60), life));
        assert_eq!(asked, [None, Some(minutes(90)), Some(minutes(124)), Some(minutes(240))]);
        assert_eq!(longer(&Pilots::default(), minutes(60), minutes(120)), None);
    }
}
