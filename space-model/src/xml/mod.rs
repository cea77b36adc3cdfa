//! A strict XML reader, a small tree for matching, and a writer.
//!
//! The tree drops comments, prefixes and the order of text among elements. A [`Document`] keeps
//! its text beside the tree, and that text is what the space stores and returns.

mod envelope;
pub(crate) mod namespaces;
mod parse;
mod syntax;
mod write;

pub use envelope::{read_tuples, write_tuples};
pub(crate) use parse::XML_NAMESPACE;
pub use syntax::is_local_name;
pub use write::escape;

use crate::{Invalid, invalid, limits, text, units::format_size};
use smol_str::SmolStr;
use std::borrow::Cow;
use std::ops::Range;

/// A name without its prefix. An empty namespace means none.
#[derive(Debug, Clone, PartialEq, Eq, Default)]
pub struct Name {
    pub namespace: SmolStr,
    pub local: SmolStr,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attribute {
    pub name: Name,
    pub value: SmolStr,
}

#[derive(Debug, Clone, Default)]
pub struct Element {
    pub name: Name,
    pub attributes: Vec<Attribute>,
    pub children: Vec<Element>,
    /// The element's own pieces of text, joined and not trimmed.
    pub content: SmolStr,
    /// The prefixes declared here, with "" for the default namespace.
    declarations: Vec<(SmolStr, SmolStr)>,
    /// The element's byte range in the text that it was read from.
    span: Range<usize>,
    /// If set, the writer outputs this text instead of the element.
    verbatim: Option<Box<str>>,
}

impl Element {
    pub fn new(namespace: &'static str, local: &str) -> Self {
        let name = Name { namespace: SmolStr::new_static(namespace), local: local.into() };
        Self { name, ..Self::default() }
    }

    pub fn with_text(mut self, text: impl AsRef<str>) -> Self {
        self.content = syntax::representable(text.as_ref()).into();
        self
    }

    pub fn with_attribute(self, local: &str, value: impl AsRef<str>) -> Self {
        self.with_attribute_in("", local, value)
    }

    pub fn with_attribute_in(mut self, namespace: &'static str, local: &str, value: impl AsRef<str>) -> Self {
        let name = Name { namespace: SmolStr::new_static(namespace), local: local.into() };
        self.attributes.push(Attribute { name, value: syntax::representable(value.as_ref()).into() });
        self
    }

    pub fn with_child(self, child: Element) -> Self {
        self.with_children([child])
    }

    pub fn with_children(mut self, children: impl IntoIterator<Item = Element>) -> Self {
        self.children.extend(children);
        self
    }

    /// An element that is written out exactly as `text`.
    pub fn verbatim(text: &str) -> Result<Self, Invalid> {
        let document = Document::parse(text)?;
        Ok(Self { verbatim: Some(document.embeddable().into()), ..document.root })
    }

    pub fn local(&self) -> &str {
        &self.name.local
    }

    pub fn is(&self, namespace: &str, local: &str) -> bool {
        self.name.local == local && self.name.namespace == namespace
    }

    /// The element's own text without outer white space.
    pub fn text(&self) -> &str {
        trim(&self.content)
    }

    /// The first attribute with this local name.
    pub fn attribute(&self, local: &str) -> Option<&str> {
        self.attributes
            .iter()
            .find(|attribute| attribute.name.local == local)
            .map(|attribute| attribute.value.as_str())
    }

    /// The children with this local name.
    pub fn all<'a>(&'a self, local: &str) -> impl Iterator<Item = &'a Element> {
        self.children.iter().filter(move |child| child.name.local == local)
    }

    /// The first child with this local name.
    pub fn child(&self, local: &str) -> Option<&Element> {
        self.all(local).next()
    }

    /// The text of the first child with this local name, unless it is blank.
    pub fn child_text(&self, local: &str) -> Option<&str> {
        self.child(local).map(Element::text).filter(|text| !text.is_empty())
    }

    /// This element and all below it, in document order.
    pub fn descendants(&self) -> impl Iterator<Item = &Element> {
        let mut stack = vec![self];
        std::iter::from_fn(move || {
            let next = stack.pop()?;
            stack.extend(next.children.iter().rev());
            Some(next)
        })
    }

    /// The namespace that a prefix is bound to on this element itself.
    pub fn declared(&self, prefix: &str) -> Option<&str> {
        self.declarations
            .iter()
            .find(|(declared, _)| declared == prefix)
            .map(|(_, namespace)| namespace.as_str())
    }
}

