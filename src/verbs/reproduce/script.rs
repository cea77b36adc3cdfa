//! Writes the script that starts a job as a taker does. Every text of a user goes through `shell_quote`, and none into a comment.

use space_client::{Access, Amount, JobInfo, JobSpec, Source};
use space_model::spec::startup::{
    LIKE_OPENMP, OPENMP, THREAD_COUNTS, executable, outer_threads, setup_code, with_modules,
};
use space_model::spec::{DEFAULT_APPLICATIONS, Layout, Limit, Offer, SHELL, shell_quote};
use std::collections::BTreeMap;
use std::path::Path;

#[derive(Default)]
pub struct Script {
    pub text: String,
    /// What the user has to provide, or should know before running it.
    pub warnings: Vec<String>,
}

fn quoted(text: &str) -> String {
    shell_quote(text).into()
}

/// A relative path must not be taken for an option, nor be looked up in `CDPATH`.
fn quoted_path(path: &str) -> String {
    quoted(&if path.starts_with('/') { path.into() } else { format!("./{path}") })
}

fn bash() -> String {
    if Path::new("/bin/bash").exists() { "/bin/bash" } else { "bash" }.into()
}

impl Script {
    /// `cwd` is absolute, or relative to the script. The values of the `hidden` variables come from whoever runs the script.
    /// `is_local` says that the job ran under `--local`, where it inherited the user's variables.
    pub fn new(job: &JobInfo, spec: &JobSpec, cwd: &str, hidden: &[String], is_local: bool) -> Self {
        let mut script = Self::default();
        script.line("#!/bin/sh");
        script.line(&format!(
            "# Runs job {}.{} with your own PATH and programs, and without its limits.",
            job.batch, job.index
        ));
        script.line(r#"CDPATH= cd -- "$(dirname -- "$0")" || exit 2"#);
        script.line(&format!("cd {} || exit 2", quoted_path(cwd)));
        if cwd.starts_with('/') {
            script
                .warnings
                .push(format!("the job runs in {cwd}, on the files that are there now, and may change them"));
        }
        if let Some(attempt) = job.history.last().and_then(|attempt| attempt.resumed_from) {
            script.warnings.push(format!(
                "the job went on from a checkpoint of attempt {attempt}, and the script starts from the beginning"
            ));
        }
        script.require_downloads(spec, cwd);
        let layout = layout(job, spec);
        let variables = script.variables(job, spec, layout, hidden, is_local);
        let command = script.command(spec, layout);
        let streams = script.streams(spec);
        // A job never inherits the variables that locate a server.
        let kept_back = Access::VARIABLES.iter().filter(|name| !spec.command.env.contains_key(**name));
        script.line(&kept_back.fold("unset -v".to_owned(), |line, name| line + " " + name));
        if !spec.command.env.contains_key("TMPDIR") {
            script.line("TMPDIR=$(mktemp -d) || exit 2\nexport TMPDIR\ntrap 'rm -rf -- \"$TMPDIR\"' EXIT\ntrap 'exit 130' HUP INT TERM");
        }
        // Unlike `export`, `env` takes any name, and the job's variables cannot change what this script does.
        let lines = ["env --".into()]
            .into_iter()
            .chain(variables)
            .chain([format!("{} {streams}", command.join(" "))]);
        script.line(&Vec::from_iter(lines).join(" \\\n    "));
        script
    }

    fn line(&mut self, line: &str) {
        self.text.extend([line, "\n"]);
    }

    /// Has the script stop with this message unless the test holds.
    fn require(&mut self, test: &str, message: String) {
        self.line(&format!("[ {test} ] || {{ printf '%s\\n' {} >&2; exit 2; }}", quoted(&message)));
        self.warnings.push(message);
    }

    fn require_downloads(&mut self, spec: &JobSpec, cwd: &str) {
        for input in &spec.files.inputs {
            let Ok(Source::Uri(uri)) = input.source.parse() else { continue };
            let (name, path) = (&input.name, quoted_path(&input.name));
            self.require(
                &format!("-e {path}"),
                format!("the job's taker fetches {uri}; save that as {cwd}/{name}, starting from the script's folder"),
            );
            if executable(spec).is_some_and(|program| program.trim_start_matches("./") == name) {
                self.line(&format!("chmod u+x {path}"));
            }
        }
    }

    /// The arguments of `env` that set the job's variables.
    fn variables(
        &mut self,
        job: &JobInfo,
        spec: &JobSpec,
        layout: Option<Layout>,
        hidden: &[String],
        is_local: bool,
    ) -> Vec<String> {
        let attempt = job.history.last();
        let given = attempt.and_then(|attempt| attempt.cpus).or(spec.requires.cpus.map(Amount::rounded_up));
        let cpus = layout.map_or(given.unwrap_or(1), |layout| layout.cpus);
        let threads = layout.map_or(cpus, |layout| layout.threads);
        let openmp = spec.command.env.get(OPENMP).and_then(|list| outer_threads(list)).unwrap_or(threads);
        let counts = THREAD_COUNTS
            .map(|name| (name, threads))
            .into_iter()
            .chain(LIKE_OPENMP.map(|name| (name, openmp)));
        let mut all: BTreeMap<&str, String> = counts.map(|(name, count)| (name, count.to_string())).collect();
        all.extend((spec.needs().cards() == 0).then(|| ("CUDA_VISIBLE_DEVICES", String::new())));
        all.extend(spec.command.env.iter().map(|(name, value)| (name.as_str(), value.clone())));
        for name in hidden {
            all.remove(name.as_str());
            self.require(
                &format!("\"$(printenv -- {} >/dev/null && echo set)\"", quoted(name)),
                format!("only the job's owner and admins may see its variable {name}; set it yourself"),
            );
        }
        all.remove("PWD");
        all.extend([
            ("SPACE_JOB_ID", job.id.clone()),
            ("SPACE_JOB_INDEX", job.index.to_string()),
            ("SPACE_ATTEMPT", attempt.map_or(1, |attempt| attempt.number).to_string()),
            ("SPACE_CPUS", cpus.to_string()),
        ]);
        let memory = spec.requires.limits.get(&Limit::Memory).copied().or(spec.requires.memory);
        all.extend(memory.map(|bytes| ("SPACE_MEMORY", bytes.to_string())));
        if let Some(Layout { nodes, processes, .. }) = layout {
            all.extend([("SPACE_NODES", nodes.to_string()), ("SPACE_PROCESSES", processes.to_string())]);
        }
        // Under `--local` the user's own thread counts win, except that a parallel job always gets its count for OpenMP.
        let inherits = |name: &str| {
            is_local && !spec.command.env.contains_key(name) && (name != OPENMP || layout.is_none())
        };
        let assignment = |(name, value): (&str, String)| match &*value {
            count if LIKE_OPENMP.contains(&name) && inherits(name) && inherits(OPENMP) => {
                format!(r#"{name}="${{{name}-${{{OPENMP}-{count}}}}}""#)
            }
            count if (THREAD_COUNTS.contains(&name) || LIKE_OPENMP.contains(&name)) && inherits(name) => {
                format!(r#"{name}="${{{name}-{count}}}""#)
            }
            "" => format!("{}=", quoted(name)),
            value => format!("{}={}", quoted(name), quoted(value)),
        };
        all.into_iter().map(assignment).collect()
    }

    fn command(&mut self, spec: &JobSpec, layout: Option<Layout>) -> Vec<String> {
        let (mut words, program) = (Vec::new(), self.program(spec));
        if let Some(image) = &spec.command.image {
            let test = r#"-n "${SPACE_RUN_IN_IMAGE-}""#;
            self.require(test, format!("the job ran in the image {image}; set SPACE_RUN_IN_IMAGE to a command such as `apptainer exec IMAGE`"));
            words.push("$SPACE_RUN_IN_IMAGE".into());
        } else if let Some(file) = &spec.command.environment {
            let test = r#"-n "${VIRTUAL_ENV-}${CONDA_PREFIX-}""#;
            self.require(test, format!("the job ran in the environment that .environment/{file} describes; build and activate that"));
        }
        if let Some(code) = setup_code(spec, None) {
            words.extend([bash(), "-c".into(), quoted(&with_modules(&code)), "setup".into()]);
        } else if program.contains('=') {
            // `env` would take such a program for one more variable.
            words.extend([SHELL, "-c", r#"'exec "$0" "$@"'"#].map(String::from));
        }
        if let Some(Layout { processes, .. }) = layout {
            words.push(format!("${{SPACE_LAUNCHER-mpirun -n {processes}}}"));
            self.warnings.push(format!(
                "the script starts the job's processes with `mpirun -n {processes}`; for another way, set SPACE_LAUNCHER"
            ));
        }
        words.push(program);
        words.extend(spec.command.arguments.iter().map(|argument| quoted(argument)));
        words
    }

    fn program(&mut self, spec: &JobSpec) -> String {
        let application = spec.command.application.as_deref();
        let known = DEFAULT_APPLICATIONS.iter().find(|(name, _)| Some(*name) == application);
        match executable(spec).or(known.map(|(_, program)| *program)) {
            Some(_) if spec.command.bash => bash(),
            // JSDL names a staged program without the leading "./".
            Some(program)
                if !program.contains('/') && spec.files.inputs.iter().any(|input| input.name == program) =>
            {
                quoted_path(program)
            }
            Some(program) => quoted(program),
            None => {
                let lack = match application {
                    Some(name) => format!("each site has its own command for the application {name}"),
                    None => format!("the job has no program for {}", std::env::consts::ARCH),
                };
                self.require(
                    r#"-n "${SPACE_PROGRAM-}""#,
                    format!("{lack}; set SPACE_PROGRAM to the command to run"),
                );
                "$SPACE_PROGRAM".into()
            }
        }
    }

    fn streams(&mut self, spec: &JobSpec) -> String {
        let command = &spec.command;
        let mut streams = format!("<{}", quoted_path(command.stdin.as_deref().unwrap_or("/dev/null")));
        for (operator, path) in [(">", &command.stdout), ("2>", &command.stderr)] {
            let Some(path) = path else { continue };
            if operator == "2>" && command.stderr == command.stdout {
                streams += " 2>&1";
                continue;
            }
            if let Some((folder, _)) = path.rsplit_once('/').filter(|_| !path.starts_with('/')) {
                self.line(&format!("mkdir -p {}", quoted_path(folder)));
            }
            streams += &format!(" {operator}{}", quoted_path(path));
        }
        streams
    }
}

/// The processes of a parallel job, on as many cores as its last attempt had.
fn layout(job: &JobInfo, spec: &JobSpec) -> Option<Layout> {
    let mut offer = Offer::default();
    offer.nodes = spec.requires.nodes.map_or(1, u64::from).max(1);
    let cores = job.history.last().and_then(|attempt| attempt.cpus);
    offer.resources.cpus = cores.map_or(1, |cores| cores / offer.nodes).max(1);
    spec.needs().layout(&offer)
}
