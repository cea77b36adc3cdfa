//! Implements `space reproduce`, which writes a job's inputs and a script that runs it by hand.

mod inputs;
mod script;

use super::Context;
use crate::failure::{ErrorContext, Result, usage};
use crate::ids::within_kept_run;
use crate::results::{remove_part_files_at_signal, run_blocking, title};
use crate::terminal::{note, warn};
use clap::Args;
use script::Script;
use serde_json::json;
use space_client::{Client, Id, JobInfo, JobSpec, Role};
use space_model::job::file_name::decode;
use space_model::spec::{HIDDEN, shell_quote, split_file_system};
use space_model::workflow::join;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

const SCRIPT: &str = "run.sh";
/// The folder for the inputs. Beside them, the script would be one of the job's files.
const INPUTS: &str = "job";

#[derive(Args)]
pub struct Reproduce {
    /// One job, such as 12.7
    id: Option<String>,
    /// A new or empty folder to write to [default: job-ID]
    #[arg(long, value_name = "DIR")]
    into: Option<PathBuf>,
}

impl Reproduce {
    pub async fn run(self, context: &mut Context) -> Result {
        let client = context.connect.client()?;
        let id = match (self.id, &context.connect.local) {
            (Some(id), _) => client.resolve(within_kept_run(id, &context.connect).parse()?).await?,
            (None, Some((_, batch))) => Id::Batch(*batch),
            (None, None) => usage!("name one job, such as 12.7"),
        };
        let job = client.job(id).await?;
        let spec = client.spec_as_run(Id::Job(job.batch, job.index)).await?;
        check_possible(&job, &spec)?;
        let cwd = working_folder(&spec)?;
        let hidden = hidden_variables(&client, &job, &spec).await?;
        let script = Script::new(&job, &spec, &cwd, &hidden, context.connect.local.is_some());
        let root = self.into.unwrap_or_else(|| format!("job-{}.{}", job.batch, job.index).into());
        remove_part_files_at_signal()?;
        let is_new = make_empty_folder(&root)?;
        let (folder, text) = (root.clone(), script.text);
        let written = run_blocking(move || {
            if !cwd.starts_with('/') {
                inputs::write(&client, &spec, folder.join(decode(&cwd)))?;
            }
            write_script(&folder.join(SCRIPT), &text)
        });
        // Half of the inputs would only stand in the way of the next try.
        written.await.inspect_err(|_| drop(is_new.then(|| fs::remove_dir_all(&root))))?;
        script.warnings.iter().for_each(warn);
        let path = root.join(SCRIPT);
        let (root, path) = (root.to_string_lossy(), path.to_string_lossy());
        if context.json {
            return context.out.json(&json!({ "id": job.id, "into": root, "script": path }));
        }
        note(format_args!("job {} is in {root}; run it with: sh {}", title(&job), shell_quote(&path)));
        Ok(())
    }
}

fn check_possible(JobInfo { id, .. }: &JobInfo, spec: &JobSpec) -> Result {
    if spec.command.service.is_some() {
        usage!("job {id} is a call of a service, whose command only its site knows; `space call` repeats it");
    } else if spec.command.call.is_some() {
        usage!("job {id} is a call to a worker, and has no command of its own; call its function yourself");
    } else if !spec.has_program() {
        usage!("job {id} only stages files, and has no command to run");
    } else if let Some((name, _)) = spec.texts().find_map(split_file_system) {
        usage!(
            "job {id} uses the file system {name}, whose place only its site knows; run it there with `space retry`"
        );
    } else if let Some(cwd) = spec.command.cwd.as_ref().filter(|cwd| cwd.starts_with('/'))
        && !spec.files.inputs.is_empty()
    {
        usage!(
            "job {id} stages its inputs into {cwd}, where they could replace files; run it again with `space retry`"
        );
    }
    Ok(())
}

/// Where the job runs: an absolute path, or one that is relative to the script.
fn working_folder(spec: &JobSpec) -> Result<String> {
    let cwd = spec.command.cwd.as_deref().unwrap_or_default();
    if cwd.starts_with('/') {
        return Ok(cwd.into());
    } else if cwd.split('/').any(|part| part == "..") {
        usage!("the job's working directory {cwd} leads out of its folder, so no taker runs it either");
    }
    Ok(join(&[INPUTS, cwd]))
}

/// The variables whose values the server has kept from this caller.
async fn hidden_variables(client: &Client, job: &JobInfo, spec: &JobSpec) -> Result<Vec<String>> {
    let hidden = spec.command.env.iter().filter(|(_, value)| *value == HIDDEN);
    let names: Vec<String> = hidden.map(|(name, _)| name.clone()).collect();
    if names.is_empty() {
        return Ok(names);
    }
    let account = client.account(None).await?;
    Ok(if account.user == job.owner || account.role == Some(Role::Admin) { Vec::new() } else { names })
}

/// Returns whether the folder is new.
fn make_empty_folder(root: &Path) -> Result<bool> {
    match fs::read_dir(root).map(|mut entries| entries.next().is_none()) {
        Ok(true) => Ok(false),
        Ok(false) => usage!("{} is not empty; name a new folder with --into", root.display()),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let made = root.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::create_dir(root));
            made.map(|()| true).within(root.display())
        }
        Err(error) => usage!("{}: {error}; name a new folder with --into", root.display()),
    }
}

/// Only its owner may read the script, since a job's variables can be secrets.
fn write_script(path: &Path, text: &str) -> Result {
    let file = File::options().write(true).create_new(true).mode(0o700).open(path);
    file.and_then(|mut file| file.write_all(decode(text).as_bytes())).within(path.display())
}
