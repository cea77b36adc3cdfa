//! Exposes the taker's hand-written parsers to the fuzzer, without any I/O.

use crate::Site;
use crate::batch::scheduler::{self, BatchError, Scheduler};
use std::sync::LazyLock;

const COMMANDS: &str = "
    backend = 'commands'
    [commands]
    submit = ['submit']
    id_pattern = 'job <([^>]+)>'
    list = ['list']
    waiting = ['PEND']
    ended = ['DONE']
    cancel = ['cancel']
    id_variable = 'ID'
";

static SCHEDULERS: LazyLock<Vec<Box<dyn Scheduler>>> = LazyLock::new(|| {
    let sites = [
        "backend = 'slurm'",
        "backend = 'slurm'\nbatch.queue = 'short,long'",
        "backend = 'sge'",
        "backend = 'pbs'",
        "backend = 'torque'",
        COMMANDS,
    ];
    let read = |site| scheduler::of(&Site::parse(&format!("mode = 'direct'\n{site}"))?);
    sites.into_iter().map(read).collect::<Result<_, _>>().expect("these site files are valid")
});

/// Feeds the text to every parser of every batch system. Returns Some if any of them recognizes it.
pub fn read_as_every_batch_system(text: &str) -> Option<()> {
    let mut is_understood = !matches!(scheduler::classify(text), BatchError::Refused(_));
    for scheduler in SCHEDULERS.iter() {
        is_understood |= scheduler.read_id(text).is_some()
            | scheduler.read_list(text).is_some_and(|entries| !entries.is_empty())
            | scheduler.parse_end(text).is_some()
            | scheduler.read_reason(text, "7").is_some()
            | (scheduler.parse_stuck_check(text, "PartitionConfig", &Default::default()) == Some(Ok(())))
            | scheduler.read_longest(text).is_some()
            | scheduler.read_forecast(text).is_some()
            | !scheduler.read_survey(text).is_empty();
    }
    is_understood.then_some(())
}

/// Some if the text is a valid site file.
pub fn read_as_site_file(text: &str) -> Option<()> {
    Site::parse(text).ok().map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_and_site_files_are_told_from_noise() {
        for answer in ["7|RUNNING|None|j1", "job <x>", "failed 37", "to start at 99", "n1\n np = 4"] {
            assert_eq!(read_as_every_batch_system(answer), Some(()), "{answer}");
        }
        assert_eq!(read_as_every_batch_system("noise"), None);
        assert_eq!((read_as_site_file("cpus = 2"), read_as_site_file("noise")), (Some(()), None));
    }
}
