//! Finds the replacement strings in a command, and fills in a job's values.

use super::Options;
use super::shell::Quoting;
use crate::failure::{Result, usage};
use memchr::{memchr, memmem, memrchr};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

pub type Value = Vec<u8>;
type Cut = fn(&[u8]) -> &[u8];

const CUTS: [(&[u8], Cut); 5] =
    [(b"", |path| path), (b"/.", |path| stem(base(path))), (b"//", folder), (b"/", base), (b".", stem)];

fn base(path: &[u8]) -> &[u8] {
    memrchr(b'/', path).map_or(path, |slash| &path[slash + 1..])
}

fn stem(path: &[u8]) -> &[u8] {
    let name = base(path);
    memrchr(b'.', name).map_or(path, |dot| &path[..path.len() - name.len() + dot])
}

/// As `dirname` has it.
fn folder(path: &[u8]) -> &[u8] {
    let without_slashes =
        |path: &[u8]| path.iter().rposition(|byte| *byte != b'/').map_or(0, |last| last + 1);
    let name_start = memrchr(b'/', &path[..without_slashes(path)]).unwrap_or(0);
    match without_slashes(&path[..name_start]) {
        0 if path.starts_with(b"/") => b"/",
        0 => b".",
        end => &path[..end],
    }
}

#[derive(Clone, Copy)]
enum Piece {
    Byte(u8),
    All(Cut),
    /// One value, counted from 1, or from the end if negative.
    One(i64, Cut),
    Number,
    Slot,
}

/// What is filled in.
#[derive(Clone, Copy)]
pub struct Filling<'a> {
    pub values: &'a [Value],
    pub number: u64,
    pub slot: usize,
}

#[derive(Clone, Copy)]
enum Quoted {
    Nothing,
    Values(Quoting),
    Words(Quoting),
}

pub struct Template {
    words: Vec<Vec<Piece>>,
    quoted: Quoted,
    /// Whether the text around `{}`, up to the nearest blanks, is repeated for each value.
    repeats_context: bool,
}

/// The replacement string that `text` starts with, and its length. `own` is `{}` or what -I gives.
fn replacement(text: &[u8], own: &[u8], names: &[Value]) -> Option<(Piece, usize)> {
    if text.starts_with(own) {
        return Some((Piece::All(CUTS[0].1), own.len()));
    }
    let rest = text.strip_prefix(b"{")?;
    let inner = &rest[..memchr(b'}', rest)?];
    let by_name = |(suffix, cut): (&[u8], Cut)| {
        let name = inner.strip_suffix(suffix).filter(|name| !name.is_empty())?;
        Some(Piece::One(names.iter().position(|known| known == name)? as i64 + 1, cut))
    };
    let by_position = |(suffix, cut): (&[u8], Cut)| {
        // With `-I {x}`, the first value is `{1x}`. With `-I @`, no string stands for it.
        let suffix = if suffix.is_empty() { own.strip_prefix(b"{")?.strip_suffix(b"}")? } else { suffix };
        match str::from_utf8(inner.strip_suffix(suffix)?).ok()? {
            "" | "0" => Some(Piece::All(cut)),
            digits if digits.starts_with('+') => None,
            digits => Some(Piece::One(digits.parse().ok()?, cut)),
        }
    };
    let piece = match inner {
        b"#" => Piece::Number,
        b"%" => Piece::Slot,
        _ => CUTS.into_iter().find_map(by_name).or_else(|| CUTS.into_iter().find_map(by_position))?,
    };
    Some((piece, inner.len() + 2))
}

impl Template {
    /// A text in which values are filled in as they are.
    pub fn plain(words: &[OsString], options: &Options, names: &[Value]) -> Result<Self> {
        let whole = words.join(" ".as_ref());
        if memmem::find(whole.as_bytes(), b"{=")
            .is_some_and(|at| memmem::find(&whole.as_bytes()[at + 2..], b"=}").is_some())
        {
            usage!(
                "Perl expressions in {{= =}} are not supported; use the shell's own expansions, as in 'v={{}}; echo ${{v%%.*}}'"
            );
        }
        let own = options.placeholder.as_ref().map_or(&b"{}"[..], |text| text.as_bytes());
        let pieces = |word: &OsString| {
            let (mut rest, mut pieces) = (word.as_bytes(), Vec::new());
            while let Some(&byte) = rest.first() {
                let (piece, length) = replacement(rest, own, names).unwrap_or((Piece::Byte(byte), 1));
                pieces.push(piece);
                rest = &rest[length..];
            }
            pieces
        };
        let template = Self {
            words: words.iter().map(pieces).collect(),
            quoted: Quoted::Nothing,
            repeats_context: false,
        };
        if options.remote && template.words.iter().flatten().any(|piece| matches!(piece, Piece::Slot)) {
            usage!(
                "{{%}} cannot hold with --remote, since takers share no slot numbers; {{#}} is unique to a job"
            );
        }
        Ok(template)
    }

