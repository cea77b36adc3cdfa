//! Reads the script for `sbatch`, and the options in its `#SBATCH` lines.

use crate::failure::{ErrorContext, Result, usage};
use crate::slurm::options::{Options, Syntax};
use space_model::job::file_name::{decode, encode};
use space_model::limits;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// As in Slurm, a script that is not in this folder is looked for on `PATH`.
fn find(name: &Path) -> PathBuf {
    let path = std::env::var_os("PATH").filter(|_| !name.exists()).unwrap_or_default();
    std::env::split_paths(&path)
        .map(|folder| folder.join(name))
        .find(|file| file.is_file())
        .unwrap_or(name.into())
}

/// Returns the script, and the job's default name.
pub fn read(options: &Options) -> Result<(String, String)> {
    let (reader, name): (Box<dyn Read>, &str) = match (options.get("wrap"), options.operands.first()) {
        (Some(_), Some(_)) => usage!("Script arguments not permitted with --wrap option"),
        (Some(code), None) => {
            return Ok((
                format!("#!/bin/sh\n# This script was created by sbatch --wrap.\n\n{code}\n"),
                "wrap".into(),
            ));
        }
        (None, Some(path)) => match std::fs::File::open(find(decode(path).as_ref())) {
            Ok(file) => (Box::new(file), path.rsplit('/').next().unwrap_or(path)),
            Err(_) => usage!("Unable to open file {path}"),
        },
        (None, None) => (Box::new(std::io::stdin()), "sbatch"),
    };
    let mut bytes = Vec::new();
    reader.take(limits::SPEC_BYTES as u64 + 1).read_to_end(&mut bytes).within(name)?;
    if bytes.is_empty() {
        usage!("Batch script is empty!");
    } else if !bytes.starts_with(b"#!") {
        usage!(
            "This does not look like a batch script.  The first\nline must start with #! followed by the path to an interpreter.\nFor instance: #!/bin/sh"
        );
    } else if bytes.contains(&0) {
        usage!("The script holds a NUL character, so it is not a text file");
    } else if bytes.windows(2).any(|pair| pair == b"\r\n") {
        usage!("Batch script contains DOS line breaks (\\r\\n)\ninstead of expected UNIX line breaks (\\n).");
    }
    Ok((encode(OsStr::from_bytes(&bytes)), name.into()))
}

/// Splits the rest of an `#SBATCH` line. Unlike a shell, Slurm starts a comment at any `#` outside quotes.
fn split(line: &str) -> Option<Vec<String>> {
    let (mut words, mut word, mut quote, mut rest) = (Vec::new(), None::<String>, None, line.chars());
    while let Some(c) = rest.next() {
        match (c, quote) {
            ('\\', _) => word.get_or_insert_default().extend(rest.next()),
            (c, Some(open)) if c == open => quote = None,
            ('"' | '\'', None) => (quote, word) = (Some(c), Some(word.unwrap_or_default())),
            ('#', None) => break,
            (c, None) if c.is_ascii_whitespace() => words.extend(word.take()),
            (c, _) => word.get_or_insert_default().push(c),
        }
    }
    quote.is_none().then(|| words.into_iter().chain(word).collect())
}

/// Reads the lines before the script's first command.
pub fn directives(syntax: &Syntax, script: &str, given: &Options) -> Result<Options> {
    let head =
        || script.lines().take_while(|line| line.trim().is_empty() || line.trim_start().starts_with('#'));
    let mut words = Vec::new();
    for (number, line) in
        (1..).zip(head()).filter_map(|(number, line)| Some((number, line.strip_prefix("#SBATCH")?)))
    {
        let Some(more) = split(line) else { usage!("line {number} of the script has an unmatched quote") };
        words.extend(more);
    }
    let options = syntax.read(&words)?;
    let foreign = ["#PBS ", "#BSUB "].into_iter().find(|start| head().any(|line| line.starts_with(start)));
    match (options.operands.first(), foreign) {
        (Some(word), _) => usage!("Invalid directive found in batch script: {word}"),
        (_, Some(start)) if !options.has("ignore-pbs") && !given.has("ignore-pbs") => {
            usage!(
                "{start}lines are not supported by Jobspace; write them as #SBATCH lines, or add --ignore-pbs"
            )
        }
        _ if options.has("wrap") => usage!("--wrap cannot stand in a script"),
        _ => Ok(options),
    }
}
