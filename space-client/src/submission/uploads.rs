//! Collects and uploads the files that a submission needs. Each is hashed once, and sent only if the server lacks it.

use super::context::Context;
use super::software::Resolved;
use crate::error::{ErrorContext, Result};
use crate::{Client, Id, Source, hash_file};
use futures_util::{StreamExt, TryStreamExt, stream};
use space_model::service::ServiceList;
use space_model::spec::{Tree, TreeEntry};
use space_model::{invalid, limits};
use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tempfile::TempDir;

/// Per-job files up to this size are inlined in the batch, which saves a request and a disk write for each.
const SMALL: u64 = 4 << 10;
const SMALL_TOTAL: u64 = 64 << 20;
const AT_ONCE: usize = 8;

/// Files and folders that jobs will need. Adding one gives its source, and [`Self::send`] uploads what the server lacks.
pub struct Uploads {
    /// None in a dry run, and for a server that has not started yet.
    client: Option<Client>,
    is_dry: bool,
    /// Whether an input is the result of an earlier job.
    pub(super) has_results: bool,
    sources: HashMap<PathBuf, Source>,
    by_hash: HashMap<String, PathBuf>,
    scratch: Vec<TempDir>,
    small_bytes: u64,
    services: Option<ServiceList>,
    /// Each image or environment as it was given, with what it has become. So a tag is looked up once for all jobs.
    pub(super) software: HashMap<PathBuf, Resolved>,
    /// Uploads that were sent for earlier jobs of the batch, whose folders these jobs may have too.
    earlier: Option<Arc<Uploads>>,
    /// The total size of the files that were added for upload.
    pub bytes: u64,
}

impl Uploads {
    /// Without a client, files are only checked to exist.
    pub fn new(client: Option<Client>) -> Self {
        Self {
            is_dry: client.is_none(),
            has_results: false,
            client,
            sources: HashMap::new(),
            by_hash: HashMap::new(),
            scratch: Vec::new(),
            small_bytes: 0,
            services: None,
            software: HashMap::new(),
            earlier: None,
            bytes: 0,
        }
    }

    /// Reads files for a new server, which has no results or named data to refer to.
    pub(super) fn for_new_server() -> Self {
        Self { is_dry: false, ..Self::new(None) }
    }

    pub(super) fn after(earlier: Arc<Self>) -> Self {
        let client = earlier.client.clone();
        Self {
            is_dry: earlier.is_dry,
            software: earlier.software.clone(),
            earlier: Some(earlier),
            ..Self::new(client)
        }
    }

    /// Keeps a folder until the files are sent.
    pub(super) fn keep(&mut self, folder: Option<TempDir>) {
        self.scratch.extend(folder);
    }

    /// Inlines only as much as leaves room for the jobs in one request.
    pub(super) fn limit_to_one_request(&mut self) {
        self.small_bytes = SMALL_TOTAL - limits::BODY_BYTES as u64 / 4;
    }

    pub(super) fn is_dry(&self) -> bool {
        self.is_dry
    }

    /// An empty folder that lasts until the files are sent.
    pub(super) fn scratch(&mut self) -> Result<PathBuf> {
        let folder = tempfile::tempdir().within("no temporary folder can be made")?;
        let path = folder.path().to_owned();
        self.scratch.push(folder);
        Ok(path)
    }

    async fn add_file(&mut self, path: &Path, mode: Option<u32>) -> Result<Source> {
        let file = hash_file(path).await?;
        self.by_hash.insert(file.hash.clone(), path.into());
        Ok(Source::file(file.hash, mode))
    }

    /// The source for a file or folder. Links are followed.
    pub async fn add(&mut self, path: &Path, context: &Context) -> Result<Source> {
        // `./a` and `a` are one file.
        let whole = Path::new(".").join(context.locate(path));
        if let Some(source) = self.sources.get(&whole) {
            return Ok(source.clone());
        }
        let metadata = std::fs::metadata(&whole).within(format_args!("the input {}", path.display()))?;
        let source = match metadata.file_type() {
            kind if !kind.is_dir() && !kind.is_file() => {
                invalid!(
                    "the input {} is neither a file nor a folder; save it to a file first",
                    path.display()
                )
            }
            _ if self.is_dry() => Source::inline(Vec::new(), None),
            kind if kind.is_dir() => Box::pin(self.add_folder(path, context)).await?,
            _ => {
                self.bytes += metadata.len();
                self.add_file(&context.locate(path), Some(metadata.permissions().mode() & 0o777)).await?
            }
        };
        self.sources.insert(whole, source.clone());
        Ok(source)
    }

