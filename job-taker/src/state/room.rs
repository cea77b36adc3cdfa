//! Decides which job starts next, and which is given back because there is no room for it.

use super::{CrowdedOut, Portion, Running, Start, TakerCore};
use space_model::spec::Resources;
use space_model::wire::TakerState;
use std::time::Duration;

/// A prefetched job that has waited this long may as well go to another taker.
pub const GIVE_BACK: Duration = Duration::from_millis(250);
/// This many simple one-core jobs, or one for each core if that is more, may queue in the spawner, so that no core sits idle.
const AHEAD: u64 = 16;

/// Freed resources are reserved this long for a job from the space that is next in line.
const TURN: Duration = Duration::from_secs(1);

/// A job that was given back may since have been cancelled or run elsewhere. After this long, the taker asks for it again.
const RECHECK: Duration = Duration::from_secs(5);

impl TakerCore {
    pub(super) fn closed_reason(&self) -> Option<&str> {
        let is_crowded = self.crowded_out.is_some_and(|job| !job.is_asked_for);
        self.closed.as_deref().or(is_crowded.then_some("it is busy with the jobs of other spaces"))
    }

    fn room(&self) -> Resources {
        let elsewhere = self.elsewhere.as_ref().map(|portion| portion.resources).unwrap_or_default();
        self.offer.resources.minus(self.used).minus(elsewhere)
    }

    pub fn note_elsewhere(&mut self, elsewhere: Portion, now: Duration) {
        self.elsewhere = Some(elsewhere);
        self.crowded_out = match self.crowded_out {
            Some(job) if !job.is_asked_for && (job.until <= now || job.claim.within(self.room())) => {
                Some(CrowdedOut { is_asked_for: true, until: now + TURN, ..job })
            }
            Some(job) if job.until <= now => None,
            waiting => waiting,
        };
    }

    pub fn portion(&self) -> Portion {
        Portion {
            resources: self.used,
            gpus: self.running.values().flat_map(|running| running.gpus.clone()).collect(),
        }
    }

    /// The resources that this space's next job is waiting for.
    pub fn wanted(&self) -> Option<Resources> {
        let next = self.queue.front().map(|(assignment, _)| assignment.spec.needs().claim(&self.offer));
        next.or(self.crowded_out.map(|job| job.claim)).filter(|_| self.state == TakerState::Working)
    }

    /// The next job that there is room for. Those that have waited too long go back.
    pub fn next_start(&mut self, now: Duration) -> Option<Start> {
        while let Some((assignment, since)) = self.queue.pop_front() {
            let needs = assignment.spec.needs();
            let (claim, cpus) = (needs.claim(&self.offer), needs.share(&self.offer).cpus);
            let working = self.shown_state() == TakerState::Working;
            let (spec, all) = (&assignment.spec, self.offer.resources);
            let has_room = claim.within(self.room());
            let is_plain = claim == Resources { cpus: 1, ..Resources::default() }
                && !spec.has_own_inputs()
                && spec.recovery.checkpoint.is_empty()
                && !spec.recovery.at_most_once;
            let may_wait = !has_room
                && self.elsewhere.is_none()
                && is_plain
                && self.used.cpus < all.cpus + all.cpus.max(AHEAD)
                && !self.running.values().any(|running| running.stages);
            let patience = (since + GIVE_BACK).checked_sub(now).filter(|left| may_wait && !left.is_zero());
            if working && (has_room || patience.is_some()) {
                let is_free = |gpu: &mut String| {
                    self.elsewhere.as_ref().is_none_or(|others| !others.gpus.contains(gpu))
                };
                let gpus: Vec<String> =
                    self.free_gpus.extract_if(.., is_free).take(claim.gpus as usize).collect();
                self.crowded_out = None;
                self.used = self.used.plus(claim);
                self.running.insert(
                    assignment.lease.clone(),
                    Running {
                        claim,
                        gpus: gpus.clone(),
                        unannounced: None,
                        at_most_once: assignment.spec.recovery.at_most_once,
                        stages: !is_plain,
                    },
                );
                return Some(Start { assignment, cpus, gpus, patience });
            } else if working && now < since + GIVE_BACK {
                self.queue.push_front((assignment, since));
                break;
            } else if working && self.elsewhere.is_some() && claim.within(all.minus(self.used)) {
                // Stop taking jobs for now, or the server would hand this one out again at once.
                self.crowded_out = Some(CrowdedOut { claim, is_asked_for: false, until: now + RECHECK });
            }
            self.returned.push(assignment.lease);
        }
        None
    }

    /// When the next queued job is given back, or the reservation for a crowded-out job expires.
    pub fn next_give_back(&self) -> Option<Duration> {
        self.queue.front().map(|(_, since)| *since + GIVE_BACK).or(self.crowded_out.map(|job| job.until))
    }
}
