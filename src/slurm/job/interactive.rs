//! Implements `srun` outside a job. It submits a job that runs the step, and passes the streams through files in the shared folder.

use crate::failure::{ErrorContext, Exit, Result, usage};
use crate::slurm::options::Options;
use crate::slurm::submit::{Submission, exit_status};
use crate::terminal::note;
use futures_util::StreamExt;
use space_model::job::file_name::encode;
use space_model::limits;
use space_model::spec::shell_quote;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::PathBuf;
use std::time::Duration;

const COPY_INTERVAL: Duration = Duration::from_millis(100);

/// Passes the file `in` on to `srun` as it grows, until the file `end` appears. The feeder must not keep the job running.
const SCRIPT: &str = r#"#!/bin/sh
mkfifo "${SPACE_SLURM_JOB:?}/in" || exit
{ until [ -e "$files/end" ]; do cat || exit; sleep 0.1; done; cat; } <"$files/in" >"$SPACE_SLURM_JOB/in" 2>/dev/null &
srun "$@" <"$SPACE_SLURM_JOB/in"
status=$?
kill $! 2>/dev/null
exit $status
"#;

/// Copies standard input into the folder. A terminal counts as empty.
fn keep_input(mut file: File, folder: PathBuf) -> io::Result<()> {
    let most = if io::stdin().is_terminal() { 0 } else { limits::STREAM_BYTES + 1 };
    if io::copy(&mut io::stdin().take(most), &mut file)? > limits::STREAM_BYTES {
        return Err(io::Error::other("it passes the limit of 1 GiB; give a file with --input"));
    }
    file.sync_data().and_then(|()| File::create(folder.join("end")).map(drop))
}

pub async fn run(mut options: Options, words: &[String]) -> Result<i32> {
    if options.has("jobid") {
        usage!("the option --jobid is not supported by Jobspace; call srun in the job's script");
    }
    let folder = std::path::absolute(options.get("chdir").unwrap_or(".")).within("--chdir")?;
    let files = tempfile::Builder::new().prefix(".srun-").tempdir_in(&folder).within(folder.display())?;
    let create = |name| {
        File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(files.path().join(name))
            .within(folder.display())
    };
    let (input, mut output, mut error) = (create("in")?, create("out")?, create("err")?);
    let name = encode(files.path().file_name().unwrap_or_default());
    // The job starts in the folder of --chdir, so the step must not change it again.
    let (before, command) = words.split_at(words.len() - options.operands.len());
    let before = before.strip_suffix(&["--".to_owned()]).unwrap_or(before);
    let step = before
        .iter()
        .map(String::as_str)
        .chain(["--chdir=.", "--export=ALL", "--"])
        .chain(command.iter().map(String::as_str));
    let step: Vec<_> = step.map(shell_quote).collect();
    let script = SCRIPT.replacen('\n', &format!("\nfiles={name}\nset -- {}\n", step.join(" ")), 1);
    let streams = [
        ("input", "none".into()),
        ("output", format!("{name}/out")),
        ("error", format!("{name}/err")),
        ("no-requeue", String::new()),
    ];
    options.given.extend(streams);
    let program = command.first().and_then(|program| program.rsplit('/').next()).unwrap_or_default();
    let submission = Submission::new(&options, script, program, &[]).await?;
    let mut interruptions = crate::signals::interruptions()?;
    let (client, id) = (&submission.client, submission.submit(options.has("hold")).await?);

    let (failed, input_failure) = tokio::sync::oneshot::channel();
    let path = files.path().to_owned();
    std::thread::spawn(|| keep_input(input, path).map_err(|error| failed.send(error)));
    let mut copy = || {
        io::copy(&mut output, &mut io::stdout()).and_then(|_| io::stdout().flush())?;
        io::copy(&mut error, &mut io::stderr()).map(drop)
    };
    let copying = async {
        loop {
            tokio::time::sleep(COPY_INTERVAL).await;
            if let Err(error) = copy() {
                return error;
            }
        }
    };
    let failure = tokio::select! {
        ended = client.wait(id) => {
            ended?;
            // A network file system shows a file's last bytes for certain only after it is opened again.
            ["out", "err"].iter().for_each(|name| drop(File::open(files.path().join(name))));
            copy().within("the output cannot be written")?;
            let job = client.job(id).await?;
            if let Some(reason) = job.reason.as_ref().filter(|_| job.cause != Some(space_client::Cause::Exit)) {
                note(format_args!("srun: error: job {id}: {reason}"));
            }
            return Ok(exit_status(&job));
        }
        _ = interruptions.next() => Exit::Interrupted.because("the job was cancelled"),
        error = copying => Exit::Usage.because(format_args!("the output cannot be written: {error}")),
        Ok(error) = input_failure => Exit::Usage.because(format_args!("standard input: {error}")),
    };
    client.cancel(id).await?;
    Err(failure)
}
