//! The `<Tuples>` envelope, which carries many documents in one body.

use super::{Document, Element, escape};
use crate::{Invalid, NAMESPACE, invalid, limits, units::format_size};

/// Reads one document, or all those in an envelope. Each may be wrapped in a `<Tuple>`.
pub fn read_tuples(bytes: &[u8]) -> Result<Vec<Document>, Invalid> {
    let envelope = Document::read_large(bytes)?;
    let root = envelope.root();
    if !root.is(NAMESPACE, "Tuples") {
        // This is a single tuple, so parse it again under the tighter limits for one.
        return Ok(vec![Document::read(bytes)?]);
    }
    if root.children.len() > limits::TUPLES_PER_WRITE {
        invalid!(
            "{} tuples pass the limit of {} in one write; send them in several",
            root.children.len(),
            limits::TUPLES_PER_WRITE
        );
    }
    if !root.text().is_empty() {
        invalid!("<Tuples> holds text; it may hold only documents");
    }
    let mut total = 0;
    let mut documents = Vec::with_capacity(root.children.len());
    for (number, child) in (1..).zip(&root.children) {
        let document = unwrap(&envelope, child).and_then(|text| Document::parse(&text));
        let document =
            document.map_err(|error| error.within(format_args!("tuple {number}, counted from its start")))?;
        total += document.text().len();
        if total > 2 * limits::BODY_BYTES {
            let limit = format_size(2 * limits::BODY_BYTES as u64);
            invalid!(
                "with the namespaces that they inherit, the tuples pass {limit}; send them in several writes"
            );
        }
        documents.push(document);
    }
    Ok(documents)
}

fn unwrap(envelope: &Document, child: &Element) -> Result<String, Invalid> {
    if !child.is(NAMESPACE, "Tuple") {
        return Ok(envelope.cut(&[envelope.root(), child]));
    }
    let ([document], "") = (&child.children[..], child.text()) else {
        invalid!("a <Tuple> must hold exactly one document");
    };
    let wrapper = &envelope.text[child.span.clone()];
    let inside = end_of_start_tag(wrapper)..wrapper.rfind("</").unwrap_or(wrapper.len());
    let range = child.span.start + inside.start..child.span.start + inside.end;
    Ok(envelope.cut_range(&[envelope.root(), child, document], range))
}

fn end_of_start_tag(text: &str) -> usize {
    let mut reader = quick_xml::Reader::from_str(text);
    reader.read_event().map_or(0, |_| reader.buffer_position() as usize)
}

/// Writes an envelope of (id, lease, document) triples. No size limit applies, because a take has already
/// happened by now, and a job's tuple can be larger than the one that was written.
pub fn write_tuples<'a>(
    tuples: impl IntoIterator<Item = (&'a str, Option<&'a str>, &'a str)>,
) -> Result<String, Invalid> {
    let mut out = format!("<Tuples xmlns=\"{NAMESPACE}\">\n");
    for (id, lease, text) in tuples {
        out.extend(["<Tuple id=\"", &escape(id), "\""]);
        if let Some(lease) = lease {
            out.extend([" lease=\"", &escape(lease), "\""]);
        }
        out.extend([
            ">",
            &super::parse::parse(text, limits::DOCUMENT_DEPTH + 2, usize::MAX)?.embeddable(),
            "</Tuple>\n",
        ]);
    }
    out.push_str("</Tuples>\n");
    Ok(out)
}
