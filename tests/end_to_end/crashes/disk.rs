//! A file system in memory that knows what was synced, and so what a kill or a power cut can leave.
//!
//! It promises only what POSIX does, and that a rename is atomic. A sync of a file does not cover its name.

use super::trace::Call;
use fastrand::Rng;
use sha2::{Digest, Sha256};
use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs;
use std::os::unix::{ffi::OsStrExt, fs::DirBuilderExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

const SECTOR: usize = 512;
/// It holds room and no data, and has megabytes.
const RESERVE: &str = "reserve";
/// A symbolic link is kept as a file with this before its target.
const LINK: &[u8] = b"\0link to ";

/// Each file with its bytes, and each folder with none.
#[derive(Clone, Default, PartialEq)]
pub struct Image(pub BTreeMap<PathBuf, Option<Vec<u8>>>);

impl Image {
    pub fn read(root: &Path) -> Self {
        let entries = walkdir::WalkDir::new(root).min_depth(1).into_iter().map(Result::unwrap);
        let paths = entries.map(walkdir::DirEntry::into_path).filter(|path| !path.ends_with(RESERVE));
        let bytes = |path: &Path| match path.read_link() {
            Ok(target) => Some([LINK, target.as_os_str().as_bytes()].concat()),
            Err(_) => fs::read(path).ok(),
        };
        Self(paths.map(|path| (path.strip_prefix(root).unwrap().into(), bytes(&path))).collect())
    }

    /// Replaces all in a folder.
    pub fn write(&self, root: &Path) {
        fs::remove_dir_all(root).ok();
        fs::create_dir(root).unwrap();
        for (path, bytes) in self.0.iter().map(|(path, bytes)| (root.join(path), bytes)) {
            match bytes.as_deref().map(|bytes| (bytes, bytes.strip_prefix(LINK))) {
                None => fs::DirBuilder::new().mode(0o700).create(path),
                Some((_, Some(target))) => {
                    std::os::unix::fs::symlink(std::ffi::OsStr::from_bytes(target), path)
                }
                Some((bytes, None)) => fs::write(path, bytes),
            }
            .unwrap();
        }
    }

    pub fn has(&self, path: &str) -> bool {
        self.0.contains_key(Path::new(path))
    }

    /// Equal for images that differ only in the audit log, or in temporary files that nothing reads again.
    pub fn digest(&self) -> [u8; 32] {
        let mut digest = Sha256::new();
        let is_unread = |path: &Path| {
            path.iter().any(|name| name == "audit" || name.as_encoded_bytes().starts_with(b".tmp"))
        };
        for (path, bytes) in self.0.iter().filter(|(path, _)| !is_unread(path)) {
            digest.update(path.as_os_str().as_encoded_bytes());
            digest.update(bytes.as_ref().map_or(usize::MAX, Vec::len).to_le_bytes());
            // An access file has another port at each start.
            let is_whole_access =
                path.ends_with("access.toml") && bytes.as_ref().is_some_and(|bytes| !bytes.contains(&0));
            digest.update(bytes.as_deref().filter(|_| !is_whole_access).unwrap_or_default());
        }
        digest.finalize().into()
    }
}

/// Files and folders are numbered, and the root has 0.
type Node = usize;

#[derive(Clone)]
enum Change {
    /// Names in folders come or go, all at once.
    Names(Vec<(Node, OsString, Option<Node>)>),
    Write(Node, usize, Arc<[u8]>),
    Resize(Node, usize),
}

impl Change {
    fn is_on(&self, node: Node) -> bool {
        match self {
            Self::Names(names) => names.iter().any(|(folder, ..)| *folder == node),
            Self::Write(file, ..) | Self::Resize(file, _) => *file == node,
        }
    }
}

/// What becomes of the changes that were not synced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Crash {
    /// All stay, and are still not synced.
    Kill,
    LoseAll,
    /// The names stay.
    LoseData,
    /// Each change and each sector stays by chance, from this seed. A file may grow without its bytes.
    Tear(u64),
}

