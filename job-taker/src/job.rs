//! One job from its assignment to its result.

use crate::ledger::Start;
use crate::spawner::{Captured, Ended, Settings, Spawner, Update};
use crate::staging::{self, Cache, Places, Staged, Uris, off_thread};
use crate::{Error, Site, command, detect, live};
use space_client::{Client, Stream};
use space_model::job::{Cause, Content, JobResult};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tokio::sync::{mpsc, watch};

const DEFAULT_GRACE: Duration = Duration::from_secs(5);
const DEFAULT_MAX_OUTPUT: u64 = 1 << 30;
const DEFAULT_CACHE: u64 = 20 << 30;

/// What all of a taker's jobs share.
pub struct Workshop {
    pub client: Client,
    pub site: Site,
    /// This taker's own folder. The spawner removes it, even if the taker is killed.
    pub root: PathBuf,
    pub spawner: Spawner,
    pub cache: Cache,
    pub uris: Uris,
    pub has_gpus: bool,
    runs: AtomicU64,
}

impl Workshop {
    pub async fn open(client: Client, site: Site, has_gpus: bool) -> Result<Self, Error> {
        let work = site.work.clone().unwrap_or_else(std::env::temp_dir);
        let unusable = |error| {
            Error::Site(format!(
                "cannot use the work folder {}: {error}; choose another with --work",
                work.display()
            ))
        };
        let create = || {
            std::fs::create_dir_all(&work)?;
            let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
            tempfile::Builder::new()
                .prefix("job-taker-")
                .permissions(private)
                .tempdir_in(work.canonicalize()?)
        };
        let root = create().map_err(unusable)?;
        let settings = Settings {
            root: root.path().into(),
            grace: site.grace.unwrap_or(DEFAULT_GRACE),
            max_output: site.max_output.unwrap_or(DEFAULT_MAX_OUTPUT),
            env: command::inherited_env(&site),
        };
        let spawner = Spawner::start(&settings)
            .await
            .map_err(|error| Error::Site(format!("cannot start the process that starts jobs: {error}")))?;
        let root = root.keep();
        let cache = site.cache.unwrap_or_else(|| {
            detect::free_disk(&root).map_or(DEFAULT_CACHE, |free| DEFAULT_CACHE.min(free / 4))
        });
        Ok(Self {
            cache: Cache::new(root.join("cache"), cache),
            uris: Uris::new(site.staging.clone()),
            client,
            site,
            root,
            spawner,
            has_gpus,
            runs: AtomicU64::new(1),
        })
    }
}

/// What the server has asked of a running job.
#[derive(Debug, Clone, Copy, Default)]
pub struct Control {
    pub end: bool,
    pub follow: bool,
}

pub struct Job {
    workshop: Arc<Workshop>,
    start: Start,
    /// Names the job to the spawner, and its folder.
    run: u64,
    folder: PathBuf,
    control: watch::Receiver<Control>,
    starts: mpsc::UnboundedSender<(String, u32)>,
}

fn failure(cause: Cause, reason: String) -> JobResult {
    let mut result = JobResult::default();
    result.fail(cause, reason);
    result
}

impl Job {
    pub fn new(
        workshop: Arc<Workshop>,
        start: Start,
        control: watch::Receiver<Control>,
        starts: mpsc::UnboundedSender<(String, u32)>,
    ) -> Self {
        let run = workshop.runs.fetch_add(1, Ordering::Relaxed);
        Self { folder: workshop.root.join(run.to_string()), workshop, start, run, control, starts }
    }

    /// An error is this taker's fault, not the job's, and the job goes back to the space.
    pub async fn run(self) -> Result<JobResult, String> {
        let killed =
            || format!("the process that starts jobs was killed while job {} ran", self.start.assignment.id);
        let (mut result, folder_left) = self.attempt().await.ok_or_else(killed)?;
        result.judge();
        if folder_left {
            self.clean_up(&mut result).await;
        }
        // Only now, since a disk that the job's own files filled is the job's failure.
        if matches!(result.cause, Some(Cause::Start | Cause::Staging)) {
            let root = self.workshop.root.clone();
            let probe = move || {
                tempfile::tempfile_in(&root)
                    .and_then(|mut file| std::io::Write::write_all(&mut file, b"x"))
                    .map_err(|error| format!("the work folder {} cannot be used: {error}", root.display()))
            };
            off_thread(probe).await?;
        }
        Ok(result)
    }

    /// Gives up on `work` when the job is to end.
    async fn unless_ended<T>(&self, work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
        let mut control = self.control.clone();
        tokio::select! {
            biased;
            _ = control.wait_for(|control| control.end) => Err("the job was ended".into()),
            done = work => done,
        }
    }

