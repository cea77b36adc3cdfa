//! Hashed paths to a document's elements and attributes, as hints and indexes use them.

use crate::xml::{self, Element};
use crate::{Invalid, invalid, text::excerpt};
use std::str::FromStr;
use xxhash_rust::xxh3::xxh3_64_with_seed as hash;

/// The hash of the local names from the root to an element or attribute. Namespaces play no
/// part. Stored tuples depend on these hashes, so they must never change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Path(u64);

impl Path {
    pub const ROOT: Self = Self(0);

    pub fn child(self, local: &str) -> Self {
        Self(hash(local.as_bytes(), self.0))
    }

    pub fn attribute(self, local: &str) -> Self {
        self.child("@").child(local)
    }

    /// A hash of this path together with a value at it.
    pub fn holding(self, value: &str) -> u64 {
        hash(value.as_bytes(), !self.0)
    }
}

impl FromStr for Path {
    type Err = Invalid;

    /// Reads `/Doc/size` or `/Doc/@id`.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (elements, attribute) = match text.rsplit_once("/@") {
            Some((elements, attribute)) => (elements, Some(attribute)),
            None => (text, None),
        };
        let names = || elements.split('/').skip(1);
        if !elements.starts_with('/') || !names().chain(attribute).all(xml::is_local_name) {
            invalid!(
                "\"{}\" is not a path; write the names from the root without prefixes, as in /Doc/size or /Doc/@id",
                excerpt(text)
            );
        }
        let path = names().fold(Self::ROOT, Self::child);
        Ok(attribute.map_or(path, |local| path.attribute(local)))
    }
}

/// Calls `visit` with the trimmed text of every element and attribute, the root's first.
pub fn visit_values<'a>(root: &'a Element, visit: &mut impl FnMut(Path, &'a str)) {
    fn walk<'a>(element: &'a Element, parent: Path, visit: &mut impl FnMut(Path, &'a str)) {
        let path = parent.child(element.local());
        visit(path, element.text());
        for attribute in &element.attributes {
            visit(path.attribute(&attribute.name.local), xml::trim(&attribute.value));
        }
        for child in &element.children {
            walk(child, path, visit);
        }
    }
    walk(root, Path::ROOT, visit);
}
