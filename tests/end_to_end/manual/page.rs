//! Reads a page of the manual: its links, its headings, and its examples with their marks.

use super::session::{Expected, Session, Step};
use test_support::world::REPOSITORY;

/// What a session needs beyond a shell and the base system's programs.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Python,
    Package,
    Parallel,
    Slurm,
}

pub struct Page {
    /// Its path in the repository.
    pub name: String,
    text: String,
}

/// The marks that stand before a block.
#[derive(Default, PartialEq)]
struct Marks<'a> {
    file: Option<&'a str>,
    is_site_file: bool,
    is_not_run: bool,
    varying: Vec<String>,
    exit: Option<i32>,
}

impl Page {
    pub fn read(name: &str) -> Self {
        Self { name: name.into(), text: std::fs::read_to_string(format!("{REPOSITORY}/{name}")).unwrap() }
    }

    /// The README, and all pages in `docs`.
    pub fn all() -> Vec<Self> {
        let files = walkdir::WalkDir::new(format!("{REPOSITORY}/docs")).into_iter().flatten();
        let names = files.map(|file| file.path().strip_prefix(REPOSITORY).unwrap().display().to_string());
        let names = names.filter(|name| name.ends_with(".md")).chain(["README.md".into()]);
        names.map(|name| Self::read(&name)).collect()
    }

    /// The lines outside fenced blocks.
    fn prose(&self) -> impl Iterator<Item = &str> {
        self.text.split("\n```").step_by(2).flat_map(str::lines)
    }

    pub fn links(&self) -> impl Iterator<Item = &str> {
        self.prose().flat_map(|line| line.split("](").skip(1)).filter_map(|rest| rest.split(')').next())
    }

    /// The anchors that GitHub makes of the headings.
    pub fn anchors(&self) -> impl Iterator<Item = String> {
        self.prose().filter(|line| line.starts_with('#')).map(|heading| {
            let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
            words.replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "")
        })
    }

    /// Panics at a mark that is unknown or misplaced, and at shell code that would not be run.
    pub fn sessions(&self) -> Vec<Session> {
        let (mut sessions, mut session, mut marks) = (Vec::new(), Session::default(), Marks::default());
        let mut lines = (1..).zip(self.text.lines());
        while let Some((number, line)) = lines.next() {
            let place = format!("{}:{number}", self.name);
            if let Some(mark) = line.strip_prefix("<!-- ").and_then(|rest| rest.strip_suffix(" -->")) {
                match mark.split_once(": ").unwrap_or((mark, "")) {
                    ("session", need) => {
                        let next = Session { need: parse_need(need, &place), steps: Vec::new() };
                        sessions.push(std::mem::replace(&mut session, next));
                    }
                    ("setup", code) => session.steps.push(Step::hidden(place, code.into())),
                    ("file", name) => marks.file = Some(name),
                    ("site file", "") => marks.is_site_file = true,
                    ("not run", reason) if !reason.is_empty() => marks.is_not_run = true,
                    ("varies", words) => marks.varying = shlex::split(words).expect(&place),
                    ("exits", status) => marks.exit = Some(status.parse().expect(&place)),
                    _ => panic!("{place}: unknown mark"),
                }
            } else if let Some(language) = line.trim_start().strip_prefix("```") {
                let block = lines.by_ref().map(|(_, line)| line).take_while(|line| line.trim() != "```");
                let text: String = block.flat_map(|line| [line, "\n"]).collect();
                session.steps.extend(steps(language, &text, std::mem::take(&mut marks), &place));
            } else {
                assert!(marks == Marks::default(), "{place}: a mark must stand directly before its block");
            }
        }
        sessions.push(session);
        sessions.retain(|session| !session.steps.is_empty());
        sessions
    }
}

fn parse_need(text: &str, place: &str) -> Option<Need> {
    match text {
        "" => None,
        "needs package" => Some(Need::Package),
        "needs python" => Some(Need::Python),
        "needs parallel" => Some(Need::Parallel),
        "needs slurm" => Some(Need::Slurm),
        _ => panic!("{place}: no test runs a session that {text}"),
    }
}

fn steps(language: &str, text: &str, marks: Marks, place: &str) -> Vec<Step> {
    if let Some(name) = marks.file {
        let mode = if text.starts_with("#!") { 755 } else { 644 };
        let code = format!("printf %s {} >{name} && chmod {mode} {name}", shlex::try_quote(text).unwrap());
        return vec![Step::hidden(place.into(), code)];
    } else if marks.is_site_file {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        job_taker::Site::read(file.path()).expect(place);
    } else if language == "console" && !marks.is_not_run {
        return commands(text, &marks, place);
    }
    assert!(marks.is_not_run || !["sh", "bash", "shell"].contains(&language), "{place}: this is never run");
    Vec::new()
}

/// Splits a `console` block into commands, each with the lines that follow it.
fn commands(text: &str, marks: &Marks, place: &str) -> Vec<Step> {
    let text = text.strip_prefix("$ ").unwrap_or_else(|| panic!("{place}: this starts with no command"));
    let command = |part: &str| {
        let mut line_ends = part.match_indices('\n').map(|(at, _)| at);
        let end = line_ends.find(|&at| !part[..at].ends_with('\\')).unwrap_or(part.len());
        let (code, output) = part.split_at(end);
        let output = Some(Expected::new(output, &marks.varying));
        Step { place: place.into(), code: code.into(), output, exit: 0 }
    };
    let mut steps: Vec<_> = text.split("\n$ ").map(command).collect();
    steps[0].exit = marks.exit.unwrap_or(0);
    steps
}
