//! Collects the errors that occur while results are saved. They are reported at the end, so that one bad file does not stop the
//! others from being saved.

use crate::failure::{Exit, Result};
use crate::terminal::note;
use space_model::text::counted;
use std::path::Path;

/// The maximum number of unsaved files that are listed by name.
const MAX_LISTED_FILES: usize = 20;

/// How often something has happened, and the first case.
#[derive(Default)]
pub struct Tally {
    count: u64,
    first: String,
}

impl Tally {
    pub fn add(&mut self, case: String) {
        self.count += 1;
        if self.count == 1 {
            self.first = case;
        }
    }

    fn describe(&self, rest: impl FnOnce(String) -> String) -> Option<String> {
        (self.count > 0).then(|| format!("{}; {}", self.first, rest(counted(self.count, "file"))))
    }
}

#[derive(Default)]
pub struct SaveErrors {
    /// These three kinds are saved as `job-ID/FILE`.
    pub differing: Tally,
    pub misnamed: Tally,
    pub unwritable: Tally,
    pub stale: Tally,
    unsaved: u64,
    named: Vec<String>,
    is_server_error: bool,
}

impl SaveErrors {
    pub fn add_unsaved(&mut self, why: String, is_server_error: bool) {
        self.unsaved += 1;
        self.is_server_error |= is_server_error;
        self.named.extend((self.named.len() < MAX_LISTED_FILES).then_some(why));
    }

    pub fn verdict(&self, root: &Path) -> Result {
        self.named.iter().for_each(note);
        let saved_by_id = |tally: &Tally, fix: &str| {
            tally.describe(|files| format!("{files} saved as job-ID/FILE instead. {fix}"))
        };
        let lines = [
            saved_by_id(&self.differing, "To replace what differs, add --overwrite"),
            saved_by_id(&self.misnamed, "Put more of the values, {/} or {#} into --as"),
            saved_by_id(&self.unwritable, "Make room there, or choose another --into"),
            self.stale.describe(|files| {
                format!("{files} would pass for results. Choose another --into, or add --overwrite")
            }),
            (self.unsaved > 0).then(|| {
                let files = counted(self.unsaved, "file");
                format!("{files} could not be saved; all others are in {}", root.display())
            }),
        ];
        match lines.into_iter().flatten().collect::<Vec<_>>().join("\n") {
            message if message.is_empty() => Ok(()),
            message => Err(if self.is_server_error { Exit::Server } else { Exit::Usage }.because(message)),
        }
    }
}
