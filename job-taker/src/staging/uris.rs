//! Transfers inputs and outputs from and to URIs outside the space, as far as the site allows.

use super::JobPaths;
use super::buckets::Buckets;
use super::hosts::{Hosts, proxies};
use super::url_cache::{Downloaded, UrlCache};
use super::web::{self, Direction};
use super::writing::copy_tree;
use crate::Site;
use crate::error::JobError;
use crate::os::account::make_folder;
use crate::os::disk::{off_thread, private_folder};
use crate::os::tool;
use crate::site::{Scheme, inherited_env};
use reqwest::Url;
use space_client::Access;
use space_model::spec::{Bindings, Creation};
use space_model::units;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use tempfile::TempDir;

pub struct Uris {
    hosts: Hosts,
    buckets: Buckets,
    schemes: BTreeMap<String, Scheme>,
    /// The environment that jobs inherit.
    env: BTreeMap<OsString, OsString>,
    /// The site's certificate authorities, as PEM.
    ca: Option<String>,
    limits: crate::site::Limits,
    pub cache: UrlCache,
    /// One for each direction, made on first use, since most takers never need them.
    http: [OnceLock<reqwest::Result<reqwest::Client>>; 2],
}

/// The file or folder that was fetched from a URI.
pub enum Fetched {
    Web(Downloaded),
    /// A file or a folder, with the temporary folder that holds it, if any.
    Path(PathBuf, Option<TempDir>),
}

impl Uris {
    pub fn new(site: &Site, access: &Access, cache: UrlCache) -> Self {
        Self {
            cache,
            hosts: Hosts::new(site),
            buckets: Buckets::new(site),
            schemes: site.staging.schemes.clone(),
            env: inherited_env(site),
            ca: access.authorities().ok().flatten(),
            limits: site.limits.clone(),
            http: Default::default(),
        }
    }

    fn http(&self, direction: Direction) -> Result<&reqwest::Client, JobError> {
        self.http[direction as usize]
            .get_or_init(|| web::client(self.hosts.clone(), self.ca.as_deref(), direction))
            .as_ref()
            .map_err(JobError::transfer)
    }

    /// Checks that a URI is allowed. Returns it parsed, with the path of a `file:` URI. Errors never quote it: it may hold a
    /// password.
    pub async fn allow(&self, paths: &JobPaths<'_>, uri: &str) -> Result<(Url, Option<PathBuf>), JobError> {
        let url =
            Url::parse(uri).map_err(|error| JobError::invalid(format!("its URI cannot be read: {error}")))?;
        if url.scheme() == "file" {
            let path = url.to_file_path().map_err(|()| {
                JobError::invalid("a file: URI must name a path on the taker, as in file:///data/x")
            })?;
            paths.allow(&path).await?;
            return Ok((url, Some(path)));
        } else if url.scheme() == "s3" && !self.schemes.contains_key("s3") {
            self.buckets.allow(&url)?;
            return Ok((url, None));
        }
        self.hosts.allow(&url)?;
        if self.schemes.contains_key(url.scheme()) || proxies().next().is_some() {
            let (hosts, url) = (self.hosts.clone(), url.clone());
            off_thread(move || Ok(hosts.allow_resolved(&url))).await??;
        }
        Ok((url, None))
    }

    async fn in_time<T>(&self, transfer: impl Future<Output = Result<T, JobError>>) -> Result<T, JobError> {
        let most = self.limits.time.unwrap_or(units::LONGEST);
        let late = |_| {
            JobError::NotAllowed(format!(
                "its transfer passed this site's time limit of {}",
                units::format_duration(most)
            ))
        };
        tokio::time::timeout(most, Box::pin(transfer)).await.map_err(late)?
    }

