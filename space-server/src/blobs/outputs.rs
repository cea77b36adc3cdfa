//! Builds a stored folder from the outputs of jobs. No bytes are copied, since a folder is only a list of its files.

use super::{Files, archives};
use crate::blocking::blocking;
use crate::engine::Engine;
use space_core::caller::Caller;
use space_core::error::{Error, Kind, Result, refuse};
use space_core::jobs::Order;
use space_core::state_machine::ListResults;
use space_model::id::Id;
use space_model::job::{Content, JobInfo, archive};
use space_model::limits;
use space_model::spec::{Tree, TreeEntry};
use space_model::wire::StoredFile;
use space_model::workflow::OutputSelector;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

/// Files by their names.
pub type Outputs = BTreeMap<String, Content>;

/// A workflow's step fails for good if its input is `Invalid`. So an error of the file store keeps its own kind.
fn unpacking_error(job: &str, error: io::Error) -> Error {
    let error = match error.downcast::<Error>() {
        Ok(of_file_store) => return of_file_store,
        Err(error) => error,
    };
    match error.kind() {
        io::ErrorKind::FileTooLarge => Kind::TooLarge.because(format!(
            "too many of job {job}'s packed files are asked for at once; name fewer, or fetch the job"
        )),
        io::ErrorKind::InvalidData | io::ErrorKind::Other | io::ErrorKind::UnexpectedEof => Kind::Invalid
            .because(format!("the archive with the files of job {job} cannot be unpacked: {error}")),
        _ => Kind::Files.because(error.to_string()),
    }
}

/// Adds the members of a job's archives that are `wanted` to its files, with their bytes.
pub async fn unpack(
    files: &Arc<Files>,
    mut job: JobInfo,
    wanted: impl Fn(&str) -> bool + Send + 'static,
) -> Result<JobInfo> {
    let (files, hashes) = (files.clone(), archives(&job).map(String::from).collect::<Vec<_>>());
    if hashes.is_empty() {
        return Ok(job);
    }
    blocking(move || {
        let mut room = limits::TREE_BYTES as u64;
        for hash in hashes {
            let read = archive::read(files.open(&hash)?.read_all()?, |member, reader| {
                if wanted(&member.name) {
                    let weight = member.size.saturating_add(member.name.len() as u64 + 16);
                    room = room.checked_sub(weight).ok_or(io::ErrorKind::FileTooLarge)?;
                    let mut bytes = Vec::new();
                    reader.read_to_end(&mut bytes)?;
                    let mut content = Content::inline(bytes);
                    content.mode = Some(member.mode);
                    job.files.insert(member.name, content);
                }
                io::Result::Ok(())
            });
            read.map_err(|error| unpacking_error(&job.id, error))?;
        }
        Ok(job)
    })
    .await
}

/// Collects the picked files of each job, under the names that `name` gives them. All jobs must be DONE.
pub async fn collect(
    engine: &Engine,
    files: &Arc<Files>,
    caller: &Caller,
    (id, pick): (Id, &OutputSelector),
    name: impl Fn(JobInfo) -> Result<Outputs>,
) -> Result<Outputs> {
    let (mut all, mut after, mut weight) = (Outputs::new(), 0, 0);
    loop {
        let query = ListResults { of: id.clone(), order: Order::Index, after, max: limits::PAGE_ITEMS };
        let page = engine.call(caller.clone(), None, Duration::ZERO, query).await?;
        if page.cursor == after && !page.complete {
            refuse!(
                Conflict,
                "{id} is not DONE yet; wait for it first, or make both the steps of one workflow"
            );
        }
        after = page.cursor;
        for view in page.jobs {
            let pick = pick.clone();
            let job = unpack(files, view.info, move |file| pick.name_of(file).is_some()).await?;
            for (name, content) in name(job)? {
                let source = content.data.as_ref().map_or(70, |data| data.len() * 4 / 3 + 28);
                weight += 16 + name.len() + source;
                all.insert(name, content);
            }
            if weight > limits::TREE_BYTES {
                refuse!(
                    TooLarge,
                    "the results of {id} are too many for one folder; name a range of the jobs, or one of their files"
                );
            }
        }
        if page.complete {
            return Ok(all);
        }
    }
}

/// Stores the outputs as a folder listing. This blocks on the disk.
pub fn store_tree(files: &Arc<Files>, outputs: Outputs) -> Result<StoredFile> {
    let bytes = outputs.values().map(|content| content.size).fold(0, u64::saturating_add);
    let entries =
        outputs.into_iter().map(|(name, content)| (name, TreeEntry::File(content.source().to_string())));
    let json = serde_json::to_vec(&entries.collect::<Tree>())
        .map_err(|error| Kind::Internal.because(error.to_string()))?;
    if json.len() > limits::TREE_BYTES {
        refuse!(TooLarge, "these results are too many for one folder; name one of their files");
    }
    let stored = files.put(&json)?;
    files.edit(vec![(stored.hash.clone(), super::Edit::Members(bytes))])?;
    Ok(stored)
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Outage;

    impl io::Read for Outage {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other(Kind::Unavailable.because("S3 does not answer")))
        }
    }

    fn refusal(bytes: impl io::Read) -> Kind {
        unpacking_error("1.1", archive::read(bytes, |_, _| io::Result::Ok(())).unwrap_err()).kind
    }

    #[test]
    fn an_outage_of_the_file_store_is_not_blamed_on_the_archive() {
        assert_eq!(refusal(Outage), Kind::Unavailable);
        assert_eq!(refusal(&b"this is no archive"[..]), Kind::Invalid);
    }
}
