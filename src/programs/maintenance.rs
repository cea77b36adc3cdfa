//! Implements `space-server backup`, `restore` and `check`.

use crate::failure::{ErrorContext, Exit, Failure, Result, usage};
use crate::terminal::{PROCESS, note, warn};
use clap::Subcommand;
use space_client::submission::input_name;
use space_client::{Access, Client};
use space_model::text::counted;
use space_model::units::format_size;
use space_server::maintenance::{self, Contents};
use space_server::{Config, Error};
use std::fs::File;
use std::path::{Path, PathBuf};

#[derive(Subcommand)]
pub enum MaintenanceVerb {
    /// Write all spaces and their files into one file, also while the server runs
    Backup {
        /// The file to write
        file: PathBuf,
        /// Replace a file that has this name
        #[arg(long)]
        force: bool,
    },
    /// Fill a data folder that has no store, or an empty database, from a backup
    Restore {
        /// The backup, or - for standard input
        file: PathBuf,
    },
    /// Read all of a stopped server's data, or of a backup, and report any damage with exit status 1
    Check {
        /// A backup, or - for standard input [default: the server's data]
        #[arg(value_name = "FILE")]
        backup: Option<PathBuf>,
        /// Write all that can be read of a damaged data folder into this new one, and list what is missing
        #[arg(long, value_name = "DIR", conflicts_with = "backup")]
        salvage: Option<PathBuf>,
    },
}

fn failure(error: Error) -> Failure {
    if error.is_damage() { Exit::Failed } else { Exit::Usage }.because(error)
}

fn report(what: impl std::fmt::Display, contents: &Contents) -> Result {
    contents.problems.iter().for_each(warn);
    note(format_args!(
        "{what}: the store, and {} of {}",
        counted(contents.files, "file"),
        format_size(contents.file_bytes)
    ));
    match contents.problems.len() as u64 {
        0 => Ok(()),
        problems => Err(Exit::Failed.because(format_args!(
            "{} missing or damaged, and all else is whole; restore an earlier backup, or use `check --salvage DIR`, which names the jobs and lets you retry them. An input is uploaded anew once you have removed its damaged copy",
            counted(problems, "file")
        ))),
    }
}

/// Writes the backup to a temporary file, and renames it only after it has been verified and synced.
async fn backup(config: &Config, path: &Path, force: bool) -> Result {
    if path == "-" || path.exists() && !path.is_file() {
        usage!("a backup goes into a plain file, which is then read back; name one");
    } else if path.exists() && !force {
        usage!("{} exists; choose another name, or add --force", path.display());
    }
    let path = std::path::absolute(path).within(path.display())?;
    let folder = path.parent().unwrap_or(&path);
    let file = tempfile::Builder::new()
        .prefix(".unfinished-backup-")
        .tempfile_in(folder)
        .within(folder.display())?;
    let reopen = || file.reopen().within(path.display());
    match maintenance::backup(config, file.as_file()) {
        Err(error) if error.is_busy() => {
            let client = Client::new(Access::from_file(config.data.join("access.toml"))?)?;
            let sent = client.backup(&mut tokio::fs::File::from_std(reopen()?)).await;
            sent.map_err(|error| {
                Exit::Server.because(format_args!("no backup was made: {error}; see the server's log"))
            })?;
        }
        written => written.map_err(failure)?,
    }
    let contents = maintenance::verify(reopen()?).map_err(failure)?;
    // An incomplete backup must not replace an earlier one, which may have the missing files.
    let path = if contents.problems.is_empty() || !path.exists() {
        path.clone()
    } else {
        path.with_added_extension("incomplete")
    };
    file.as_file().sync_all().within(path.display())?;
    file.persist(&path).within(path.display())?;
    File::open(folder).and_then(|folder| folder.sync_all()).within(folder.display())?;
    report(format_args!("{} is written", path.display()), &contents)
}

fn salvage(config: &Config, folder: &Path) -> Result {
    let Contents { files, file_bytes, problems, .. } =
        maintenance::salvage(config, folder).map_err(failure)?;
    problems.iter().for_each(warn);
    let folder = folder.display();
    note(format_args!(
        "{folder} is written: the store, and {} of {}; start the server with --data {folder}",
        counted(files, "file"),
        format_size(file_bytes)
    ));
    problems.is_empty().then_some(()).ok_or_else(|| {
        Exit::Failed.because(format_args!(
            "some data is missing, as listed in {folder}/missing.txt; what is set aside lies in {folder}/set-aside.jsonl"
        ))
    })
}

impl MaintenanceVerb {
    pub async fn run(self, config: &Config) -> Result {
        let data = config.store.as_ref().map_or(config.data.display().to_string(), |_| "the database".into());
        match self {
            Self::Backup { file, force } => backup(config, &file, force).await,
            Self::Restore { file } => {
                // Verify the backup before touching the data folder. A pipe cannot be read twice, so it skips this check.
                file.is_file()
                    .then(|| maintenance::verify(PROCESS.open(&file)?).map_err(failure))
                    .transpose()?;
                report(
                    format_args!("{data} is restored"),
                    &maintenance::restore(config, PROCESS.open(&file)?).map_err(failure)?,
                )
            }
            Self::Check { salvage: Some(folder), .. } => salvage(config, &folder),
            Self::Check { backup: Some(file), .. } => report(
                format_args!("{} was read", input_name(&file)),
                &maintenance::verify(PROCESS.open(&file)?).map_err(failure)?,
            ),
            Self::Check { backup: None, .. } => match maintenance::check(config) {
                Err(error) if error.is_busy() => usage!(
                    "a server is using {data}; stop it first, or make a backup, which reads and checks everything too"
                ),
                checked => report(format_args!("{data} was read"), &checked.map_err(failure)?),
            },
        }
    }
}
