//! Defines the options that apply to each job, and that `retry` can replace.

use super::recovery::Recovery;
use clap::Args;
use space_model::units::{parse_duration, parse_size};
use std::time::Duration;

/// The options that apply to each job.
#[derive(Args, Debug, Clone, Default)]
#[non_exhaustive]
pub struct Settings {
    /// A file, folder, glob or URI to stage in; job:12.7/FILE for a result, data:NAME for named data
    #[arg(long, value_name = "PATH[=NAME]", help_heading = "Files and environment")]
    pub input: Vec<String>,
    /// Files or folders that must come back [default: all that the job created]
    #[arg(long, value_name = "GLOB", help_heading = "Files and environment")]
    pub output: Vec<String>,
    /// Run in a folder that the taker can see, and stage nothing
    #[arg(long, value_name = "DIR", conflicts_with = "input", help_heading = "Files and environment")]
    pub cwd: Option<String>,
    /// Set a variable, or with no value pass yours on
    #[arg(long, value_name = "NAME[=VALUE]", help_heading = "Files and environment")]
    pub env: Vec<String>,
    /// A shell line to run first, such as 'module load vina'
    #[arg(long, value_name = "LINE", help_heading = "Files and environment")]
    pub setup: Vec<String>,

    /// Cores, on each node
    #[arg(long, value_name = "N", help_heading = "What each job needs")]
    pub cpus: Option<u32>,
    /// Memory; a job that uses more is ended
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "What each job needs")]
    pub memory: Option<u64>,
    /// GPUs
    #[arg(long, value_name = "N", help_heading = "What each job needs")]
    pub gpus: Option<u32>,
    /// Nodes; with several, the site's launcher starts a process for each core
    #[arg(long, value_name = "N", help_heading = "What each job needs")]
    pub nodes: Option<u32>,
    /// Processes for the site's launcher to start; with a range, as many as the site has room for
    #[arg(long, value_name = "N[-M]", value_parser = processes, help_heading = "What each job needs")]
    pub processes: Option<(u32, Option<u32>)>,
    /// Of those, how many on each node
    #[arg(long, value_name = "N", help_heading = "What each job needs")]
    pub processes_per_node: Option<u32>,
    /// Cores for each of those processes
    #[arg(long, value_name = "N", help_heading = "What each job needs")]
    pub threads: Option<u32>,
    /// Run time; a job that takes longer is ended
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, help_heading = "What each job needs")]
    pub time: Option<Duration>,
    /// Tags that the taker must all have
    #[arg(long, value_name = "TAG,…", value_delimiter = ',', help_heading = "What each job needs")]
    pub tag: Vec<String>,
    /// The takers that may run it
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = "What each job needs")]
    pub site: Vec<String>,
    /// The hosts that may run it
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = "What each job needs")]
    pub host: Vec<String>,
    /// The operating system
    #[arg(long, value_name = "NAME", help_heading = "What each job needs")]
    pub os: Option<String>,
    /// The architecture that PROGRAM runs on, such as x86_64
    #[arg(long, value_name = "NAME", help_heading = "What each job needs")]
    pub arch: Option<String>,
    /// The program to use on another architecture
    #[arg(long, value_name = "ARCH=PROGRAM", help_heading = "What each job needs")]
    pub program_for: Vec<String>,

    /// What happens on failure.
    #[command(flatten)]
    pub recovery: Recovery,
}

fn processes(text: &str) -> Result<(u32, Option<u32>), std::num::ParseIntError> {
    let (least, most) = text.split_once('-').map_or((text, None), |(least, most)| (least, Some(most)));
    Ok((least.parse()?, most.map(str::parse).transpose()?))
}
