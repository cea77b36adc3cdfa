//! Checks, grants and protects the stored files that calls name.
//!
//! A call that stores a file's hash first holds the file, so that it is not collected meanwhile. It then checks that the
//! caller may use it. After the commit a record keeps the file, and the pin of its upload is removed.

use super::admission::Admission;
use crate::blobs::{Files, Hold, Mention, check_hash, is_granted, mentions};
use crate::blocking::blocking;
use space_core::error::{Result, refuse};
use space_core::state_machine::{GrantFiles, Request};
use space_core::tuples::Keyed;
use space_model::job::JobResult;
use space_model::limits;
use space_model::wire::{ADMIN, StoredFile};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The stored files among a result's outputs.
pub fn outputs_of(result: &JobResult) -> impl Iterator<Item = Mention> {
    result.uploads().filter_map(|content| content.hash.as_ref()).flat_map(|hash| mentions(hash.as_bytes()))
}

impl Admission {
    /// Keeps these files from being removed until the holds are dropped.
    pub(super) fn hold_files(&self, files: impl Iterator<Item = Mention>) -> Result<Vec<Hold>> {
        let files: Vec<_> = files.collect();
        Ok(if files.is_empty() { Vec::new() } else { vec![self.space()?.files.hold(files)] })
    }

    /// Sends a request whose records will name the held files.
    pub(super) async fn commit<R: Request>(
        &self,
        keyed: Option<Keyed>,
        request: R,
        holds: Vec<Hold>,
    ) -> Result<R::Reply> {
        let reply = self.send(keyed, request).await?;
        self.unpin(holds, false).await;
        Ok(reply)
    }

    /// With `are_results`, each mention of a file stands for a separate upload, and removes one pin.
    pub(super) async fn unpin(&self, holds: Vec<Hold>, are_results: bool) {
        if !holds.is_empty()
            && let Ok(may_use) = self.may_use()
        {
            // Errors are ignored, since a leftover pin only delays the file's removal.
            blocking(move || Hold::unpin(holds, are_results, may_use)).await.ok();
        }
    }

    /// Returns a blocking function that tells whether the caller may use a stored file.
    pub(super) fn may_use(&self) -> Result<impl Fn(&str) -> Result<bool> + Send + use<>> {
        let (store, caller) =
            (self.service.registry.database.space(self.space()?.number), self.caller.clone());
        Ok(move |hash: &str| Ok(caller.sees_all || is_granted(&*store, hash, &caller.user)?))
    }

    async fn grant(&self, user: &str, files: &[StoredFile], most: Option<u64>) -> Result<()> {
        let space = self.space()?;
        // `admin` needs no grants but also waits for this lock, since a job's owner is granted the files that admin's taker uploads.
        let _granting = space.granting.read().await;
        for files in files.chunks(limits::PAGE_ITEMS).filter(|_| user != ADMIN) {
            self.ask(GrantFiles { user: user.into(), files: files.into(), most }).await?;
        }
        Ok(())
    }

    /// Grants the caller a file that was just stored, unless they would then store more than `most` bytes.
    pub(super) async fn keep(&self, file: StoredFile, most: Option<u64>) -> Result<StoredFile> {
        let Err(refusal) = self.grant(&self.caller.user, std::slice::from_ref(&file), most).await else {
            return Ok(file);
        };
        let files = self.space()?.files.clone();
        blocking(move || files.unpin([file.hash])).await.and(Err(refusal))
    }

    /// Looks up file sizes with `find`. A file that the caller may not use is reported as missing.
    pub(super) async fn sizes(
        &self,
        hashes: Vec<String>,
        find: impl FnOnce(&Arc<Files>, Vec<String>) -> Result<Vec<Option<u64>>> + Send + 'static,
    ) -> Result<BTreeMap<String, Option<u64>>> {
        if hashes.is_empty() {
            return Ok(BTreeMap::new());
        }
        let (files, may_use) = (self.space()?.files.clone(), self.may_use()?);
        blocking(move || {
            let (mut sizes, mut usable) = (BTreeMap::new(), Vec::new());
            for hash in hashes {
                check_hash(&hash)?;
                if sizes.insert(hash.clone(), None).is_none() && may_use(&hash)? {
                    usable.push(hash);
                }
            }
            sizes.extend(usable.clone().into_iter().zip(find(&files, usable)?));
            Ok(sizes)
        })
        .await
    }

    /// The files in the order of their hashes. All must be stored, and the caller's to use.
    async fn stored(&self, hashes: Vec<String>) -> Result<Vec<StoredFile>> {
        let sizes = self.sizes(hashes, |files, hashes| files.sizes(&hashes)).await?;
        let file = |(hash, size)| match size {
            Some(size) => Ok(StoredFile { hash, size }),
            None => refuse!(
                Invalid,
                "there is no file {hash} of yours in this space; upload it first with POST /files"
            ),
        };
        sizes.into_iter().map(file).collect()
    }

    /// Refuses files that the caller may not use. If the caller sees all files, these are granted to `owner`.
    pub(super) async fn check_stored(&self, owner: &str, hashes: Vec<String>) -> Result<()> {
        let files = self.stored(hashes).await?;
        if self.caller.sees_all && !files.is_empty() { self.grant(owner, &files, None).await } else { Ok(()) }
    }

    /// Refuses jobs if any of their stored inputs is missing. The files inside folders are checked too, and added to `holds`.
    pub(super) async fn check_inputs(
        &self,
        owner: &str,
        inputs: Vec<Mention>,
        holds: &mut Vec<Hold>,
    ) -> Result<()> {
        let mut hashes: Vec<String> = inputs.iter().map(|file| file.hash.clone()).collect();
        if inputs.iter().any(|file| file.is_tree) {
            let (files, may_use) = (self.space()?.files.clone(), self.may_use()?);
            hashes = blocking(move || {
                inputs
                    .iter()
                    .filter(|file| file.is_tree)
                    .try_for_each(|tree| files.measure_folder(tree, &may_use))?;
                files.with_members_in(inputs, &may_use)
            })
            .await?;
            holds.extend(
                self.hold_files(hashes.iter().map(|hash| Mention { hash: hash.clone(), is_tree: false }))?,
            );
        }
        self.check_stored(owner, hashes).await
    }

    /// Checks that a result's outputs are stored, which they must be before the job turns DONE. Their sizes count against a quota, so
    /// the reported sizes are replaced with the stored ones.
    pub(super) async fn check_result(&self, result: &mut JobResult) -> Result<()> {
        result.check()?;
        let files =
            self.stored(result.uploads().filter_map(|content| content.hash.clone()).collect()).await?;
        for content in result.contents_mut().filter(|content| content.is_upload()) {
            if let Ok(position) = files.binary_search_by_key(&content.hash.as_ref(), |file| Some(&file.hash))
            {
                content.size = files[position].size;
            }
        }
        Ok(())
    }
}