    /// Downloads that are not cached go under `scratch`. With `is_damaged`, a cached copy is fetched anew.
    pub async fn get(
        &self,
        paths: &JobPaths<'_>,
        uri: &str,
        scratch: &Path,
        is_damaged: bool,
    ) -> Result<Fetched, JobError> {
        let ((url, local), scratch, account) =
            (self.allow(paths, uri).await?, scratch.to_owned(), paths.rights.account.clone());
        match (local, self.schemes.get(url.scheme()), url.scheme()) {
            (Some(path), ..) => Ok(Fetched::Path(path, None)),
            (None, Some(scheme), _) => {
                let make = move || {
                    let folder = private_folder(&scratch)?;
                    make_folder(folder.path(), account.as_ref()).map(|()| folder)
                };
                let folder = off_thread(make).await?;
                let path = folder.path().join("file");
                self.in_time(self.run(paths, &scheme.get, uri, &path))
                    .await
                    .map(|()| Fetched::Path(path, Some(folder)))
            }
            (None, None, "s3") => {
                let folder = off_thread(move || private_folder(&scratch)).await?;
                let path = folder.path().join("file");
                self.in_time(self.buckets.get(&url, &path)).await?;
                // Hand the folder over only after the download, so that the account cannot put a link where the taker writes.
                let hand_over = move || {
                    make_folder(folder.path(), account.as_ref()).map(|()| Fetched::Path(path, Some(folder)))
                };
                Ok(off_thread(hand_over).await?)
            }
            (None, None, "http" | "https") => {
                let http = (self.http(Direction::Get)?, self.limits.file_size);
                self.in_time(self.cache.get(http, (&paths.job.owner, &url), is_damaged))
                    .await
                    .map(Fetched::Web)
            }
            (None, None, other) => {
                Err(JobError::NotAllowed(format!("this site has no command for the scheme {other}")))
            }
        }
    }

    /// Sends a file to the path `below` the target, which may be empty. A target that ends in `/` is a folder.
    pub async fn put(
        &self,
        paths: &JobPaths<'_>,
        file: &Path,
        target: &str,
        below: &Path,
        creation: Creation,
    ) -> Result<(), JobError> {
        let mut uri = target.to_owned();
        let named = file.file_name().filter(|_| target.ends_with('/') && below.as_os_str().is_empty());
        for part in below.iter().chain(named) {
            let part = percent_encoding::percent_encode(part.as_encoded_bytes(), web::NOT_IN_A_NAME);
            uri = format!("{}/{part}", uri.trim_end_matches('/'));
        }
        let ((url, local), opened) = (self.allow(paths, &uri).await?, paths.open(file).await?);
        match (local, self.schemes.get(url.scheme()), url.scheme()) {
            (Some(path), ..) => {
                let file = file.to_owned();
                let storing = paths.rights.run(move |rights| {
                    if creation != Creation::Keep || !path.exists() {
                        copy_tree(rights, &file, &path, creation == Creation::Append, &Default::default())?;
                        [path.as_path(), path.parent().unwrap_or(&path)]
                            .iter()
                            .try_for_each(|path| File::open(path)?.sync_all())?;
                    }
                    Ok(())
                });
                Ok(storing.await?)
            }
            (None, Some(scheme), _) if creation == Creation::Overwrite => {
                self.in_time(self.run(paths, &scheme.put, &uri, file)).await
            }
            (None, None, "http" | "https") if creation != Creation::Append => {
                self.in_time(web::put(self.http(Direction::Put)?, &url, &opened, creation == Creation::Keep))
                    .await
            }
            (None, None, "s3") if creation != Creation::Append => {
                self.in_time(self.buckets.put(&url, opened, creation == Creation::Keep)).await
            }
            (None, _, other) => Err(JobError::NotAllowed(format!(
                "this site cannot write to {other}: with this CreationFlag"
            ))),
        }
    }

    /// Runs one of the site's commands, without a shell. It gets three tries.
    async fn run(
        &self,
        paths: &JobPaths<'_>,
        command: &[String],
        uri: &str,
        path: &Path,
    ) -> Result<(), JobError> {
        let values = Bindings::new(
            0,
            vec![("uri".into(), uri.into()), ("path".into(), path.to_string_lossy().into())],
        );
        let (program, arguments) = command
            .split_first()
            .ok_or_else(|| JobError::NotAllowed("this site has no command for this direction".into()))?;
        let mut failure = String::new();
        for pause in [0, 1, 3] {
            tokio::time::sleep(std::time::Duration::from_secs(pause)).await;
            let mut command = tool::command(std::slice::from_ref(program));
            command
                .args(arguments.iter().map(|argument| values.fill(argument)))
                .stdout(std::process::Stdio::null());
            if let Some(account) = &paths.rights.account {
                // The account can read the command's environment, so the command gets only the variables that a job gets.
                command
                    .uid(account.uid)
                    .gid(account.gid)
                    .current_dir("/")
                    .env_clear()
                    .envs(&self.env)
                    .envs(account.env());
            }
            match tool::run(command, b"", units::LONGEST).await {
                Ok(_) => return Ok(()),
                Err(said) => failure = said.to_string(),
            }
        }
        Err(JobError::Transfer(format!("the site's command {program}: {failure}")))
    }
}
