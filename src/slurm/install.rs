//! Puts the front's commands into a folder, and finds the real Slurm behind them.

use super::job::JobFolder;
use crate::failure::{Result, usage};
use space_model::slurm::{COMMANDS, MARKER, USE_REAL};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

/// Toil hides these variables from `sbatch` but not from `squeue`, and the two must find the same server.
const FOLDERS: [&str; 2] = ["XDG_DATA_HOME", "XDG_CONFIG_HOME"];
type Folders = std::collections::BTreeMap<String, String>;

/// The values that [`FOLDERS`] had when this user installed the commands.
pub fn folders_at_installation() -> Folders {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .find_map(|folder| std::fs::File::open(folder.join(MARKER)).ok())
        .filter(|file| file.metadata().is_ok_and(|file| file.uid() == nix::unistd::getuid().as_raw()))
        .and_then(|file| serde_json::from_reader(io::BufReader::new(file)).ok())
        .unwrap_or_default()
}

/// Replaces the links of an earlier installation, and nothing else.
pub fn install(folder: &Path) -> io::Result<()> {
    let (program, is_ours) = (std::env::current_exe()?, folder.join(MARKER).exists());
    let is_taken =
        |name: &&str| folder.join(name).symlink_metadata().is_ok_and(|file| !is_ours || !file.is_symlink());
    if let Some(name) = COMMANDS.into_iter().find(is_taken) {
        return Err(io::Error::other(format!("it has another {name} already; choose an empty folder")));
    }
    std::fs::create_dir_all(folder)?;
    let folders: Folders =
        FOLDERS.iter().filter_map(|name| Some((name.to_string(), std::env::var(name).ok()?))).collect();
    std::fs::write(folder.join(MARKER), serde_json::to_vec(&folders)?)?;
    for link in COMMANDS.map(|name| folder.join(name)) {
        if is_ours && link.is_symlink() {
            std::fs::remove_file(&link)?;
        }
        std::os::unix::fs::symlink(&program, link)?;
    }
    Ok(())
}

/// Executes the real command if a taker has called this one, or if `srun` is called inside a real allocation.
pub fn pass_to_real_slurm(command: &str) -> Result {
    let is_set = |name| std::env::var_os(name).is_some();
    let is_real_step = command == "srun" && is_set("SLURM_JOB_ID") && JobFolder::of_this_job().is_none();
    if !(is_real_step || is_set(USE_REAL) && COMMANDS.contains(&command)) {
        return Ok(());
    }
    let (path, own) = (std::env::var_os("PATH").unwrap_or_default(), std::env::current_exe().ok());
    let folders = std::env::split_paths(&path).filter(|folder| !folder.join(MARKER).exists());
    let is_real = |file: &std::path::PathBuf| file.is_file() && file.canonicalize().ok() != own;
    let Some(real) = folders.map(|folder| folder.join(command)).find(is_real) else {
        usage!("this call is meant for the real Slurm, but PATH has only the {command} of Jobspace");
    };
    usage!(
        "{}: {}",
        real.display(),
        std::process::Command::new(&real).args(std::env::args_os().skip(1)).exec()
    )
}
