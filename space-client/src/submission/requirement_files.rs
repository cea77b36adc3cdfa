//! Collects the files that describe an environment.

use super::context::Context;
use super::software::Resolved;
use super::uploads::Uploads;
use crate::error::{ErrorContext, Result};
use crate::{Input, Source};
use space_model::spec::{ENVIRONMENT_FILES, Runtime};
use space_model::text::excerpt;
use space_model::units::format_size;
use space_model::{invalid, limits};
use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

const MOST_FILES: usize = 64;
const PROJECT: &str = "pyproject.toml";
const LOCK: &str = "uv.lock";

/// The file that a line of requirements includes. A line that names a folder or file to install is refused.
fn included(line: &str) -> Result<Option<&str>> {
    let line = line.split(" #").next().unwrap_or_default().trim();
    let line = line.strip_prefix("- ").unwrap_or(line).trim().trim_matches(['"', '\'']);
    let value_of = |options: &[&str]| {
        options
            .iter()
            .find_map(|option| line.strip_prefix(option))
            .map(|rest| rest.trim_start_matches([' ', '\t', '=']))
    };
    let package = value_of(&["--editable", "-e"]).unwrap_or(line);
    if package.starts_with(['.', '/']) && package != "..."
        || package.contains("file://") && !line.starts_with('#')
    {
        invalid!(
            "\"{}\" installs from this machine, which takers do not see; name a version or a git URL, or give your code with --input",
            excerpt(line)
        );
    }
    Ok(value_of(&["--requirement", "--constraint", "-r", "-c"]).filter(|file| !file.contains("://")))
}

/// A name inside the folder of the first file, without `.` and `..`.
fn inside(path: &Path) -> Result<String> {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::CurDir => {}
            Component::ParentDir if plain.pop() => {}
            _ => invalid!(
                "it includes {}, which lies outside its folder; give a file that is above both",
                path.display()
            ),
        }
    }
    Ok(plain.to_string_lossy().into())
}

fn read(path: &Path) -> Result<String> {
    if std::fs::metadata(path).within(path.display())?.len() > limits::ENVIRONMENT_BYTES {
        invalid!("{} passes the limit of {}", path.display(), format_size(limits::ENVIRONMENT_BYTES));
    }
    let bytes = std::fs::read(path).within(path.display())?;
    Ok(space_model::text::decode(&bytes, None).within(path.display())?.to_string())
}

/// The texts by their names. They are read in any encoding, and sent as UTF-8.
fn collect(folder: &Path, first: &str) -> Result<BTreeMap<String, String>> {
    let (is_project, mut texts) = (matches!(first, PROJECT | LOCK), BTreeMap::new());
    let beside = [LOCK].into_iter().filter(|_| is_project).chain([".python-version"]);
    let mut pending: Vec<String> =
        beside.filter(|name| folder.join(name).is_file()).map(String::from).collect();
    pending.extend([first].into_iter().chain(is_project.then_some(PROJECT)).map(String::from));
    while let Some(name) = pending.pop() {
        if texts.contains_key(&name) {
            continue;
        } else if texts.len() == MOST_FILES || name.contains('{') {
            invalid!("an environment has at most {MOST_FILES} files, without braces in their names");
        }
        let text = read(&folder.join(&name))?;
        for line in text.lines().filter(|_| !is_project) {
            pending.extend(
                included(line)?.map(|file| inside(&Path::new(&name).with_file_name(file))).transpose()?,
            );
        }
        texts.insert(name, text);
    }
    Ok(texts)
}

pub async fn resolve(given: &str, context: &Context, uploads: &mut Uploads) -> Result<Resolved> {
    let path = context.locate(given);
    let name =
        path.file_name().and_then(|name| name.to_str()).filter(|name| Runtime::for_file(name).is_some());
    let Some(name) = name.filter(|_| !path.is_dir()) else {
        invalid!(
            "--environment takes a requirements.txt, pyproject.toml, uv.lock or environment.yml, and not {}",
            excerpt(given)
        );
    };
    let texts = collect(&path.with_file_name(""), name).within(format_args!("--environment {given}"))?;
    let (scratch, mut inputs) = (uploads.scratch()?, Vec::new());
    for (number, (name, text)) in texts.into_iter().enumerate() {
        let copy = scratch.join(number.to_string());
        std::fs::write(&copy, text).within(copy.display())?;
        // Without its mode, the same text is the same environment under any umask.
        let source = uploads.add(&copy, context).await?;
        let source = source.hash().map_or(source.clone(), |hash| Source::file(hash.into(), None));
        inputs.push(Input::new(format!("{ENVIRONMENT_FILES}{name}"), source.to_string()));
    }
    Ok((name.into(), inputs))
}
