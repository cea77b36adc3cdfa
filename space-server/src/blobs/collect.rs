//! Garbage collection: removes the stored files that no record names.
//!
//! A file that was just uploaded or asked for is pinned, for a day or until a request uses it. The pin is stored in the
//! catalogue, so it survives a restart. Requests continue while the records are scanned, and any file that they name is
//! kept.

use super::errors::failure;
use super::usage::short_hash;
use super::{Edit, Entry, Files, Mention, catalogue, mentions};
use space_core::error::{Kind, Result};
use space_model::limits;
use space_store::{Key, Table};
use std::collections::{BTreeSet, HashSet};
use std::io::Read;
use std::sync::{Arc, PoisonError};

/// The tables that can name files. Outputs move from a job's record to its result, so results are scanned after jobs.
const TABLES: [Table; 8] = [
    Table::Body,
    Table::Data,
    Table::Page,
    Table::Reopening,
    Table::Checkpoint,
    Table::Job,
    Table::Result,
    Table::Feed,
];

/// A folder listing can name millions of files that do not exist. Beyond this many members, only one more missing file is
/// returned, which stands for all the others.
const UNCHECKED: usize = 100_000;

/// Protects the files that a request names from collection while the request runs.
pub struct Hold {
    files: Arc<Files>,
    mentions: Vec<Mention>,
}

impl Hold {
    /// Removes one pin from each file after a request is committed, since its records now keep the files. In results,
    /// each mention counts as a separate upload. Files that do not belong to the caller stay pinned.
    pub fn unpin(
        holds: Vec<Self>,
        are_results: bool,
        is_theirs: impl Fn(&str) -> Result<bool>,
    ) -> Result<()> {
        let Some(Self { files, .. }) = holds.first() else { return Ok(()) };
        let mentions = holds.iter().flat_map(|hold| hold.mentions.clone());
        let hashes = if are_results {
            mentions.map(|file| file.hash).collect()
        } else {
            files.with_members_in(mentions.collect(), &is_theirs)?
        };
        let theirs = hashes.into_iter().filter_map(|hash: String| {
            is_theirs(&hash).map(|is_theirs| is_theirs.then_some(hash)).transpose()
        });
        files.unpin(theirs.collect::<Result<Vec<_>>>()?)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let held = &mut self.files.uses().held;
        for file in self.mentions.iter().map(|mention| short_hash(&mention.hash)) {
            held.remove(&file).filter(|count| *count > 1).map(|count| held.insert(file, count - 1));
        }
    }
}

fn is_pinned(entry: &Entry) -> bool {
    entry.pinned.is_some_and(|since| {
        jiff::Timestamp::now().duration_since(since).as_secs() < limits::DRAFT_LIFE.as_secs() as i64
    })
}

impl Files {
    /// Protects these files until the `Hold` is dropped. This does not touch the disk.
    pub fn hold(self: &Arc<Self>, mentions: Vec<Mention>) -> Hold {
        let mut uses = self.uses();
        for file in mentions.iter().map(|mention| short_hash(&mention.hash)) {
            *uses.held.entry(file).or_default() += 1;
            uses.removal_candidates.remove(&file);
        }
        Hold { files: self.clone(), mentions }
    }

    /// Pins the files, and returns the size of each, or `None` for one that is not stored.
    pub fn pin(self: &Arc<Self>, hashes: Vec<String>) -> Result<Vec<Option<u64>>> {
        let _kept =
            self.hold(hashes.iter().map(|hash| Mention { hash: hash.clone(), is_tree: false }).collect());
        let sizes = self.sizes(&hashes)?;
        let stored = || hashes.iter().zip(&sizes).filter(|(_, size)| size.is_some()).map(|(hash, _)| hash);
        self.edit(stored().map(|hash| (hash.clone(), Edit::Pin)).collect())?;
        stored().for_each(|hash| self.uses().note_pin(hash));
        Ok(sizes)
    }

    pub fn unpin(&self, hashes: impl IntoIterator<Item = String>) -> Result<()> {
        let is_last = |hash: &String| {
            let mut uses = self.uses();
            uses.removal_candidates.remove(&short_hash(hash));
            let others = uses.pins.remove(&short_hash(hash)).filter(|(count, _)| *count > 1);
            uses.pins.extend(others.map(|(count, since)| (short_hash(hash), (count - 1, since))));
            others.is_none()
        };
        self.edit(hashes.into_iter().filter(is_last).map(|hash| (hash, Edit::Unpin)).collect()).map(drop)
    }

    /// The distinct hashes of these files and, recursively, of the members of those folders that `may_open` allows.
    pub fn with_members_in(
        &self,
        files: Vec<Mention>,
        may_open: &dyn Fn(&str) -> Result<bool>,
    ) -> Result<Vec<String>> {
        let (mut all, mut lacks_one) = (BTreeSet::new(), false);
        self.visit(files, &mut HashSet::new(), &mut |file| {
            let is_missing = all.len() >= UNCHECKED && !self.is_listed(&file.hash)?;
            if !is_missing || !std::mem::replace(&mut lacks_one, true) {
                all.insert(file.hash.clone());
            }
            Ok(file.is_tree && may_open(&file.hash)?)
        })?;
        Ok(all.into_iter().collect())
    }