    pub fn command(words: &[OsString], options: &Options, names: &[Value], quoting: Quoting) -> Result<Self> {
        let mut template = Self::plain(words, options, names)?;
        if !template.has_replacements() && !options.has_blocks() {
            template.words.push(vec![Piece::All(CUTS[0].1)]);
        }
        // Where the program itself comes from a value, the values are shell code.
        let first = template.words.first().into_iter().flatten();
        let mut program =
            first.take_while(|piece| !matches!(piece, Piece::Byte(b' ' | b'\t' | b'\n' | b'=')));
        template.quoted = match options.quote {
            true => Quoted::Words(quoting),
            false if program.any(|piece| !matches!(piece, Piece::Byte(_))) => Quoted::Nothing,
            false => Quoted::Values(quoting),
        };
        template.repeats_context = options.many_in_context || options.max_replace_args.is_some();
        Ok(template)
    }

    pub fn has_replacements(&self) -> bool {
        self.words.iter().flatten().any(|piece| !matches!(piece, Piece::Byte(_)))
    }

    pub fn fill(&self, filling: Filling) -> Vec<u8> {
        let mut line = Line { quoted: self.quoted, text: Vec::new(), word: Vec::new(), words: 0 };
        for word in &self.words {
            let is_all = |piece: &Piece| matches!(piece, Piece::All(_));
            if matches!(self.quoted, Quoted::Words(_))
                && filling.values.is_empty()
                && matches!(word[..], [Piece::All(_)])
            {
                continue;
            }
            let is_blank = |piece: &Piece| matches!(piece, Piece::Byte(b' ' | b'\t'));
            for part in word.chunk_by(|one, next| !is_blank(one) && !is_blank(next)) {
                if self.repeats_context && filling.values.len() > 1 && part.iter().any(is_all) {
                    for (position, value) in filling.values.chunks(1).enumerate() {
                        if position > 0 {
                            line.end_word();
                        }
                        line.put(part, value, filling);
                    }
                } else {
                    line.put(part, filling.values, filling);
                }
            }
            line.end_word();
        }
        line.text
    }
}

/// A command that is being put together.
struct Line {
    quoted: Quoted,
    text: Vec<u8>,
    word: Vec<u8>,
    words: usize,
}

impl Line {
    /// `all` is what `{}` stands for.
    fn put(&mut self, pieces: &[Piece], all: &[Value], filling: Filling) {
        for piece in pieces {
            match *piece {
                Piece::Byte(byte) => self.word.push(byte),
                Piece::Number => self.word.extend(filling.number.to_string().bytes()),
                Piece::Slot => self.word.extend(filling.slot.to_string().bytes()),
                Piece::One(position, cut) => {
                    let index =
                        if position < 0 { filling.values.len() as i64 + position } else { position - 1 };
                    if let Some(value) =
                        usize::try_from(index).ok().and_then(|index| filling.values.get(index))
                    {
                        self.put_value(cut(value));
                    }
                }
                Piece::All(cut) => {
                    for (position, value) in all.iter().enumerate() {
                        if position > 0 {
                            self.end_word();
                        }
                        self.put_value(cut(value));
                    }
                }
            }
        }
    }

    fn put_value(&mut self, value: &[u8]) {
        match self.quoted {
            Quoted::Values(quoting) => quoting.append(value, &mut self.word),
            _ => self.word.extend(value),
        }
    }

    fn end_word(&mut self) {
        if self.words > 0 {
            self.text.push(b' ');
        }
        match self.quoted {
            Quoted::Words(quoting) => quoting.append(&self.word, &mut self.text),
            _ => self.text.extend(&self.word),
        }
        self.word.clear();
        self.words += 1;
    }
}
