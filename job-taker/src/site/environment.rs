//! The variables that jobs inherit from the taker.

use crate::Site;
use crate::os::gpus::Gpus;
use space_client::Access;
use std::collections::BTreeMap;
use std::ffi::OsString;

/// What jobs inherit from the taker unless the site adds more.
const INHERITED: [&str; 8] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_*", "TZ", "TMPDIR"];

pub fn inherited_env(site: &Site) -> BTreeMap<OsString, OsString> {
    matching(site, INHERITED.into_iter().chain(site.pass_env.iter().map(String::as_str)))
}

/// What jobs inherit inside an image. Most variables describe this machine's software, so only those pass that are named.
pub fn inherited_in_images(site: &Site) -> BTreeMap<OsString, OsString> {
    let named = site.pass_env.iter().map(String::as_str).filter(|pattern| *pattern != "*");
    let mut env = matching(site, named.chain(["USER", "LOGNAME", "TZ"]));
    env.retain(|name, _| {
        !["PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH", "PYTHONPATH"].iter().any(|host| name == host)
    });
    env
}

fn matching<'a>(
    site: &Site,
    patterns: impl Iterator<Item = &'a str> + Clone,
) -> BTreeMap<OsString, OsString> {
    let passes = |name: &str| {
        !Access::VARIABLES.contains(&name)
            && patterns.clone().any(|pattern| {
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
