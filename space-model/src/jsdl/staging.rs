//! Reads JSDL's `<DataStaging>` elements.

use super::{Reader, boolean, standard_name};
use crate::id::check_inside;
use crate::spec::{Creation, Input, Output, Source};
use crate::xml::Element;
use crate::{Invalid, invalid, text::excerpt};

/// The prefix that turns a source in the server's file store into a URI.
pub const STORED: &str = "jobspace:";

pub const CREATION_FLAGS: [(&str, Creation); 3] =
    [("overwrite", Creation::Overwrite), ("append", Creation::Append), ("dontOverwrite", Creation::Keep)];

/// Reads the URI of a Source or Target. Some systems write a path relative to the document as
/// `file://./path`, which becomes a plain path.
fn uri(end: &Element) -> Option<String> {
    let uri = end.child_text("URI")?;
    let relative = uri
        .strip_prefix("file://./")
        .or_else(|| uri.strip_prefix("file:").filter(|path| !path.starts_with('/')));
    Some(match (relative, uri.strip_prefix(STORED)) {
        (Some(path), _) => percent_encoding::percent_decode_str(path).decode_utf8_lossy().into(),
        (_, Some(source)) => source.into(),
        _ if uri.starts_with('/') => format!(
            "file://{}",
            uri.replace('%', "%25").replace('?', "%3F").replace('#', "%23").replace("{%23}", "{#}")
        ),
        _ => uri.into(),
    })
}

impl Reader<'_> {
    pub(super) fn staging(&mut self, staging: &Element) -> Result<(), Invalid> {
        let Some(file) = staging.child_text("FileName") else {
            invalid!("<DataStaging> needs a FileName");
        };
        let file_system =
            staging.child_text("FilesystemName").or_else(|| staging.child_text("FileSystemName"));
        check_inside(if file_system.is_some() { file.trim_start_matches('/') } else { file })?;
        let name = self.place(file_system, file)?;
        let (mut creation, mut delete, mut source, mut target, mut inline) =
            (Creation::Overwrite, false, None, None, None);
        let mut replace = std::collections::BTreeMap::new();
        for child in &staging.children {
            match (standard_name(child), child.text()) {
                ("FileName" | "FilesystemName" | "FileSystemName", _) | ("CreationFlag", "") => {}
                ("CreationFlag", flag) => {
                    match CREATION_FLAGS.iter().find(|(known, _)| known.eq_ignore_ascii_case(flag)) {
                        Some((_, known)) => creation = *known,
                        None => invalid!(
                            "the CreationFlag \"{}\" is none of overwrite, append and dontOverwrite",
                            excerpt(flag)
                        ),
                    }
                }
                ("DeleteOnTermination", flag) => delete = boolean("<DeleteOnTermination>", flag)?,
                (end @ ("Source" | "Target"), _) => {
                    let slot = if end == "Source" { &mut source } else { &mut target };
                    if slot.is_some() || child.all("URI").count() > 1 {
                        invalid!(
                            "the DataStaging of \"{}\" has more than one {end}; write a DataStaging for each",
                            excerpt(file)
                        );
                    }
                    *slot = uri(child);
                    child
                        .children
                        .iter()
                        .filter(|part| part.local() != "URI")
                        .try_for_each(|part| self.other(part))?;
                }
                _ if child.local() == "InlineData" => inline = Some(child.content.as_bytes().to_vec()),
                _ if child.is(crate::NAMESPACE, "Replace") => {
                    replace.insert(
                        child.attribute("text").unwrap_or_default().into(),
                        child.content.to_string(),
                    );
                }
                _ => self.other(child)?,
            }
        }
        if let Some(bytes) = inline {
            source = Some(Source::Inline { bytes, mode: None }.to_string());
        } else if source.is_none() && staging.child("Source").is_some() {
            invalid!("the <Source> of \"{}\" has no URI; give it one, or leave it out", excerpt(file));
        } else if source.as_ref().is_some_and(|uri| uri.starts_with("inline:")) {
            invalid!("the inline source of \"{}\" has no InlineData", excerpt(file));
        }
        // An entry with neither Source nor Target names an output to return with the result.
        if target.is_some() || source.is_none() {
            self.spec.files.outputs.push(Output {
                name: name.clone(),
                literal: true,
                target,
                creation,
                delete,
            });
        }
        self.spec.files.inputs.extend(source.map(|source| Input { name, source, creation, delete, replace }));
        Ok(())
    }
}
