//! Implements `space install-help`, which writes man pages and shell completions.

use crate::failure::{ErrorContext, Result};
use crate::terminal::note;
use clap::{Arg, Args, Command};
use clap_complete::Shell;
use std::path::{Path, PathBuf};

#[derive(Args)]
pub struct InstallHelp {
    /// A folder such as ~/.local/share or /usr/local/share
    #[arg(value_name = "DIR")]
    share: PathBuf,
}

/// A colon would end a value's name in zsh, and the generator does not escape it.
fn without_colons(command: Command) -> Command {
    let has_colon =
        |arg: &Arg| arg.get_value_names().is_some_and(|names| names.iter().any(|name| name.contains(':')));
    command
        .mut_args(|arg| if has_colon(&arg) { arg.value_name("VALUE") } else { arg })
        .mut_subcommands(without_colons)
}

fn completions(program: &Command, shell: Shell) -> String {
    let (name, mut script) = (program.get_name(), Vec::new());
    // A verb gets its options only when it is built.
    let mut program = program.clone();
    program.build();
    clap_complete::generate(shell, &mut without_colons(program), name, &mut script);
    let script = String::from_utf8_lossy(&script);
    match shell {
        // `clap_complete` encodes the dash in a program's name in two different ways, which breaks completion of verbs.
        Shell::Bash => script.replace(&name.replace('-', "__subcmd__"), &name.replace('-', "__")),
        _ => script.into(),
    }
}

impl InstallHelp {
    fn folder(&self, name: impl AsRef<Path>) -> Result<PathBuf> {
        let folder = self.share.join(name);
        std::fs::create_dir_all(&folder).within(folder.display())?;
        Ok(folder)
    }

    pub fn run(self, programs: Vec<Command>) -> Result {
        for program in programs {
            let name = program.get_name();
            for (shell, folder, file) in [
                (Shell::Bash, "bash-completion/completions", name.to_owned()),
                (Shell::Zsh, "zsh/site-functions", format!("_{name}")),
                (Shell::Fish, "fish/vendor_completions.d", format!("{name}.fish")),
            ] {
                let path = self.folder(folder)?.join(file);
                std::fs::write(&path, completions(&program, shell)).within(path.display())?;
            }
            let pages = self.folder("man/man1")?;
            clap_mangen::generate_to(program, &pages).within(pages.display())?;
        }
        note(format_args!(
            "wrote man pages, and completions for bash, zsh and fish, under {}",
            self.share.display()
        ));
        Ok(())
    }
}