/// Removes what XML counts as white space from both ends.
pub fn trim(text: &str) -> &str {
    text.trim_matches(syntax::is_space)
}

/// A well-formed document: its text as written, without the XML declaration, and its tree.
#[derive(Debug, Clone)]
pub struct Document {
    text: String,
    root: Element,
}

impl Document {
    /// Reads a document from bytes in any common encoding, under the limits for one tuple.
    pub fn read(bytes: &[u8]) -> Result<Self, Invalid> {
        Self::parse(&decode(bytes)?)
    }

    /// Parses a document under the limits for one tuple.
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        check_size(text.len(), limits::DOCUMENT_BYTES)?;
        parse::parse(text, limits::DOCUMENT_DEPTH, limits::DOCUMENT_ELEMENTS)
    }

    /// Reads a document that may hold many others, such as an envelope or a batch.
    pub fn read_large(bytes: &[u8]) -> Result<Self, Invalid> {
        check_size(bytes.len(), limits::BODY_BYTES)?;
        parse::parse(&decode(bytes)?, limits::DOCUMENT_DEPTH + 2, limits::BODY_ELEMENTS)
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn root(&self) -> &Element {
        &self.root
    }

    pub fn into_root(self) -> Element {
        self.root
    }

    /// Extracts an element as a standalone document, with its inherited namespaces declared on it. `path`
    /// lists the elements from the root down to that element.
    pub fn cut(&self, path: &[&Element]) -> String {
        match path.last() {
            Some(element) => self.cut_range(path, element.span.clone()),
            None => self.text.clone(),
        }
    }

    fn cut_range(&self, path: &[&Element], range: Range<usize>) -> String {
        let Some((element, ancestors)) = path.split_last() else {
            return self.text.clone();
        };
        let mut seen: Vec<&str> = element.declarations.iter().map(|(prefix, _)| prefix.as_str()).collect();
        let mut inherited = String::new();
        for (prefix, namespace) in ancestors.iter().rev().flat_map(|ancestor| &ancestor.declarations) {
            if seen.contains(&prefix.as_str()) {
                continue;
            }
            seen.push(prefix);
            // Do not copy the envelope's namespace into a document that does not use it.
            if !namespace.is_empty() && (namespace != crate::NAMESPACE || uses(element, namespace)) {
                write::declaration(&mut inherited, prefix, namespace);
            }
        }
        let at = after_name(&self.text, element.span.start);
        [&self.text[range.start..at], &inherited, &self.text[at..range.end]].concat()
    }

    /// The text, with `xmlns=""` added if needed, so that it does not inherit the default namespace of an enclosing element.
    fn embeddable(&self) -> Cow<'_, str> {
        if self.root.declared("").is_some() || !self.root.descendants().any(|e| e.name.namespace.is_empty()) {
            return Cow::Borrowed(&self.text);
        }
        let (head, tail) = self.text.split_at(after_name(&self.text, self.root.span.start));
        Cow::Owned([head, " xmlns=\"\"", tail].concat())
    }
}

fn uses(element: &Element, namespace: &str) -> bool {
    element
        .descendants()
        .any(|e| e.name.namespace == namespace || e.attributes.iter().any(|a| a.name.namespace == namespace))
}

fn after_name(text: &str, tag: usize) -> usize {
    text[tag..]
        .find(|c| syntax::is_space(c) || c == '/' || c == '>')
        .map_or(text.len(), |length| tag + length)
}

fn check_size(bytes: usize, limit: usize) -> Result<(), Invalid> {
    if bytes > limit {
        invalid!(
            "the document has {bytes} bytes and the limit is {}; send large data as a file",
            format_size(limit as u64)
        );
    }
    Ok(())
}

/// Decodes a document by its byte order mark or its declaration.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Invalid> {
    let declared = match bytes {
        // The declaration is itself in UTF-16 (XML 1.0, appendix F).
        [b'<', 0, b'?', 0, ..] => Some(encoding_rs::UTF_16LE),
        [0, b'<', 0, b'?', ..] => Some(encoding_rs::UTF_16BE),
        // If a declaration in single bytes says UTF-16, the text was converted to UTF-8 after it was written.
        _ => syntax::declared_encoding(bytes)
            .map(|name| text::encoding(name.as_bytes()).map(encoding_rs::Encoding::output_encoding))
            .transpose()?,
    };
    text::decode(bytes, declared.map(|encoding| encoding.name().as_bytes()))
}

#[cfg(test)]
mod tests;
