//! Chooses the shell that runs the commands, and quotes values for it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const SHELLS: [&str; 17] = [
    "sh", "bash", "rbash", "dash", "ash", "ksh", "ksh93", "mksh", "pdksh", "posh", "yash", "zsh", "csh",
    "tcsh", "fish", "rc", "es",
];

#[derive(Clone, Copy)]
pub enum Quoting {
    Posix,
    Csh,
    Fish,
    Rc,
}

pub struct Shell {
    pub program: PathBuf,
}

/// The nearest shell among this process's ancestors.
fn ancestor() -> Option<PathBuf> {
    let mut process = std::os::unix::process::parent_id();
    while process > 0 {
        let words = std::fs::read(format!("/proc/{process}/cmdline")).ok()?;
        let first = words.split(|byte| *byte == 0).next()?;
        // A login shell's name starts with a dash.
        let program = Path::new(OsStr::from_bytes(first.strip_prefix(b"-").unwrap_or(first)));
        if let Some(name) = program.file_name().filter(|name| SHELLS.iter().any(|shell| name == shell)) {
            let path = std::env::var_os("PATH").unwrap_or_default();
            let on_path = std::env::split_paths(&path).map(|folder| folder.join(name));
            let mut places = [program.into()].into_iter().chain(on_path);
            return (places.find(|place: &PathBuf| place.is_absolute() && place.is_file()))
                .or_else(|| std::fs::read_link(format!("/proc/{process}/exe")).ok());
        }
        let status = std::fs::read(format!("/proc/{process}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        process = status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())?;
    }
    None
}

impl Shell {
    pub fn of_caller() -> Self {
        let named =
            |name| std::env::var_os(name).filter(|value: &OsString| !value.is_empty()).map(PathBuf::from);
        let program = named("PARALLEL_SHELL").or_else(ancestor).or_else(|| named("SHELL"));
        Self { program: program.unwrap_or_else(|| space_model::spec::SHELL.into()) }
    }

    pub fn name(&self) -> &str {
        self.program.file_name().and_then(OsStr::to_str).unwrap_or_default()
    }

    pub fn quoting(&self) -> Quoting {
        match self.name() {
            "csh" | "tcsh" | "bsd-csh" => Quoting::Csh,
            "fish" => Quoting::Fish,
            "rc" | "es" => Quoting::Rc,
            _ => Quoting::Posix,
        }
    }
}

/// Whether no shell gives this byte a meaning.
pub fn is_plain(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.+/".contains(&byte)
}

impl Quoting {
    /// Appends `value` as one word of shell code.
    pub fn append(self, value: &[u8], code: &mut Vec<u8>) {
        if value.is_empty() {
            return code.extend(b"''");
        } else if value.iter().copied().all(is_plain) {
            return code.extend(value);
        }
        let mut inner = Vec::with_capacity(value.len());
        for &byte in value {
            match (self, byte) {
                (Self::Csh, b'\n') => inner.extend(b"\"\\\n\""),
                (Self::Csh, _) if !is_plain(byte) => inner.extend([b'\\', byte]),
                (Self::Fish, b'\\' | b'\'') => inner.extend([b'\\', byte]),
                (Self::Rc, b'\'') => inner.extend(b"''"),
                (Self::Posix, b'\'') => inner.extend(br#"'"'"'"#),
                _ => inner.push(byte),
            }
        }
        let quoted = [b"'", &inner[..], b"'"].concat();
        code.extend(match self {
            Self::Csh => &inner[..],
            Self::Fish | Self::Rc => &quoted[..],
            Self::Posix => {
                // A quote at either end of the value leaves an empty pair there.
                let quoted = quoted.strip_prefix(b"''").unwrap_or(&quoted);
                quoted.strip_suffix(b"''").unwrap_or(quoted)
            }
        });
    }
}
