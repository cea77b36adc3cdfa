//! Runs the manual's examples, and checks its links. `docs/writing.md` explains the marks in its pages.

mod page;
mod session;

use page::{Need, Page};
use session::{Session, Step};
use std::path::Path;
use std::sync::Mutex;
use test_support::batch_system::{Instance, enter};
use test_support::world::{REPOSITORY, World, path_with_python};

/// Runs the sessions that have this need, a few at a time, and reports all that differ.
fn run_sessions(need: Option<Need>, variables: &[(String, String)]) {
    let sessions = Page::all().into_iter().flat_map(|page| page.sessions());
    let sessions: Vec<_> = sessions.filter(|session| session.need == need).collect();
    assert!(!sessions.is_empty());
    let (queue, differences) = (Mutex::new(sessions), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().pop();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                while let Some(session) = next() {
                    let found = session.run(variables);
                    differences.lock().unwrap().extend(found);
                }
            });
        }
    });
    let differences = differences.into_inner().unwrap();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn the_examples_print_what_the_manual_shows() {
    run_sessions(None, &[]);
}

#[test]
#[ignore = "needs Python with venv"]
fn the_examples_with_python_print_what_the_manual_shows() {
    run_sessions(Some(Need::Python), &[]);
}

#[test]
#[ignore = "needs the Python package"]
fn the_examples_with_our_python_package_print_what_the_manual_shows() {
    run_sessions(Some(Need::Package), &[("PATH".into(), path_with_python())]);
}

#[test]
#[ignore = "needs GNU parallel"]
fn the_examples_with_gnu_parallel_print_what_the_manual_shows() {
    run_sessions(Some(Need::Parallel), &[]);
}

#[test]
#[ignore = "needs root and Slurm"]
fn the_examples_with_slurm_print_what_the_manual_shows() {
    let slurm = Instance::start("slurm-up");
    enter(slurm.process());
    run_sessions(Some(Need::Slurm), &slurm.variables());
}

#[test]
fn every_link_leads_somewhere() {
    let mut broken = Vec::new();
    for page in Page::all().into_iter().chain(["CHANGELOG.md", "examples/samples/README.md"].map(Page::read))
    {
        for link in page.links().filter(|link| !link.starts_with("https:")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let from = Path::new(&page.name);
            let target = if file.is_empty() { from.into() } else { from.with_file_name(file) };
            let has_anchor = || Page::read(target.to_str().unwrap()).anchors().any(|found| found == anchor);
            if !(Path::new(REPOSITORY).join(&target).exists() && (anchor.is_empty() || has_anchor())) {
                broken.push(format!("{}: {link}", page.name));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_index_lists_every_page() {
    let index = Page::read("docs/README.md");
    for page in Page::all() {
        let name = page.name.trim_start_matches("docs/");
        assert!(name == "README.md" || index.links().any(|link| link == name), "{name}");
    }
}

#[test]
fn the_short_helps_fit_on_a_screen_and_their_options_and_examples_work() {
    let world = World::without_server();
    for verb in ["run", "submit"] {
        let (short, long) = (world.space(&[verb, "-h"]).ok(), world.space(&[verb, "--help"]).ok());
        assert!(short.lines().count() <= 30 && short.lines().all(|line| line.len() < 80), "{short}");
        let (text, examples) = short.split_once("Examples:\n").unwrap();
        for option in text.split([' ', ',', '\n']).filter(|word| word.starts_with("--") && word.len() > 2) {
            assert!(long.contains(&format!(" {option} ")), "{option}");
        }
        let code = ["start_server; start_taker"]
            .into_iter()
            .chain(examples.lines().take_while(|line| !line.is_empty()));
        let steps = code.map(|code| Step::hidden(format!("space {verb} -h"), code.into())).collect();
        assert_eq!(Session { need: None, steps }.run(&[]), [""; 0]);
    }
}
