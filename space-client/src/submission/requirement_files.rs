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
const SETTINGS: &str = "uv.toml";

/// Whether a requirement names a folder or file. Its content could change, and a taker would go on using what it has built.
fn is_local(package: &str) -> bool {
    let place = package.split_once('@').map_or(package, |(_, place)| place.trim_start());
    [package, place].iter().any(|text| text.starts_with(['.', '/', '~']) && *text != "...")
        || package.contains("file:/")
}

fn refuse_local<T>(text: &str) -> Result<T> {
    invalid!(
        "\"{}\" installs from this machine, which takers do not see; name a version or a git URL, or give your code with --input",
        excerpt(text)
    );
}

/// Refuses a project or its lock if that installs from this machine. `keys` lead to the value.
fn check_project(keys: &str, value: &toml::Value) -> Result<()> {
    let ends = |endings: &[&str]| endings.iter().any(|ending| keys.ends_with(ending));
    let is_poetrys = value.get("tool").and_then(|tool| tool.get("poetry")?.get("dependencies")).is_some();
    if is_poetrys && value.get("project").and_then(|project| project.get("dependencies")).is_none() {
        invalid!("uv does not read Poetry's dependencies; give the file that `poetry export` writes");
    }
    match value {
        toml::Value::Table(table) => {
            table.iter().try_for_each(|(key, value)| check_project(&format!("{keys}.{key}"), value))
        }
        toml::Value::Array(list) => list.iter().try_for_each(|value| check_project(keys, value)),
        toml::Value::String(text) => {
            let is_source = (keys.starts_with(".tool.uv.") || keys.starts_with(".package.source."))
                && ends(&[".path", ".directory", ".registry", "find-links", "url"]);
            let is_requirement =
                !keys.starts_with(".package.") && keys.contains("dependenc") && !keys.contains(".dynamic.");
            match is_source && (!text.contains("://") || is_local(text)) || is_requirement && is_local(text) {
                true => refuse_local(text),
                false => Ok(()),
            }
        }
        _ => Ok(()),
    }
}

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
    let sources = ["--find-links", "-f", "--index-url", "--extra-index-url", "-i"];
    let is_file = [".whl", ".tar.gz", ".zip"].iter().any(|ending| package.ends_with(ending));
    let place = value_of(&sources).or(is_file.then_some(package));
    if !line.starts_with('#') && (is_local(package) || place.is_some_and(|place| !place.contains("://"))) {
        return refuse_local(line);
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
    let beside = [LOCK].into_iter().filter(|_| is_project).chain([".python-version", SETTINGS]);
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
        if matches!(&*name, PROJECT | LOCK | SETTINGS) {
            let table = text.parse().map_err(|error| space_model::Invalid(format!("{name}: {error}")))?;
            check_project(if name == SETTINGS { ".tool.uv" } else { "" }, &toml::Value::Table(table))?;
        }
        for line in text.lines().filter(|_| !is_project && name != SETTINGS) {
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
