//! Sums up what the jobs of `--local` inherit: the user's variables, and the site file.

use space_client::{Access, JobSpec};
use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

/// The taker sets these for each job, or the shell for each command.
const REPLACED: [&str; 8] =
    ["_", "PWD", "OLDPWD", "TMPDIR", "SPACE_JOB_ID", "SPACE_JOB_INDEX", "SPACE_ATTEMPT", "SPACE_CACHE_SIZE"];

/// The starts of the variables that describe a terminal, a login or a batch system's job. They change from one session to the
/// next, and would keep every result from being reused.
const OF_SESSION: &str = "SHLVL TERM COLORTERM COLUMNS LINES LS_COLORS PS1 HISTSIZE DISPLAY WAYLAND_ WINDOW XAUTHORITY SSH_ TMUX STY \
    XDG_SESSION_ XDG_VTNR XDG_SEAT XDG_ACTIVATION_ SESSION_MANAGER DBUS_ GPG_ KRB5CCNAME INVOCATION_ID JOURNAL_STREAM SYSTEMD_EXEC_PID \
    MANAGERPID GIO_LAUNCHED_ GNOME_TERMINAL_ KONSOLE_ KITTY_ ALACRITTY_ WEZTERM_ VSCODE_ VTE_ ITERM_ WT_ WSL_INTEROP JPY_ \
    SLURM SRUN_ PBS_";

fn is_of_session(name: &str) -> bool {
    // The position in a job array is meant to change what a program does.
    OF_SESSION.split(' ').any(|start| name.starts_with(start))
        && !name.contains("ARRAY")
        && !name.ends_with("PROCID")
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
