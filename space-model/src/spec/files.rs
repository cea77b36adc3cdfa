//! A job's input and output files, and the sources of its inputs.

use super::{JobSpec, is_default};
use crate::id::{check_inside, is_hash};
use crate::{Invalid, invalid, text::excerpt};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

/// What happens if the file to be written already exists.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[cfg_attr(not(feature = "programs"), non_exhaustive)]
pub enum Creation {
    #[default]
    Overwrite,
    Append,
    /// Leave the existing file as it is.
    Keep,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Input {
    /// The path below the job's folder.
    pub name: String,
    /// `HASH`, `HASH:MODE`, `tree:HASH` or a URI.
    pub source: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub creation: Creation,
    /// Remove the file afterwards, even from a site's file system.
    #[serde(default, skip_serializing_if = "is_default")]
    pub delete: bool,
    /// Replacements to make inside the file: each key is replaced by its value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replace: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Output {
    /// A glob for files or folders below the job's folder.
    pub name: String,
    /// Treat the name as a literal path, not as a glob.
    #[serde(default, skip_serializing_if = "is_default")]
    pub literal: bool,
    /// A URI to send the file to, or the name that it gets in the result.
    #[serde(default, skip_serializing_if = "is_default")]
    pub target: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub creation: Creation,
    /// Remove the file afterwards, even from a site's file system.
    #[serde(default, skip_serializing_if = "is_default")]
    pub delete: bool,
}

impl Input {
    pub fn new(name: impl Into<String>, source: impl Into<String>) -> Self {
        Self { name: name.into(), source: source.into(), ..Self::default() }
    }

    /// The components of the input's name, normalized so that `./a//b` and `a/b` compare equal.
    pub(super) fn place(&self) -> Vec<&str> {
        self.name.split('/').filter(|part| !matches!(*part, "" | ".")).collect()
    }
}

impl Output {
    pub fn matching(pattern: impl Into<String>) -> Self {
        Self { name: pattern.into(), ..Self::default() }
    }
}

/// Storage that a job names and each site maps to a folder.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct FileSystem {
    /// The folder to use if the site has no mapping for this file system.
    #[serde(skip_serializing_if = "is_default")]
    pub mount_point: Option<String>,
}

/// A path below a named file system, which the taker resolves.
pub fn on_file_system(name: &str, path: &str) -> String {
    format!("{{fs:{name}}}/{}", path.trim_start_matches('/'))
}

/// The file system and the path below it, for a text made by [`on_file_system`].
pub fn split_file_system(text: &str) -> Option<(&str, &str)> {
    text.strip_prefix("{fs:")?.split_once("}/")
}

/// Where an input's bytes come from.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// A file in the server's store, and the permissions that it gets.
    #[cfg_attr(not(feature = "programs"), non_exhaustive)]
    File {
        hash: String,
        mode: Option<u32>,
    },
    /// A folder, whose [`Tree`] is in the server's store.
    #[cfg_attr(not(feature = "programs"), non_exhaustive)]
    Tree {
        hash: String,
    },
    /// Bytes that are embedded in the description as a `data:` URI.
    #[cfg_attr(not(feature = "programs"), non_exhaustive)]
    Inline {
        bytes: Vec<u8>,
        mode: Option<u32>,
    },
    /// Some files of a job's [archive](crate::job::Content::packed). The server writes `selection` to tell
    /// the next step's taker which files to unpack.
    #[doc(hidden)]
    Packed {
        hash: String,
        selection: String,
    },
    Uri(String),
}

/// The lower-case scheme of a URI that a site must support. Returns `None` for the built-in sources, such as `tree:`.
pub fn scheme(uri: &str) -> Option<String> {
    let (scheme, _) = uri.split_once(':')?;
    let valid = scheme.starts_with(|c: char| c.is_ascii_alphabetic())
        && scheme.bytes().all(|b| b.is_ascii_alphanumeric() || b"+-.".contains(&b));
    (valid && !is_hash(scheme) && !matches!(scheme, "tree" | "data" | "packed"))
        .then(|| scheme.to_ascii_lowercase())
}

