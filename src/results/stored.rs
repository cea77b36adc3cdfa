//! Turns the source of a stored file or folder into what [`super::Folder`] saves.

use crate::failure::{ErrorContext, Result, usage};
use space_client::{Client, Content, Source};
use space_model::spec::{Tree, TreeEntry};

/// A stored file's size is not known from its source, and is left at 0.
pub fn content_of(source: Source) -> Result<Content> {
    let (mut content, mode) = match source {
        Source::File { hash, mode } => (Content::stored(hash, 0), mode),
        Source::Inline { bytes, mode } => (Content::inline(bytes), mode),
        _ => usage!("the data holds something that is not a stored file"),
    };
    content.mode = mode;
    Ok(content)
}

/// All that is in a stored folder, by relative name. The name of a folder ends in `/`.
pub async fn files_of_tree(client: &Client, hash: String) -> Result<Vec<(String, Content)>> {
    let list = client.bytes(Some(&Content::stored(hash, 0))).await?;
    let tree: Tree = serde_json::from_slice(&list).within("the folder's list of files")?;
    let files = tree.into_iter().map(|(name, entry)| match entry {
        TreeEntry::File(source) => Ok((name, content_of(source.parse()?)?)),
        TreeEntry::Folder(mode) => {
            let mut folder = Content::default();
            folder.mode = Some(mode);
            Ok((format!("{name}/"), folder))
        }
    });
    files.collect()
}
