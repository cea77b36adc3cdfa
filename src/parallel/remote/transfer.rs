//! Uploads a job's block, and fetches its outcome. This code blocks.

use crate::failure::{ErrorContext, Result};
use crate::parallel::buffer::{Buffer, temporary_failure};
use crate::parallel::input::{Block, Job};
use crate::parallel::output::Ended;
use space_client::{Cause, Client, Content, JobInfo, Outcome};
use space_model::limits::INLINE_BYTES;
use space_model::spec::Source;
use space_model::units::seconds;
use std::fs::File;
use std::io::{self, Read};
use std::sync::{Arc, Weak};
use std::time::SystemTime;
use tokio::runtime::Handle;

pub fn upload(runtime: &Handle, client: &Client, block: &Block) -> Result<Source> {
    if block.len() <= INLINE_BYTES as u64 {
        let mut bytes = Vec::new();
        block.reader().read_to_end(&mut bytes).within("a job's input cannot be read")?;
        return Ok(Content::inline(bytes).source());
    }
    let mut file = tempfile::NamedTempFile::new().map_err(temporary_failure)?;
    io::copy(&mut block.reader(), &mut file).map_err(temporary_failure)?;
    let stored = runtime.block_on(client.put_file(file.path()))?;
    Ok(Content::stored(stored.hash, stored.size).source())
}

fn download(runtime: &Handle, client: &Client, content: Option<&Content>, file: &File) -> Result {
    let mut sink = tokio::fs::File::from_std(file.try_clone().map_err(temporary_failure)?);
    runtime.block_on(async {
        client.copy(content, &mut sink).await?;
        tokio::io::AsyncWriteExt::flush(&mut sink).await.within("a job's output cannot be saved")
    })
}

/// A temporary file for the outputs that wait to be printed. They share it, since thousands may wait for one slow job.
#[derive(Default)]
pub struct Spill(Weak<File>);

impl Spill {
    /// A file's space is free again only when all its outputs are printed, so it takes no more beyond this size.
    const BYTES: u64 = 256 << 20;

    fn add(&mut self, write: impl FnOnce(&File) -> Result) -> Result<Buffer> {
        let length = |file: &File| file.metadata().map(|found| found.len()).map_err(temporary_failure);
        let file = match self.0.upgrade() {
            Some(file) if length(&file)? < Self::BYTES => file,
            _ => Arc::new(tempfile::tempfile().map_err(temporary_failure)?),
        };
        self.0 = Arc::downgrade(&file);
        let start = length(&file)?;
        write(&file)?;
        let end = length(&file)?;
        Ok(Buffer::File(file, start..end))
    }
}

pub fn outcome(
    runtime: &Handle,
    client: &Client,
    job: &Job,
    sent: u64,
    info: &JobInfo,
    spill: &mut Spill,
) -> Result<Ended> {
    let contents = [info.stdout.as_ref(), info.stderr.as_ref()];
    let is_cancelled = info.outcome == Some(Outcome::Cancelled);
    let files = job.results.as_ref().filter(|_| !is_cancelled).map(|place| place.create()).transpose()?;
    let mut streams = <[Buffer; 2]>::default();
    for (stream, content) in contents.into_iter().enumerate() {
        match (&files, content.filter(|content| content.hash.is_some())) {
            (Some(files), _) => download(runtime, client, content, &files[stream])?,
            (None, None) => streams[stream] = Buffer::Memory(runtime.block_on(client.bytes(content))?),
            (None, stored) => streams[stream] = spill.add(|file| download(runtime, client, stored, file))?,
        }
    }
    let dropped: u64 = contents.iter().flatten().map(|content| content.dropped).sum();
    let reason = match (info.outcome, info.cause) {
        _ if dropped > 0 => {
            Some(format!("lost {dropped} bytes of output at its taker's limit; let it write to a file"))
        }
        (Some(Outcome::Succeeded), _) | (Some(Outcome::Failed), Some(Cause::Exit | Cause::Signal)) => None,
        (_, Some(Cause::Time)) => Some("timed out".into()),
        _ => Some(format!("did not succeed ({})", info.reason.as_deref().unwrap_or("it was cancelled"))),
    };
    Ok(Ended {
        code: if reason.is_some() {
            -1
        } else {
            info.exit_code.filter(|_| info.signal.is_none()).unwrap_or(0)
        },
        signal: info.signal.unwrap_or(0),
        reason,
        is_cancelled,
        host: info.taker.clone().unwrap_or_else(|| "-".into()),
        started: info.history.last().map_or_else(SystemTime::now, |attempt| attempt.taken.into()),
        time: seconds(info.run_seconds.unwrap_or(0.0)),
        sent,
        received: contents[0].map_or(0, |content| content.size),
        streams,
    })
}
