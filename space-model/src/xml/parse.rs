//! Parses XML into a tree, and rejects everything that is not namespace-well-formed.

use super::syntax::{self, is_space};
use super::{Attribute, Document, Element, Name};
use crate::text::{excerpt, place};
use crate::{Invalid, limits};
use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};
use smol_str::SmolStr;
use std::collections::HashMap;

pub const XML_NAMESPACE: &str = "http://www.w3.org/XML/1998/namespace";
const XMLNS_NAMESPACE: &str = "http://www.w3.org/2000/xmlns/";

/// A parse error: its byte offset and its message.
type ParseError = (usize, String);

pub fn parse(source: &str, max_depth: usize, max_elements: usize) -> Result<Document, Invalid> {
    let start = content_start(source);
    let text = source[start..].trim_end_matches(is_space);
    let parser = Parser { text, max_depth, max_elements, ..Parser::default() };
    match parser.run() {
        Ok(root) => Ok(Document { text: text.into(), root }),
        Err((at, problem)) => Err(Invalid(problem).within(place(source, start + at))),
    }
}

/// Skips the byte order mark, the XML declaration and the white space around them.
fn content_start(source: &str) -> usize {
    let mut rest = source.trim_start_matches('\u{feff}').trim_start_matches(is_space);
    if rest
        .strip_prefix("<?xml")
        .is_some_and(|after| after.starts_with(is_space) && after.trim_start().starts_with("version"))
        && let Some(end) = rest.find('>').filter(|end| rest[..*end].ends_with('?'))
    {
        rest = rest[end + 1..].trim_start_matches(is_space);
    }
    source.len() - rest.len()
}

#[derive(Default)]
struct Parser<'a> {
    text: &'a str,
    max_depth: usize,
    max_elements: usize,
    elements: usize,
    /// The open elements, each with the offset in `pending` where its text starts.
    open: Vec<(Element, usize)>,
    pending: String,
    defaults: Vec<SmolStr>,
    prefixes: HashMap<SmolStr, Vec<SmolStr>>,
    root: Option<Element>,
}

impl<'a> Parser<'a> {
    fn run(mut self) -> Result<Element, ParseError> {
        if let Some((at, c)) = syntax::find_forbidden(self.text) {
            return Err((at, format!("XML forbids the character U+{:04X}; remove it", c as u32)));
        }
        // quick-xml would skip a byte order mark here, and its offsets would then be wrong.
        if self.text.starts_with('\u{feff}') {
            return Err((0, "a byte order mark stands after the start of the document".into()));
        }
        let mut reader = Reader::from_str(self.text);
        reader.config_mut().check_comments = true;
        loop {
            let start = reader.buffer_position() as usize;
            let event =
                reader.read_event().map_err(|error| (reader.error_position() as usize, error.to_string()))?;
            let end = reader.buffer_position() as usize;
            let raw = self.text.get(start..end).unwrap_or_default();
            match event {
                Event::Start(tag) => self.open(&tag, start)?,
                Event::Empty(tag) => {
                    self.open(&tag, start)?;
                    self.close(end);
                }
                Event::End(_) => self.close(end),
                Event::Text(_) if self.open.is_empty() && raw.chars().all(is_space) => {}
                Event::Text(_) => match raw.find("]]>") {
                    Some(at) => return Err((start + at, "\"]]>\" must be written \"]]&gt;\"".into())),
                    None => self.add_text(&syntax::normalise_line_ends(raw), start)?,
                },
                Event::CData(data) => self.add_text(&syntax::normalise_line_ends(&data), start)?,
                Event::GeneralRef(name) => {
                    let resolved = resolve(&name, start)?;
                    self.add_text(resolved.encode_utf8(&mut [0; 4]), start)?;
                }
                Event::Comment(_) => {}
                Event::PI(instruction) => {
                    let target = instruction.target();
                    if !syntax::is_local_name(target) || target.eq_ignore_ascii_case("xml") {
                        return Err((start, "this processing instruction has no valid name".into()));
                    }
                }
                Event::Decl(_) => {
                    return Err((
                        start,
                        "an XML declaration stands only at the very start, and begins with its version"
                            .into(),
                    ));
                }
                Event::DocType(_) => return Err((start, "a DOCTYPE is never processed; remove it".into())),
                Event::Eof => return self.finish(),
            }
        }
    }

    /// The offset and text of a part that the reader borrowed from the document.
    fn locate(&self, part: &str) -> (usize, &'a str) {
        let at = part.as_ptr().addr().wrapping_sub(self.text.as_ptr().addr());
        match self.text.get(at..).and_then(|rest| rest.get(..part.len())) {
            Some(text) => (at, text),
            None => (0, ""),
        }
    }

