//! Brings files that sites keep to the server when a call needs them, and checks that those which were sent have arrived.

use super::{Admission, Authorized, can};
use space_core::error::{Kind, Result, refuse};
use space_core::jobs::Whereabouts;
use space_core::state_machine::WantFile;
use space_model::id::is_hash;
use space_model::job::Content;
use space_model::limits;
use space_model::wire::{FileReport, Hashes};
use std::time::Duration;
use tokio::time::Instant;

/// A call waits this long for a file, and then has its client ask again. Proxies and relays would take a longer wait for a stall.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(500));

impl Authorized<can::View> {
    /// Asks for many kept files at once, without waiting. Returns those that are on their way.
    pub async fn want_files(&self, Hashes { hashes }: Hashes) -> Result<Hashes> {
        if hashes.len() > limits::PAGE_ITEMS {
            refuse!(TooLarge, "ask for at most {} files at a time", limits::PAGE_ITEMS);
        }
        let mut coming = Vec::new();
        for hash in hashes {
            let whereabouts = self.ask(WantFile { hash: hash.clone(), owner: None }).await?;
            coming.extend(matches!(whereabouts, Whereabouts::Coming(_)).then_some(hash));
        }
        Ok(Hashes { hashes: coming })
    }
}

impl Admission {
    /// Waits until none of these files is on its way from a site. `owner` is set for the taker role.
    pub(super) async fn await_files(&self, mut hashes: Vec<String>, owner: Option<String>) -> Result<()> {
        let began = Instant::now();
        loop {
            let (mut coming, mut last) = (Vec::new(), None);
            for hash in hashes {
                match self.ask(WantFile { hash: hash.clone(), owner: owner.clone() }).await? {
                    Whereabouts::Server => {}
                    Whereabouts::Lost(why) => return Err(Kind::NotFound.because(why)),
                    Whereabouts::Coming(how) => {
                        coming.push(hash);
                        last = Some(how);
                    }
                }
            }
            let Some(how) = last else { return Ok(()) };
            if began.elapsed() > PATIENCE {
                return Err(Kind::InTransit.because(how));
            }
            tokio::time::sleep((began.elapsed() / 8).clamp(PAUSES.0, PAUSES.1)).await;
            hashes = coming;
        }
    }

    pub(super) async fn await_outputs(&self, outputs: impl Iterator<Item = &Content>) -> Result<()> {
        let kept =
            outputs.filter(|content| content.kept_at.is_some()).filter_map(|content| content.hash.clone());
        self.await_files(kept.collect(), None).await
    }

    /// A file that is reported as sent counts as missing unless the caller has really stored it.
    pub(super) async fn check_sent(&self, report: &mut FileReport) -> Result<()> {
        [&mut report.kept, &mut report.sent, &mut report.missing].into_iter().for_each(|files| {
            files.retain(|file| is_hash(&file.hash) && file.lease.len() <= limits::NAME_BYTES);
            files.truncate(limits::FILES_PER_EXCHANGE);
        });
        let hashes = report.sent.iter().map(|file| file.hash.clone()).collect();
        let sizes = self.sizes(hashes, |files, hashes| files.sizes(&hashes)).await?;
        report
            .missing
            .extend(report.sent.extract_if(.., |file| sizes.get(&file.hash).is_none_or(Option::is_none)));
        Ok(())
    }
}
