//! Features that older takers lack. A job goes only to takers whose offers list every feature that it uses.

use super::{Action, JobSpec};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(not(feature = "programs"), non_exhaustive)]
pub enum Feature {
    /// The taker runs shell code in Bash, if Bash is installed.
    Bash,
    /// The taker can prove that it sees a submitter's folders, and can activate environments.
    SharedFolders,
    /// The taker keeps workers for calls.
    Calls,
    /// The taker books parts of cores and GPUs, named resources and learned memory, and limits a job's disk.
    Resources,
    /// The taker understands images and environments.
    Software,
    /// The taker understands rules with the action `requeue`.
    Requeue,
    /// The taker runs the undo of a job.
    Undo,
}

impl Feature {
    const ALL: &[Self] = &[
        Self::Bash,
        Self::SharedFolders,
        Self::Calls,
        Self::Resources,
        Self::Software,
        Self::Requeue,
        Self::Undo,
    ];

    /// The name in an offer. Offers hold strings, so that a server can read the offer of a newer taker.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bash => "bash",
            Self::SharedFolders => "shared_folders",
            Self::Calls => "calls",
            Self::Resources => "resources",
            Self::Software => "software",
            Self::Requeue => "requeue",
            Self::Undo => "undo",
        }
    }

    /// What a taker of this version offers.
    pub fn all_names() -> BTreeSet<String> {
        Self::ALL.iter().map(|feature| feature.name().into()).collect()
    }

    fn is_used_by(self, spec: &JobSpec) -> bool {
        match self {
            Self::Bash => spec.command.bash,
            Self::Undo => spec.recovery.undo.is_some(),
            Self::Calls => spec.command.call.is_some(),
            Self::Resources => spec.has_fine_amounts(),
            Self::Software => spec.software().is_some(),
            Self::Requeue => spec.recovery.rules.iter().any(|rule| rule.action == Action::Requeue),
            Self::SharedFolders => {
                !spec.requires.shared_folders.is_empty() || !spec.command.activate.is_empty()
            }
        }
    }
}

impl JobSpec {
    /// The features that the job uses. Those of its alternatives count too, since the taker reads them as well.
    #[doc(hidden)]
    pub fn features(&self) -> BTreeSet<Feature> {
        let is_used =
            |feature: &Feature| self.alternatives().chain([self]).any(|spec| feature.is_used_by(spec));
        Feature::ALL.iter().copied().filter(is_used).collect()
    }
}
