//! Transfers inputs and outputs from and to URIs outside the space, as far as the site allows.

use super::JobPaths;
use super::buckets::Buckets;
use super::hosts::{Hosts, proxies};
use super::inputs::copy_tree;
use super::web::{self, Direction};
use crate::Site;
use crate::host::account::make_folder;
use crate::host::disk::{off_thread, private_folder};
use crate::host::tool;
use crate::job::command;
use crate::site::Scheme;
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
    /// One for each direction, made on first use, since most takers never need them.
    http: [OnceLock<Result<reqwest::Client, String>>; 2],
}

/// The file or folder that was fetched from a URI.
pub enum Fetched {
    File(File),
    /// A file or a folder, with the temporary folder that holds it, if any.
    Path(PathBuf, Option<TempDir>),
}

impl Uris {
    pub fn new(site: &Site, access: &Access) -> Self {
        Self {
            hosts: Hosts::new(site),
            buckets: Buckets::new(site),
            schemes: site.staging.schemes.clone(),
            env: command::inherited_env(site),
            ca: access.authorities().ok().flatten(),
            limits: site.limits.clone(),
            http: Default::default(),
        }
    }

    fn http(&self, direction: Direction) -> Result<&reqwest::Client, String> {
        self.http[direction as usize]
            .get_or_init(|| web::client(self.hosts.clone(), self.ca.as_deref(), direction))
            .as_ref()
            .map_err(Clone::clone)
    }

    /// Checks that a URI is allowed. Returns it parsed, with the path of a `file:` URI. Errors never quote it: it may hold a
    /// password.
    pub async fn allow(&self, places: &JobPaths<'_>, uri: &str) -> Result<(Url, Option<PathBuf>), String> {
        let url = Url::parse(uri).map_err(|error| format!("its URI cannot be read: {error}"))?;
        if url.scheme() == "file" {
            let path = url
                .to_file_path()
                .map_err(|()| "a file: URI must name a path on the taker, as in file:///data/x")?;
            return places.allow(&path).await.map(|()| (url, Some(path)));
        } else if url.scheme() == "s3" && !self.schemes.contains_key("s3") {
            self.buckets.allow(&url)?;
            return Ok((url, None));
        }
        self.hosts.allow(&url).map_err(|refusal| refusal.to_string())?;
        if self.schemes.contains_key(url.scheme()) || proxies().next().is_some() {
            let (hosts, url) = (self.hosts.clone(), url.clone());
            off_thread(move || hosts.allow_resolved(&url).map_err(|refusal| refusal.to_string())).await?;
        }
        Ok((url, None))
    }

    async fn in_time<T>(&self, transfer: impl Future<Output = Result<T, String>>) -> Result<T, String> {
        let most = self.limits.time.unwrap_or(units::LONGEST);
        let late =
            |_| format!("its transfer passed this site's time limit of {}", units::format_duration(most));
        tokio::time::timeout(most, Box::pin(transfer)).await.map_err(late)?
    }

    /// Downloads go under `scratch`.
    pub async fn get(&self, places: &JobPaths<'_>, uri: &str, scratch: &Path) -> Result<Fetched, String> {
        let ((url, local), scratch, account) =
            (self.allow(places, uri).await?, scratch.to_owned(), places.rights.account.clone());
        match (local, self.schemes.get(url.scheme()), url.scheme()) {
            (Some(path), ..) => Ok(Fetched::Path(path, None)),
            (None, Some(scheme), _) => {
                let make = move || {
                    let folder = private_folder(&scratch)?;
                    make_folder(folder.path(), account.as_ref()).map(|()| folder)
                };
                let folder = off_thread(move || make().map_err(|error| error.to_string())).await?;
                let path = folder.path().join("file");
                self.in_time(self.run(places, &scheme.get, uri, &path))
                    .await
                    .map(|()| Fetched::Path(path, Some(folder)))
            }
            (None, None, "s3") => {
                let folder =
                    off_thread(move || private_folder(&scratch).map_err(|error| error.to_string())).await?;
                let path = folder.path().join("file");
                self.in_time(self.buckets.get(&url, &path)).await?;
                // Hand the folder over only after the download, so that the account cannot put a link where the taker writes.
                let hand_over = move || {
                    make_folder(folder.path(), account.as_ref()).map(|()| Fetched::Path(path, Some(folder)))
                };
                off_thread(|| hand_over().map_err(|error| error.to_string())).await
            }
            (None, None, "http" | "https") => {
                let file =
                    off_thread(|| tempfile::tempfile_in(scratch).map_err(|error| error.to_string())).await?;
                self.in_time(web::get(self.http(Direction::Get)?, &url, file, self.limits.file_size))
                    .await
                    .map(Fetched::File)
            }
            (None, None, other) => Err(format!("this site has no command for the scheme {other}")),
        }
    }

