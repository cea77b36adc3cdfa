//! Defines the options that apply to each job, and that `retry` can replace.

use super::recovery::Recovery;
use clap::Args;
use space_model::Invalid;
use space_model::spec::{Amount, check_resource_name};
use space_model::units::{parse_duration, parse_size};
use std::time::Duration;

#[doc = concat!("The options that apply to each job.")]
#[derive(Args, Debug, Clone, Default)]
#[non_exhaustive]
pub struct Settings {
    /// Copy this file, folder, glob or URL into each job's folder; job:12.7/FILE is a result, and data:NAME named data
    #[arg(long, value_name = "PATH[=NAME]", help_heading = "Files and environment")]
    pub input: Vec<String>,
    /// Bring back only these files or folders, and fail without them [default: all that the job writes]
    #[arg(long, value_name = "GLOB", help_heading = "Files and environment")]
    pub output: Vec<String>,
    /// Run the jobs in this folder, which the taker must see, and copy no files [default: a fresh folder]
    #[arg(long, value_name = "DIR", conflicts_with = "input", help_heading = "Files and environment")]
    pub cwd: Option<String>,
    /// Set an environment variable; without a value, pass yours on
    #[arg(long, value_name = "NAME[=VALUE]", help_heading = "Files and environment")]
    pub env: Vec<String>,
    /// A shell line to run first, such as 'module load vina'
    #[arg(long, value_name = "LINE", help_heading = "Files and environment")]
    pub setup: Vec<String>,
    /// Run in this container image: a name such as debian:12, a .sif file, or an archive of `docker save`
    #[arg(long, value_name = "REFERENCE|FILE", help_heading = "Files and environment")]
    pub image: Option<String>,
    /// Run in the environment that a requirements.txt, pyproject.toml, uv.lock or environment.yml describes
    #[arg(long, value_name = "FILE", conflicts_with = "image", help_heading = "Files and environment")]
    pub environment: Option<String>,
    /// Give a job the result of an earlier, succeeded job of yours that had the same command, values and inputs, and do not run it
    #[arg(long, help_heading = "Files and environment")]
    pub reuse: bool,

    /// The number of cores on each node, or a part such as 0.25 [default: 1]
    #[arg(long, value_name = "N", help_heading = "What each job needs")]
    pub cpus: Option<Amount>,
    /// The memory, such as 4G, at which a job is ended; or auto, to learn it from the first jobs
    #[arg(long, value_name = "SIZE|auto", value_parser = memory, help_heading = "What each job needs")]
    pub memory: Option<Memory>,
    /// Room in the job's folder and TMPDIR, such as 20G; a job that uses more is ended
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "What each job needs")]
    pub disk: Option<u64>,
    /// The number of GPUs, or a part of one such as 0.5 [default: 0]
    #[arg(long, value_name = "N", help_heading = "What each job needs")]
    pub gpus: Option<Amount>,
    /// A share of any GPU that has this much memory free, such as 10G
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "What each job needs")]
    pub gpu_memory: Option<u64>,
    /// So much of what a site lists under `[resources]`, or of a limit of the space [default for N: 1]
    #[arg(long, value_name = "NAME[=N]", value_parser = resource, help_heading = "What each job needs")]
    pub resource: Vec<(String, Amount)>,
    /// The number of nodes; with several, the site's launcher starts a process for each core
    #[arg(long, value_name = "N", help_heading = "What each job needs")]
    pub nodes: Option<u32>,
    /// Processes for the site's launcher to start; with a range, the number expected to end first
    #[arg(long, value_name = "N[-M]", value_parser = processes, help_heading = "What each job needs")]
    pub processes: Option<(u32, Option<u32>)>,
    /// How many of those processes run on each node
    #[arg(long, value_name = "N", help_heading = "What each job needs")]
    pub processes_per_node: Option<u32>,
    /// Cores for each of those processes
    #[arg(long, value_name = "N", help_heading = "What each job needs")]
    pub threads: Option<u32>,
    /// The time limit, such as 90s or 2h; a job that takes longer is ended
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, help_heading = "What each job needs")]
    pub time: Option<Duration>,
    /// How much work a job is, such as 'n^2 * steps', for estimates and to start long jobs first [default: input_bytes]
    #[arg(long, value_name = "EXPRESSION", allow_hyphen_values = true, help_heading = "What each job needs")]
    pub effort: Option<String>,
    /// Prefer the takers for which this is highest, such as free_memory or '-load'
    #[arg(long, value_name = "EXPRESSION", allow_hyphen_values = true, help_heading = "What each job needs")]
    pub rank: Option<String>,
    /// Run only on takers whose sensors meet this, such as 'free_disk > 50G'
    #[arg(long, value_name = "EXPRESSION", allow_hyphen_values = true, help_heading = "What each job needs")]
    pub require: Option<String>,
    /// Run only on takers that have all of these tags
    #[arg(long, value_name = "TAG,…", value_delimiter = ',', help_heading = "What each job needs")]
    pub tag: Vec<String>,
    /// Run only at one of these sites
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = "What each job needs")]
    pub site: Vec<String>,
    /// Run only on one of these hosts, and on none that is written !NAME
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

/// The value of `--memory`.
#[derive(Debug, Clone, Copy)]
pub enum Memory {
    Auto,
    Bytes(u64),
}

fn memory(text: &str) -> Result<Memory, Invalid> {
    if text.trim().eq_ignore_ascii_case("auto") {
        Ok(Memory::Auto)
    } else {
        parse_size(text).map(Memory::Bytes)
    }
}

fn resource(text: &str) -> Result<(String, Amount), Invalid> {
    let (name, amount) = text.split_once('=').unwrap_or((text, "1"));
    let name = name.trim().to_ascii_lowercase();
    check_resource_name(&name)?;
    Ok((name, amount.parse()?))
}
