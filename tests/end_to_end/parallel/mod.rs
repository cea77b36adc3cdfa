//! `space parallel`.

mod examples;
mod local;
mod random_lines;
mod remote;

use std::collections::BTreeMap;
use std::path::Path;
use test_support::world::{Ran, World};

/// Runs Bash code in which `P` is `space parallel`.
fn bash(world: &World, code: &str) -> Ran {
    let code = format!("P() {{ space parallel \"$@\"; }}\n{code}\nexit $?");
    Ran::of(world.command("bash").args(["-c", &code]).env("PWD", world.path("").canonicalize().unwrap()), b"")
}

/// The files below a folder, with their contents.
fn files(folder: &Path) -> BTreeMap<String, String> {
    let entries =
        walkdir::WalkDir::new(folder).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    let named = |entry: walkdir::DirEntry| {
        let name = entry.path().strip_prefix(folder).unwrap().display().to_string();
        (name, std::fs::read(entry.path()).unwrap().escape_ascii().to_string())
    };
    entries.map(named).collect()
}

/// A home folder in which GNU parallel has stored what it measures at its first start.
fn gnu_home() -> tempfile::TempDir {
    let home = tempfile::tempdir().unwrap();
    let mut command = std::process::Command::new("parallel");
    Ran::of(
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", home.path()).args(["true", ":::", "1"]),
        b"",
    )
    .ok();
    home
}

/// GNU parallel takes long to start, so the cases are shared among a few threads.
fn map_in_threads<T: Sync, R: Send>(cases: &[T], each: impl Fn(&T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let each = &each;
        let work = |part| scope.spawn(move || <[T]>::iter(part).map(each).collect::<Vec<_>>());
        let threads: Vec<_> = cases.chunks(cases.len().div_ceil(4)).map(work).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}
