//! Applies the options for each job to a draft.

use super::context::Context;
use super::draft::Draft;
use super::options::{JobOptions, Memory, Settings};
use super::uploads::Uploads;
use super::{definitions, environments, inputs, jobs};
use crate::error::{ErrorContext, Result};
use crate::{Access, Action, Invalid, JobSpec};
use space_model::invalid;
use space_model::spec::{Limit, Output};
use std::path::{Path, PathBuf};

/// Checks a glob's syntax. Braces are masked, since they are placeholders and not the glob's `{a,b}` alternatives.
fn check_glob(option: &str, pattern: &str) -> Result<()> {
    globset::Glob::new(&pattern.replace(['{', '}'], "x"))
        .map(drop)
        .map_err(|error| Invalid(error.to_string()))
        .within(format_args!("{option} {pattern}"))
}

/// Makes a path absolute without resolving the links in it.
fn absolute(path: &str, context: &Context) -> std::io::Result<PathBuf> {
    let is_relative = !path.is_empty() && !path.starts_with('/');
    // For an absolute path this only drops `.` and doubled slashes, and it refuses an empty one.
    std::path::absolute(if is_relative { context.real_folder()?.join(path) } else { path.into() })
}

impl Settings {
    /// Options win over what a JSDL file says.
    pub(super) fn apply(&self, draft: &mut Draft, context: &Context) -> Result<()> {
        let mut spec = std::mem::take(&mut draft.spec);
        match self.memory {
            Some(Memory::Bytes(bytes)) => spec = spec.memory(bytes),
            Some(Memory::Auto) => {
                (spec.requires.auto_memory, spec.requires.memory) = (true, None);
                spec.requires.limits.remove(&Limit::Memory);
            }
            None => {}
        }
        spec = self.disk.into_iter().fold(spec, |spec, bytes| spec.disk(bytes));
        spec.requires.gpu_memory = self.gpu_memory.or(spec.requires.gpu_memory);
        let given = space_model::spec::NamedAmounts::from_iter(self.resource.clone());
        if let Some((name, _)) = self.resource.iter().find(|(name, amount)| given.get(name) != Some(amount)) {
            invalid!("--resource gives {name} two amounts; give one");
        }
        spec.requires.resources.extend(given);
        if self.image.is_some() || self.environment.is_some() {
            (spec.command.image, spec.command.environment) = (self.image.clone(), self.environment.clone());
        }
        spec = self.time.into_iter().fold(spec, |spec, time| spec.time(time));
        (spec.requires.cpus, spec.requires.gpus, spec.requires.nodes) = (
            self.cpus.or(spec.requires.cpus),
            self.gpus.or(spec.requires.gpus),
            self.nodes.or(spec.requires.nodes),
        );
        if self.processes.is_some() || self.processes_per_node.or(self.threads).is_some() {
            let parallel = spec.requires.parallel.get_or_insert_default();
            if let Some((least, most)) = self.processes {
                (parallel.processes, parallel.max_processes) = (Some(least), most);
            }
            parallel.processes_per_node = self.processes_per_node.or(parallel.processes_per_node);
            parallel.threads = self.threads.or(parallel.threads);
        }
        (spec.requires.os, spec.requires.arch) =
            (self.os.clone().or(spec.requires.os), self.arch.clone().or(spec.requires.arch));
        spec.requires.tags.extend(self.tag.clone());
        for (choices, given) in
            [(&mut spec.requires.sites, &self.site), (&mut spec.requires.hosts, &self.host)]
        {
            if !given.is_empty() {
                choices.clone_from(given);
            }
        }
        spec.command.setup.extend(self.setup.clone());
        for pattern in &self.output {
            check_glob("--output", pattern)?;
            spec.files.outputs.push(Output::matching(pattern));
        }
        for variable in &self.env {
            let (name, value) = match variable.split_once('=') {
                Some((name, value)) => (name, value.into()),
                None if Access::VARIABLES.contains(&variable.as_str()) => {
                    invalid!("--env {variable} would store your credentials with the job; leave it out")
                }
                None => {
                    draft.passed_on.push(variable.clone());
                    (
                        variable.as_str(),
                        std::env::var(variable)
                            .map_err(std::io::Error::other)
                            .within(format_args!("--env {variable}"))?,
                    )
                }
            };
            spec.command.env.insert(name.into(), value);
        }
        if let Some(cwd) = &self.cwd {
            if !self.input.is_empty() {
                invalid!("with --cwd no file is copied to the job, so leave out --input");
            }
            // Leave a path with placeholders as typed, since normalizing it would break `{//}`.
            draft.has_typed_cwd = cwd.contains('{');
            let path =
                if draft.has_typed_cwd { cwd.into() } else { absolute(cwd, context).within("--cwd")? };
            spec.command.cwd = Some(path.to_string_lossy().into());
        }
        spec.caching.reuse |= self.reuse;
        spec.hints.effort = self.effort.clone().or(spec.hints.effort);
        spec.hints.rank = self.rank.clone().or(spec.hints.rank);
        spec.hints.require = self.require.clone().or(spec.hints.require);
        if self.recovery.checkpoint.iter().any(|pattern| pattern == "auto") {
            invalid!(
                "a whole process cannot be saved, so there is no --checkpoint auto; name the files that the program saves, and write [a]uto for one of that name"
            );
        }
        self.recovery.apply(&mut spec);
        draft.spec = spec;
        self.input.iter().try_for_each(|input| inputs::add(draft, input, context))?;
        for choice in &self.program_for {
            let Some((arch, program)) = choice.split_once('=') else {
                invalid!("--program-for needs ARCH=PROGRAM, as in aarch64=./dock.arm")
            };
            let program = if self.cwd.is_none() {
                inputs::add_program(draft, program, context)
            } else {
                program.into()
            };
            draft.spec.command.executables.insert(arch.into(), program);
        }
        self.stage_programs(draft, context)
    }

