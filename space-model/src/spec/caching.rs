//! Says what a job is given, so that two jobs can be compared by content.

use super::{Amount, Command, Files, Input, JobSpec, Requirements, Source, scheme};
use crate::{Invalid, invalid, text::excerpt};
use serde::Serialize;
use sha2::{Digest, Sha256};
use std::fmt;
use std::path::Path;

/// The variables from which a job can tell its index.
#[doc(hidden)]
pub const INDEX_VARIABLES: [&str; 2] = ["SPACE_JOB_INDEX", "SPACE_JOB_ID"];

fn names_index(text: &str) -> bool {
    INDEX_VARIABLES.iter().any(|name| text.contains(name))
}

/// One thing that a job is given. It displays as a message would name it after "its".
#[doc(hidden)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GivenPart<'a> {
    Setting(&'static str),
    Input(&'a str),
}

impl fmt::Display for GivenPart<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Setting(name) => f.write_str(name),
            Self::Input(name) => write!(f, "input {}", excerpt(name)),
        }
    }
}

/// Plain data with text keys, for which writing JSON cannot fail.
fn bytes(value: impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&value).unwrap_or_default()
}

impl Input {
    /// The source, in a form that is the same whether the bytes are inline or in the file store.
    #[doc(hidden)]
    pub fn content(&self) -> String {
        match self.source.parse() {
            Ok(Source::Inline { bytes, mode }) => {
                Source::file(format!("{:x}", Sha256::digest(bytes)), mode).to_string()
            }
            _ => self.source.clone(),
        }
    }
}

