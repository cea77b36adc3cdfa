//! Turns results into inputs, and keeps data under names. The bytes never pass through the client.

use super::admission::{Admission, Authorized, Idempotency};
use super::permission::can;
use crate::blobs::mentions;
use crate::blobs::outputs::{collect, store_tree};
use crate::blocking::blocking;
use space_core::error::{Result, refuse};
use space_core::state_machine::{GetData, ListData, PutData, RemoveData};
use space_model::id::{Id, check_plain_name};
use space_model::job::{Content, JobInfo};
use space_model::spec::Source;
use space_model::wire::{Data, DataList, StoredFile};
use space_model::workflow::{OutputSelector, join};

fn checked(name: &str) -> Result<String> {
    check_plain_name("data's name", name)?;
    Ok(name.into())
}

impl Authorized<can::View> {
    pub async fn list_data(&self) -> Result<DataList> {
        self.ask(ListData).await
    }

    pub async fn data(&self, name: &str) -> Result<Data> {
        self.ask(GetData(checked(name)?)).await
    }
}

impl Authorized<can::Change> {
    pub async fn put_data(&self, data: Data, once: Idempotency<'_>) -> Result<()> {
        checked(&data.name)?;
        let Some(hash) = data.source.parse::<Source>()?.hash().map(String::from) else {
            refuse!(Invalid, "only what is in the file store can be kept under a name; upload it first");
        };
        let holds = self.hold_files(mentions(data.source.as_bytes()))?;
        self.check_stored(&self.caller.user, vec![hash]).await?;
        self.commit(self.keyed(&once)?, PutData(data), holds).await
    }

    pub async fn remove_data(&self, name: &str, once: Idempotency<'_>) -> Result<()> {
        self.send(self.keyed(&once)?, RemoveData(checked(name)?)).await
    }

    /// Makes an input source from results. One job gives a file or a folder. Several give a folder with a subfolder for
    /// each index.
    pub async fn source_of_results(&self, id: Id, path: &str) -> Result<Data> {
        self.results_as_source(id, path).await
    }
}

impl Admission {
    pub(super) async fn results_as_source(&self, id: Id, path: &str) -> Result<Data> {
        let id = self.numbered(id).await?;
        if self.status_now(id.clone()).await?.open {
            refuse!(Conflict, "{id} is open and may get more jobs, so its results are no input yet");
        }
        let (space, user, path) = (self.space()?, &self.caller.user, path.trim_end_matches('/'));
        let (one_job, pick) = (matches!(id, Id::Job(..) | Id::Named(_)), OutputSelector::Path(path.into()));
        let name = |job: JobInfo| {
            let (id, folder) =
                (job.id.clone(), if one_job { String::new() } else { join(&[&job.index.to_string(), path]) });
            if !job.succeeded() {
                refuse!(Conflict, "job {id} has not succeeded, so its result is no input");
            }
            let picked = pick.from(job);
            if picked.is_empty() {
                refuse!(NotFound, "job {id} has no file \"{path}\"");
            }
            Ok(picked.into_iter().map(|(name, content)| (join(&[&folder, &name]), content)).collect())
        };
        let read = || collect(&space.engine, &space.files, &self.caller, (id.clone(), &pick), &name);
        let mut all = read().await?;
        // A lost file is made again, and may then differ.
        while all.values().any(|content| content.kept_at.is_some()) {
            self.await_outputs(all.values()).await?;
            let earlier = std::mem::replace(&mut all, read().await?);
            if all == earlier {
                break;
            }
        }
        let (files, size) =
            (space.files.clone(), all.values().map(|content| content.size).fold(0, u64::saturating_add));
        let (source, file) = blocking(move || {
            // Pin the files, since the results may be purged before the source is used.
            files.pin(all.values().filter_map(|content| content.hash.clone()).collect())?;
            let source = match all.remove("").map(Content::source) {
                Some(Source::Inline { bytes, mode }) => Source::File { hash: files.put(&bytes)?.hash, mode },
                Some(source) => source,
                None => Source::Tree { hash: store_tree(&files, all)?.hash },
            };
            let hash = source.hash().unwrap_or_default().to_owned();
            Ok((source, StoredFile { size: files.size(&hash)?.unwrap_or(0), hash }))
        })
        .await?;
        self.keep(file, self.service.registry.quotas().of(user).bytes).await?;
        Ok(Data { name: id.to_string(), source: source.to_string(), size, owner: user.to_string() })
    }
}
