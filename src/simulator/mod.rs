//! Reads the input files of `space simulate`, and summarizes its replays. Times are in milliseconds.

pub mod chart;
pub mod figures;
pub mod ranges;
pub mod reading;
pub mod sites;
pub mod trace;
pub mod workflow;

use std::path::Path;

/// A job of executable 1.
const JOB: &str = "1 0 -1 5 2 -1 -1 -1 -1 -1 1 7 -1 -1 1 -1 -1 -1";

/// For fuzzing: reads the text as a trace, as sites, as ranges and as the outages of `site1`, which has 8 machines.
/// Some if any of the readers accepts it.
pub fn read_as_simulator_files(text: &str) -> Option<()> {
    let path = Path::new("-");
    let mut clusters = sites::from_file(path, "site1 8").ok()?;
    let readings = [
        trace::read(path, text, 1.0).map(drop),
        sites::from_file(path, text).map(drop),
        ranges::add(&mut trace::read(path, JOB, 1.0).ok()?.jobs, path, text),
        sites::add_outages(&mut clusters, (path, text), 0.0, 1.0),
    ];
    readings.into_iter().flatten().next()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_counts_as_read_if_any_reader_accepts_it() {
        for text in [JOB, "north 8", "1 2-8 0.1", "10 site1 5 0"] {
            assert_eq!(read_as_simulator_files(text), Some(()), "{text}");
        }
        assert_eq!(read_as_simulator_files("north"), None);
    }
}
