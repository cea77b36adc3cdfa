//! Defines the options that apply to each job, and that `retry` can replace.

use super::environments;
use super::recovery::Recovery;
use super::templates::Draft;
use crate::failure::{ErrorContext, Result, usage};
use clap::Args;
use space_client::Access;
use space_model::spec::Output;
use space_model::units::{parse_duration, parse_size};
use std::time::Duration;

#[derive(Args, Clone)]
pub struct Settings {
    /// A file, folder, glob or URI to stage in; job:12.7/FILE for a result, data:NAME for named data
    #[arg(long, value_name = "PATH[=NAME]", help_heading = "Files and environment")]
    input: Vec<String>,
    /// Files or folders that must come back [default: all that the job created]
    #[arg(long, value_name = "GLOB", help_heading = "Files and environment")]
    output: Vec<String>,
    /// Run in a folder that the taker can see, and stage nothing
    #[arg(long, value_name = "DIR", conflicts_with = "input", help_heading = "Files and environment")]
    pub cwd: Option<String>,
    /// Set a variable, or with no value pass yours on
    #[arg(long, value_name = "NAME[=VALUE]", help_heading = "Files and environment")]
    env: Vec<String>,
    /// A shell line to run first, such as 'module load vina'
    #[arg(long, value_name = "LINE", help_heading = "Files and environment")]
    setup: Vec<String>,

    /// Cores, on each node
    #[arg(long, value_name = "N", help_heading = "What each job needs")]
    cpus: Option<u32>,
    /// Memory; a job that uses more is ended
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "What each job needs")]
    memory: Option<u64>,
    /// GPUs
    #[arg(long, value_name = "N", help_heading = "What each job needs")]
    gpus: Option<u32>,
    /// Nodes; with several, the site's launcher starts a process for each core
    #[arg(long, value_name = "N", help_heading = "What each job needs")]
    nodes: Option<u32>,
    /// Processes for the site's launcher to start; with a range, as many as the site has room for
    #[arg(long, value_name = "N[-M]", value_parser = processes, help_heading = "What each job needs")]
    processes: Option<(u32, Option<u32>)>,
    /// Of those, how many on each node
    #[arg(long, value_name = "N", help_heading = "What each job needs")]
    processes_per_node: Option<u32>,
    /// Cores for each of those processes
    #[arg(long, value_name = "N", help_heading = "What each job needs")]
    threads: Option<u32>,
    /// Run time; a job that takes longer is ended
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, help_heading = "What each job needs")]
    time: Option<Duration>,
    /// Tags that the taker must all have
    #[arg(long, value_name = "TAG,…", value_delimiter = ',', help_heading = "What each job needs")]
    tag: Vec<String>,
    /// The takers that may run it
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = "What each job needs")]
    site: Vec<String>,
    /// The hosts that may run it
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = "What each job needs")]
    host: Vec<String>,
    /// The operating system
    #[arg(long, value_name = "NAME", help_heading = "What each job needs")]
    os: Option<String>,
    /// The architecture that PROGRAM runs on, such as x86_64
    #[arg(long, value_name = "NAME", help_heading = "What each job needs")]
    arch: Option<String>,
    /// The program to use on another architecture
    #[arg(long, value_name = "ARCH=PROGRAM", help_heading = "What each job needs")]
    program_for: Vec<String>,

    #[command(flatten)]
    pub recovery: Recovery,
}

fn processes(text: &str) -> Result<(u32, Option<u32>), std::num::ParseIntError> {
    let (least, most) = text.split_once('-').map_or((text, None), |(least, most)| (least, Some(most)));
    Ok((least.parse()?, most.map(str::parse).transpose()?))
}

/// Checks a glob's syntax. Braces are masked, since they are placeholders and not the glob's `{a,b}` alternatives.
pub fn check_glob(option: &str, pattern: &str) -> Result {
    globset::Glob::new(&pattern.replace(['{', '}'], "x")).map(drop).within(format_args!("{option} {pattern}"))
}

impl Settings {
    /// Options win over what a JSDL file says.
    pub fn apply(&self, draft: &mut Draft) -> Result {
        let mut spec = std::mem::take(&mut draft.spec);
        spec = self.memory.into_iter().fold(spec, |spec, bytes| spec.memory(bytes));
        spec = self.time.into_iter().fold(spec, |spec, time| spec.time(time));
        (spec.cpus, spec.gpus, spec.nodes) =
            (self.cpus.or(spec.cpus), self.gpus.or(spec.gpus), self.nodes.or(spec.nodes));
        if self.processes.is_some() || self.processes_per_node.or(self.threads).is_some() {
            let parallel = spec.parallel.get_or_insert_default();
            if let Some((least, most)) = self.processes {
                (parallel.processes, parallel.max_processes) = (Some(least), most);
            }
            parallel.processes_per_node = self.processes_per_node.or(parallel.processes_per_node);
            parallel.threads = self.threads.or(parallel.threads);
        }
        (spec.os, spec.arch) = (self.os.clone().or(spec.os), self.arch.clone().or(spec.arch));
        spec.tags.extend(self.tag.clone());
        for (choices, given) in [(&mut spec.sites, &self.site), (&mut spec.hosts, &self.host)] {
            if !given.is_empty() {
                choices.clone_from(given);
            }
        }
        spec.setup.extend(self.setup.clone());
        for pattern in &self.output {
            check_glob("--output", pattern)?;
            spec.outputs.push(Output::matching(pattern));
        }
        for variable in &self.env {
            let (name, value) = match variable.split_once('=') {
                Some((name, value)) => (name, value.into()),
                None if Access::VARIABLES.contains(&variable.as_str()) => {
                    usage!("--env {variable} would store your credentials with the job; leave it out")
                }
                None => {
                    draft.passed_on.push(variable.clone());
                    (variable.as_str(), std::env::var(variable).within(format_args!("--env {variable}"))?)
                }
            };
            spec.env.insert(name.into(), value);
        }
        if let Some(cwd) = &self.cwd {
            // Leave a path with placeholders as typed, since normalizing it would break `{//}`.
            draft.has_typed_cwd = cwd.contains('{');
            let path =
                if draft.has_typed_cwd { cwd.into() } else { std::path::absolute(cwd).within("--cwd")? };
            spec.cwd = Some(path.to_string_lossy().into());
        }
        self.recovery.apply(&mut spec);
        draft.spec = spec;
        self.input.iter().try_for_each(|input| super::inputs::add(draft, input))?;
        for choice in &self.program_for {
            let Some((arch, program)) = choice.split_once('=') else {
                usage!("--program-for needs ARCH=PROGRAM, as in aarch64=./dock.arm")
            };
            let program =
                if self.cwd.is_none() { super::inputs::add_program(draft, program) } else { program.into() };
            draft.spec.executables.insert(arch.into(), program);
        }
        self.stage_programs(draft)
    }

    pub fn stage_programs(&self, draft: &mut Draft) -> Result {
        for program in std::mem::take(&mut draft.programs).into_iter().filter(|_| self.cwd.is_none()) {
            if let Some(prefix) = environments::environment_of(&program) {
                environments::use_in_place(&mut draft.spec, &program, prefix)?;
                continue;
            }
            let staged = super::inputs::add_program(draft, &program);
            draft
                .spec
                .executable
                .iter_mut()
                .filter(|executable| **executable == program)
                .for_each(|executable| *executable = staged.clone());
        }
        if draft.spec.cwd.is_none() { environments::use_where_named(draft) } else { Ok(()) }
    }
}
