//! Writes a tree as text.

use super::namespaces;
use super::parse::XML_NAMESPACE;
use super::{Element, syntax};
use std::fmt;

/// Prefixes that people expect to see. Any other namespace becomes the default where it is used.
const PREFIXES: [(&str, &str); 4] = [
    (XML_NAMESPACE, "xml"),
    (namespaces::CORE, "jsdl"),
    (namespaces::POSIX, "jsdl-posix"),
    (namespaces::SPMD, "jsdl-spmd"),
];

/// Makes text safe to put between tags or inside a quoted attribute.
/// A character that XML cannot hold becomes U+FFFD.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    push_escaped(&mut escaped, text, true);
    escaped
}

fn push_escaped(out: &mut String, text: &str, in_attribute: bool) {
    for c in syntax::representable(text).chars() {
        match c {
            '<' => out.push_str("&lt;"),
            '>' => out.push_str("&gt;"),
            '&' => out.push_str("&amp;"),
            '\r' => out.push_str("&#13;"),
            '"' if in_attribute => out.push_str("&quot;"),
            '\'' if in_attribute => out.push_str("&apos;"),
            '\n' if in_attribute => out.push_str("&#10;"),
            '\t' if in_attribute => out.push_str("&#9;"),
            c => out.push(c),
        }
    }
}

fn push_name(out: &mut String, prefix: &str, local: &str) {
    if !prefix.is_empty() {
        out.extend([prefix, ":"]);
    }
    out.push_str(local);
}

fn push_attribute(out: &mut String, prefix: &str, local: &str, value: &str) {
    out.push(' ');
    push_name(out, prefix, local);
    out.push_str("=\"");
    push_escaped(out, value, true);
    out.push('"');
}

pub(super) fn declaration(out: &mut String, prefix: &str, namespace: &str) {
    match prefix {
        "" => push_attribute(out, "", "xmlns", namespace),
        _ => push_attribute(out, "xmlns", prefix, namespace),
    }
}

fn write<'a>(out: &mut String, element: &'a Element, scope: &mut Vec<(&'a str, &'a str)>) {
    if let Some(text) = &element.verbatim {
        return out.push_str(text);
    }
    let outer_scope = scope.len();
    let namespace = element.name.namespace.as_str();
    let prefix = PREFIXES.iter().find(|(known, _)| *known == namespace).map_or("", |(_, prefix)| prefix);
    out.push('<');
    push_name(out, prefix, element.local());
    let undeclared = if prefix == "xml" { XML_NAMESPACE } else { "" };
    if scope.iter().rfind(|(bound, _)| *bound == prefix).map_or(undeclared, |(_, bound)| bound) != namespace {
        declaration(out, prefix, namespace);
        scope.push((prefix, namespace));
    }
    for (number, attribute) in element.attributes.iter().enumerate() {
        let prefix = match attribute.name.namespace.as_str() {
            "" => String::new(),
            XML_NAMESPACE => "xml".into(),
            namespace => {
                let prefix = format!("a{number}");
                declaration(out, &prefix, namespace);
                prefix
            }
        };
        push_attribute(out, &prefix, &attribute.name.local, &attribute.value);
    }
    if element.content.is_empty() && element.children.is_empty() {
        out.push_str("/>");
    } else {
        out.push('>');
        push_escaped(out, &element.content, false);
        for child in &element.children {
            write(out, child, scope);
        }
        out.push_str("</");
        push_name(out, prefix, element.local());
        out.push('>');
    }
    scope.truncate(outer_scope);
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = String::new();
        write(&mut out, self, &mut Vec::new());
        f.write_str(&out)
    }
}
