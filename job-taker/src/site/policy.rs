//! Decides whose jobs a site runs, and under which account. The server already matches jobs to the offer, but the taker checks
//! each job again.

use crate::Site;
use crate::host::account::{Account, acting_as};
use space_model::spec::{Offer, UnmetRequirement};
use space_model::wire::Assignment;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub struct Policy {
    pub offer: Offer,
    /// The account of each owner. Empty if jobs run as the taker.
    accounts: BTreeMap<String, Account>,
}

impl Policy {
    /// `secrets` are the files with the taker's token and key.
    pub fn new(site: &Site, offer: Offer, secrets: &[PathBuf]) -> Result<Self, String> {
        let is_root = rustix::process::geteuid().is_root();
        match (&site.accounts, site.shared_account) {
            (Some(_), true) => return Err("the site file has both [accounts] and shared_account = true; keep one".into()),
            (Some(_), _) if !is_root => return Err("only root can run jobs under the accounts in [accounts]; start the taker as root, or say shared_account = true instead".into()),
            (Some(accounts), _) if accounts.is_empty() => return Err("[accounts] is empty; add lines such as alice = \"a_smith\"".into()),
            (None, true) if is_root => tracing::warn!("every owner's jobs will run as root; start the taker under another account, or map owners in [accounts]"),
            _ => {}
        }
        if let Some(wrapper) = site
            .wrapper
            .first()
            .filter(|wrapper| !site.uses_batch_system() && crate::host::tool::find(wrapper).is_none())
        {
            return Err(format!("the wrapper {wrapper} is not found; install it, or give its full path"));
        }
        let accounts =
            site.accounts.iter().flatten().map(|(owner, name)| Ok((owner.clone(), Account::find(name)?)));
        let policy = Self { offer, accounts: accounts.collect::<Result<_, String>>()? };
        for secret in secrets {
            if let Some(name) = policy.find_account(|| std::fs::File::open(secret).is_ok())? {
                return Err(format!(
                    "the account {name} can read the taker's secret in {0}; run chown root {0}; chmod 600 {0}",
                    secret.display()
                ));
            }
        }
        if site.serves_many() {
            // Jobs under the taker's own account can then read neither its memory nor its variables.
            rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)
                .map_err(|error| error.to_string())?;
        }
        Ok(policy)
    }

    /// The first account for which `holds` returns true when it runs with that account's rights.
    fn find_account(&self, holds: impl Fn() -> bool) -> Result<Option<&str>, String> {
        for account in self.accounts.values() {
            if acting_as(Some(account), &holds)
                .map_err(|error| format!("this taker cannot act as the account {}: {error}", account.name))?
            {
                return Ok(Some(&account.name));
            }
        }
        Ok(None)
    }

    pub fn account(&self, owner: &str) -> Option<&Account> {
        self.accounts.get(owner)
    }

    pub fn maps_accounts(&self) -> bool {
        !self.accounts.is_empty()
    }

    pub fn check_reach(&self, folder: &Path) -> Result<(), String> {
        match self.find_account(|| folder.join(".").metadata().is_err())? {
            Some(name) => Err(format!(
                "the account {name} cannot enter {}; choose a folder that all accounts can reach with --work",
                folder.with_file_name("").display()
            )),
            None => Ok(()),
        }
    }

    /// Checks that the site allows a job. Returns the account to run it as, or None for the taker's own.
    pub fn admit(&self, job: &Assignment) -> Result<Option<&Account>, String> {
        if !self.offer.accepts(&job.owner) {
            return Err(format!("this site does not accept jobs of {}", job.owner));
        }
        match job
            .spec
            .needs()
            .lacks("", &self.offer, None)
            .find(|lack| matches!(lack, UnmetRequirement::Permission(_)))
        {
            Some(lack) => Err(format!("this taker lacks {lack}")),
            None => Ok(self.accounts.get(&job.owner)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use space_model::spec::JobSpec;

    #[test]
    fn a_job_that_the_server_should_not_have_sent_is_refused() {
        let site: Site =
            toml::from_str("owners = ['ann']\napplications_only = true\napplications.Echo = 'echo'").unwrap();
        let policy = Policy::new(&site, crate::host::detect::offer(&site, 0), &[]).unwrap();
        let admit = |owner: &str, spec| {
            policy.admit(&Assignment { owner: owner.into(), spec, ..Assignment::default() }).map(drop)
        };
        let echo = || JobSpec::application("Echo");
        assert_eq!(admit("ann", echo()), Ok(()));
        assert!(admit("bob", echo()).unwrap_err().contains("jobs of bob"));
        for spec in [JobSpec::program("sh"), echo().env("LD_PRELOAD", "./x.so")] {
            assert!(admit("ann", spec).unwrap_err().contains("own program"));
        }
    }
}
