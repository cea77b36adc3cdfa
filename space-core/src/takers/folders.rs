//! Asks takers whether they see the folders that jobs share with their submitters.
//!
//! None of this is stored. A taker keeps its answers in its offer, which it repeats to a restarted server. A taker
//! that has not confirmed a folder is asked for as long as a ready job needs it.

use super::Taker;
use super::Takers;
use crate::store::Now;
use crate::table::JobTable;
use crate::tuples::Holder;
use space_model::limits;
use space_model::spec::{Feature, SharedFolders};
use space_model::wire::{FolderQuestion, FolderSightings};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

/// A taker that has not confirmed a folder is asked again after this long, since a file system may have been mounted.
const AGAIN: Duration = Duration::from_secs(10);

/// The most questions of one owner that a taker has yet to answer, and the most that it is asked in the time `AGAIN`.
const UNANSWERED: usize = 32;
const QUESTIONS: usize = 4096;

/// One owner's recent questions, by fingerprint.
#[derive(Default)]
struct Asked {
    unanswered: BTreeSet<String>,
    recent: BTreeSet<String>,
    /// The recent ones with their times, oldest first.
    times: VecDeque<(Duration, String)>,
}

#[derive(Default)]
pub struct FolderQueries {
    by_owner: BTreeMap<String, Asked>,
    unsent: Vec<FolderQuestion>,
}

impl Taker {
    /// Queues the questions that are due. Returns true if there are any to send.
    fn ask(&mut self, owner: &str, folders: &SharedFolders, now: Now) -> bool {
        let can_answer = self.serves(owner);
        let offer =
            self.offer.as_ref().filter(|offer| offer.features.contains(Feature::SharedFolders.name()));
        let Some(offer) = offer.filter(|_| can_answer) else { return false };
        for (path, fingerprint) in folders.iter().filter(|(_, fingerprint)| !offer.sees(fingerprint)) {
            let asked = self.folder_queries.by_owner.entry(owner.into()).or_default();
            while let Some((_, old)) = asked.times.pop_front_if(|(since, _)| *since + AGAIN <= now.monotonic)
            {
                asked.unanswered.remove(&old);
                asked.recent.remove(&old);
            }
            if asked.recent.contains(fingerprint) || asked.recent.len() >= QUESTIONS {
                continue;
            }
            asked.unanswered.retain(|fingerprint| !offer.folders.contains_key(fingerprint));
            if asked.unanswered.len() < UNANSWERED {
                asked.unanswered.insert(fingerprint.clone());
                asked.recent.insert(fingerprint.clone());
                asked.times.push_back((now.monotonic, fingerprint.clone()));
                let (owner, path, fingerprint) = (owner.into(), path.clone(), fingerprint.clone());
                self.folder_queries.unsent.push(FolderQuestion { owner, path, fingerprint });
            }
        }
        !self.folder_queries.unsent.is_empty()
    }
}

impl Takers {
    /// Asks an owner's takers about these folders, and returns what they have answered so far.
    pub fn check_folders(&mut self, owner: &str, folders: &SharedFolders, now: Now) -> FolderSightings {
        let mut sightings = FolderSightings::default();
        for taker in self.all.values_mut().filter(|taker| taker.serves(owner)) {
            if taker.ask(owner, folders, now) {
                self.urgent.extend(taker.parked);
            }
            let Some(offer) = &taker.offer else { continue };
            let can_answer = offer.features.contains(Feature::SharedFolders.name());
            if folders.values().all(|print| offer.sees(print)) {
                sightings.takers.push(taker.name.clone());
            } else if can_answer && folders.values().any(|print| !offer.folders.contains_key(print)) {
                sightings.pending += u64::from(!taker.detector.suspects(now.monotonic));
            }
        }
        sightings
    }

    /// The questions for a taker's next orders.
    pub fn folder_questions(
        &mut self,
        table: &mut JobTable,
        holder: Holder,
        now: Now,
    ) -> Vec<FolderQuestion> {
        let Some(taker) = self.all.get_mut(&holder) else { return Vec::new() };
        // A taker remembers only so many answers, and new ones must not push out those that it has jobs for.
        let mut usable = 0;
        for queue in table.ready.with_folders() {
            usable += usize::from(taker.fits(&queue.owner, &queue.needs, now));
            if usable > limits::FOLDER_ANSWERS / 2 {
                break;
            }
            taker.ask(&queue.owner, &queue.needs.shared_folders, now);
        }
        std::mem::take(&mut taker.folder_queries.unsent)
    }

    /// Asks the takers about the folders that newly created queues need.
    pub fn ask_about_new_folders(&mut self, table: &mut JobTable, now: Now) {
        for queue in std::mem::take(&mut table.ready.new_with_folders) {
            self.check_folders(&queue.owner, &queue.needs.shared_folders, now);
        }
    }
}
