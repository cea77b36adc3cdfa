//! Writes files below a folder. No name and no link leads out of it, a file appears only when
//! it is whole, and one that is already right is left alone.

use crate::failure::{Result, Within, usage};
use space_client::{Client, Content, Error, hash_file};
use space_model::id::check_inside;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

pub struct Folder {
    pub root: PathBuf,
    pub written: u64,
    pub unchanged: u64,
}

/// Whether a download has failed because of its file, so that others may still succeed.
fn is_lost_or_damaged(error: &Error) -> bool {
    match error {
        Error::Refused(problem) => problem.is_ours() && matches!(problem.status, 404 | 500 | 507),
        error => matches!(error, Error::BadReply(_)),
    }
}

impl Folder {
    pub fn new(root: PathBuf) -> Self {
        Self { root, written: 0, unchanged: 0 }
    }

    /// Creates the folders on the way to `name`, and `name` itself if it ends in `/`.
    fn prepare(&self, name: &str) -> Result<PathBuf> {
        check_inside(name)?;
        fs::create_dir_all(&self.root).within(self.root.display())?;
        let mut path = self.root.clone();
        let mut parts = Path::new(name).components().filter(|part| *part != Component::CurDir).peekable();
        while let Some(part) = parts.next() {
            path.push(part);
            match fs::symlink_metadata(&path) {
                _ if parts.peek().is_none() && !name.ends_with('/') => {}
                Ok(metadata) if metadata.is_dir() => {}
                Ok(_) => {
                    usage!("{} is a link or a file where a folder must go; move it away", path.display())
                }
                Err(_) => fs::create_dir(&path).within(path.display())?,
            }
        }
        Ok(path)
    }

    async fn has(path: &Path, content: &Content) -> bool {
        let same_size = fs::symlink_metadata(path).is_ok_and(|metadata| {
            metadata.is_file()
                && (content.size == metadata.len() || content.size == 0 && content.hash.is_some())
        });
        match &content.hash {
            _ if !same_size => false,
            Some(hash) => hash_file(path).await.is_ok_and(|file| file.hash == *hash),
            None => fs::read(path).is_ok_and(|bytes| bytes == content.data.as_deref().unwrap_or_default()),
        }
    }

    pub async fn save(&mut self, client: &Client, name: &str, content: &Content) -> Result {
        self.save_if_intact(client, name, content).await?.map_or(Ok(()), |error| Err(error.into()))
    }

    /// Returns why not, if the server has lost or damaged this one file.
    pub async fn save_if_intact(
        &mut self,
        client: &Client,
        name: &str,
        content: &Content,
    ) -> Result<Option<Error>> {
        let path = self.prepare(name)?;
        if name.ends_with('/') {
            return Ok(None);
        } else if Self::has(&path, content).await {
            self.unchanged += 1;
            return Ok(None);
        }
        let mode = Permissions::from_mode(content.mode.unwrap_or(0o644) & 0o777);
        let file = tempfile::Builder::new()
            .prefix(".part-")
            .tempfile_in(path.parent().unwrap_or(&self.root))
            .within(path.display())?;
        match &content.data {
            Some(data) => std::io::Write::write_all(&mut file.as_file(), data).within(path.display())?,
            None => {
                let mut sink = tokio::fs::File::from_std(file.reopen().within(path.display())?);
                match client.copy(Some(content), &mut sink).await {
                    Err(error) if is_lost_or_damaged(&error) => return Ok(Some(error)),
                    copied => copied?,
                }
            }
        }
        file.as_file().set_permissions(mode).within(path.display())?;
        file.persist(&path).within(path.display())?;
        self.written += 1;
        Ok(None)
    }
}