    /// Also tells whether the job's folder still exists.
    async fn attempt(&self) -> Option<(JobResult, bool)> {
        let (workshop, spec) = (&*self.workshop, &self.start.assignment.spec);
        let places = match spec
            .check()
            .map_err(|error| error.0)
            .and_then(|()| Places::new(&workshop.site, spec, &self.folder))
        {
            Ok(places) => places,
            Err(reason) => return Some((failure(Cause::Start, reason), false)),
        };
        let staged = match self.unless_ended(staging::stage_in(workshop, &places)).await {
            Ok(staged) => staged,
            Err(reason) => return Some((failure(Cause::Staging, reason), true)),
        };
        let (mut result, folder_left) = if spec.has_program() {
            let ended = self.execute(&places).await?;
            let mut result = ended.result;
            result.stdout = self.keep(Stream::Stdout, ended.stdout, &mut result).await;
            result.stderr = self.keep(Stream::Stderr, ended.stderr, &mut result).await;
            (result, ended.folder_left)
        } else {
            let mut result = JobResult::default();
            result.exit_code = Some(0);
            (result, true)
        };
        result.judge();
        if folder_left || !spec.outputs.is_empty() {
            self.stage_out(&places, staged, &mut result).await;
        }
        Some((result, folder_left))
    }

    async fn execute(&self, places: &Places<'_>) -> Option<Ended> {
        let workshop = &*self.workshop;
        let launch = match command::launch(workshop, &self.start, self.run, places) {
            Ok(launch) => launch,
            Err(reason) => return Some(Ended::unstarted(reason, true)),
        };
        let mut updates = workshop.spawner.launch(launch);
        let mut control = self.control.clone();
        let running = async {
            loop {
                match updates.recv().await? {
                    Update::Started(pid) => {
                        drop(self.starts.send((self.start.assignment.lease.clone(), pid)))
                    }
                    Update::Ended(ended) => return Some(*ended),
                }
            }
        };
        let ending = async {
            control.wait_for(|control| control.end).await.ok();
            workshop.spawner.stop(self.run);
            std::future::pending().await
        };
        tokio::select! {
            biased;
            ended = running => ended,
            never = ending => never,
            never = live::send_while_followed(workshop, self.run, &self.start.assignment.lease, self.control.clone()) => match never {},
        }
    }

    /// A stream's content: small ones as they are, large ones once the server has stored them.
    async fn keep(&self, stream: Stream, captured: Captured, result: &mut JobResult) -> Option<Content> {
        let mut content = match captured.bytes {
            Some(bytes) if bytes.is_empty() => return None,
            Some(bytes) => Content::inline(bytes),
            None => {
                let path = crate::spawner::spill_path(&self.workshop.root, self.run, stream.name());
                let uploaded = staging::upload(&self.workshop.client, &path).await;
                tokio::fs::remove_file(path).await.ok();
                uploaded
                    .map_err(|error| {
                        result
                            .fail(Cause::Staging, format!("its {} cannot be stored: {error}", stream.name()))
                    })
                    .ok()?
            }
        };
        content.dropped = captured.dropped;
        Some(content)
    }

    async fn stage_out(&self, places: &Places<'_>, staged: Staged, result: &mut JobResult) {
        let staging = staging::stage_out(&self.workshop, places, staged, result);
        if let Err(reason) = self.unless_ended(staging).await {
            result.fail(Cause::Staging, reason);
        }
    }

    async fn clean_up(&self, result: &mut JobResult) {
        let (folder, assignment) = (self.folder.clone(), &self.start.assignment);
        let name =
            format!("{}-{}", assignment.id.replace('/', "_"), assignment.lease.get(..8).unwrap_or_default());
        let kept = self.workshop.root.with_file_name("failed").join(name);
        let keeps = self.workshop.site.keep_failed && result.cause.is_some() && !self.control.borrow().end;
        let cleaned = off_thread(move || {
            if keeps
                && kept
                    .parent()
                    .map_or(Ok(()), std::fs::create_dir_all)
                    .and_then(|()| std::fs::rename(&folder, &kept))
                    .is_ok()
            {
                return Ok(Some(kept));
            }
            remove_tree(&folder)
                .map(|()| None)
                .map_err(|error| format!("cannot remove {}: {error}", folder.display()))
        });
        match (cleaned.await, &mut result.reason) {
            (Ok(Some(kept)), Some(reason)) => {
                reason.push_str(&format!("; its folder is kept at {}", kept.display()))
            }
            (Err(error), _) => tracing::warn!("{error}"),
            _ => {}
        }
    }
}

/// Removes a folder, even if a job has taken away the permission to change those inside it.
pub fn remove_tree(folder: &Path) -> std::io::Result<()> {
    let remove = || {
        std::fs::remove_dir_all(folder)
            .or_else(|error| if error.kind() == std::io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
    };
    remove().or_else(|_| {
        let mut pending = vec![folder.to_owned()];
        while let Some(folder) = pending.pop() {
            std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
            let entries = std::fs::read_dir(folder)?.flatten();
            pending.extend(
                entries
                    .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                    .map(|entry| entry.path()),
            );
        }
        remove()
    })
}
