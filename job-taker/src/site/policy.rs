//! Decides whose jobs a site runs, and under which account. The server already matches jobs to the offer, but the taker checks
//! each job again.

use crate::error::{Context, JobError};
use crate::os::account::{Account, acting_as, hide_own_memory};
use crate::{Error, Site};
use space_model::spec::{Offer, UnmetRequirement};
use space_model::wire::Assignment;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

pub struct Policy {
    pub offer: Offer,
    /// The account of each owner. Empty if jobs run as the taker.
    accounts: BTreeMap<String, Account>,
}

impl Policy {
    /// `secrets` are the files with the taker's token and key.
    pub fn new(site: &Site, offer: Offer, secrets: &[PathBuf]) -> Result<Self, Error> {
        let is_root = rustix::process::geteuid().is_root();
        match (&site.accounts, site.shared_account) {
            (Some(_), true) => {
                return Err(Error::site(
                    "the site file has both [accounts] and shared_account = true; keep one",
                ));
            }
            (Some(_), _) if !is_root => {
                return Err(Error::site(
                    "only root can run jobs under the accounts in [accounts]; start the taker as root, or say shared_account = true instead",
                ));
            }
            (Some(accounts), _) if accounts.is_empty() => {
                return Err(Error::site("[accounts] is empty; add lines such as alice = \"a_smith\""));
            }
            (None, true) if is_root => tracing::warn!(
                "every owner's jobs will run as root; start the taker under another account, or map owners in [accounts]"
            ),
            _ => {}
        }
        if let Some(wrapper) = site
            .wrapper
            .first()
            .filter(|wrapper| !site.uses_batch_system() && crate::os::tool::find(wrapper).is_none())
        {
            return Err(Error::Site(format!(
                "the wrapper {wrapper} is not found; install it, or give its full path"
            )));
        }
        let accounts =
            site.accounts.iter().flatten().map(|(owner, name)| Ok((owner.clone(), Account::find(name)?)));
        let policy = Self { offer, accounts: accounts.collect::<io::Result<_>>()? };
        for secret in secrets {
            if let Some(name) = policy.find_account(|| std::fs::File::open(secret).is_ok())? {
                return Err(io::Error::other(format!(
                    "the account {name} can read the taker's secret in {0}; run chown root {0}; chmod 600 {0}",
                    secret.display()
                )).into());
            }
        }
        if site.serves_many() {
            hide_own_memory()?;
        }
        Ok(policy)
    }

    /// The first account for which `holds` returns true when it runs with that account's rights.
    fn find_account(&self, holds: impl Fn() -> bool) -> io::Result<Option<&str>> {
        for account in self.accounts.values() {
            if acting_as(Some(account), &holds)
                .context(|error| format!("this taker cannot act as the account {}: {error}", account.name))?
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

    pub fn check_reach(&self, folder: &Path) -> io::Result<()> {
        match self.find_account(|| folder.join(".").metadata().is_err())? {
            Some(name) => Err(io::Error::other(format!(
                "the account {name} cannot enter {}; choose a folder that all accounts can reach with --work",
                folder.with_file_name("").display()
            ))),
            None => Ok(()),
        }
    }

    /// Checks that the site allows a job. Returns the account to run it as, or None for the taker's own.
    pub fn admit(&self, job: &Assignment) -> Result<Option<&Account>, JobError> {
        if !self.offer.accepts(&job.owner) {
            return Err(JobError::NotAllowed(format!("this site does not accept jobs of {}", job.owner)));
        }
        match job
            .spec
            .needs()
            .lacks("", &self.offer, None)
            .find(|lack| matches!(lack, UnmetRequirement::Permission(_)))
        {
            Some(lack) => Err(JobError::NotAllowed(format!("this taker lacks {lack}"))),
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
        let policy = Policy::new(&site, crate::site::offer::detect(&site, 0), &[]).unwrap();
        let admit = |owner: &str, spec| {
            policy.admit(&Assignment { owner: owner.into(), spec, ..Assignment::default() }).map(drop)
        };
        let echo = || JobSpec::application("Echo");
        assert!(admit("ann", echo()).is_ok());
        assert!(admit("bob", echo()).unwrap_err().to_string().contains("jobs of bob"));
        for spec in [JobSpec::program("sh"), echo().env("LD_PRELOAD", "./x.so")] {
            assert!(admit("ann", spec).unwrap_err().to_string().contains("own program"));
        }
    }
}
