//! Sums up what the jobs of `--local` get without staging: the user's variables, the site file, and scripts in place.

use space_client::{Access, Input, JobSpec};
use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

/// The taker sets these for each job, or the shell for each command.
const REPLACED: [&str; 8] =
    ["_", "PWD", "OLDPWD", "TMPDIR", "SPACE_JOB_ID", "SPACE_JOB_INDEX", "SPACE_ATTEMPT", "SPACE_CACHE_SIZE"];

/// The variables that describe a terminal, a login or a batch system's job, and the starts of whole families of them. They change
/// from one session to the next, and would keep every result from being reused.
const OF_SESSION: &str = "SHLVL TERM TERMCAP TERM_PROGRAM TERM_PROGRAM_VERSION TERM_SESSION_ID COLORTERM COLUMNS LINES LS_COLORS PS1 \
    DISPLAY WAYLAND_DISPLAY WINDOWID WINDOWPATH XAUTHORITY TMUX TMUX_PANE STY XDG_VTNR XDG_SEAT XDG_ACTIVATION_TOKEN \
    SESSION_MANAGER DBUS_SESSION_BUS_ADDRESS GPG_TTY GPG_AGENT_INFO KRB5CCNAME INVOCATION_ID JOURNAL_STREAM SYSTEMD_EXEC_PID \
    MANAGERPID VTE_VERSION WT_SESSION WT_PROFILE_ID WSL_INTEROP PBS_JOBID PBS_JOBCOOKIE PBS_JOBDIR PBS_NODEFILE";
const SESSION_FAMILIES: &str = "SSH_ XDG_SESSION_ GIO_LAUNCHED_ GNOME_TERMINAL_ KONSOLE_ KITTY_ ALACRITTY_ WEZTERM_ VSCODE_ ITERM_ JPY_ SLURM_ SLURMD_ SRUN_";

fn is_of_session(name: &str) -> bool {
    // The position in a job array is meant to change what a program does.
    let is_position = name.contains("ARRAY") || name.ends_with("PROCID");
    OF_SESSION.split(' ').any(|known| known == name)
        || SESSION_FAMILIES.split(' ').any(|start| name.starts_with(start)) && !is_position
        || name == "WINDOW" && std::env::var_os("STY").is_some()
}

/// A hash of each inherited variable.
pub struct Inherited(BTreeMap<String, u64>);

impl Inherited {
    pub fn read() -> Self {
        let all = std::env::vars_os()
            .map(|(name, value)| (name.to_string_lossy().into_owned(), xxh3_64(value.as_bytes())));
        Self(
            all.filter(|(name, _)| !REPLACED.contains(&&**name) && !Access::VARIABLES.contains(&&**name))
                .collect(),
        )
    }

    pub fn lasting(&self) -> BTreeMap<String, u64> {
        self.0
            .iter()
            .filter(|(name, _)| !is_of_session(name))
            .map(|(name, hash)| (name.clone(), *hash))
            .collect()
    }

    /// Makes a job reuse only results that were made with the same variables and site file. A variable of the session counts if
    /// the job names it.
    pub fn add_to_scope(&self, spec: &mut JobSpec, site_file: &[u8]) {
        let counts = |name: &String| !is_of_session(name) || spec.texts().any(|text| text.contains(name));
        let variables =
            self.0.iter().filter(|(name, _)| counts(name) && !spec.command.env.contains_key(*name));
        let mut bytes: Vec<u8> =
            variables.flat_map(|(name, hash)| name.bytes().chain(hash.to_be_bytes())).collect();
        bytes.extend(site_file);
        spec.caching.reuse_scope.get_or_insert_default().push_str(&format!(" {:032x}", xxh3_128(&bytes)));
    }
}

/// The names of the variables that are not the same in both.
pub fn differing<'a>(one: &'a BTreeMap<String, u64>, other: &'a BTreeMap<String, u64>) -> Vec<&'a str> {
    let changed = one.iter().filter(|(name, hash)| other.get(*name) != Some(hash)).map(|(name, _)| name);
    changed.chain(other.keys().filter(|name| !one.contains_key(*name))).map(String::as_str).collect()
}

/// The size and time of the programs and scripts that the jobs run in place, by the word that names each.
pub fn scripts_in_place<'a>(specs: impl IntoIterator<Item = &'a JobSpec>) -> BTreeMap<String, u64> {
    let mut scripts = BTreeMap::new();
    for spec in specs.into_iter().take(1000) {
        let texts = spec.command.executable.iter().chain(&spec.command.arguments).chain(&spec.command.setup);
        for word in texts
            .flat_map(|text| text.split(|c: char| c.is_whitespace() || ";|&()<>'\"".contains(c)))
            .take(1000)
        {
            let path = Path::new(spec.command.cwd.as_deref().unwrap_or_default()).join(word);
            let file = path.metadata().ok().filter(|file| path.is_absolute() && file.is_file());
            if let Some(file) = file.filter(|_| spec.may_run(&Input::new(word, ""))) {
                scripts.insert(
                    word.into(),
                    xxh3_64(format!("{} {} {}", file.len(), file.mtime(), file.mtime_nsec()).as_bytes()),
                );
            }
        }
    }
    scripts
}