    /// The source for a file that only one of many jobs needs.
    pub(super) async fn add_one_of_many(&mut self, path: &Path, context: &Context) -> Result<String> {
        let located = context.locate(path);
        match std::fs::metadata(&located) {
            Ok(metadata)
                if !self.is_dry()
                    && metadata.is_file()
                    && metadata.len() <= SMALL
                    && self.small_bytes < SMALL_TOTAL =>
            {
                self.small_bytes += metadata.len();
                let bytes = std::fs::read(located).within(path.display())?;
                Ok(Source::inline(bytes, Some(metadata.permissions().mode() & 0o777)).to_string())
            }
            _ => Ok(self.add(path, context).await?.to_string()),
        }
    }

    async fn add_folder(&mut self, root: &Path, context: &Context) -> Result<Source> {
        let (mut tree, located) = (Tree::new(), context.locate(root));
        for entry in walkdir::WalkDir::new(&located).follow_links(true).min_depth(1) {
            let entry = entry.within(format_args!("the input {}", root.display()))?;
            let below = entry.path().strip_prefix(&located).unwrap_or(entry.path());
            let path = root.join(below);
            let Some(name) = below.to_str() else {
                invalid!("the name of {} is not UTF-8; rename it", path.display());
            };
            let described = match entry.file_type().is_dir() {
                true => {
                    TreeEntry::Folder(entry.metadata().within(path.display())?.permissions().mode() & 0o777)
                }
                false => TreeEntry::File(self.add(&path, context).await?.to_string()),
            };
            tree.insert(name.into(), described);
        }
        self.add_tree(&tree, root).await
    }

    /// Where the file with this hash lies, if it was added.
    pub(super) fn path_of(&self, hash: &str) -> Option<&Path> {
        self.by_hash.get(hash).map(PathBuf::as_path)
    }

    /// The listing of a folder that was added earlier.
    pub(super) fn tree(&self, hash: &str) -> Option<Tree> {
        let Some(path) = self.by_hash.get(hash) else { return self.earlier.as_ref()?.tree(hash) };
        serde_json::from_slice(&std::fs::read(path).ok()?).ok()
    }

    /// The source for a folder made of files that were already added. `root` is its name in messages.
    pub(super) async fn add_tree(&mut self, tree: &Tree, root: &Path) -> Result<Source> {
        let json = serde_json::to_vec(tree).map_err(std::io::Error::other).within(root.display())?;
        if json.len() > limits::TREE_BYTES {
            let (root, limit) = (root.display(), space_model::units::format_size(limits::TREE_BYTES as u64));
            invalid!(
                "{root} holds too many files: their list passes the limit of {limit}; pack them into an archive"
            );
        }
        let list = self.scratch()?.join("tree");
        std::fs::write(&list, json).within(list.display())?;
        Ok(Source::tree(self.add_file(&list, None).await?.hash().unwrap_or_default().into()))
    }

    fn without_server(&self) -> Result<String> {
        if !self.is_dry {
            invalid!("job: and data: name files on a server, and --local uses none; give a path instead");
        }
        Ok("data:,".into())
    }

    pub(super) async fn result(&mut self, id: Id, path: Option<&str>) -> Result<String> {
        self.has_results = true;
        match &self.client {
            Some(client) => Ok(client.source_of(id, path).await?.source),
            None => self.without_server(),
        }
    }

    /// The services on offer, which are asked for again only if this one is missing. None without a server.
    pub(super) async fn services(&mut self, title: &str, sites: &[String]) -> Result<Option<&ServiceList>> {
        let is_known = self.services.as_ref().is_some_and(|list| list.find(title, sites).is_ok());
        match &self.client {
            Some(client) if !is_known => self.services = Some(client.service_list_for(title, sites).await?),
            None if !self.is_dry => {
                invalid!("a service is offered through a server, and --local uses none")
            }
            _ => {}
        }
        Ok(self.services.as_ref())
    }

    pub(super) async fn named(&self, name: &str) -> Result<String> {
        match &self.client {
            Some(client) => Ok(client.data(name).await?.source),
            None => self.without_server(),
        }
    }

    /// Uploads the files that the server does not have.
    pub async fn send(&self, client: &Client) -> Result<()> {
        let missing = client.missing_files(self.by_hash.keys().cloned().collect()).await?;
        let files = missing.into_iter().filter_map(|hash| Some((self.by_hash.get(&hash)?.clone(), hash)));
        let upload = |(path, hash): (PathBuf, String)| async move {
            client.upload(&path, Some(&hash)).await.map(drop)
        };
        stream::iter(files).map(upload).buffer_unordered(AT_ONCE).try_collect().await
    }
}
