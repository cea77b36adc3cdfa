//! Collects what the server has yet to be told of the site's store.

use super::TakerCore;
use space_model::limits;
use space_model::wire::{FileReport, KeptFile};

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum Saving {
    #[default]
    NotBegun,
    Asked,
    Done,
}

/// Nothing here is repeated after a lost report. The server then repeats its orders, and the store is listed again.
#[derive(Default)]
pub(super) struct FileNews {
    kept: Vec<KeptFile>,
    sent: Vec<KeptFile>,
    missing: Vec<KeptFile>,
    saving: Saving,
}

impl FileNews {
    pub fn is_empty(&self) -> bool {
        self.kept.is_empty() && self.sent.is_empty() && self.missing.is_empty()
    }

    pub fn take(&mut self) -> FileReport {
        let [kept, sent, missing] = [&mut self.kept, &mut self.sent, &mut self.missing]
            .map(|files| files.split_off(files.len().saturating_sub(limits::FILES_PER_EXCHANGE)));
        FileReport { kept, sent, missing, is_saving: self.saving == Saving::Asked, ..FileReport::default() }
    }

    pub fn note_saved(&mut self) {
        if self.saving == Saving::Asked {
            self.saving = Saving::Done;
        }
    }
}

impl TakerCore {
    pub fn note_kept(&mut self, files: Vec<KeptFile>) {
        self.files.kept = files;
    }

    pub fn note_sent(&mut self, file: KeptFile, is_sent: bool) {
        if is_sent { &mut self.files.sent } else { &mut self.files.missing }.push(file);
    }

    /// Asks the server to have all that is still needed sent to it.
    pub fn begin_saving(&mut self, has_files: bool) {
        if self.files.saving == Saving::NotBegun {
            self.files.saving = if has_files { Saving::Asked } else { Saving::Done };
            self.has_changed |= has_files;
        }
    }

    pub fn has_saved(&self) -> bool {
        self.files.saving == Saving::Done
    }
}
