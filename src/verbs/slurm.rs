//! Implements `space slurm`, which installs the Slurm front.

use super::Context;
use crate::failure::{ErrorContext, Result, usage};
use crate::terminal::note;
use clap::Subcommand;
use std::path::PathBuf;

#[derive(Subcommand)]
pub enum Slurm {
    /// Put sbatch, squeue, sacct, scancel, scontrol, sinfo, srun and sacctmgr into a folder
    Install {
        /// With this folder first on PATH, a Slurm client's jobs go to the space
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
}

impl Slurm {
    pub fn run(self, context: &Context) -> Result {
        let Self::Install { folder } = self;
        if context.connect.is_given() {
            usage!(
                "the commands find the server when they run; choose it with SPACE_ACCESS or `space profile use`"
            );
        }
        let folder = std::path::absolute(&folder).within(folder.display())?;
        crate::slurm::install(&folder).within(folder.display())?;
        let quoted = space_model::spec::shell_quote(&folder.to_string_lossy()).into_owned();
        note(format_args!("installed; to use them: export PATH={quoted}:\"$PATH\""));
        Ok(())
    }
}
