//! Opens the files of `--input`, `--output` and `--error`, and merges the output of a step's tasks.

use crate::failure::{ErrorContext, Result};
use crate::slurm::request::FileNames;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use space_model::job::file_name::decode;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

/// A longer line is passed on in pieces.
const LINE_BYTES: u64 = 64 << 10;

fn path(pattern: &str, names: &FileNames<'_>, folder: &Path) -> PathBuf {
    if pattern == "none" { "/dev/null".into() } else { folder.join(decode(&names.fill(pattern))) }
}

pub fn open_input(pattern: &str, names: &FileNames<'_>, folder: &Path) -> Result<File> {
    let path = path(pattern, names, folder);
    File::open(&path).within(format_args!("Could not open stdin file {}", path.display()))
}

/// Opens each file once, however many streams go to it.
pub struct OutputFiles {
    appends: bool,
    opened: HashMap<PathBuf, File>,
}

impl OutputFiles {
    pub fn new(appends: bool) -> Self {
        Self { appends, opened: HashMap::new() }
    }

    pub fn open(&mut self, pattern: &str, names: &FileNames<'_>, folder: &Path) -> Result<File> {
        let path = path(pattern, names, folder);
        let mut open = || {
            if let Some(file) = self.opened.get(&path) {
                return file.try_clone();
            }
            path.parent().map(std::fs::create_dir_all);
            // All writers append, so that a step which shares the script's file does not overwrite its lines.
            let file = File::options().create(true).append(true).open(&path)?;
            if !self.appends && file.metadata()?.is_file() {
                file.set_len(0)?;
            }
            self.opened.entry(path.clone()).or_insert(file).try_clone()
        };
        open().within(format_args!("Could not open output file {}", path.display()))
    }
}

/// A task's output. It ends once the step is over and the pipe is empty, since a process that has left the step may keep it open.
pub struct TaskOutput {
    pub pipe: io::PipeReader,
    pub is_over: Arc<AtomicBool>,
}

impl Read for TaskOutput {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let pause = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
        loop {
            let was_over = self.is_over.load(Ordering::Acquire);
            match poll(&mut [PollFd::new(&self.pipe, PollFlags::IN)], Some(&pause))? {
                0 if was_over => return Ok(0),
                0 => {}
                _ => return self.pipe.read(buffer),
            }
        }
    }
}

/// Copies whole lines, each after a label, so that those of several tasks do not mix.
pub fn copy_lines(from: impl Read, label: &str, mut to: File, turn: &Arc<Mutex<()>>) -> io::Result<()> {
    let (mut from, mut line, mut is_at_start) = (io::BufReader::new(from), Vec::new(), true);
    loop {
        line.clear();
        line.extend(label.bytes().filter(|_| is_at_start));
        if from.by_ref().take(LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        is_at_start = line.ends_with(b"\n");
        let _turn = turn.lock().unwrap_or_else(PoisonError::into_inner);
        to.write_all(&line)?;
    }
}

/// Gives each task all of the input. One that has stopped reading is left out.
pub fn broadcast(mut from: impl Read, mut tasks: Vec<impl Write>) {
    let mut buffer = vec![0; LINE_BYTES as usize];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        tasks.retain_mut(|task| task.write_all(&buffer[..length]).is_ok());
        if tasks.is_empty() {
            break;
        }
    }
}
