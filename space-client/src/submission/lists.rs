//! Reads the lists of `--each-line` and `--each-file -`, and finds the files of `--each-file`.

use super::context::{Context, input_name};
use super::input_source::staged_name;
use super::inputs::expand;
use super::options::JobOptions;
use super::patterns::{is_hidden, sorted_entries};
use super::sources::FileValue;
use crate::error::{ErrorContext, Result};
use space_model::invalid;
use space_model::list::ListDecoder;
use std::path::{Component, Path, PathBuf};

/// Passes each value of a list to `each`, with its number.
pub fn each_value(
    path: &Path,
    options: &JobOptions,
    context: &Context,
    mut each: impl FnMut(usize, &str),
) -> Result<()> {
    let (encoding, is_null) = (options.encoding.as_deref(), options.sweeps.null);
    let bytes =
        if is_null { context.read_null_list(path, encoding) } else { context.read_list(path, encoding) }?;
    let mut list = ListDecoder::new(encoding, is_null)?;
    list.push(&bytes, &mut each).and_then(|()| list.finish(each)).within(input_name(path))
}

/// Whether `--each-file` names a list of paths. A pipe cannot be a job's file, so it is one.
pub fn is_list_of_paths(text: &str, context: &Context) -> bool {
    text == "-" || context.is_pipe(text.as_ref())
}

/// Checks and names the paths of a list.
pub struct ListedFiles {
    list: PathBuf,
    is_null: bool,
    here: PathBuf,
    context: Context,
}

impl ListedFiles {
    pub fn new(list: &Path, is_null: bool, context: &Context) -> Result<Self> {
        let here = context.real_folder().within("the current folder")?;
        Ok(Self { list: list.into(), is_null, here, context: context.clone() })
    }

    /// The file of the value with this number. A path from outside the submitting folder keeps its folders, without the
    /// leading `/` or `../`. So files with equal names stay apart, and no name depends on the rest of the list.
    pub fn file(&self, number: usize, text: &str) -> Result<FileValue> {
        let place = format_args!(
            "{}, {}: {text:?}",
            input_name(&self.list),
            ListDecoder::place(self.is_null, number)
        );
        let path = Path::new(text);
        self.context.locate(path).metadata().within(place)?;
        let parts = path.strip_prefix(&self.here).unwrap_or(path).components().rev();
        let mut parts: Vec<_> = parts
            .map_while(|part| if let Component::Normal(name) = part { name.to_str() } else { None })
            .collect();
        if parts.is_empty() {
            invalid!("{place} cannot be a job's file; list only files, as with find -type f");
        }
        parts.reverse();
        Ok(FileValue { name: parts.join("/"), path: path.into() })
    }
}

/// The files that a list names, that a pattern matches, or that lie in a folder.
pub fn each_file(text: &str, options: &JobOptions, context: &Context) -> Result<Vec<FileValue>> {
    if is_list_of_paths(text, context) {
        let mut paths = Vec::new();
        each_value(text.as_ref(), options, context, |number, path| paths.push((number, path.to_owned())))?;
        let listed = ListedFiles::new(text.as_ref(), options.sweeps.null, context)?;
        paths.into_iter().map(|(number, path)| listed.file(number, &path)).collect()
    } else if context.locate(text).is_dir() {
        let entries = sorted_entries(text.as_ref(), context)?.into_iter().filter(|path| !is_hidden(path));
        entries.map(|path| Ok(FileValue { name: staged_name(&path, text.as_ref())?, path })).collect()
    } else {
        Ok(expand(text, context)?.into_iter().map(|(name, path)| FileValue { name, path }).collect())
    }
}
