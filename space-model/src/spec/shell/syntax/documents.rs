//! Scans here-documents.

use super::{Edit, Quoting, SLOT, Scanner, WORD_ENDS};
use std::ops::Range;

pub struct HereDocument {
    /// The position of the delimiter word after `<<`.
    word: Range<usize>,
    /// The delimiter without its quotes.
    delimiter: Vec<u8>,
    is_quoted: bool,
    /// The operator is `<<-`.
    strips_tabs: bool,
}

impl Scanner<'_> {
    /// Reads the delimiter after `<<`, and queues the here-document, whose body starts on the next line.
    pub(super) fn open_here_document(&mut self) {
        let strips_tabs = self.eat(b"-");
        while self.eat(b" ") || self.eat(b"\t") {}
        let (start, mut delimiter, mut quote) = (self.at, Vec::new(), None);
        while let Some(&byte) = self.rest().first() {
            match (quote, self.rest()) {
                (None, _) if WORD_ENDS.contains(&byte) => break,
                (None, [b'\'' | b'"', ..]) => quote = Some(byte),
                (None, [b'$', b'\'' | b'"', ..]) => {}
                (Some(open), _) if open == byte => quote = None,
                (None, [b'\\', next, ..])
                | (Some(b'"'), [b'\\', next @ (b'\\' | b'"' | b'$' | b'`'), ..]) => {
                    delimiter.push(*next);
                    self.at += 1;
                }
                _ => delimiter.push(byte),
            }
            self.at += 1;
        }
        let is_quoted = delimiter.len() < self.at - start;
        self.documents.push(HereDocument { word: start..self.at, delimiter, is_quoted, strips_tabs });
    }

    /// Reads the bodies of the here-documents that the previous line opened.
    pub(super) fn read_here_documents(&mut self) {
        for document in std::mem::take(&mut self.documents) {
            let last_line = self.last_line(&document);
            if document.delimiter.contains(&SLOT) {
                // Placeholders in the delimiter or the body get no edit here, so they are rejected.
            } else if document.is_quoted {
                self.unquote(&document, last_line.clone());
            } else {
                let first = self.edits.len();
                self.within(last_line.start, |scanner| {
                    while !scanner.rest().is_empty() {
                        scanner.expansion(Quoting::Double);
                    }
                });
                // An inlined value could equal the delimiter and end the document early, so use variables.
                self.as_variables(first);
            }
            self.at = last_line.end;
            self.eat(b"\n");
        }
    }

    /// The position of the delimiter line that ends the current here-document, or the end of the code if there is none.
    fn last_line(&self, document: &HereDocument) -> Range<usize> {
        let (mut start, mut is_continued) = (self.at, false);
        for line in self.rest().split(|byte| *byte == b'\n') {
            let tabs = line.iter().take_while(|byte| document.strips_tabs && **byte == b'\t').count();
            if !is_continued && line[tabs..] == document.delimiter {
                return start..start + line.len();
            }
            is_continued =
                !document.is_quoted && line.iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 1;
            start += line.len() + 1;
        }
        self.code.len()..self.code.len()
    }

    /// A here-document with a quoted delimiter expands no variables. So if it has placeholders, it is
    /// rewritten as an unquoted one in which everything else is escaped.
    fn unquote(&mut self, document: &HereDocument, last_line: Range<usize>) {
        let text = self.code.get(self.at..last_line.start).unwrap_or_default();
        if !text.contains(&SLOT) {
            return;
        }
        // The new delimiter is a hash of the body, so no line of the body will equal it.
        let delimiter = format!("END_{:08x}", xxhash_rust::xxh3::xxh3_64(text) as u32);
        self.edits.push((document.word.clone(), Edit::Text(delimiter.clone())));
        for byte in text {
            if *byte == SLOT {
                self.slot(Quoting::Double, false);
                continue;
            } else if b"\\$`".contains(byte) {
                self.edits.push((self.at..self.at, Edit::Text("\\".into())));
            }
            self.at += 1;
        }
        if last_line.start < self.code.len() {
            self.edits.push((last_line, Edit::Text(delimiter)));
        }
    }
}