#[derive(Clone)]
pub struct Disk {
    /// Each with the number of its call, or with none once it is synced.
    changes: Vec<(Change, Option<usize>)>,
    calls: usize,
    is_folder: Vec<bool>,
    names: BTreeMap<(Node, OsString), Node>,
    /// For each file its size, and where the next write goes.
    files: HashMap<Node, (usize, usize)>,
}

fn set_names(all: &mut BTreeMap<(Node, OsString), Node>, names: &[(Node, OsString, Option<Node>)]) {
    for (folder, name, node) in names.iter().cloned() {
        match node {
            Some(node) => all.insert((folder, name), node),
            None => all.remove(&(folder, name)),
        };
    }
}

impl Disk {
    /// With all of an image synced.
    pub fn with(image: &Image) -> Self {
        let mut disk = Self {
            changes: Vec::new(),
            calls: 0,
            is_folder: vec![true],
            names: BTreeMap::new(),
            files: HashMap::new(),
        };
        for (path, bytes) in &image.0 {
            let node = disk.create(path, bytes.is_none());
            bytes.iter().for_each(|bytes| disk.write(node, 0, bytes));
        }
        disk.changes.iter_mut().for_each(|(_, call)| *call = None);
        disk
    }

    fn find(&self, path: &Path) -> Option<Node> {
        path.iter().try_fold(0, |folder, name| self.names.get(&(folder, name.into())).copied())
    }

    fn node(&self, path: &Path) -> Node {
        self.find(path)
            .unwrap_or_else(|| panic!("the trace does not show where {} comes from", path.display()))
    }

    fn name(&self, path: &Path, node: Option<Node>) -> (Node, OsString, Option<Node>) {
        (self.node(path.parent().unwrap()), path.file_name().unwrap().into(), node)
    }

    fn change(&mut self, change: Change) {
        match &change {
            Change::Names(names) => set_names(&mut self.names, names),
            Change::Write(file, offset, bytes) => {
                let (size, _) = self.files.entry(*file).or_default();
                *size = (offset + bytes.len()).max(*size);
            }
            Change::Resize(file, size) => self.files.entry(*file).or_default().0 = *size,
        }
        self.changes.push((change, Some(self.calls)));
    }

    fn create(&mut self, path: &Path, is_folder: bool) -> Node {
        let node = self.is_folder.len();
        self.is_folder.push(is_folder);
        self.change(Change::Names(vec![self.name(path, Some(node))]));
        node
    }

    fn write(&mut self, file: Node, offset: usize, bytes: &[u8]) {
        self.change(Change::Write(file, offset, bytes.into()));
    }

    fn file(&mut self, path: &Path) -> (Node, &mut (usize, usize)) {
        let node = self.node(path);
        (node, self.files.entry(node).or_default())
    }

