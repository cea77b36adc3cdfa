//! Checks a service's answer, and makes it the call's result: the object is its standard output, and the files that it names are
//! moved into its folder. That happens before the process gets another call, which could write files of the same names.

use super::channel::not_an_answer;
use super::folders::Folder;
use super::process::Process;
use crate::os::account::acting_as;
use crate::os::disk::remove_tree;
use crate::os::processes;
use serde_json::Value;
use space_model::job::{Cause, JobResult};
use space_model::service::{Arguments, ERROR, Field, Type, check_answer};
use space_model::text::excerpt;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

struct OutputFiles<'a> {
    /// The process's working directory and the call's folder, without links in their paths.
    cwd: PathBuf,
    folder: PathBuf,
    open: &'a [PathBuf],
    /// The new names of those that were moved, by what the answer calls them.
    moved: BTreeMap<String, String>,
}

impl OutputFiles<'_> {
    /// Returns the file's name in the result.
    fn take(&mut self, named: &str) -> io::Result<String> {
        if let Some(name) = self.moved.get(named) {
            return Ok(name.clone());
        }
        let given = self.cwd.join(named);
        let path = given.canonicalize()?;
        let is_below = |folder: &Path| path.starts_with(folder) && path != folder;
        let base = given.file_name().or(path.file_name()).and_then(|name| name.to_str());
        let Some(base) = base.filter(|_| is_below(&self.cwd) || is_below(&self.folder) && path != self.cwd)
        else {
            return Err(io::Error::other("it is not below the program's working directory; copy it there"));
        };
        if self.open.iter().any(|open| open.starts_with(&path)) {
            return Err(io::Error::other(
                "the program still has it open for writing; close it before answering",
            ));
        }
        let names = std::iter::once(base.to_owned()).chain((2..).map(|number| format!("{number}-{base}")));
        let is_free = |name: &String| {
            self.folder.join(name) == path || self.folder.join(name).symlink_metadata().is_err()
        };
        let name = names.into_iter().find(is_free).unwrap_or_default();
        match self.folder.join(&name) {
            // It may be an input, which comes back only if it has changed.
            target if target == path => std::fs::File::open(&path)?.set_modified(SystemTime::now())?,
            target => std::fs::rename(&path, target)?,
        }
        // A link would stay behind, and lead nowhere in the next call.
        if given.is_symlink()
            && given
                .parent()
                .and_then(|parent| parent.canonicalize().ok())
                .is_some_and(|parent| parent.starts_with(&self.cwd))
        {
            std::fs::remove_file(given)?;
        }
        self.moved.insert(named.into(), name.clone());
        Ok(name)
    }
}

impl Process {
    fn take_files(&self, outputs: &[Field], answer: &mut Arguments) -> Result<(), String> {
        let known = answer
            .iter_mut()
            .filter_map(|(name, value)| Some((outputs.iter().find(|field| field.name == *name)?, value)));
        let files: Vec<_> =
            known.flat_map(|(field, value)| field.files(value).map(move |file| (field, file))).collect();
        let (folder, cwd) = (self.folders.places(&self.launch).0, Path::new(&self.launch.cwd));
        let is_in_folder = cwd.starts_with(&self.launch.folder);
        let cwd = self.folders.temporary.as_ref().filter(|_| !is_in_folder).map_or(cwd, |own| &own.path);
        if !files.is_empty() {
            let links = (!self.exited).then(|| processes::open_for_writing(self.pid)).into_iter().flatten();
            let open: Vec<_> = links.filter_map(|link| link.read_link().ok()).collect();
            let take_all = || {
                let (cwd, folder) = (cwd.canonicalize()?, folder.canonicalize()?);
                let mut taken = OutputFiles { cwd, folder, open: &open, moved: BTreeMap::new() };
                files.into_iter().try_for_each(|(field, file)| {
                    let named = file.as_str().unwrap_or_default();
                    let within = |error| {
                        io::Error::other(format!("the output {}: {:?}: {error}", field.name, excerpt(named)))
                    };
                    *file = taken.take(named).map_err(within)?.into();
                    io::Result::Ok(())
                })
            };
            acting_as(self.launch.account.as_ref(), take_all).flatten().map_err(|error| error.to_string())?;
        }
        // What else the program has written is no part of the result.
        is_in_folder.then(|| remove_tree(cwd)).transpose().map(drop).map_err(|error| error.to_string())
    }

    /// The result of the call that got this answer, or why the answer is rubbish.
    pub fn judge_answer(&mut self, text: &[u8]) -> Result<JobResult, String> {
        let outputs = self.launch.service().map_or(&[][..], |service| &service.outputs);
        let mut answer: Arguments = serde_json::from_slice(text).map_err(|_| not_an_answer(text))?;
        if let Some(error) = answer.shift_remove(ERROR).filter(|error| !error.is_null()) {
            let (mut result, reason) = (JobResult::exited(1), Field::text_of(&error));
            result.fail(Cause::Exit, &reason[..reason.floor_char_boundary(4000)]);
            // A later call could return what this one has left, or append to it.
            let has_files = outputs.iter().any(|field| field.kind == Type::File);
            let is_left = |own: &Folder| own.is_empty() != Ok(true);
            if let Some(call) =
                self.launch.call.as_mut().filter(|_| has_files && self.folders.temporary.iter().any(is_left))
            {
                call.worker = None;
            }
            return Ok(result);
        }
        let mut answer =
            check_answer(outputs, answer).map_err(|error| format!("its answer is refused: {error}"))?;
        self.take_files(outputs, &mut answer)?;
        self.outputs[0].write(format!("{}\n", Value::Object(answer)).as_bytes());
        Ok(JobResult::exited(0))
    }

    /// Judges the answer of a process that was started for one call, once it has ended.
    pub fn judge_last_answer(&mut self, text: &[u8]) {
        let Some(code) = self.result.exit_code.filter(|_| self.result.cause.is_none()) else { return };
        let reports_error =
            || serde_json::from_slice::<Value>(text).is_ok_and(|answer| !answer[ERROR].is_null());
        if code != 0 && !reports_error() {
            return;
        }
        match self.judge_answer(text) {
            Ok(JobResult { reason: Some(reason), .. }) => {
                self.result.exit_code = Some(code.max(1));
                self.result.fail(Cause::Exit, reason);
            }
            Ok(_) => {}
            Err(_) if text.is_empty() => {
                self.result.fail(Cause::Output, "its program exited with 0 and gave no answer")
            }
            Err(reason) => self.result.fail(Cause::Output, reason),
        }
    }
}
