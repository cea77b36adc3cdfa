//! Writes results to standard output, and progress and warnings to standard error.

use crate::failure::{ErrorContext, Exit, Failure, Result};
use indicatif::ProgressBar;
use serde::Serialize;
use space_client::submission::{self, Notice};
use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::{LazyLock, OnceLock};
use std::task::{Context, Poll};

/// The progress bar. It is hidden while anything else is written.
pub static BAR: OnceLock<ProgressBar> = OnceLock::new();

fn with_bar_suspended<T>(write: impl FnOnce() -> T) -> T {
    match BAR.get().filter(|bar| !bar.is_hidden() && !bar.is_finished()) {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

/// Escapes control characters, so that text from jobs and other users cannot send commands to the terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    escaped(text, char::is_control)
}

fn escaped(text: &str, is_unsafe: fn(char) -> bool) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    text.chars().map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Writes a line to standard error.
pub fn note(message: impl Display) {
    let lines: Vec<String> = message.to_string().lines().map(|line| printable(line).into_owned()).collect();
    with_bar_suspended(|| writeln!(io::stderr(), "{}", lines.join("\n")).ok());
}

pub fn warn(message: impl Display) {
    note(format_args!("warning: {message}"));
}

/// Combines two results. If both failed, prints the message of `first` and returns `last`.
pub fn last_failure(first: Result, last: Result) -> Result {
    match (first, last) {
        (Err(first), Err(last)) if !first.message.is_empty() => {
            note(first.message);
            Err(last)
        }
        (first, last) => last.and(first),
    }
}

/// The process's own folder, standard input and standard error, for reading the files that a command names.
pub static PROCESS: LazyLock<submission::Context> = LazyLock::new(|| {
    // Joined to the empty path, a relative path stays as it was typed.
    let context = submission::Context::new("").on_notice(|notice| match notice {
        Notice::Warning(text) => warn(text),
        Notice::Note(text) => note(text),
    });
    match io::stdin().as_fd().try_clone_to_owned() {
        Ok(stdin) => context.stdin_file(stdin.into()),
        Err(_) => context.stdin(io::stdin()),
    }
});

/// A buffered standard stream. Writes block, which holds back the download that feeds them.
#[derive(Default)]
pub struct Out {
    buffer: Vec<u8>,
    to_stderr: bool,
    /// Put before each line.
    label: Option<String>,
    mid_line: bool,
    closed: bool,
}

impl Out {
    pub fn stderr() -> Self {
        Self { to_stderr: true, ..Self::default() }
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        match &self.label {
            None => self.buffer.extend_from_slice(bytes),
            Some(label) => {
                for line in bytes.split_inclusive(|byte| *byte == b'\n') {
                    self.buffer.extend_from_slice(if self.mid_line { b"" } else { label.as_bytes() });
                    self.buffer.extend_from_slice(line);
                    self.mid_line = !line.ends_with(b"\n");
                }
            }
        }
        self.mid_line = bytes.last().map_or(self.mid_line, |last| *last != b'\n');
        if self.buffer.len() >= 64 << 10 { self.drain() } else { Ok(()) }
    }

    fn drain(&mut self) -> io::Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        let written = with_bar_suspended(|| match self.to_stderr {
            true => io::stderr().write_all(&self.buffer),
            false => io::stdout().write_all(&self.buffer).and_then(|()| io::stdout().flush()),
        });
        self.buffer.clear();
        self.closed |= written.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
        written
    }

    /// Converts an error that arose while writing to this stream. A closed pipe ends the program without a message.
    pub fn failure(&self, error: impl Into<Failure>) -> Failure {
        if self.closed { Exit::PipeClosed.because("") } else { error.into() }
    }

    fn check(&self, written: io::Result<()>) -> Result {
        written.within("the output cannot be written").map_err(|failure| self.failure(failure))
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> Result {
        let written = self.write(bytes);
        self.check(written)
    }

    pub fn flush(&mut self) -> Result {
        let written = self.drain();
        self.check(written)
    }

    pub fn end_line(&mut self) -> Result {
        if self.mid_line { self.bytes(b"\n") } else { Ok(()) }
    }

    pub fn set_label(&mut self, label: &str) -> Result {
        self.end_line()?;
        self.label = Some(format!("{}\t", printable(label)));
        Ok(())
    }

    pub fn line(&mut self, line: impl Display) -> Result {
        self.text(&format!("{line}\n"))
    }

    /// Writes text unchanged to a pipe or file. For a terminal, control characters other than newline and tab are escaped.
    pub fn text(&mut self, text: &str) -> Result {
        static TERMINALS: LazyLock<[bool; 2]> =
            LazyLock::new(|| [io::stdout().is_terminal(), io::stderr().is_terminal()]);
        match TERMINALS[usize::from(self.to_stderr)] {
            true => self.bytes(escaped(text, |c| c.is_control() && !matches!(c, '\n' | '\t')).as_bytes()),
            false => self.bytes(text.as_bytes()),
        }
    }

    pub fn json(&mut self, value: &impl Serialize) -> Result {
        self.line(serde_json::to_string(value).within("the result cannot be written as JSON")?)
    }

    /// One object a line with `--json`, and otherwise a table.
    pub fn list<T: Serialize, const N: usize>(
        &mut self,
        json: bool,
        items: &[T],
        table: &mut Table<N>,
        row: impl Fn(&T) -> [String; N],
    ) -> Result {
        if json {
            items.iter().try_for_each(|item| self.json(item))
        } else {
            table.print(self, items.iter().map(row).collect())
        }
    }
}

impl tokio::io::AsyncWrite for Out {
    fn poll_write(mut self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Poll::Ready(self.write(bytes).map(|()| bytes.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.drain())
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(context)
    }
}

/// Prints rows a batch at a time, so a long list is never held whole. Columns only widen.
pub struct Table<const N: usize> {
    header: Option<[String; N]>,
    widths: [usize; N],
}

impl<const N: usize> Table<N> {
    pub fn new(header: [&str; N]) -> Self {
        Self { header: Some(header.map(String::from)), widths: [0; N] }
    }

    fn print(&mut self, out: &mut Out, rows: Vec<[String; N]>) -> Result {
        let header = self.header.take_if(|_| !rows.is_empty());
        let rows: Vec<[String; N]> =
            header.into_iter().chain(rows).map(|row| row.map(|cell| printable(&cell).into_owned())).collect();
        for row in &rows {
            self.widths
                .iter_mut()
                .zip(row)
                .for_each(|(width, cell)| *width = cell.chars().count().min(60).max(*width));
        }
        rows.iter().try_for_each(|row| {
            let cells: Vec<String> =
                row.iter().zip(self.widths).map(|(cell, width)| format!("{cell:width$}")).collect();
            out.line(cells.join("  ").trim_end())
        })
    }

    pub fn is_unused(&self) -> bool {
        self.header.is_some()
    }
}
