//! Reads the initial job descriptions from JSDL files, a command, or a file of commands.

use super::JobOptions;
use super::inputs::UnresolvedInput;
use crate::failure::{ErrorContext, Result, usage};
use crate::input::{read_list, read_up_to};
use crate::terminal::{counted, input_name, warn};
use space_client::{Axis, JobSpec, Source};
use space_model::spec::{braced, split_file_system};
use space_model::xml::Document;
use space_model::{jsdl, limits, text};
use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The local paths of `--each-file` files whose staged name differs. The key is the placeholder's name and its value.
pub type Origins = HashMap<(String, String), String>;

/// A description whose inputs may still lie on this machine.
#[derive(Default)]
pub struct Draft {
    pub spec: JobSpec,
    /// Where it came from, such as a file name, for error messages.
    pub origin: String,
    /// The inputs that have no source yet, with their positions in `spec.inputs`.
    pub wanted: Vec<(usize, UnresolvedInput)>,
    /// Programs to stage in if they lie on this machine.
    pub programs: Vec<String>,
    /// The variables that `--env NAME` passes on. Braces in their values are not placeholders.
    pub passed_on: Vec<String>,
    pub later_values: LaterValues,
    /// True if the sweep comes from a JSDL file or `--commands`, and not from sweep options. Braces are then not checked for
    /// typos.
    pub has_own_values: bool,
    /// True if `--cwd` has placeholders, and so has not been made absolute yet.
    pub has_typed_cwd: bool,
    pub origins: Arc<Origins>,
}

/// Whether a description gets more placeholder values later, in addition to those of its own sweep.
#[derive(Default, Clone, Copy, PartialEq)]
pub enum LaterValues {
    #[default]
    None,
    /// It is a step that fans out.
    Certain,
    /// It is a change to other descriptions, or may be part of a repeat.
    Possible,
}

impl Draft {
    /// Makes a draft from a JSDL description, whose relative paths are resolved against the folder `beside`.
    pub fn of_jsdl(mut spec: JobSpec, beside: &Path, origin: &str) -> Self {
        let program = spec
            .executable
            .as_deref()
            .and_then(|program| program.strip_prefix("./"))
            .filter(|name| beside.join(name).is_file());
        if let Some(name) = program.filter(|name| {
            spec.cwd.is_none() && !spec.inputs.iter().any(|input| Path::new(name).starts_with(&input.name))
        }) {
            spec.inputs.push(space_model::spec::Input::new(name, name));
        }
        let relative = spec.inputs.iter().enumerate().filter(|(_, input)| {
            input.source.parse::<Source>().is_err() && space_model::spec::scheme(&input.source).is_none()
        });
        let wanted = relative
            .map(|(number, input)| (number, UnresolvedInput::beside_jsdl(beside, &input.source)))
            .collect();
        Self {
            has_own_values: !spec.sweep.is_empty(),
            spec,
            origin: origin.into(),
            wanted,
            ..Self::default()
        }
    }

    /// All texts in which placeholders are expanded, including the paths of inputs.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.spec.texts().chain(self.wanted.iter().filter_map(|(_, wanted)| wanted.template()))
    }

    /// Turns on shell quoting for values inside `bash -c 'CODE'`. In `bash -c {}` the value is the code, and stays unquoted.
    pub fn quote_code(&mut self) {
        let code = self.spec.code_argument().map(|position| &self.spec.arguments[position]);
        let holds_values =
            |code: &String| braced(code).next().is_some_and(|(_, name)| name.len() + 2 < code.trim().len());
        self.spec.quote |= !self.has_own_values && code.is_some_and(holds_values);
    }

    /// Checks the sweep's names and size, so that an oversized sweep is refused before its input files are read.
    pub fn check(&self) -> Result {
        let mut shape = JobSpec::program("x");
        shape.sweep = self
            .spec
            .sweep
            .iter()
            .map(|axis| {
                Axis::range(
                    axis.names[0].clone(),
                    space_client::Range::new(1, axis.len().min(i64::MAX as u64) as i64, 1),
                )
            })
            .collect();
        shape.check().within(&self.origin)
    }
}

/// Strips the JSDL file system marker from a path, which leaves the path as the user wrote it.
pub fn plain(text: &str) -> &str {
    split_file_system(text).map_or(text, |(_, path)| path)
}

pub fn read(options: &JobOptions) -> Result<Vec<Draft>> {
    if let Some(name) = &options.app {
        let spec = JobSpec::application(name).args(&options.command);
        return Ok(vec![Draft { spec, origin: "the command".into(), ..Draft::default() }]);
    }
    let mut before = options.command.iter().take_while(|word| !word.contains("parallel"));
    if before.any(|word| matches!(&**word, ":::" | "::::")) {
        usage!("::: is GNU parallel's; give the values with --param NAME=a,b, --each-file or --each-line");
    }
    match (&options.files[..], &options.command[..], &options.commands) {
        ([], [], None) => {
            usage!(
                "there is nothing to submit; give JSDL files, a workflow, --commands FILE, or -- PROGRAM ARG..."
            )
        }
        ([], [program, arguments @ ..], None) => Ok(vec![command(program, arguments, options.shell)]),
        (_, [], _) if options.shell && options.commands.is_none() => {
            usage!("--shell needs its code after --, as in: --shell -- 'date | wc'")
        }
        ([], [], Some(file)) => commands(file, options),
        (files, [], None) => {
            let mut drafts = Vec::new();
            for file in files.iter().map(|path| job_files(path)).collect::<Result<Vec<_>>>()?.concat() {
                drafts.extend(definitions(&file)?);
            }
            Ok(drafts)
        }
        ([first, ..], ..) => usage!(
            "{} would be read as JSDL, but a command is given too; if a pattern put it there, quote the pattern",
            first.display()
        ),
        _ => usage!("give either --commands or a program after --, not both"),
    }
}

