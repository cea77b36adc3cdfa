//! Tests reading and writing XML.

use super::*;

fn refusal(text: &str) -> String {
    Document::parse(text).expect_err(text).0
}

#[test]
fn what_is_not_well_formed_is_refused_with_its_place() {
    let cases = [
        ("<a>\n  <p:b/></a>", "line 2, column 3: the prefix \"p\""),
        ("<a x='1'\n x='2'/>", "line 2, column 2: the attribute \"x\" is repeated"),
        ("<a xmlns:p='u' xmlns:q='u' p:x='1' q:x='2'/>", "line 1, column 36: the attribute"),
        ("<a>é\u{1}</a>", "line 1, column 5: XML forbids the character U+0001"),
        ("<a>&#1;</a>", "line 1, column 4:"),
        ("<?xml version='1.0'?>\r\n<a/>\r\n<b/>", "line 3, column 1: a second root"),
        ("<a><b></a>", "line 1, column 7:"),
        ("<a><b/>", "line 1, column 1: <a> is never closed"),
        ("<!DOCTYPE a [<!ENTITY x SYSTEM 'file:///etc/passwd'>]><a>&x;</a>", "line 1, column 1: a DOCTYPE"),
        ("<a>&nbsp;</a>", "line 1, column 4:"),
        ("<a>x & y</a>", "line 1, column 6:"),
        ("<a x='<'/>", "line 1, column 7:"),
        ("<a x='1'y='2'/>", "line 1, column 9:"),
        ("<a>]]></a>", "line 1, column 4:"),
        ("<1a/>", "line 1, column 1:"),
        ("hello", "line 1, column 1: text outside"),
        (" ", "line 1, column 2: there is no XML element"),
    ];
    for (text, expected) in cases {
        assert!(refusal(text).starts_with(expected), "{text}: {}", refusal(text));
    }
}

#[test]
fn limits_hold_at_their_value_and_refuse_beyond_it() {
    let deep = |n| "<a>".repeat(n) + &"</a>".repeat(n);
    let wide = |n: usize| format!("<a>{}</a>", "<b/>".repeat(n - 1));
    let long = |n: usize| format!("<a>{}</a>", "x".repeat(n - 7));
    let attributes = |n| format!("<a{}/>", (0..n).map(|i| format!(" x{i}=''")).collect::<String>());
    let cases: [(&dyn Fn(usize) -> String, usize); 4] = [
        (&deep, limits::DOCUMENT_DEPTH),
        (&wide, limits::DOCUMENT_ELEMENTS),
        (&long, limits::DOCUMENT_BYTES),
        (&attributes, limits::ATTRIBUTES),
    ];
    for (document, limit) in cases {
        assert!(read_tuples(document(limit).as_bytes()).is_ok());
        assert!(read_tuples(document(limit + 1).as_bytes()).unwrap_err().0.contains("limit"));
    }
}

#[test]
fn encodings_read_alike() {
    let body = "<größe a='é'>\r\n€</größe>";
    let declared = |name: &str| format!("\r\n<?xml version='1.0' encoding='{name}'?>\r\n{body}\r\n");
    let saved: [Vec<u8>; 5] = [
        format!("\u{feff}{}", declared("UTF-8")).into(),
        declared("UTF-16").into(),
        declared("UTF-16").trim_start().encode_utf16().flat_map(u16::to_be_bytes).collect(),
        format!("\u{feff}{body}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        encoding_rs::WINDOWS_1252.encode(&declared("windows-1252")).0.into(),
    ];
    for bytes in saved {
        let document = Document::read(&bytes).unwrap();
        assert_eq!((document.text(), document.root().content.as_str()), (body, "\n€"));
    }
    assert!(Document::read(b"<c>\x84Fu\xdf\x93</c>").unwrap_err().0.contains("not UTF-8"));
    let latin = Document::read(b"<?xml version='1.0' encoding='ISO-8859-1'?><a>\xc3\xa9</a>").unwrap();
    assert_eq!(latin.root().text(), "Ã©");
}

#[test]
fn an_envelope_keeps_what_its_documents_mean() {
    let documents = ["<!-- c --><a>x<b xmlns='u'/></a>", "<p:a xmlns:p='u'><b/></p:a>", "<a xmlns='v'/>"];
    let envelope = write_tuples(documents.map(|text| ("1", Some("a>b"), text))).unwrap();
    for (read, written) in read_tuples(envelope.as_bytes()).unwrap().iter().zip(documents) {
        assert_eq!(read.text().replace(" xmlns=\"\"", ""), written);
        assert_eq!(read.root().to_string(), Document::parse(written).unwrap().root().to_string());
    }
}