impl FromStr for Source {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mode = |text: &str| u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o777);
        let inline = |rest: &str| {
            let (options, data) = rest.split_once(',')?;
            let bytes = match options.ends_with(";base64") {
                true => BASE64_STANDARD.decode(data).ok()?,
                false => percent_encoding::percent_decode_str(data).collect(),
            };
            Some(Self::Inline {
                bytes,
                mode: options.split(';').find_map(|option| mode(option.strip_prefix("mode=")?)),
            })
        };
        let source = match text.split_once(':') {
            None => is_hash(text).then(|| Self::File { hash: text.into(), mode: None }),
            Some((hash, rest)) if is_hash(hash) => {
                mode(rest).map(|mode| Self::File { hash: hash.into(), mode: Some(mode) })
            }
            Some(("tree", hash)) => is_hash(hash).then(|| Self::Tree { hash: hash.into() }),
            Some(("packed", rest)) => (rest.split_once(':').filter(|(hash, _)| is_hash(hash)))
                .map(|(hash, selection)| Self::Packed { hash: hash.into(), selection: selection.into() }),
            Some(("data", rest)) => inline(rest),
            Some(_) => scheme(text).map(|_| Self::Uri(text.into())),
        };
        source.ok_or_else(|| {
            Invalid(format!(
                "the source \"{}\" is neither an upload's hash nor a URI; upload the file and give its hash",
                excerpt(text)
            ))
        })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File { hash, mode: None } => f.write_str(hash),
            Self::File { hash, mode: Some(mode) } => write!(f, "{hash}:{mode:o}"),
            Self::Tree { hash } => write!(f, "tree:{hash}"),
            Self::Inline { bytes, mode: None } => write!(f, "data:;base64,{}", BASE64_STANDARD.encode(bytes)),
            Self::Inline { bytes, mode: Some(mode) } => {
                write!(f, "data:;mode={mode:o};base64,{}", BASE64_STANDARD.encode(bytes))
            }
            Self::Packed { hash, selection } => write!(f, "packed:{hash}:{selection}"),
            Self::Uri(uri) => f.write_str(uri),
        }
    }
}

impl Source {
    pub fn file(hash: String, mode: Option<u32>) -> Self {
        Self::File { hash, mode }
    }

    pub fn tree(hash: String) -> Self {
        Self::Tree { hash }
    }

    pub fn inline(bytes: Vec<u8>, mode: Option<u32>) -> Self {
        Self::Inline { bytes, mode }
    }

    /// The file in the server's store that this source needs.
    pub fn hash(&self) -> Option<&str> {
        match self {
            Self::File { hash, .. } | Self::Tree { hash } | Self::Packed { hash, .. } => Some(hash),
            _ => None,
        }
    }
}

/// A folder's contents by relative path, stored as a JSON file.
pub type Tree = BTreeMap<String, TreeEntry>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TreeEntry {
    /// A file, with its source.
    File(String),
    /// A folder, with its permissions.
    Folder(u32),
}

impl JobSpec {
    /// Checks the inputs and outputs. Those that depend on a sweep's values are checked again for each job, by its taker.
    #[doc(hidden)]
    pub fn check_files(&self) -> Result<(), Invalid> {
        let names = self
            .files
            .inputs
            .iter()
            .map(|input| &input.name)
            .chain(self.files.outputs.iter().map(|output| &output.name));
        let renamed = self
            .files
            .outputs
            .iter()
            .filter_map(|output| output.target.as_ref())
            .filter(|target| scheme(target).is_none());
        for name in names.chain(renamed).chain(&self.recovery.checkpoint) {
            check_inside(split_file_system(name).map_or(name, |(_, path)| path))?;
        }
        for input in
            self.files.inputs.iter().filter(|input| self.sweep.is_empty() || !input.source.contains('{'))
        {
            input
                .source
                .parse::<Source>()
                .map_err(|error| error.within(format_args!("input {}", excerpt(&input.name))))?;
        }
        if self
            .files
            .inputs
            .iter()
            .any(|input| input.source.starts_with("tree:") && input.source.contains('{'))
        {
            invalid!(
                "a placeholder cannot follow \"tree:\"; let each value be a whole source, as in tree:HASH"
            );
        }
        let mut sources = BTreeMap::new();
        for input in self.files.inputs.iter().filter(|input| input.creation == Creation::Overwrite) {
            if sources.insert(input.place(), &input.source).is_some_and(|earlier| *earlier != input.source) {
                invalid!(
                    "two different inputs are named {}; rename one, as in --input PATH=NAME",
                    excerpt(&input.name)
                );
            }
        }
        let mut targets = std::collections::BTreeSet::new();
        if let Some(target) = self
            .files
            .outputs
            .iter()
            .filter_map(|output| output.target.as_ref())
            .find(|target| scheme(target).is_none() && !targets.insert(*target))
        {
            invalid!("two outputs would come back as {}; rename one", excerpt(target));
        }
        if self.files.inputs.iter().any(|input| input.replace.contains_key("")) {
            invalid!("a text to replace in an input cannot be empty");
        }
        Ok(())
    }
}

pub(super) fn inputs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Input>, D::Error> {
    struct ListOrMap;

    impl<'de> Visitor<'de> for ListOrMap {
        type Value = Vec<Input>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object of names and sources, or a list of inputs")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<Input>, A::Error> {
            std::iter::from_fn(|| list.next_element().transpose()).collect()
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Vec<Input>, A::Error> {
            let entries = std::iter::from_fn(|| map.next_entry::<String, String>().transpose());
            entries.map(|entry| entry.map(|(name, source)| Input::new(name, source))).collect()
        }
    }

    deserializer.deserialize_any(ListOrMap)
}

pub(super) fn outputs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Output>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a pattern, or an object with its name")]
    enum Written {
        Pattern(String),
        Whole(Output),
    }

    let whole = |written| match written {
        Written::Pattern(pattern) => Output::matching(pattern),
        Written::Whole(output) => output,
    };
    Ok(Vec::deserialize(deserializer)?.into_iter().map(whole).collect())
}
