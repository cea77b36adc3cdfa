//! Scans command lists, including constructs such as `case`, `[[` and `let` that change what a word means.

use super::{Quoting, SLOT, Scanner, SlotContext};

/// The scanner's state within a command list.
#[derive(Default)]
struct Command<'a> {
    /// The words of the current command, without leading reserved words.
    words: Vec<&'a [u8]>,
    /// How many `case` commands are open.
    cases: usize,
    /// Inside a `case` pattern, which the next `)` ends.
    in_pattern: bool,
    /// Between `[[` and `]]`.
    in_test: bool,
    /// The index of the previous word's first edit.
    last_word: usize,
}

impl<'a> Scanner<'a> {
    /// Reads commands up to the end, or past the `)` that closes them.
    pub(super) fn commands(&mut self, is_enclosed: bool) {
        let mut command = Command::default();
        while let Some(&byte) = self.rest().first() {
            match byte {
                b' ' | b'\t' => self.at += 1,
                _ if self.eat(b"\\\n") => {}
                b'#' => {
                    while let Some(&byte) = self.rest().first().filter(|byte| **byte != b'\n') {
                        if byte == SLOT { self.slot(Quoting::None, true) } else { self.at += 1 }
                    }
                }
                b'\n' => {
                    self.at += 1;
                    self.read_here_documents();
                    if !matches!(command.words[..], [b"case", _]) {
                        command.words.clear();
                    }
                }
                b'(' | b')' if command.in_test => self.at += 1,
                b'(' | b')' if command.in_pattern => {
                    self.at += 1;
                    command.in_pattern = byte == b'(';
                    command.words.clear();
                }
                b'(' => {
                    self.parentheses();
                    command.words.clear();
                }
                b')' => {
                    self.at += 1;
                    if is_enclosed {
                        return;
                    }
                }
                b';' | b'&' | b'|' => {
                    if self.eat(b";;") || self.eat(b";&") {
                        command.in_pattern = command.cases > 0;
                    } else {
                        self.at += 1;
                    }
                    command.words.clear();
                }
                b'<' | b'>' if self.rest().get(1) != Some(&b'(') => self.redirection(),
                _ => self.command_word(&mut command),
            }
        }
    }

    fn redirection(&mut self) {
        if self.eat(b"<<<") {
        } else if self.eat(b"<<") {
            self.open_here_document();
        } else if self.eat(b">&") {
            // Bash expands the word after `>&` twice.
            while self.eat(b" ") || self.eat(b"\t") {}
            let first = self.edits.len();
            self.word();
            self.restrict(first, |_, _| SlotContext::Bare("the target of >& (unlike that of &>)"));
        } else {
            self.at += 1;
        }
    }

    fn command_word(&mut self, command: &mut Command<'a>) {
        let (start, first) = (self.at, self.edits.len());
        self.word();
        let word = &self.code[start..self.at];
        let compares = |word: &[u8]| matches!(word, b"-eq" | b"-ne" | b"-lt" | b"-le" | b"-gt" | b"-ge");
        if command.in_test {
            // Even a plain value could be read as an operator or as part of a regular expression, so use variables.
            self.as_variables(first);
            match command.words.last().copied() {
                _ if compares(word) => self.as_numbers(command.last_word),
                Some(before) if compares(before) => self.as_numbers(first),
                Some(b"-v") => self.restrict(first, |_, _| SlotContext::Bare("the name of a variable")),
                _ => {}
            }
            command.in_test = word != b"]]";
        } else {
            let has_flag = |words: &[&[u8]], flag| {
                words.iter().any(|word| word.starts_with(b"-") && word.contains(&flag))
            };
            let assignments = command.words.iter().take_while(|word| word.contains(&b'=')).count();
            match &command.words[assignments..] {
                [b"let", ..] => self.as_numbers(first),
                [b"declare" | b"local" | b"typeset", rest @ ..] if has_flag(rest, b'i') => {
                    self.as_numbers(first)
                }
                [b"unset", ..] | [b"printf" | b"[" | b"test", b"-v"] => {
                    self.restrict(first, |_, _| SlotContext::Bare("the name of a variable"))
                }
                _ => {}
            }
        }
        command.last_word = first;
        match (&command.words[..], word) {
            ([], b"esac") if command.cases > 0 => {
                (command.cases, command.in_pattern) = (command.cases - 1, false)
            }
            _ if command.in_pattern => command.words.push(word),
            ([b"case", _], b"in") => {
                (command.cases, command.in_pattern) = (command.cases + 1, true);
                command.words.clear();
            }
            (
                [],
                b"if" | b"then" | b"elif" | b"else" | b"while" | b"until" | b"do" | b"time" | b"!" | b"{",
            ) => {}
            ([b"function", _], b"{") => command.words.clear(),
            (before, _) => {
                command.in_test |= before.is_empty() && word == b"[[";
                command.words.push(word);
            }
        }
    }
}
