//! Scans enough of Bash's syntax to find the context of each placeholder, such as quotes or arithmetic. It
//! accepts any text, and leaves syntax errors for Bash to report.

mod commands;
mod documents;

use documents::HereDocument;
use std::ops::Range;

/// The byte that marks a placeholder, called a slot. Shell code cannot contain NUL.
pub const SLOT: u8 = 0;
/// The nesting limit. Deeper code could overflow the stack.
const MAX_NESTING: usize = 64;
const WORD_ENDS: &[u8] = b" \t\n;&|()<>";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Quoting {
    None,
    /// Inside double quotes, or in the body of a here-document.
    Double,
    Single,
    /// `$'…'`
    Dollar,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SlotContext {
    /// Any value is allowed. If `inline` is false, even a plain value could change the syntax, and needs a variable.
    Word {
        quoting: Quoting,
        inline: bool,
    },
    /// Only whole numbers are allowed. `has_base` is true after an explicit base, as in `10#{}`.
    Arithmetic {
        has_base: bool,
    },
    /// Only plain values are allowed. The string names the construct, for the error message.
    Bare(&'static str),
    Nowhere(&'static str),
}

pub enum Edit {
    Text(String),
    /// A placeholder's context, and the number of command substitutions around it.
    Value(SlotContext, usize),
}

/// The replacements to make in the code, sorted by position. Each slot has one edit.
pub fn edits(code: &[u8]) -> Vec<(Range<usize>, Edit)> {
    let mut scanner =
        Scanner { code, at: 0, depth: 0, substitutions: 0, edits: Vec::new(), documents: Vec::new() };
    scanner.commands(false);
    let mut edits = scanner.edits;
    edits.sort_by_key(|(span, _)| (span.start, span.end));
    // Slots that the scanner skipped get an edit that rejects every value.
    let is_placed =
        |at: usize| edits.binary_search_by_key(&(at, at + 1), |(span, _)| (span.start, span.end)).is_ok();
    let unplaced: Vec<_> = (0..code.len()).filter(|at| code[*at] == SLOT && !is_placed(*at)).collect();
    let nowhere = SlotContext::Nowhere("the delimiter of a here-document, or code that is nested this deep");
    edits.extend(unplaced.into_iter().map(|at| (at..at + 1, Edit::Value(nowhere, 0))));
    edits.sort_by_key(|(span, _)| (span.start, span.end));
    edits
}

struct Scanner<'a> {
    /// The code being scanned. Inside backticks and here-documents, the slice ends where they end.
    code: &'a [u8],
    at: usize,
    depth: usize,
    /// The command substitutions that are open.
    substitutions: usize,
    edits: Vec<(Range<usize>, Edit)>,
    /// The here-documents whose bodies start after the next newline.
    documents: Vec<HereDocument>,
}

fn is_name(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || *byte == b'_'
}

impl<'a> Scanner<'a> {
    fn rest(&self) -> &'a [u8] {
        self.code.get(self.at..).unwrap_or_default()
    }

    fn eat(&mut self, start: &[u8]) -> bool {
        let is_there = self.rest().starts_with(start);
        self.at += if is_there { start.len() } else { 0 };
        is_there
    }

    fn nested(&mut self, read: impl FnOnce(&mut Self)) {
        self.depth += 1;
        if self.depth > MAX_NESTING {
            self.at = self.code.len();
        } else {
            read(self);
        }
        self.depth -= 1;
    }

    /// Reads the code up to `end` as if nothing followed.
    fn within(&mut self, end: usize, read: impl FnOnce(&mut Self)) {
        let (whole, documents) = (self.code, std::mem::take(&mut self.documents));
        self.code = &whole[..end];
        self.nested(read);
        (self.code, self.at, self.documents) = (whole, end, documents);
    }

    fn slot(&mut self, quoting: Quoting, inline: bool) {
        // An inlined value would extend the variable's name in `$name{}`, and would be a file descriptor in `{}>file`.
        let before = &self.code[..self.at];
        let follows_name = before.iter().rev().find(|byte| !is_name(byte)) == Some(&b'$');
        let redirects = quoting == Quoting::None
            && matches!(
                self.rest().iter().take(16).find(|byte| **byte != SLOT && !byte.is_ascii_digit()),
                Some(b'<' | b'>')
            );
        let place = SlotContext::Word { quoting, inline: inline && !follows_name && !redirects };
        self.edits.push((self.at..self.at + 1, Edit::Value(place, self.substitutions)));
        self.at += 1;
    }

    /// Applies `change` to the slots from edit `first` on that are inside at most `substitutions` command
    /// substitutions. `change` also gets the code before the slot.
    fn restrict_up_to(
        &mut self,
        first: usize,
        substitutions: usize,
        change: impl Fn(SlotContext, &[u8]) -> SlotContext,
    ) {
        for (span, edit) in &mut self.edits[first..] {
            if let Edit::Value(place @ (SlotContext::Word { .. } | SlotContext::Bare(_)), around) = edit
                && *around <= substitutions
            {
                *place = change(*place, &self.code[..span.start]);
            }
        }
    }

    /// Like `restrict_up_to`, but skips slots in inner commands. In `$(( $(wc -l <{}) + 1 ))`, the value need not be a number.
    fn restrict(&mut self, first: usize, change: impl Fn(SlotContext, &[u8]) -> SlotContext) {
        self.restrict_up_to(first, self.substitutions, change);
    }

    fn as_numbers(&mut self, first: usize) {
        self.restrict(first, |_, before| SlotContext::Arithmetic {
            has_base: before.last().is_some_and(|byte| *byte == b'#' || byte.is_ascii_digit()),
        });
    }

    fn as_variables(&mut self, first: usize) {
        self.restrict_up_to(first, MAX_NESTING, |place, _| match place {
            SlotContext::Word { quoting, .. } => SlotContext::Word { quoting, inline: false },
            other => other,
        });
    }

    /// Reads a backslash and what it escapes. Before a placeholder, it acts as it would before an ordinary letter.
    fn backslash(&mut self, quoting: Quoting) {
        if self.rest().get(1) == Some(&SLOT) {
            let kept = if quoting == Quoting::None { "" } else { r"\\" };
            self.edits.push((self.at..self.at + 1, Edit::Text(kept.into())));
            self.at += 1;
            self.slot(quoting, false);
        } else {
            self.at = self.code.len().min(self.at + 2);
        }
    }

    fn word(&mut self) {
        if self.rest().starts_with(b"<(") || self.rest().starts_with(b">(") {
            self.at += 2;
            self.nested(|scanner| scanner.commands(true));
        }
        self.assigned_subscript();
        while let Some(byte) = self.rest().first() {
            if matches!(self.rest(), [b'?' | b'*' | b'+' | b'@' | b'!', b'(', ..]) {
                self.at += 1;
                self.parentheses();
            } else if WORD_ENDS.contains(byte) {
                return;
            } else {
                self.unquoted();
            }
        }
    }

    /// Reads `name[…]` if the word is an assignment of the form `name[…]=value`.
    fn assigned_subscript(&mut self) {
        let rest = self.rest();
        let name = rest.iter().take_while(|byte| is_name(byte)).count();
        let length = rest.iter().skip(name).take(256).position(|byte| b"]\n".contains(byte));
        let tail = length.map_or(&[][..], |length| &rest[name + length..]);
        if rest.get(name) == Some(&b'[') && (tail.starts_with(b"]=") || tail.starts_with(b"]+=")) {
            self.at += name;
            self.subscript();
        }
    }

    /// Reads an array subscript. Bash evaluates it as arithmetic, unless the array is associative.
    fn subscript(&mut self) {
        let first = self.edits.len();
        self.balanced((b'[', b']'), Self::unquoted);
        self.restrict(first, |_, _| SlotContext::Bare("the subscript of an array"));
    }

    /// Reads one character, quoted string or expansion outside quotes.
    fn unquoted(&mut self) {
        match self.rest() {
            [b'\'', ..] => self.single_quoted(Quoting::Single),
            [b'$', b'\'', ..] => {
                self.at += 1;
                self.single_quoted(Quoting::Dollar);
            }
            [b'"', ..] => {
                self.at += 1;
                while !self.rest().is_empty() && !self.eat(b"\"") {
                    self.expansion(Quoting::Double);
                }
            }
            _ => self.expansion(Quoting::None),
        }
    }

    fn single_quoted(&mut self, quoting: Quoting) {
        self.at += 1;
        while !self.rest().is_empty() && !self.eat(b"'") {
            match self.rest() {
                // In `$'…'`, a plain value could continue an escape such as `\x4`.
                [SLOT, ..] => self.slot(quoting, quoting == Quoting::Single),
                [b'\\', ..] if quoting == Quoting::Dollar => self.backslash(quoting),
                _ => self.at += 1,
            }
        }
    }

    /// Reads one character or expansion, and treats quotes as ordinary characters.
    fn expansion(&mut self, quoting: Quoting) {
        match self.rest() {
            [SLOT, ..] => self.slot(quoting, true),
            [b'\\', ..] => self.backslash(quoting),
            [b'`', ..] => self.backticks(),
            [b'$', b'$', ..] => self.at += 2,
            [b'$', b'(', ..] => {
                // A newline in here does not start the here-documents of the outer line.
                let documents = std::mem::take(&mut self.documents);
                (self.at, self.substitutions) = (self.at + 1, self.substitutions + 1);
                self.parentheses();
                self.substitutions -= 1;
                self.documents.splice(..0, documents);
            }
            [b'$', b'[', ..] => {
                self.at += 1;
                self.arithmetic(b'[', b']');
            }
            [b'$', b'{', ..] => self.nested(|scanner| scanner.parameter(quoting)),
            _ => self.at += 1,
        }
    }

    /// Reads `(commands)` or `((arithmetic))`. As in Bash, it is arithmetic if both parentheses close together.
    fn parentheses(&mut self) {
        let (rest, mut open) = (self.rest(), 0);
        let closes_inner = |byte: &u8| {
            open += i32::from(*byte == b'(') - i32::from(*byte == b')');
            open == 0
        };
        if rest.starts_with(b"((")
            && rest[1..].iter().position(closes_inner).is_none_or(|end| rest.get(end + 2) == Some(&b')'))
        {
            self.arithmetic(b'(', b')');
        } else {
            self.at += 1;
            self.nested(|scanner| scanner.commands(true));
        }
    }

    fn arithmetic(&mut self, open: u8, close: u8) {
        let first = self.edits.len();
        self.balanced((open, close), |scanner| scanner.expansion(Quoting::Double));
        self.as_numbers(first);
    }

    /// Reads from an opening bracket past the one that closes it.
    fn balanced(&mut self, (open, close): (u8, u8), read_part: fn(&mut Self)) {
        let mut depth = 0;
        while let Some(&byte) = self.rest().first() {
            depth += i32::from(byte == open) - i32::from(byte == close);
            self.nested(read_part);
            if depth == 0 {
                return;
            }
        }
    }

    /// Reads `${name…}`. `around` is the quoting that surrounds it.
    fn parameter(&mut self, around: Quoting) {
        self.at += 2;
        let (start, first) = (self.at, self.edits.len());
        while let Some(byte) = self.rest().first() {
            match byte {
                &SLOT => self.slot(Quoting::None, true),
                _ if is_name(byte) || self.at == start && b"#!@*?$-".contains(byte) => self.at += 1,
                _ => break,
            }
        }
        self.restrict(first, |_, _| SlotContext::Bare("the name of a variable"));
        if self.rest().starts_with(b"[") {
            self.subscript();
        }
        let is_substring = matches!(self.rest(), [b':', next, ..] if !b"-=?+".contains(next));
        let (start, first) = (self.at, self.edits.len());
        while !self.rest().is_empty() && !self.eat(b"}") {
            self.unquoted();
        }
        // Within double quotes, what a single quote means here depends on the operator.
        let has_quote = self.code[start..self.at].contains(&b'\'');
        if is_substring {
            self.as_numbers(first);
        } else if around == Quoting::Double && has_quote {
            self.restrict(first, |_, _| SlotContext::Bare("a quoted ${…} that holds a single quote"));
        } else {
            self.as_variables(first);
        }
    }

    fn backticks(&mut self) {
        self.at += 1;
        let (rest, first) = (self.rest(), self.edits.len());
        let mut length = 0;
        while rest.get(length).is_some_and(|byte| *byte != b'`') {
            length += if rest[length] == b'\\' { 2 } else { 1 };
        }
        let inside = &rest[..length.min(rest.len())];
        self.substitutions += 1;
        self.within(self.at + inside.len(), |scanner| scanner.commands(false));
        self.substitutions -= 1;
        self.eat(b"`");
        // Bash removes one level of backslashes before it parses the command.
        let has = |pairs: &[&[u8]]| inside.windows(2).any(|pair| pairs.contains(&pair));
        if has(&[b"<<", b"\\\0"]) {
            self.restrict_up_to(first, MAX_NESTING, |_, _| {
                SlotContext::Nowhere("backticks with escapes or << (unlike $(…))")
            });
        } else if has(&[br"\\", br"\$", br"\`", b"\\\""]) {
            self.restrict_up_to(first, MAX_NESTING, |place, _| match place {
                SlotContext::Word { inline: false, .. } => {
                    SlotContext::Nowhere("backticks with escapes (unlike $(…))")
                }
                _ => SlotContext::Bare("backticks with escapes (unlike $(…))"),
            });
        }
    }
}
