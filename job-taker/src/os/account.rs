//! Looks up local accounts, and lets a taker that runs as root act with their rights.

use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};
use std::ffi::{CString, OsString};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: PathBuf,
}

/// Restores the taker's rights on this thread when it is dropped.
struct Restore(Gid, Vec<Gid>);

impl Drop for Restore {
    fn drop(&mut self) {
        let restored = set_thread_res_uid(None, Uid::ROOT, None)
            .and_then(|()| set_thread_res_gid(None, self.0, None))
            .and_then(|()| set_thread_groups(&self.1));
        if let Err(error) = restored {
            // Otherwise the thread would do other users' work with this account's rights.
            eprintln!("job-taker: the rights of root cannot be taken back: {error}");
            std::process::abort();
        }
    }
}

impl Account {
    pub fn find(name: &str) -> io::Result<Self> {
        let unreadable = |error: &dyn std::fmt::Display| {
            io::Error::other(format!("the account {name} cannot be looked up: {error}"))
        };
        let user = nix::unistd::User::from_name(name).map_err(|error| unreadable(&error))?;
        let user = user.ok_or_else(|| {
            io::Error::other(format!(
                "this machine has no account {name}; create it, or map its owner to another"
            ))
        })?;
        let text = CString::new(name).map_err(|error| unreadable(&error))?;
        let groups = nix::unistd::getgrouplist(&text, user.gid).map_err(|error| unreadable(&error))?;
        let groups: Vec<_> = groups.into_iter().map(|group| group.as_raw()).collect();
        if user.uid.is_root() || groups.contains(&0) {
            return Err(io::Error::other(format!(
                "the account {name} is root or has root's group, and no job may run so; map its owner to another"
            )));
        }
        Ok(Self { name: name.into(), uid: user.uid.as_raw(), gid: user.gid.as_raw(), groups, home: user.dir })
    }

    /// The variables that tell a process whose account it runs under.
    pub fn env(&self) -> [(OsString, OsString); 3] {
        [("HOME", self.home.as_os_str()), ("USER", self.name.as_ref()), ("LOGNAME", self.name.as_ref())]
            .map(|(name, value)| (name.into(), value.into()))
    }

    /// Makes a command switch to this account for good, and then enter `folder`. `Command::uid` would drop the supplementary
    /// groups, which may be needed to reach the folder.
    #[allow(unsafe_code)]
    pub fn run_in(&self, folder: &Path, command: &mut tokio::process::Command) -> io::Result<()> {
        let groups: Vec<_> = self.groups.iter().map(|group| Gid::from_raw(*group)).collect();
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        let folder = CString::new(folder.as_os_str().as_encoded_bytes())?;
        let switch = move || {
            set_thread_groups(&groups)?;
            set_thread_res_gid(gid, gid, gid)?;
            set_thread_res_uid(uid, uid, uid)?;
            Ok(rustix::process::chdir(&*folder)?)
        };
        // SAFETY: between fork and exec this makes only system calls, on values that were made beforehand.
        unsafe { command.pre_exec(switch) };
        Ok(())
    }
}

/// The name of the account that the taker runs under.
pub fn own_name() -> Option<String> {
    let user = nix::unistd::User::from_uid(nix::unistd::geteuid()).ok().flatten();
    user.map(|user| user.name).or_else(|| std::env::var("USER").ok())
}

/// Keeps other processes of the taker's own account from reading its memory and its variables.
pub fn hide_own_memory() -> io::Result<()> {
    Ok(rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?)
}

/// Runs `work` with an account's rights, or with the taker's if `account` is None. Only this thread changes. Its real and saved
/// ids stay root's, so that the account can neither signal nor trace it.
pub fn acting_as<T>(account: Option<&Account>, work: impl FnOnce() -> T) -> io::Result<T> {
    let Some(account) = account else { return Ok(work()) };
    let _restore = Restore(rustix::process::getegid(), rustix::process::getgroups()?);
    set_thread_groups(&account.groups.iter().map(|group| Gid::from_raw(*group)).collect::<Vec<_>>())?;
    set_thread_res_gid(None, Gid::from_raw(account.gid), None)?;
    set_thread_res_uid(None, Uid::from_raw(account.uid), None)?;
    Ok(work())
}

/// Creates a folder below the taker's own, unless it exists. With an account, the folder is private to that account.
pub fn make_folder(folder: &Path, account: Option<&Account>) -> io::Result<()> {
    std::fs::DirBuilder::new()
        .recursive(true)
        .mode(if account.is_some() { 0o700 } else { 0o777 })
        .create(folder)?;
    account.map_or(Ok(()), |account| std::os::unix::fs::lchown(folder, Some(account.uid), Some(account.gid)))
}