impl JobSpec {
    /// Visits all that can change the job's result. Limits, retries, labels and the choice of a taker cannot.
    #[doc(hidden)]
    pub fn each_given(&self, mut visit: impl FnMut(GivenPart<'_>, &[u8])) {
        // No field is left out with `..`, so that a new one must be decided on here.
        let Command {
            application,
            application_version,
            executable,
            executables,
            arguments,
            quote: _,
            bash,
            setup,
            env,
            activate,
            stdin,
            stdout,
            stderr,
            cwd,
            call,
            image,
            environment,
            service,
        } = &self.command;
        let Requirements {
            cpus,
            gpus,
            nodes,
            exclusive,
            arch,
            os,
            shared_folders,
            parallel,
            memory: _,
            disk: _,
            time_seconds: _,
            tags: _,
            sites: _,
            hosts: _,
            schemes: _,
            limits: _,
            gpu_memory,
            resources,
            auto_memory: _,
        } = &self.requires;
        let Files { inputs, outputs, file_systems } = &self.files;
        let rules = self.recovery.rules.iter();
        let rules: Vec<_> = rules
            .map(|rule| (&rule.name, rule.action, &rule.exit_codes, &rule.stdout, &rule.stderr))
            .collect();
        let settings = [
            (
                "command",
                bytes((application, application_version, executable, executables, arguments, bash, cwd)),
            ),
            ("variables", bytes(env)),
            ("setup", bytes(setup)),
            ("standard input", bytes(stdin)),
            ("declared outputs", bytes((outputs, stdout, stderr, file_systems))),
            ("rules", bytes(rules)),
            ("environment", bytes((activate, shared_folders, arch, os))),
            ("inherited variables or site file", bytes(&self.caching.reuse_scope)),
            // A job is told of these, and many programs' results depend on their number of threads.
            (
                "cores or GPUs",
                bytes((
                    cpus.unwrap_or(Amount::ONE),
                    gpus.unwrap_or_default(),
                    nodes.unwrap_or(1),
                    exclusive,
                    parallel,
                )),
            ),
        ];
        if gpu_memory.is_some() || !resources.is_empty() {
            visit(GivenPart::Setting("resources"), &bytes((gpu_memory, resources)));
        }
        if self.software().is_some() {
            visit(GivenPart::Setting("image or environment"), &bytes((image, environment)));
        }
        settings.iter().for_each(|(name, value)| visit(GivenPart::Setting(name), value));
        service.iter().for_each(|signature| visit(GivenPart::Setting("signature"), signature.as_bytes()));
        call.iter().for_each(|call| visit(GivenPart::Setting("call"), call.as_bytes()));
        for input in inputs {
            // The name and the message of such an input have the id of the job that made the archive.
            if let Ok(Source::Packed { hash, selection }) = input.source.parse()
                && let Ok(mut selection) = serde_json::from_str::<serde_json::Map<_, _>>(&selection)
            {
                selection.remove("if_empty");
                visit(GivenPart::Setting("packed inputs"), &bytes((hash, selection)));
                continue;
            }
            visit(
                GivenPart::Input(&input.name),
                &bytes((&input.name, input.content(), input.creation, &input.replace)),
            );
        }
    }

    /// Why what the job reads or does cannot be told from its description, if that is so.
    #[doc(hidden)]
    pub fn why_not_reusable(&self) -> Option<String> {
        let url = self.files.inputs.iter().find(|input| scheme(&input.source).is_some());
        let mut targets = self.files.outputs.iter().filter_map(|output| output.target.as_deref());
        if self.command.cwd.is_some() || !self.files.file_systems.is_empty() {
            Some("it runs in a folder of the site's (--cwd), whose files the server cannot compare; stage them with --input instead".into())
        } else if let Some(input) = url {
            Some(format!(
                "its input {} is a URL, whose contents can change; download it, or keep it with `space data put`",
                excerpt(&input.name)
            ))
        } else if let Some(target) = targets.find(|target| scheme(target).is_some()) {
            Some(format!("it sends an output to {}, which a reused result would not do", excerpt(target)))
        } else if !self.requires.schemes.is_empty() {
            Some("some of its inputs are URLs, whose contents can change; download them first".into())
        } else {
            None
        }
    }

    pub(super) fn check_caching(&self) -> Result<(), Invalid> {
        match self.caching.reuse.then(|| self.why_not_reusable()).flatten() {
            Some(why) => invalid!("the job cannot reuse a result, since {why}. Or leave out reuse for it"),
            None => Ok(()),
        }
    }

    /// Whether this input is, or holds, a program of the command or the first argument of one, as a script would be.
    #[doc(hidden)]
    pub fn may_run(&self, input: &Input) -> bool {
        let line = self.command.executable.iter().chain(&self.command.arguments).map(String::as_str);
        // In `sh -c CODE`, the code starts a command of its own.
        let line = line.map(|word| if word == "-c" { ";" } else { word }).collect::<Vec<_>>().join(" ");
        let commands =
            self.command.setup.iter().chain([&line]).flat_map(|code| code.split(|c| ";|&()\n`".contains(c)));
        let is_operand = |word: &&str| !word.starts_with('-') && !word.contains('=');
        let mut words = commands.flat_map(|command| command.split_whitespace().filter(is_operand).take(2));
        let name = Path::new(input.name.trim_start_matches("./"));
        words.any(|word| Path::new(word.trim_matches(['"', '\'']).trim_start_matches("./")).starts_with(name))
    }

    /// Whether the job's command or scripts may name its index. `is_own` tells its own inputs from those of other steps.
    #[doc(hidden)]
    pub fn may_read_index(&self, is_own: impl Fn(&Input) -> bool) -> bool {
        let may_name = |input: &Input| match input.source.parse() {
            Ok(Source::Inline { bytes, .. }) => names_index(&String::from_utf8_lossy(&bytes)),
            _ if is_own(input) => !self.caching.ignores_index,
            // Nobody has read it.
            _ => self.may_run(input),
        };
        // A service is not told the index.
        self.command.service.is_none()
            && (self.texts().chain(self.caching.reuse_scope.as_deref()).any(names_index)
                || self.files.inputs.iter().any(may_name))
    }
}
