//! Decides which job starts next, and which is given back because there is no room for it.

use super::{CrowdedOut, Item, Portion, Running, Start, TakerCore};
use space_model::spec::{Amount, Amounts, Needs, WHOLE_GPU};
use space_model::wire::{Assignment, TakerState};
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
        let is_crowded = self.crowded_out.as_ref().is_some_and(|job| !job.is_asked_for);
        self.closed.as_deref().or(is_crowded.then_some("it is busy with the jobs of other spaces"))
    }

    /// What this space's own jobs leave free.
    fn own_room(&self) -> Amounts {
        self.offer.capacity().minus(&self.used)
    }

    fn room(&self) -> Amounts {
        self.elsewhere.iter().fold(self.own_room(), |room, others| room.minus(&others.amounts))
    }

    /// Keeps to the GPUs that the server has booked, unless another space's job is in the way.
    fn claim(&self, needs: &Needs, assignment: &Assignment, room: &Amounts) -> Amounts {
        let is_booked = !assignment.gpus.is_empty() && self.offer.queue.is_none();
        let booked = is_booked.then(|| needs.booking_on(&self.offer, &assignment.gpus)).flatten();
        booked.filter(|claim| claim.within(room)).unwrap_or_else(|| needs.claim(&self.offer, room))
    }

    fn free_items(&self, needs: &Needs) -> Vec<Item> {
        let taken = || {
            self.running
                .values()
                .map(|running| &running.items)
                .chain(self.elsewhere.iter().map(|others| &others.items))
        };
        let of_resource = |(name, amount): (&String, &Amount)| {
            let items =
                self.offer.items.get(name).into_iter().flatten().map(|item| (name.clone(), item.clone()));
            items
                .filter(|item| !taken().flatten().any(|other| other == item))
                .take(amount.rounded_up() as usize)
                .collect::<Vec<_>>()
        };
        needs.named.iter().flat_map(of_resource).collect()
    }

    /// Books what a job claims.
    fn start(&mut self, assignment: Assignment, (needs, claim): (&Needs, Amounts), is_plain: bool) -> Start {
        let (items, at_most_once) = (self.free_items(needs), assignment.spec.recovery.at_most_once);
        let bytes = |(card, parts)| {
            (u128::from(self.offer.memory_of(card)) * u128::from(parts)).div_ceil(WHOLE_GPU.into()) as u64
        };
        let start = Start {
            cpus: match self.offer.queue {
                Some(_) => Amount::whole(needs.share(&self.offer).cpus),
                None => Amount::from_thousandths(claim.cores),
            },
            memory: claim.memory,
            gpus: claim.gpus().filter_map(|(card, _)| self.gpus.get(card as usize).cloned()).collect(),
            gpu_share: claim.gpus().map(|share| (share.1, bytes(share))).min().unwrap_or_default(),
            items: items.clone(),
            ..Start::plain(assignment)
        };
        self.crowded_out = None;
        self.used.add(&claim);
        let running = Running { claim, items, unannounced: None, at_most_once, stages: !is_plain };
        self.running.insert(start.assignment.lease.clone(), running);
        start
    }

    pub fn note_elsewhere(&mut self, elsewhere: Portion, now: Duration) {
        self.elsewhere = Some(elsewhere);
        self.crowded_out = match self.crowded_out.take() {
            Some(job) if !job.is_asked_for && (job.until <= now || job.claim.within(&self.room())) => {
                Some(CrowdedOut { is_asked_for: true, until: now + TURN, ..job })
            }
            Some(job) if job.until <= now => None,
            waiting => waiting,
        };
    }

    pub fn portion(&self) -> Portion {
        let items = self.running.values().flat_map(|running| running.items.clone());
        Portion { amounts: self.used.clone(), items: items.collect() }
    }

    /// The resources that this space's next job is waiting for.
    pub fn wanted(&self) -> Option<Amounts> {
        let next = self.queue.front().map(|(job, _)| self.claim(&job.spec.needs(), job, &self.room()));
        let crowded_out = || self.crowded_out.as_ref().map(|job| job.claim.clone());
        next.or_else(crowded_out).filter(|_| self.state == TakerState::Working)
    }

    /// The next job that there is room for. Those that have waited too long go back.
    pub fn next_start(&mut self, now: Duration) -> Option<Start> {
        while let Some((assignment, since)) = self.queue.pop_front() {
            let (needs, room) = (assignment.spec.needs(), self.room());
            let claim = self.claim(&needs, &assignment, &room);
            let working = self.shown_state() == TakerState::Working;
            let (spec, cpus) = (&assignment.spec, self.offer.resources.cpus);
            let has_room = claim.within(&room);
            let is_plain = claim == Amounts::new(1000, 0, 0)
                && !spec.has_own_inputs()
                && (spec.software().is_none() || spec.command.call.is_some())
                && spec.recovery.checkpoint.is_empty()
                && !spec.recovery.at_most_once;
            let may_wait = !has_room
                && self.elsewhere.is_none()
                && is_plain
                && self.used.cores.div_ceil(1000) < cpus + cpus.max(AHEAD)
                && !self.running.values().any(|running| running.stages);
            let patience = (since + GIVE_BACK).checked_sub(now).filter(|left| may_wait && !left.is_zero());
            if working && (has_room || patience.is_some()) {
                return Some(Start { patience, ..self.start(assignment, (&needs, claim), is_plain) });
            } else if working && now < since + GIVE_BACK {
                self.queue.push_front((assignment, since));
                break;
            } else if working && self.elsewhere.is_some() && needs.has_room(&self.offer, &self.own_room()) {
                // Stop taking jobs for now, or the server would hand this one out again at once.
                self.crowded_out = Some(CrowdedOut { claim, is_asked_for: false, until: now + RECHECK });
            }
            self.returned.push(assignment.lease);
        }
        None
    }

    /// When the next queued job is given back, or the reservation for a crowded-out job expires.
    pub fn next_give_back(&self) -> Option<Duration> {
        self.queue
            .front()
            .map(|(_, since)| *since + GIVE_BACK)
            .or(self.crowded_out.as_ref().map(|job| job.until))
    }
}
