//! The variables that jobs inherit from the taker.

use crate::Site;
use crate::os::gpus::Gpus;
use space_client::Access;
use std::collections::BTreeMap;
use std::ffi::OsString;

/// What jobs inherit from the taker unless the site adds more.
const INHERITED: [&str; 8] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_*", "TZ", "TMPDIR"];

pub fn inherited_env(site: &Site) -> BTreeMap<OsString, OsString> {
    let passes = |name: &str| {
        let mut patterns = INHERITED.into_iter().chain(site.pass_env.iter().map(String::as_str));
        !Access::VARIABLES.contains(&name)
            && patterns.any(|pattern| {
                pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start))
            })
    };
    let mut env: BTreeMap<_, _> =
        std::env::vars_os().filter(|(name, _)| passes(&name.to_string_lossy())).collect();
    env.extend(site.devices.iter().flat_map(Gpus::env).map(|(name, value)| (name.into(), value.into())));
    env.extend(site.env.iter().map(|(name, value)| (name.into(), value.into())));
    env.entry("PATH".into()).or_insert_with(|| "/usr/local/bin:/usr/bin:/bin".into());
    env
}
