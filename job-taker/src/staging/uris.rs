//! Sources and targets outside the space, within what the site allows.

use super::inputs::copy_tree;
use super::{off_thread, web};
use crate::site::Staging;
use reqwest::Url;
use space_client::Access;
use space_model::spec::{Bindings, Creation};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, OnceLock};

pub struct Uris {
    policy: Arc<Staging>,
    /// Made on first use, since most takers never need it.
    http: OnceLock<Result<reqwest::Client, String>>,
}

/// A file or folder that holds what a URI names.
pub enum Fetched {
    Local(PathBuf),
    Downloaded(tempfile::TempDir),
}

impl Fetched {
    pub fn path(&self) -> PathBuf {
        match self {
            Self::Local(path) => path.clone(),
            Self::Downloaded(folder) => folder.path().join("file"),
        }
    }
}

fn allows_host(policy: &Staging, url: &Url) -> Result<(), String> {
    let host = url.host_str().unwrap_or_default();
    let admits = |allowed: &String| {
        allowed.eq_ignore_ascii_case(host)
            || allowed
                .strip_prefix('*')
                .is_some_and(|ending| ending.starts_with('.') && host.ends_with(ending))
    };
    if policy.hosts.as_ref().is_some_and(|hosts| !hosts.iter().any(admits)) {
        return Err(format!("this site does not allow staging with the host \"{host}\""));
    }
    Ok(())
}

/// Follows the links in as much of a path as exists.
fn real_path(path: &Path) -> PathBuf {
    let real = path
        .ancestors()
        .find_map(|known| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?)));
    real.unwrap_or_else(|| path.into())
}

fn allows_path(policy: &Staging, path: &Path) -> Result<(), String> {
    let Some(folders) = &policy.folders else { return Ok(()) };
    let real = real_path(path);
    if real.components().any(|part| part == std::path::Component::ParentDir)
        || !folders.iter().any(|folder| real.starts_with(real_path(folder)))
    {
        return Err(format!("this site does not allow staging with {}", path.display()));
    }
    Ok(())
}

impl Uris {
    pub fn new(policy: Staging) -> Self {
        Self { policy: Arc::new(policy), http: OnceLock::new() }
    }

    pub async fn allow_path(&self, path: &Path) -> Result<(), String> {
        let (policy, path) = (self.policy.clone(), path.to_owned());
        off_thread(move || allows_path(&policy, &path)).await
    }

    fn http(&self) -> Result<&reqwest::Client, String> {
        let policy = self.policy.clone();
        self.http
            .get_or_init(|| web::client(move |url| allows_host(&policy, url)))
            .as_ref()
            .map_err(Clone::clone)
    }

    /// The URL, and its path if it is a `file:` one. Messages never quote it, as it may hold a password.
    fn admit(&self, uri: &str) -> Result<(Url, Option<PathBuf>), String> {
        let url = Url::parse(uri).map_err(|error| format!("its URI cannot be read: {error}"))?;
        if url.scheme() != "file" {
            return allows_host(&self.policy, &url).map(|()| (url, None));
        }
        let path = url
            .to_file_path()
            .map_err(|()| "a file: URI must name a path on the taker, as in file:///data/x")?;
        Ok((url, Some(path)))
    }

    pub async fn allow(&self, uri: &str) -> Result<(), String> {
        match self.admit(uri)? {
            (_, Some(path)) => self.allow_path(&path).await,
            (_, None) => Ok(()),
        }
    }

    /// Downloads go into a folder under `scratch`.
    pub async fn get(&self, uri: &str, scratch: &Path) -> Result<Fetched, String> {
        let (url, local) = self.admit(uri)?;
        if let Some(path) = local {
            let policy = self.policy.clone();
            return off_thread(move || {
                allows_path(&policy, &path)?;
                let mut links = walkdir::WalkDir::new(&path)
                    .follow_links(true)
                    .into_iter()
                    .flatten()
                    .filter(|entry| entry.path_is_symlink());
                links.try_for_each(|link| allows_path(&policy, link.path())).map(|()| Fetched::Local(path))
            })
            .await;
        }
        let fetched = Fetched::Downloaded(tempfile::tempdir_in(scratch).map_err(|error| error.to_string())?);
        match (self.policy.schemes.get(url.scheme()), url.scheme()) {
            (Some(scheme), _) => run(&scheme.get, uri, &fetched.path()).await?,
            (None, "http" | "https") => web::get(self.http()?, &url, &fetched.path()).await?,
            (None, other) => return Err(format!("this site has no command for the scheme {other}")),
        }
        Ok(fetched)
    }

    /// Sends a file to the path `below` the target, which may be empty. A target that ends in `/` is a folder.
    pub async fn put(
        &self,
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
        let (url, local) = self.admit(&uri)?;
        match (local, self.policy.schemes.get(url.scheme()), url.scheme()) {
            (Some(path), ..) => {
                self.allow_path(&path).await?;
                let file = file.to_owned();
                let store = move || {
                    if creation != Creation::Keep || !path.exists() {
                        copy_tree(&file, &path, creation == Creation::Append, &Default::default())?;
                        [path.as_path(), path.parent().unwrap_or(&path)]
                            .iter()
                            .try_for_each(|path| std::fs::File::open(path)?.sync_all())?;
                    }
                    Ok(())
                };
                off_thread(move || store().map_err(|error: std::io::Error| error.to_string())).await
            }
            (None, Some(scheme), _) if creation == Creation::Overwrite => run(&scheme.put, &uri, file).await,
            (None, None, "http" | "https") if creation != Creation::Append => {
                web::put(self.http()?, &url, file, creation == Creation::Keep).await
            }
            (None, _, other) => Err(format!("this site cannot write to {other}: with this CreationFlag")),
        }
    }
}

/// Runs one of the site's commands, without a shell. It gets three tries.
async fn run(command: &[String], uri: &str, path: &Path) -> Result<(), String> {
    let values =
        Bindings::new(0, vec![("uri".into(), uri.into()), ("path".into(), path.to_string_lossy().into())]);
    let (program, arguments) = command.split_first().ok_or("this site has no command for this direction")?;
    let mut command = tokio::process::Command::new(program);
    command
        .args(arguments.iter().map(|argument| values.fill(argument)))
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .kill_on_drop(true);
    Access::VARIABLES.iter().for_each(|name| _ = command.env_remove(name));
    let mut failure = String::new();
    for pause in [0, 1, 3] {
        tokio::time::sleep(std::time::Duration::from_secs(pause)).await;
        let started = command
            .spawn()
            .map_err(|error| format!("the site's command {program} cannot be started: {error}"))?;
        let output = started.wait_with_output().await.map_err(|error| error.to_string())?;
        if output.status.success() {
            return Ok(());
        }
        let said = String::from_utf8_lossy(&output.stderr);
        failure = format!(
            "the site's command {program} failed ({}): {}",
            output.status,
            said.lines().last().unwrap_or_default()
        );
    }
    Err(failure)
}