    /// Sends a file to the path `below` the target, which may be empty. A target that ends in `/` is a folder.
    pub async fn put(
        &self,
        places: &JobPaths<'_>,
        file: &Path,
        target: &str,
        below: &Path,
        creation: Creation,
    ) -> Result<(), String> {
        let mut uri = target.to_owned();
        let named = file.file_name().filter(|_| target.ends_with('/') && below.as_os_str().is_empty());
        for part in below.iter().chain(named) {
            let part = percent_encoding::percent_encode(part.as_encoded_bytes(), web::NOT_IN_A_NAME);
            uri = format!("{}/{part}", uri.trim_end_matches('/'));
        }
        let ((url, local), opened) = (self.allow(places, &uri).await?, places.open(file).await?);
        match (local, self.schemes.get(url.scheme()), url.scheme()) {
            (Some(path), ..) => {
                let file = file.to_owned();
                let storing = places.rights.run(move |rights| {
                    if creation != Creation::Keep || !path.exists() {
                        copy_tree(rights, &file, &path, creation == Creation::Append, &Default::default())?;
                        [path.as_path(), path.parent().unwrap_or(&path)]
                            .iter()
                            .try_for_each(|path| File::open(path)?.sync_all())?;
                    }
                    Ok(())
                });
                storing.await
            }
            (None, Some(scheme), _) if creation == Creation::Overwrite => {
                self.in_time(self.run(places, &scheme.put, &uri, file)).await
            }
            (None, None, "http" | "https") if creation != Creation::Append => {
                self.in_time(web::put(self.http(Direction::Put)?, &url, &opened, creation == Creation::Keep))
                    .await
            }
            (None, None, "s3") if creation != Creation::Append => {
                self.in_time(self.buckets.put(&url, opened, creation == Creation::Keep)).await
            }
            (None, _, other) => Err(format!("this site cannot write to {other}: with this CreationFlag")),
        }
    }

    /// Runs one of the site's commands, without a shell. It gets three tries.
    async fn run(
        &self,
        places: &JobPaths<'_>,
        command: &[String],
        uri: &str,
        path: &Path,
    ) -> Result<(), String> {
        let values = Bindings::new(
            0,
            vec![("uri".into(), uri.into()), ("path".into(), path.to_string_lossy().into())],
        );
        let (program, arguments) =
            command.split_first().ok_or("this site has no command for this direction")?;
        let mut failure = String::new();
        for pause in [0, 1, 3] {
            tokio::time::sleep(std::time::Duration::from_secs(pause)).await;
            let mut command = tool::command(std::slice::from_ref(program));
            command
                .args(arguments.iter().map(|argument| values.fill(argument)))
                .stdout(std::process::Stdio::null());
            if let Some(account) = &places.rights.account {
                // The account can read the command's environment, so the command gets only the variables that a job gets.
                command
                    .uid(account.uid)
                    .gid(account.gid)
                    .current_dir("/")
                    .env_clear()
                    .envs(&self.env)
                    .envs(command::account_env(account));
            }
            match tool::run(command, b"", units::LONGEST).await {
                Ok(_) => return Ok(()),
                Err(said) => failure = said,
            }
        }
        Err(format!("the site's command {program}: {failure}"))
    }
}
