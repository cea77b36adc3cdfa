//! Writes files below a root folder, which no name or symbolic link can escape. A partly written file is removed, and a file
//! that already has the right contents is left alone.

use super::body::{Body, SaveError};
use super::create_part_file;
use space_client::Content;
use space_model::id::check_inside;
use space_model::job::file_name::decode;
use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

/// Read from `/proc`, because the `umask` system call reads the mask only by changing it, which affects other threads.
pub static UMASK: LazyLock<u32> = LazyLock::new(|| {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = |line: &str| u32::from_str_radix(line.strip_prefix("Umask:")?.trim(), 8).ok();
    status.lines().find_map(mask).unwrap_or(0o022)
});

/// What a saved file may replace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Replace {
    Nothing,
    /// A file or link with the same name.
    Files,
    /// Also a folder with the same name, and a file or link where a parent folder is needed. These are moved aside.
    Anything,
}

#[derive(Clone, Copy, Default)]
pub struct Attributes {
    pub mode: Option<u32>,
    /// Nanoseconds since 1970.
    pub modified: Option<i64>,
}

impl Attributes {
    pub fn of(content: &Content) -> Self {
        Self { mode: content.mode, modified: content.modified }
    }

    fn permissions(self) -> u32 {
        self.mode.unwrap_or(0o666) & 0o777
    }

    /// Errors are ignored: some file systems store no times or modes, and the file is still worth saving.
    fn set_time(self, file: &File) {
        let time = self.modified.and_then(|nanos| match Duration::from_nanos(nanos.unsigned_abs()) {
            distance if nanos < 0 => SystemTime::UNIX_EPOCH.checked_sub(distance),
            distance => SystemTime::UNIX_EPOCH.checked_add(distance),
        });
        time.map(|time| file.set_modified(time));
    }

    /// Sets the time and mode of an existing file or folder. A folder keeps its inherited setgid bit.
    fn apply(self, path: &Path) {
        let flags = rustix::fs::OFlags::NOFOLLOW.bits().cast_signed();
        let Ok(file) = File::options().read(true).custom_flags(flags).open(path) else { return };
        self.set_time(&file);
        if let (Some(_), Ok(metadata)) = (self.mode, file.metadata()) {
            let inherited = if metadata.is_dir() { metadata.mode() & 0o2000 } else { 0 };
            file.set_permissions(Permissions::from_mode(self.permissions() & !*UMASK | inherited)).ok();
        }
    }
}

pub struct Folder {
    pub root: PathBuf,
    pub written: u64,
    pub unchanged: u64,
    /// The hidden folder that [`Self::move_aside`] moves things into, once it exists.
    pub aside: Option<PathBuf>,
    /// The folder of the last saved file. Its path is known to contain no symbolic link.
    checked: Option<PathBuf>,
    /// The folders that were made since [`Self::finish_folders`].
    made: HashSet<PathBuf>,
    /// The folders whose mode and time are still to be set.
    unfinished: Vec<(PathBuf, Attributes)>,
}

impl Folder {
    pub fn new(root: PathBuf) -> Self {
        let (made, unfinished) = Default::default();
        Self { root, written: 0, unchanged: 0, aside: None, checked: None, made, unfinished }
    }

    /// The path below the root for a file name.
    pub fn path(&self, name: &str) -> PathBuf {
        let (name, mut path) = (decode(name), self.root.clone());
        path.extend(Path::new(&name).components().filter(|part| matches!(part, Component::Normal(_))));
        path
    }

    /// Moves something to the same path in a hidden folder. Nothing is deleted, since it may be the user's own.
    pub fn move_aside(&mut self, path: &Path) -> io::Result<()> {
        let aside = match &self.aside {
            Some(aside) => aside,
            None => {
                self.aside.insert(tempfile::Builder::new().prefix(".stale-").tempdir_in(&self.root)?.keep())
            }
        };
        let target = aside.join(path.strip_prefix(&self.root).map_err(io::Error::other)?);
        fs::create_dir_all(target.parent().unwrap_or(aside))?;
        self.checked = None;
        fs::rename(path, target)
    }

