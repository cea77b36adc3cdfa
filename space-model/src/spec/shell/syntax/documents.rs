//! Here-documents.

use super::{Edit, Quoting, SLOT, Scanner, WORD_ENDS};
use std::ops::Range;

pub struct Document {
    /// Where the delimiter stands behind `<<`.
    word: Range<usize>,
    /// Without its quotes.
    delimiter: Vec<u8>,
    is_quoted: bool,
    /// `<<-`
    strips_tabs: bool,
}

impl Scanner<'_> {
    /// Reads what follows `<<`.
    pub(super) fn announce_document(&mut self) {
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
        self.documents.push(Document { word: start..self.at, delimiter, is_quoted, strips_tabs });
    }

    /// Reads the texts of the documents that the last line has announced.
    pub(super) fn read_documents(&mut self) {
        for document in std::mem::take(&mut self.documents) {
            let last_line = self.last_line(&document);
            if document.delimiter.contains(&SLOT) {
                // Its slots get no place, and so are refused.
            } else if document.is_quoted {
                self.unquote(&document, last_line.clone());
            } else {
                let first = self.edits.len();
                self.within(last_line.start, |scanner| {
                    while !scanner.rest().is_empty() {
                        scanner.expansion(Quoting::Double);
                    }
                });
                // A plain value could be the delimiter.
                self.as_variables(first);
            }
            self.at = last_line.end;
            self.eat(b"\n");
        }
    }

    /// Where the delimiter ends the document that starts here. Without one, the code's end does.
    fn last_line(&self, document: &Document) -> Range<usize> {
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

    /// A quoted document expands no variable. So one with placeholders becomes an unquoted one, in which all else
    /// is escaped.
    fn unquote(&mut self, document: &Document, last_line: Range<usize>) {
        let text = self.code.get(self.at..last_line.start).unwrap_or_default();
        if !text.contains(&SLOT) {
            return;
        }
        // No line of the text can hold its own hash.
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
