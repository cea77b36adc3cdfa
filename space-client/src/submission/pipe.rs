//! Reads a sweep's values from a pipe as they arrive. A thread does the reading, and pauses while its values are not taken.

use super::compression::check_not_compressed;
use super::context::{Context, input_name};
use super::lists::ListedFiles;
use super::options::{JobOptions, Sweep};
use super::sources::{FileValue, Source, Values};
use super::split::Split;
use crate::Axis;
use crate::error::{Error, ErrorContext, Result};
use space_model::list::ListDecoder;
use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tempfile::TempDir;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

/// A line, or the name and the path of a file.
struct Value {
    text: String,
    path: Option<PathBuf>,
}

impl Value {
    /// About the memory that it takes.
    fn weight(&self) -> usize {
        self.text.len() + 100
    }
}

impl From<FileValue> for Value {
    fn from(file: FileValue) -> Self {
        Self { text: file.name, path: Some(file.path) }
    }
}

enum Message {
    Values(Vec<Value>),
    End(Result<()>),
}

pub struct Pipe {
    option: Sweep,
    text: String,
    messages: mpsc::Receiver<Message>,
    /// The values that have arrived and are not taken yet, and their weight.
    values: VecDeque<Value>,
    weight: usize,
    /// How the pipe has ended, once that is known. Values from before the end may still be there.
    pub end: Option<Result<()>>,
    /// Holds the pieces.
    folder: Option<TempDir>,
}

/// Reads a list, and calls `send` with the values from each read until it returns false.
fn read_list(
    (option, path): (Sweep, &Path),
    options: &JobOptions,
    context: &Context,
    send: &dyn Fn(Vec<Value>) -> bool,
) -> Result<()> {
    let (is_null, name) = (options.sweeps.null, input_name(path));
    let files = (option == Sweep::EachFile).then(|| ListedFiles::new(path, is_null, context)).transpose()?;
    let mut list = ListDecoder::new(options.encoding.as_deref(), is_null)?;
    let (mut input, mut bytes) = (context.input(path)?, vec![0; 64 << 10]);
    let mut is_first = true;
    loop {
        let length = match input.read(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            length => length.within(&name)?,
        };
        if std::mem::take(&mut is_first) {
            check_not_compressed(&bytes[..length]).within(&name)?;
        }
        let (mut lines, mut values) = (Vec::new(), Vec::new());
        let add = |number, line: &str| lines.push((number, line.to_owned()));
        let decoded = if length == 0 { list.finish(add) } else { list.push(&bytes[..length], add) };
        let checked = lines.into_iter().try_for_each(|(number, text)| {
            values.push(match &files {
                Some(files) => files.file(number, &text)?.into(),
                None => Value { text, path: None },
            });
            Ok(())
        });
        let is_wanted = values.is_empty() || send(values);
        checked.and(decoded.within(&name))?;
        if length == 0 || !is_wanted {
            return Ok(());
        }
    }
}

impl Pipe {
    /// Starts to read the source `option text`.
    pub fn open(option: Sweep, text: &str, options: &JobOptions, context: &Context) -> Result<Self> {
        let split = option.splits().then(|| Split::parse(option, text, &options.sweeps)).transpose()?;
        let folder = split.as_ref().map(|_| tempfile::tempdir()).transpose();
        let folder = folder.within("no temporary folder can be made")?;
        let pieces = split.zip(folder.as_ref().map(|folder| folder.path().to_owned()));
        let (sender, messages) = mpsc::channel(2);
        let (path, options, context) = (PathBuf::from(text), options.clone(), context.clone());
        let read = move || {
            let send = |values| sender.blocking_send(Message::Values(values)).is_ok();
            let end = match pieces {
                Some((split, folder)) => {
                    split.each_piece(&folder, &context, |piece| send(vec![piece.into()]))
                }
                None => read_list((option, &path), &options, &context, &send),
            };
            sender.blocking_send(Message::End(end)).ok();
        };
        // A blocked read cannot be cancelled, and a runtime would wait for it if it ran on one of its threads.
        std::thread::Builder::new().name("pipe".into()).spawn(read).within("no thread can be started")?;
        Ok(Self {
            option,
            text: text.into(),
            messages,
            values: VecDeque::new(),
            weight: 0,
            end: None,
            folder,
        })
    }

    fn receive(&mut self, message: Option<Message>) {
        match message {
            Some(Message::Values(values)) => {
                self.weight += values.iter().map(Value::weight).sum::<usize>();
                self.values.extend(values);
            }
            Some(Message::End(end)) => self.end = Some(end),
            None => self.end = Some(Err(Error::Local("the pipe's reader has stopped before its end".into()))),
        }
    }

    /// Waits for a value or the end. Then it collects more for `time`, unless the values reach `weight` first.
    pub async fn collect(&mut self, time: Duration, weight: usize) {
        if self.values.is_empty() && self.end.is_none() {
            let message = self.messages.recv().await;
            self.receive(message);
        }
        let deadline = Instant::now() + time;
        while self.end.is_none() && self.weight < weight && Instant::now() < deadline {
            if let Ok(message) = timeout_at(deadline, self.messages.recv()).await {
                self.receive(message);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// Takes the collected values, until they reach `weight`.
    pub fn take(&mut self, weight: usize) -> Source {
        let (mut lines, mut files, mut taken) = (Vec::new(), Vec::new(), 0);
        while taken < weight
            && let Some(value) = self.values.pop_front()
        {
            taken += value.weight();
            match value.path {
                Some(path) => files.push(FileValue { name: value.text, path }),
                None => lines.push(value.text),
            }
        }
        self.weight -= taken;
        let values =
            if files.is_empty() { Values::Plain(Axis::list("", lines)) } else { Values::Files(files) };
        Source {
            option: self.option,
            text: self.text.clone(),
            name: String::new(),
            values,
            summary: None,
            places: Vec::new(),
        }
    }

    /// Gives up the pipe, but not the folder with the pieces that were taken.
    pub fn into_folder(self) -> Option<TempDir> {
        self.folder
    }
}
