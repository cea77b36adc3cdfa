//! Detects virtualenvs and conda environments. They cannot be moved, so they are never staged in. Their jobs go only to takers
//! that prove that they see the same folders.

use super::context::Context;
use super::draft::Draft;
use crate::error::{ErrorContext, Result};
use crate::{Client, JobSpec};
use space_model::invalid;
use space_model::spec::{SharedFolders, Values, shell_quote};
use space_model::text::names_host;
use space_model::wire::TakerInfo;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// How long takers have to say whether they see a folder.
const FOLDER_CHECK_TIMEOUT: Duration = Duration::from_secs(5);

fn is_environment(folder: &Path) -> bool {
    folder.join("pyvenv.cfg").is_file() || folder.join("conda-meta").is_dir()
}

fn text(path: PathBuf) -> Result<String> {
    match path.into_os_string().into_string() {
        Ok(path) => Ok(path),
        Err(path) => invalid!("the path of the environment {} is not UTF-8; rename it", path.display()),
    }
}

/// The environment whose `bin` holds this program. The program itself is not resolved, as it often links to the outside.
pub fn environment_of(program: &str, context: &Context) -> Option<PathBuf> {
    let program = Path::new(program);
    let bin = program.parent().filter(|_| program.is_relative() && context.locate(program).is_file())?;
    let bin = context.locate(bin).canonicalize().ok()?;
    bin.parent().filter(|prefix| bin.ends_with("bin") && is_environment(prefix)).map(Path::to_path_buf)
}

/// Splits shell code into the text before its first program, that program, and the rest. The file after `source` counts as a
/// program.
fn split_at_program(code: &str) -> (&str, &str, &str) {
    let trimmed = code.trim_start();
    let from = ["source ", ". ", "exec "]
        .iter()
        .find_map(|word| trimmed.strip_prefix(word))
        .unwrap_or(trimmed)
        .trim_start();
    let (program, rest) =
        from.split_at(from.find([' ', '\t', '\n', ';', '|', '&', '<', '>']).unwrap_or(from.len()));
    (&code[..code.len() - from.len()], program, rest)
}

/// The first program of shell code, if it lies in an environment.
pub fn leading_program<'a>(code: &'a str, context: &Context) -> Option<&'a str> {
    let (_, program, _) = split_at_program(code);
    (program.contains("bin/") && environment_of(program, context).is_some()).then_some(program)
}

/// Makes the job call `program` by its absolute path in the environment `prefix`, instead of staging it in.
pub fn use_in_place(spec: &mut JobSpec, program: &str, prefix: PathBuf) -> Result<()> {
    let path = text(prefix.join("bin").join(Path::new(program).file_name().unwrap_or_default()))?;
    spec.requires.shared_folders.insert(text(prefix)?, String::new());
    if spec.command.executable.as_deref() == Some(program) {
        spec.command.executable = Some(path);
        return Ok(());
    }
    // The shell code is in an argument or, with --commands, in the values of the sweep's only axis so far.
    let lines = spec.sweep.iter_mut().flat_map(|axis| match &mut axis.values {
        Values::List(lines) => &mut lines[..],
        _ => &mut [],
    });
    for code in spec.command.arguments.iter_mut().chain(lines) {
        let (before, first, rest) = split_at_program(code);
        if first == program {
            *code = format!("{before}{}{rest}", shell_quote(&path));
        }
    }
    Ok(())
}