    /// Creates a folder below the root, and those on the way to it.
    fn enter(&mut self, folder: &Path, replace: Replace) -> Result<(), SaveError> {
        if self.checked.as_ref().is_some_and(|checked| checked.as_os_str() == folder.as_os_str()) {
            return Ok(());
        } else if self.checked.is_none() {
            fs::create_dir_all(&self.root).map_err(SaveError::at(&self.root))?;
        }
        let mut path = self.root.clone();
        for part in folder.strip_prefix(&self.root).iter().flat_map(|below| below.components()) {
            path.push(part);
            match fs::symlink_metadata(&path) {
                Ok(metadata) if metadata.is_dir() => continue,
                Ok(_) if replace == Replace::Anything => {
                    self.move_aside(&path).map_err(SaveError::at(&path))?
                }
                Ok(_) => {
                    let why = format!("{} is a link or a file where a folder must go", path.display());
                    return Err(SaveError::Unwritable(why));
                }
                Err(_) => {}
            }
            match fs::create_dir(&path) {
                // Another command that saves here has just created it.
                Err(_) if fs::symlink_metadata(&path).is_ok_and(|metadata| metadata.is_dir()) => {}
                created => {
                    created.map_err(SaveError::at(&path))?;
                    self.made.insert(path.clone());
                }
            }
        }
        self.checked = Some(folder.into());
        Ok(())
    }

    /// Saves a file, or creates a folder if `name` ends in `/`.
    pub fn save(
        &mut self,
        name: &str,
        body: Body<'_>,
        attributes: Attributes,
        replace: Replace,
    ) -> Result<(), SaveError> {
        check_inside(name).map_err(|error| SaveError::Unwritable(error.to_string()))?;
        let path = self.path(name);
        if name.ends_with('/') {
            return self.save_folder(path, attributes, replace);
        }
        let parent = path.parent().unwrap_or(&path);
        self.enter(parent, replace)?;
        // A small file is written directly: one write is hardly ever seen half done, and a temporary file doubles the cost.
        if let Body::Bytes(_) = body {
            match File::options().write(true).create_new(true).mode(attributes.permissions()).open(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                created => {
                    let file = created.map_err(SaveError::at(&path))?;
                    body.write(&file, &path).inspect_err(|_| drop(fs::remove_file(&path)))?;
                    attributes.set_time(&file);
                    self.written += 1;
                    return Ok(());
                }
            }
        }
        match fs::symlink_metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(SaveError::at(&path)(error)),
            Ok(old) if old.is_file() && body.is_in(&path, old.len()) => {
                if replace != Replace::Nothing {
                    attributes.apply(&path);
                }
                self.unchanged += 1;
                return Ok(());
            }
            Ok(old) if old.is_dir() && replace == Replace::Anything => {
                self.move_aside(&path).map_err(SaveError::at(&path))?
            }
            Ok(old) if old.is_dir() => {
                let why = format!("{} is a folder where a file must go", path.display());
                return Err(SaveError::Unwritable(why));
            }
            Ok(_) if replace == Replace::Nothing => {
                return Err(SaveError::Differs(format!("{} exists and differs", path.display())));
            }
            Ok(_) => {}
        }
        let part = create_part_file(parent, attributes.permissions()).map_err(SaveError::at(&path))?;
        body.write(part.as_file(), &path)?;
        attributes.set_time(part.as_file());
        // Some file systems do not support a rename that refuses to overwrite, so fall back to a plain one.
        match part.persist_noclobber(&path) {
            Err(failed) if replace != Replace::Nothing || failed.error.kind() != ErrorKind::AlreadyExists => {
                failed.file.persist(&path)
            }
            persisted => persisted,
        }
        .map_err(|failed| SaveError::at(&path)(failed.error))?;
        self.written += 1;
        Ok(())
    }

    fn save_folder(
        &mut self,
        path: PathBuf,
        attributes: Attributes,
        replace: Replace,
    ) -> Result<(), SaveError> {
        self.enter(&path, replace)?;
        let is_new = self.made.contains(&path);
        if !is_new && replace != Replace::Nothing && attributes.mode.is_some() {
            // An earlier command may have left it read-only.
            Attributes { mode: attributes.mode.map(|mode| mode | 0o700), modified: None }.apply(&path);
        }
        if is_new || replace != Replace::Nothing {
            self.unfinished.push((path, attributes));
        }
        Ok(())
    }

    /// Gives folders their modes and times, which has to wait until their files are written.
    pub fn finish_folders(&mut self) {
        self.unfinished.sort_unstable_by(|(one, _), (other, _)| other.cmp(one));
        self.unfinished.drain(..).for_each(|(path, attributes)| attributes.apply(&path));
        self.made.clear();
    }
}