/// The first word of shell code, if it is the relative path of a local program.
fn leading_program(code: &str) -> Option<&str> {
    if let Some(program) = super::environments::leading_program(code) {
        return Some(program);
    }
    code.split([' ', '\t', '\n', ';', '|', '&', '<', '>']).find(|word| !word.is_empty()).filter(|word| {
        word.contains('/') && !word.starts_with(['/', '~', '.']) && Path::new(word).is_file()
            || word.starts_with("./")
    })
}

pub fn command(program: &str, arguments: &[String], shell: bool) -> Draft {
    let code = [&[program.to_owned()], arguments].concat().join(" ");
    if !shell && arguments.is_empty() && program.contains(' ') && !Path::new(program).exists() {
        warn(format_args!("\"{program}\" is started as one program; for shell code, add --shell"));
    }
    let (spec, program) = if shell {
        (JobSpec::shell(&code), leading_program(&code))
    } else {
        (JobSpec::program(program).args(arguments), Some(program))
    };
    Draft {
        spec,
        origin: "the command".into(),
        programs: program.into_iter().map(String::from).collect(),
        ..Draft::default()
    }
}

/// The lines of a file of commands that are neither blank nor comments.
pub fn command_lines<'a>(text: &'a str, origin: &str) -> Result<Vec<&'a str>> {
    let mut lines = Vec::new();
    for (number, line) in text::lines(text).filter(|(_, line)| !line.trim_start().starts_with('#')) {
        if (line.len() - line.trim_end_matches('\\').len()) % 2 == 1 {
            usage!(
                "{origin}, line {number}: each line is a job, so none can go on behind a backslash; join the lines"
            );
        }
        lines.push(line);
    }
    Ok(lines)
}

/// Reads `--commands`. Without a sweep, the lines become the values of one description. With a sweep, each line becomes its own
/// description, so that it can have placeholders.
fn commands(file: &Path, options: &JobOptions) -> Result<Vec<Draft>> {
    let encoding = options.encoding.as_deref();
    let (bytes, origin) = (read_list(file, encoding)?, input_name(file).into_owned());
    let text = text::decode_list(&bytes, encoding).within(&origin)?;
    let lines = command_lines(&text, &origin)?;
    if lines.is_empty() {
        usage!("{origin} holds no command, so there is no job to submit");
    }
    let draft = |spec, lines: &[&str]| {
        let programs: BTreeSet<&str> = lines.iter().filter_map(|line| leading_program(line)).collect();
        Draft {
            spec,
            origin: origin.clone(),
            has_own_values: options.sources.is_empty(),
            programs: programs.into_iter().map(String::from).collect(),
            ..Draft::default()
        }
    };
    if !options.sources.is_empty() {
        return Ok(lines.iter().map(|line| draft(JobSpec::shell(*line), &[line])).collect());
    }
    // Here the value is the code itself.
    let mut spec = JobSpec::shell("{command}").sweep(Axis::list("command", lines.iter().copied()));
    spec.quote = false;
    Ok(vec![draft(spec, &lines)])
}

pub fn is_job_file(path: &Path) -> bool {
    let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    !hidden
        && path
            .extension()
            .is_some_and(|ending| ending.eq_ignore_ascii_case("jsdl") || ending.eq_ignore_ascii_case("xml"))
        && !path.is_dir()
}

pub fn sorted_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        std::fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.within(folder.display())?;
    entries.sort();
    Ok(entries)
}

fn job_files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let (files, others): (Vec<_>, Vec<_>) =
        sorted_entries(path)?.into_iter().partition(|entry| is_job_file(entry));
    if files.is_empty() {
        usage!("{} has no file whose name ends in .jsdl or .xml", path.display());
    } else if !others.is_empty() {
        warn(format_args!(
            "{}: only names that end in .jsdl or .xml are read, which leaves out {}",
            path.display(),
            counted(others.len() as u64, "file")
        ));
    }
    Ok(files)
}

pub fn document(file: &Path, bytes: &[u8]) -> Result<Document> {
    if bytes.starts_with(b"#!") || bytes.starts_with(b"\x7fELF") {
        usage!("{} is a program and no JSDL file; to run it, put -- before it", input_name(file));
    }
    Document::read_large(bytes).within(input_name(file))
}

pub fn definitions(file: &Path) -> Result<Vec<Draft>> {
    let origin = input_name(file).into_owned();
    if file != "-" && !file.exists() {
        usage!("{origin}: there is no such JSDL file; to run a program, put -- before it");
    }
    if file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml")) {
        usage!("{origin}: a workflow is a batch of its own; submit it alone");
    }
    let bytes = read_up_to(file, limits::BODY_BYTES, "an XML file", "split it, or use a sweep")?;
    definitions_in(file, &document(file, &bytes)?)
}

pub fn definitions_in(file: &Path, document: &Document) -> Result<Vec<Draft>> {
    let origin = input_name(file);
    let jobs = jsdl::read(document.root()).within(&origin)?;
    jobs.warnings.iter().for_each(|warning| warn(format_args!("{origin}: {warning}")));
    Ok(jobs
        .specs
        .into_iter()
        .map(|spec| Draft::of_jsdl(spec, file.parent().unwrap_or(file), &origin))
        .collect())
}