/// Like [`use_in_place`], for environments that are named anywhere else in the command or setup, as in `time .venv/bin/python`
/// or `PATH=.venv/bin:$PATH`.
pub fn use_where_named(draft: &mut Draft, context: &Context) -> Result<()> {
    let is_break = |c: char| c.is_whitespace() || ";|&<>()\"'=:`".contains(c);
    let texts = draft.spec.command.setup.iter().chain(&draft.spec.command.arguments).map(String::as_str);
    let inputs = draft.unresolved.iter().map(|(_, wanted)| &*wanted.text);
    let words: BTreeSet<String> =
        texts.chain(inputs).flat_map(|text| text.split(is_break)).map(String::from).collect();
    // After `cd`, a relative path leads elsewhere.
    for word in
        words.iter().filter(|word| word.contains("bin") && !word.starts_with('/') && !words.contains("cd"))
    {
        let Some(bin) = Path::new(word).ancestors().take(2).find(|bin| bin.ends_with("bin")) else {
            continue;
        };
        // A job that names the environment's own folder, as in `venv .venv`, creates or stages its own copy.
        let is_foreign = |prefix: &&Path| !words.iter().any(|word| Path::new(word) == *prefix);
        let prefix = bin
            .parent()
            .filter(|prefix| {
                is_environment(&context.locate(prefix.join("."))) && context.locate(word).exists()
            })
            .filter(is_foreign);
        let Some(prefix) = prefix else { continue };
        let absolute = context.locate(prefix.join(".")).canonicalize().within(word)?;
        let path = text(absolute.join(Path::new(word).strip_prefix(prefix).unwrap_or(bin)))?;
        if shell_quote(&path) != path {
            invalid!(
                "{word} lies in an environment, which jobs use where it is; write its whole path, {}",
                shell_quote(&path)
            );
        }
        draft.spec.requires.shared_folders.insert(text(absolute)?, String::new());
        for text in draft.spec.command.setup.iter_mut().chain(&mut draft.spec.command.arguments) {
            let replace = |part: &str| match part.strip_prefix(word).filter(|rest| rest.chars().all(is_break))
            {
                Some(rest) => format!("{path}{rest}"),
                None => part.to_owned(),
            };
            *text = text.split_inclusive(is_break).map(replace).collect();
        }
    }
    Ok(())
}

fn with_alternatives(spec: &mut JobSpec, mut visit: impl FnMut(&mut JobSpec)) {
    visit(spec);
    spec.recovery.rules.iter_mut().filter_map(|rule| rule.alternative.as_deref_mut()).for_each(visit);
}

/// Drops the shared-folder requirements for `--local`, whose taker sees every folder and inherits the active environment.
pub fn clear_shared_folders<'a>(specs: impl IntoIterator<Item = &'a mut JobSpec>) {
    specs.into_iter().for_each(|spec| with_alternatives(spec, |spec| spec.requires.shared_folders.clear()));
}

fn fingerprint(path: &str) -> Result<String> {
    crate::shared_folders::fingerprint(path.as_ref()).within(path)
}

/// Whether some takers see all of these folders, and `suffice` accepts their names.
async fn takers_seeing(
    client: &Client,
    folders: &SharedFolders,
    suffice: impl Fn(&[String]) -> bool,
) -> Result<bool> {
    let began = Instant::now();
    loop {
        let sightings = client.check_folders(folders.clone()).await?;
        let is_enough = !sightings.takers.is_empty() && suffice(&sightings.takers);
        if is_enough || sightings.pending == 0 || began.elapsed() > FOLDER_CHECK_TIMEOUT {
            return Ok(is_enough);
        }
        sleep(began.elapsed().clamp(Duration::from_millis(5), Duration::from_millis(500))).await;
    }
}

/// Fills in the missing fingerprints of shared folders, and tells the user of each folder that no connected taker sees.
pub async fn fingerprint_shared_folders(
    mut specs: Vec<&mut JobSpec>,
    client: &Client,
    context: &Context,
) -> Result<()> {
    let mut folders = SharedFolders::new();
    for spec in specs.iter().flat_map(|spec| spec.alternatives().chain([&**spec])) {
        for (path, _) in spec.requires.shared_folders.iter().filter(|(_, print)| print.is_empty()) {
            if !folders.contains_key(path) {
                folders.insert(path.clone(), fingerprint(path)?);
            }
        }
    }
    for spec in &mut specs {
        with_alternatives(spec, |spec| {
            for (path, print) in spec.requires.shared_folders.iter_mut().filter(|(_, print)| print.is_empty())
            {
                *print = folders.get(path).cloned().unwrap_or_default();
            }
        });
    }
    for (path, print) in folders {
        if !takers_seeing(client, &[(path.clone(), print)].into(), |_| true).await? {
            context.note(format_args!(
                "no connected taker sees {path}, so the jobs that use it wait for one that does"
            ));
        }
    }
    Ok(())
}