    /// Tells whether a crash could now leave something else than before.
    pub fn apply(&mut self, call: &Call) -> bool {
        self.calls += 1;
        let count = self.changes.len();
        match call {
            Call::Output(_) => {}
            Call::Open { path, .. } | Call::Resize(path, _) | Call::Sync(path, _)
                if path.ends_with(RESERVE) => {}
            Call::Open { path, creates, truncates, appends } => {
                if *creates && self.find(path).is_none() {
                    self.create(path, false);
                }
                let (node, (size, position)) = self.file(path);
                *position = if *appends && !truncates { *size } else { 0 };
                if *truncates && *size > 0 {
                    self.change(Change::Resize(node, 0));
                }
            }
            Call::MakeFolder(path) => _ = self.create(path, true),
            Call::Write(path, offset, bytes) => {
                let (node, (_, position)) = self.file(path);
                let offset = offset.unwrap_or_else(|| std::mem::replace(position, *position + bytes.len()));
                self.write(node, offset, bytes);
            }
            Call::Seek(path, position) => self.file(path).1.1 = *position,
            Call::Resize(path, size) => self.change(Change::Resize(self.node(path), *size)),
            Call::PunchHole(path, offset, length) => {
                let (node, (size, _)) = self.file(path);
                let zeros = vec![0; size.saturating_sub(*offset).min(*length)];
                (!zeros.is_empty()).then(|| self.write(node, *offset, &zeros));
            }
            Call::Rename(from, to) => {
                self.change(Change::Names(vec![self.name(from, None), self.name(to, Some(self.node(from)))]))
            }
            Call::Link(from, to) => self.change(Change::Names(vec![self.name(to, Some(self.node(from)))])),
            Call::Adopt(path, bytes) => {
                let node = self.create(path, false);
                self.write(node, 0, bytes);
            }
            Call::Symlink(path, target) => {
                let node = self.create(path, false);
                // Its target comes with its name.
                self.changes.push((Change::Write(node, 0, [LINK, target].concat().into()), None));
            }
            Call::Remove(path) => self.change(Change::Names(vec![self.name(path, None)])),
            Call::Sync(path, meanwhile) => {
                let (node, began) = (self.node(path), self.calls - meanwhile);
                let covered = self.changes.iter_mut().filter(|(change, _)| change.is_on(node));
                return covered.filter_map(|(_, call)| call.take_if(|call| *call < began)).count() > 0;
            }
        }
        self.changes.len() > count
    }

    pub fn image(&self, crash: Crash) -> Image {
        let mut random = Rng::with_seed(if let Crash::Tear(seed) = crash { seed } else { 0 });
        let (mut names, mut files) = (BTreeMap::new(), HashMap::<Node, Vec<u8>>::new());
        for (change, unsynced) in &self.changes {
            let crash = if unsynced.is_some() { crash } else { Crash::Kill };
            let stays = match crash {
                Crash::Kill => true,
                Crash::LoseAll => false,
                Crash::LoseData => matches!(change, Change::Names(_)),
                Crash::Tear(_) => random.u8(..3) > 0,
            };
            match change {
                _ if !stays => {}
                Change::Names(changed) => set_names(&mut names, changed),
                Change::Resize(file, size) => {
                    let file = files.entry(*file).or_default();
                    file.truncate(*size);
                    file.extend_from_slice(&vec![0; size - file.len()]);
                }
                Change::Write(file, offset, bytes) => {
                    let (file, end) = (files.entry(*file).or_default(), offset + bytes.len());
                    let (is_torn, old_size) = (crash != Crash::Kill && random.bool(), file.len());
                    file.extend_from_slice(&vec![0; end.saturating_sub(old_size)]);
                    let mut start = *offset;
                    while start < end {
                        let next = if is_torn { (start + 1).next_multiple_of(SECTOR).min(end) } else { end };
                        if !is_torn || random.bool() {
                            file[start..next].copy_from_slice(&bytes[start - offset..next - offset]);
                        }
                        start = next;
                    }
                    if is_torn && random.bool() {
                        file.truncate(random.usize(..=end).next_multiple_of(SECTOR).max(old_size));
                    }
                }
            }
        }
        let (mut image, mut folders) = (Image::default(), vec![(0, PathBuf::new())]);
        while let Some((folder, path)) = folders.pop() {
            for ((_, name), node) in names.range((folder, OsString::new())..(folder + 1, OsString::new())) {
                folders.extend(self.is_folder[*node].then(|| (*node, path.join(name))));
                let bytes = (!self.is_folder[*node]).then(|| files.get(node).cloned().unwrap_or_default());
                image.0.insert(path.join(name), bytes);
            }
        }
        image
    }

    /// The disk that the next start finds.
    pub fn after(&self, crash: Crash) -> Self {
        if crash == Crash::Kill { self.clone() } else { Self::with(&self.image(crash)) }
    }
}
