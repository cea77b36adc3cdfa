//! Asks takers whether they see the folders that jobs share with their submitters.
//!
//! None of this is stored. A taker keeps its answers in its offer, which it repeats to a restarted server. A taker
//! that has not confirmed a folder is asked for as long as a ready job needs it.

use super::Taker;
use super::Takers;
use crate::store::Now;
use crate::table::JobTable;
use crate::tuples::Holder;
use space_model::spec::{Feature, SharedFolders};
use space_model::wire::{FolderQuestion, FolderSightings};
use std::collections::BTreeMap;
use std::time::Duration;

/// A taker that has not confirmed a folder is asked again after this long, since a file system may have been mounted.
const AGAIN: Duration = Duration::from_secs(10);

/// The most questions that one owner can put to a taker in that time.
const QUESTIONS: usize = 32;

#[derive(Default)]
pub struct FolderQueries {
    /// When the taker was last asked, by owner and folder fingerprint.
    asked: BTreeMap<String, BTreeMap<String, Duration>>,
    unsent: Vec<FolderQuestion>,
}

impl Taker {
    /// Queues the questions that are due. Returns true if there are any to send.
    fn ask(&mut self, owner: &str, folders: &SharedFolders, now: Now) -> bool {
        let can_answer = self.serves(owner);
        let offer =
            self.offer.as_ref().filter(|offer| offer.features.contains(Feature::SharedFolders.name()));
        let Some(offer) = offer.filter(|_| can_answer) else { return false };
        let asked = self.folder_queries.asked.entry(owner.into()).or_default();
        asked.retain(|_, since| now.monotonic < *since + AGAIN);
        for (path, fingerprint) in folders.iter().filter(|(_, fingerprint)| !offer.sees(fingerprint)) {
            if asked.len() < QUESTIONS && !asked.contains_key(fingerprint) {
                asked.insert(fingerprint.clone(), now.monotonic);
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
            let is_asked =
                |print| taker.folder_queries.asked.get(owner).is_some_and(|asked| asked.contains_key(print));
            if folders.values().all(|print| offer.sees(print)) {
                sightings.takers.push(taker.name.clone());
            } else if folders.values().any(|print| is_asked(print) && !offer.folders.contains_key(print)) {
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
        for queue in table.ready.with_folders() {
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