/// The environments that are active in the user's shell.
pub struct ActiveEnvironments {
    /// The one that comes first on `PATH` is last.
    prefixes: Vec<String>,
    folders: SharedFolders,
}

/// Whether the user's active environment applies to this job. It does not for a site's application, nor for a job that names
/// its own environment or image.
fn may_activate(spec: &JobSpec) -> bool {
    (spec.command.executable.is_some() || !spec.command.executables.is_empty())
        && spec.command.activate.is_empty()
        && spec.software().is_none()
}

fn chooses_takers(spec: &JobSpec) -> bool {
    !(spec.requires.sites.is_empty() && spec.requires.hosts.is_empty() && spec.requires.tags.is_empty())
}

fn is_chosen(spec: &JobSpec, taker: &TakerInfo) -> bool {
    let (excluded, hosts): (Vec<_>, Vec<_>) =
        spec.requires.hosts.iter().partition(|host| host.starts_with('!'));
    let is_host = |host: &&String| names_host(host.trim_start_matches('!'), &taker.host);
    (spec.requires.sites.is_empty()
        || spec.requires.sites.iter().any(|site| *site == taker.name || Some(site) == taker.parent.as_ref()))
        && (hosts.is_empty() || hosts.iter().any(is_host))
        && !excluded.iter().any(is_host)
        && spec.requires.tags.iter().all(|tag| taker.tags.contains(tag))
}

impl ActiveEnvironments {
    /// Returns None if no environment is active, or if none of these jobs would use it.
    pub fn find<'a>(mut specs: impl Iterator<Item = &'a JobSpec>) -> Result<Option<Self>> {
        let named =
            ["CONDA_PREFIX", "VIRTUAL_ENV"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
        let mut prefixes: Vec<PathBuf> =
            named.filter(|prefix| prefix.is_absolute() && prefix.is_dir()).collect();
        if prefixes.is_empty() || !specs.any(may_activate) {
            return Ok(None);
        }
        let path = std::env::var_os("PATH").unwrap_or_default();
        let place =
            |prefix: &PathBuf| std::env::split_paths(&path).position(|entry| entry == prefix.join("bin"));
        prefixes.sort_by_key(|prefix| std::cmp::Reverse(place(prefix).unwrap_or(usize::MAX)));
        prefixes.dedup();
        Self::of(prefixes.into_iter().map(text).collect::<Result<_>>()?).map(Some)
    }

    pub fn of(prefixes: Vec<String>) -> Result<Self> {
        let folders =
            prefixes.iter().map(|path| Ok((path.clone(), fingerprint(path)?))).collect::<Result<_>>()?;
        Ok(Self { prefixes, folders })
    }

    /// Whether every job has a taker that sees these environments and matches the job's sites, hosts and tags.
    pub async fn is_seen(&self, specs: &[&JobSpec], client: &Client) -> Result<bool> {
        let choosy: Vec<_> = specs.iter().filter(|spec| may_activate(spec) && chooses_takers(spec)).collect();
        let takers = if choosy.is_empty() { Vec::new() } else { client.takers().await? };
        let suffice = |names: &[String]| {
            let seeing = || takers.iter().filter(|taker| names.contains(&taker.name));
            choosy.iter().all(|spec| seeing().any(|taker| is_chosen(spec, taker)))
        };
        takers_seeing(client, &self.folders, suffice).await
    }

    pub fn apply(&self, spec: &mut JobSpec) {
        if may_activate(spec) {
            spec.command.activate.clone_from(&self.prefixes);
            spec.requires.shared_folders.extend(self.folders.clone());
        }
    }

    pub fn announce(&self, is_used: bool, context: &Context) {
        let names = self.prefixes.join(" and ");
        match is_used {
            true => context.note(format_args!("the jobs run in your environment {names}, on the takers that see it")),
            false => context.note(format_args!(
                "no taker for these jobs has shown that it sees your environment {names}, so they use the sites' own programs"
            )),
        }
    }
}