    /// Whether `hash` is `file` itself, or is contained in it if `file` is a folder.
    pub fn is_among(&self, hash: &str, file: &Mention) -> Result<bool> {
        if file.hash == hash || !file.is_tree {
            return Ok(file.hash == hash);
        }
        let known = || self.members.lock().unwrap_or_else(PoisonError::into_inner);
        let members =
            known().0.iter().find(|(tree, _)| *tree == file.hash).map(|(_, members)| members.clone());
        if let Some(members) = members {
            return Ok(members.contains(&short_hash(hash)));
        }
        let mut members = HashSet::new();
        self.visit([file.clone()], &mut HashSet::new(), &mut |file| {
            members.insert(short_hash(&file.hash));
            Ok(true)
        })?;
        let (is_among, mut known) = (members.contains(&short_hash(hash)), known());
        known.0.push_front((file.hash.clone(), members.into()));
        known.0.truncate(8);
        Ok(is_among)
    }

    /// Visits these files and, recursively, the members of folders. A folder is opened if `visit` returns true for it and
    /// it is not yet in `seen`.
    pub fn visit(
        &self,
        files: impl IntoIterator<Item = Mention>,
        seen: &mut HashSet<u128>,
        visit: &mut dyn FnMut(&Mention) -> Result<bool>,
    ) -> Result<()> {
        let mut folders = Vec::new();
        let mut look_at = |file: Mention, folders: &mut Vec<String>| -> Result<()> {
            if visit(&file)?
                && file.is_tree
                && !seen.contains(&short_hash(&file.hash))
                && self.is_listed(&file.hash)?
            {
                seen.insert(short_hash(&file.hash));
                folders.push(file.hash);
            }
            Ok(())
        };
        files.into_iter().try_for_each(|file| look_at(file, &mut folders))?;
        while let Some(folder) = folders.pop() {
            let mut list = Vec::new();
            match self.open(&folder).and_then(|file| file.read_all()) {
                Err(error) if error.kind == Kind::NotFound => {}
                file => _ = file?.take(limits::TREE_BYTES as u64).read_to_end(&mut list).map_err(failure)?,
            }
            mentions(&list).try_for_each(|file| look_at(file, &mut folders))?;
        }
        Ok(())
    }

    /// The first step of a collection: makes each file that is neither held nor pinned a candidate. Returns whether there is any.
    pub fn mark_candidates(&self) -> Result<bool> {
        self.blob_store.check_mark()?;
        self.uses().removal_candidates.clear();
        self.uses().pins.retain(|_, (_, since)| since.elapsed() < limits::DRAFT_LIFE);
        self.each_entry(|hash, entry| {
            let (mut uses, file) = (self.uses(), short_hash(hash));
            if !uses.held.contains_key(&file) && !uses.pins.contains_key(&file) && !is_pinned(&entry) {
                uses.removal_candidates.insert(file);
            }
            Ok(())
        })?;
        Ok(!self.uses().removal_candidates.is_empty())
    }

    /// The second step: keeps the candidates that a record names. Every request that ended before the first step must
    /// have been committed by now.
    pub fn keep_referenced(&self) -> Result<()> {
        let (store, mut seen, mut checked) =
            (self.database.space(self.space), HashSet::new(), HashSet::new());
        let mut spare = |file: &Mention| {
            self.uses().removal_candidates.remove(&short_hash(&file.hash));
            // Fail if a folder listing is missing, as on a disk that is not mounted yet. Its members would seem unused.
            match (file.is_tree && !checked.contains(&short_hash(&file.hash)))
                .then(|| self.entry(&file.hash))
                .transpose()?
                .flatten()
                .inspect(|_| _ = checked.insert(short_hash(&file.hash)))
            {
                Some(entry) if !self.is_whole(&file.hash, entry)? => Err(Kind::Files
                    .because(format!("{} is missing or cut short", self.stored(&file.hash, entry).place()))),
                _ => Ok(true),
            }
        };
        TABLES.into_iter().try_for_each(|table| {
            store.each_raw(&Key::new(table), |_, record| self.visit(mentions(record), &mut seen, &mut spare))
        })
    }

    /// The last step: removes the remaining candidates, and returns how many.
    pub fn remove_candidates(&self) -> Result<u64> {
        let (mut removed, mut slice) = (0, Vec::new());
        if !self.uses().removal_candidates.is_empty() {
            self.each_entry(|hash, entry| {
                let mut uses = self.uses();
                if uses.removal_candidates.remove(&short_hash(hash)) && !is_pinned(&entry) {
                    uses.leaving.insert(short_hash(hash), entry.copy);
                    slice.push((hash.to_owned(), entry.copy));
                    removed += 1;
                }
                drop(uses);
                if slice.len() < 256 { Ok(()) } else { self.remove(std::mem::take(&mut slice)) }
            })?;
        }
        self.uses().removal_candidates = HashSet::new();
        self.remove(slice).map(|()| removed)
    }

    /// Removes the entries first. The blobs are deleted only once that commit has shown that this server still owns the space.
    fn remove(&self, copies: Vec<(String, u64)>) -> Result<()> {
        self.edit(copies.iter().map(|(hash, copy)| (hash.clone(), Edit::Remove(*copy))).collect())?;
        copies.iter().for_each(|(hash, _)| _ = self.uses().leaving.remove(&short_hash(hash)));
        copies
            .iter()
            .try_for_each(|(hash, copy)| self.blob_store.remove(&catalogue::name(self.space, hash, *copy)))
    }

    /// Removes abandoned uploads, and blobs that are not in the catalogue and are too old to still be added to it.
    pub fn sweep(&self) -> Result<()> {
        self.sweep_uploads()?;
        self.blob_store.each(self.space, |name, written| match catalogue::read_name(name) {
            Some((hash, copy))
                if written.elapsed().is_ok_and(|age| age > limits::DRAFT_LIFE)
                    && self.entry(hash)?.is_none_or(|entry| entry.copy != copy) =>
            {
                self.blob_store.remove(name)
            }
            _ => Ok(()),
        })
    }
}
