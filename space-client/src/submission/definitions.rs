//! Reads the initial job descriptions from JSDL files, a command, or a file of commands.

use super::context::{Context, input_name};
use super::draft::Draft;
use super::environments;
use super::options::JobOptions;
use super::patterns::{is_hidden, sorted_entries};
use crate::error::{ErrorContext, Result};
use crate::{Axis, JobSpec};
use space_model::xml::Document;
use space_model::{invalid, jsdl, limits, text};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

pub fn read(options: &JobOptions, context: &Context) -> Result<Vec<Draft>> {
    if let Some(title) = &options.service {
        return Ok(vec![super::services::draft(options, title)?]);
    } else if let Some(name) = &options.app {
        if options.shell || options.commands.is_some() || !options.files.is_empty() {
            invalid!("--app takes only arguments; leave out --shell, --commands and files");
        }
        let spec = JobSpec::application(name).args(&options.command);
        return Ok(vec![Draft { spec, origin: "the command".into(), ..Draft::default() }]);
    }
    let mut before = options.command.iter().take_while(|word| !word.contains("parallel"));
    if before.any(|word| matches!(&**word, ":::" | "::::")) {
        invalid!(
            "::: is GNU parallel's; use `space parallel`, or give the values with --param NAME=a,b, --each-file or --each-line"
        );
    }
    match (&options.files[..], &options.command[..], &options.commands) {
        ([], [], None) => {
            invalid!(
                "there is nothing to submit; give JSDL files, a workflow, --commands FILE, or -- PROGRAM ARG..."
            )
        }
        ([], [program, arguments @ ..], None) => {
            Ok(vec![command(program, arguments, options.shell, context)])
        }
        (_, [], _) if options.shell && options.commands.is_none() => {
            invalid!("--shell needs its code after --, as in: --shell -- 'date | wc'")
        }
        ([], [], Some(file)) => commands(file, options, context),
        (files, [], None) => {
            let mut drafts = Vec::new();
            for file in
                files.iter().map(|path| job_files(path, context)).collect::<Result<Vec<_>>>()?.concat()
            {
                drafts.extend(from_jsdl_file(&file, context)?);
            }
            Ok(drafts)
        }
        ([first, ..], ..) => invalid!(
            "{} stands before -- without an option, and would be read as JSDL; if a pattern put it there, quote the pattern",
            first.display()
        ),
        _ => invalid!("give either --commands or a program after --, not both"),
    }
}

/// The first word of shell code, if it is the relative path of a local program.
fn leading_program<'a>(code: &'a str, context: &Context) -> Option<&'a str> {
    if let Some(program) = environments::leading_program(code, context) {
        return Some(program);
    }
    code.split([' ', '\t', '\n', ';', '|', '&', '<', '>']).find(|word| !word.is_empty()).filter(|word| {
        word.contains('/') && !word.starts_with(['/', '~', '.']) && context.locate(word).is_file()
            || word.starts_with("./")
    })
}

pub fn command(program: &str, arguments: &[String], shell: bool, context: &Context) -> Draft {
    let code = [&[program.to_owned()], arguments].concat().join(" ");
    if !shell && arguments.is_empty() && program.contains(' ') && !context.locate(program).exists() {
        context.warn(format_args!("\"{program}\" is started as one program; for shell code, add --shell"));
    }
    let (spec, program) = if shell {
        (JobSpec::shell(&code), leading_program(&code, context))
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
            invalid!(
                "{origin}, line {number}: each line is a job, so a line cannot be continued with a backslash; join the lines"
            );
        }
        lines.push(line);
    }
    Ok(lines)
}

/// Reads `--commands`. Without a sweep, the lines become the values of one description. With a sweep, each line becomes its own
/// description, so that it can have placeholders.
fn commands(file: &Path, options: &JobOptions, context: &Context) -> Result<Vec<Draft>> {
    let encoding = options.encoding.as_deref();
    let (bytes, origin) = (context.read_list(file, encoding)?, input_name(file).into_owned());
    let text = text::decode_list(&bytes, encoding).within(&origin)?;
    let lines = command_lines(&text, &origin)?;
    if lines.is_empty() {
        invalid!("{origin} holds no command, so there is no job to submit");
    }
    let draft = |spec, lines: &[&str]| {
        let programs: BTreeSet<&str> =
            lines.iter().filter_map(|line| leading_program(line, context)).collect();
        Draft {
            spec,
            origin: origin.clone(),
            has_own_values: options.sweeps.is_empty(),
            programs: programs.into_iter().map(String::from).collect(),
            ..Draft::default()
        }
    };
    if !options.sweeps.is_empty() {
        return Ok(lines.iter().map(|line| draft(JobSpec::shell(*line), &[line])).collect());
    }
    // Here the value is the code itself.
    let mut spec = JobSpec::shell("{command}").sweep(Axis::list("command", lines.iter().copied()));
    spec.command.quote = false;
    Ok(vec![draft(spec, &lines)])
}

/// Whether a folder of jobs is taken to include this file: it is not hidden, and its name ends in `.jsdl` or `.xml`.
pub fn is_job_file(path: &Path) -> bool {
    !is_hidden(path)
        && path
            .extension()
            .is_some_and(|ending| ending.eq_ignore_ascii_case("jsdl") || ending.eq_ignore_ascii_case("xml"))
        && !path.is_dir()
}

fn job_files(path: &Path, context: &Context) -> Result<Vec<PathBuf>> {
    if !context.locate(path).is_dir() {
        return Ok(vec![path.into()]);
    }
    let (files, others): (Vec<_>, Vec<_>) =
        sorted_entries(path, context)?.into_iter().partition(|entry| is_job_file(&context.locate(entry)));
    if files.is_empty() {
        invalid!("{} has no file whose name ends in .jsdl or .xml", path.display());
    } else if !others.is_empty() {
        context.warn(format_args!(
            "{}: only names that end in .jsdl or .xml are read, which leaves out {}",
            path.display(),
            text::counted(others.len() as u64, "file")
        ));
    }
    Ok(files)
}

pub fn document(file: &Path, bytes: &[u8]) -> Result<Document> {
    if bytes.starts_with(b"#!") || bytes.starts_with(b"\x7fELF") {
        invalid!("{} is a program and no JSDL file; to run it, put -- before it", input_name(file));
    }
    Document::read_large(bytes).within(input_name(file))
}

pub fn from_jsdl_file(file: &Path, context: &Context) -> Result<Vec<Draft>> {
    let origin = input_name(file).into_owned();
    if file != "-" && !context.locate(file).exists() {
        invalid!("{origin}: there is no such JSDL file; to run a program, put -- before it");
    }
    if file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml")) {
        invalid!("{origin}: a workflow is a batch of its own; submit it alone");
    }
    let bytes = context.read_up_to(file, limits::BODY_BYTES, "an XML file", "split it, or use a sweep")?;
    from_jsdl(file, &document(file, &bytes)?, context)
}

pub fn from_jsdl(file: &Path, document: &Document, context: &Context) -> Result<Vec<Draft>> {
    let origin = input_name(file);
    let jobs = jsdl::read(document.root()).within(&origin)?;
    jobs.warnings.iter().for_each(|warning| context.warn(format_args!("{origin}: {warning}")));
    Ok(jobs
        .specs
        .into_iter()
        .map(|spec| Draft::of_jsdl(spec, file.parent().unwrap_or(file), &origin, context))
        .collect())
}