    fn stage_programs(&self, draft: &mut Draft, context: &Context) -> Result<()> {
        for program in std::mem::take(&mut draft.programs).into_iter().filter(|_| self.cwd.is_none()) {
            if let Some(prefix) = environments::environment_of(&program, context) {
                environments::use_in_place(&mut draft.spec, &program, prefix)?;
                continue;
            }
            let staged = inputs::add_program(draft, &program, context);
            draft
                .spec
                .command
                .executable
                .iter_mut()
                .filter(|executable| **executable == program)
                .for_each(|executable| *executable = staged.clone());
        }
        if draft.spec.command.cwd.is_none() { environments::use_where_named(draft, context) } else { Ok(()) }
    }
}

/// Attaches each `--alternative` to its rule, and adds the files that it needs to the uploads.
pub async fn add_alternatives(
    settings: &Settings,
    draft: &mut Draft,
    context: &Context,
    uploads: &mut Uploads,
) -> Result<()> {
    for pattern in &draft.spec.recovery.checkpoint {
        check_glob("--checkpoint", pattern)?;
    }
    for option in &settings.recovery.alternative {
        let (name, what) = option.split_once('=').unwrap_or_default();
        let Some(rule) = draft
            .spec
            .recovery
            .rules
            .iter_mut()
            .find(|rule| rule.name == name && rule.action == Action::Alternative)
        else {
            invalid!(
                "--alternative needs NAME=CODE or NAME=FILE, and a rule with that name, as in --on NAME:exit=1:alternative"
            );
        };
        // Shell code can end in a file's name too.
        let is_file = definitions::is_job_file(&context.locate(what))
            && (!what.contains(' ') || context.locate(what).is_file());
        let drafts = if is_file {
            definitions::from_jsdl_file(Path::new(what), context)?
        } else {
            vec![definitions::command(what, &[], true, context)]
        };
        let Ok([mut alternative]) = <[Draft; 1]>::try_from(drafts) else {
            invalid!("{what} must describe one job to be an alternative")
        };
        settings.stage_programs(&mut alternative, context)?;
        inputs::resolve(&mut alternative, 1, context, uploads).await?;
        rule.alternative = Some(Box::new(alternative.spec));
    }
    Ok(())
}

/// Refuses options for jobs where there are no jobs, since they would not carry over to appended ones.
pub fn check_unused(options: &JobOptions, context: &Context) -> Result<()> {
    let mut draft = Draft::default();
    jobs::apply_settings(&mut draft, options, context)?;
    if draft.spec != JobSpec::default() {
        invalid!(
            "there is no job yet for these options to apply to; give them with each --append, and a deadline or budget with `space goal`"
        );
    }
    Ok(())
}