    fn open(&mut self, tag: &BytesStart<'_>, start: usize) -> Result<(), ParseError> {
        self.elements += 1;
        if self.root.is_some() {
            return Err((
                start,
                "a second root element; a document has one, and <Tuples xmlns=\"urn:jobspace:1\"> holds many"
                    .into(),
            ));
        } else if self.open.len() >= self.max_depth {
            return Err((start, format!("the depth limit of {} elements is passed", limits::DOCUMENT_DEPTH)));
        } else if self.elements > self.max_elements {
            return Err((start, format!("the limit of {} elements is passed", self.max_elements)));
        }
        let mut element = Element { span: start..start, ..Element::default() };
        let mut attributes = Vec::new();
        let mut count = 0;
        for attribute in tag.attributes().with_checks(false) {
            let attribute =
                attribute.map_err(|error| (start, format!("a malformed attribute in this tag ({error})")))?;
            let (at, key) = self.locate(attribute.key.as_ref());
            // `xmlns=""` does not count, since an envelope may add it and must not push a document over the limit.
            count += usize::from(key != "xmlns" || !attribute.value.is_empty());
            if count > limits::ATTRIBUTES {
                return Err((
                    at,
                    format!("the limit of {} attributes on one element is passed", limits::ATTRIBUTES),
                ));
            } else if !self.text[..at].ends_with(is_space) {
                return Err((at, "attributes need a space between them".into()));
            }
            let value = attribute_value(self.locate(&attribute.value))?;
            match split(key, at)? {
                ("", "xmlns") => self.declare(&mut element, "", value, at)?,
                ("xmlns", prefix) => self.declare(&mut element, prefix, value, at)?,
                // Some parsers take `prefix:xmlns` for a namespace declaration.
                (_, "xmlns") => return Err((at, "XML reserves the name xmlns".into())),
                (prefix, local) => attributes.push((at, prefix, local, value)),
            }
        }
        for (at, prefix, local, value) in attributes {
            let namespace = if prefix.is_empty() { SmolStr::default() } else { self.namespace(prefix, at)? };
            let name = Name { namespace, local: local.into() };
            if element.attributes.iter().any(|earlier| earlier.name == name) {
                return Err((at, format!("the attribute \"{}\" is repeated", excerpt(local))));
            }
            element.attributes.push(Attribute { name, value });
        }
        let (prefix, local) = split(self.locate(tag.name().as_ref()).1, start)?;
        element.name = Name { namespace: self.namespace(prefix, start)?, local: local.into() };
        self.open.push((element, self.pending.len()));
        Ok(())
    }

    fn declare(
        &mut self,
        element: &mut Element,
        prefix: &str,
        namespace: SmolStr,
        at: usize,
    ) -> Result<(), ParseError> {
        let problem = if element.declared(prefix).is_some() {
            "is repeated"
        } else if prefix == "xmlns"
            || namespace == XMLNS_NAMESPACE
            || (prefix == "xml") != (namespace == XML_NAMESPACE)
        {
            "uses a name that XML reserves"
        } else if namespace.contains(['{', '}']) {
            "holds a brace, which no URI can"
        } else if namespace.is_empty() && !prefix.is_empty() {
            "is empty"
        } else {
            self.scope(prefix).push(namespace.clone());
            element.declarations.push((prefix.into(), namespace));
            return Ok(());
        };
        Err((at, format!("this namespace declaration {problem}")))
    }

    fn scope(&mut self, prefix: &str) -> &mut Vec<SmolStr> {
        if prefix.is_empty() { &mut self.defaults } else { self.prefixes.entry(prefix.into()).or_default() }
    }

    fn namespace(&self, prefix: &str, at: usize) -> Result<SmolStr, ParseError> {
        match prefix {
            "" => Ok(self.defaults.last().cloned().unwrap_or_default()),
            "xml" => Ok(SmolStr::new_static(XML_NAMESPACE)),
            _ => self.prefixes.get(prefix).and_then(|bound| bound.last()).cloned().ok_or_else(|| {
                let prefix = excerpt(prefix);
                (at, format!("the prefix \"{prefix}\" is not declared; add xmlns:{prefix}=\"…\""))
            }),
        }
    }

    fn add_text(&mut self, text: &str, at: usize) -> Result<(), ParseError> {
        if self.open.is_empty() {
            return Err((at, "text outside the root element; this is not an XML document".into()));
        }
        self.pending.push_str(text);
        Ok(())
    }

    fn close(&mut self, end: usize) {
        // quick-xml has already rejected any end tag without a start tag.
        let Some((mut element, text_start)) = self.open.pop() else { return };
        element.content = self.pending[text_start..].into();
        element.span.end = end;
        self.pending.truncate(text_start);
        for (prefix, _) in &element.declarations {
            self.scope(prefix).pop();
        }
        match self.open.last_mut() {
            Some((parent, _)) => parent.children.push(element),
            None => self.root = Some(element),
        }
    }

    fn finish(self) -> Result<Element, ParseError> {
        if let Some((element, _)) = self.open.last() {
            return Err((element.span.start, format!("<{}> is never closed", excerpt(element.local()))));
        }
        self.root.ok_or((0, "there is no XML element".into()))
    }
}

fn split(name: &str, at: usize) -> Result<(&str, &str), ParseError> {
    syntax::split_name(name)
        .ok_or_else(|| (at, format!("\"{}\" is not a valid name; write a plain < as &lt;", excerpt(name))))
}

fn resolve(name: &str, at: usize) -> Result<char, ParseError> {
    syntax::resolve_reference(name).ok_or_else(|| {
        (at, format!("\"&{};\" names no character that XML allows; write a plain & as &amp;", excerpt(name)))
    })
}

fn attribute_value((at, raw): (usize, &str)) -> Result<SmolStr, ParseError> {
    if !raw.bytes().any(|b| matches!(b, b'<' | b'&' | b'\t' | b'\n' | b'\r')) {
        return Ok(raw.into());
    }
    if let Some(offset) = raw.find('<') {
        return Err((at + offset, "< in an attribute must be written &lt;".into()));
    }
    let spaced = raw.replace("\r\n", " ").replace(is_space, " ");
    let mut pieces = spaced.split('&');
    let mut value = String::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let (name, rest) =
            piece.split_once(';').ok_or((at, "& in an attribute must be written &amp;".to_owned()))?;
        value.push(resolve(name, at)?);
        value.push_str(rest);
    }
    Ok(value.into())
}
