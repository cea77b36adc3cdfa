//! Runs a page's commands in one shell, and compares what they print with what the page shows.

use super::page::Need;
use regex::Regex;
use std::sync::LazyLock;
use test_support::world::{REPOSITORY, Ran, World};

/// The address that the manual shows for a server.
const USUAL_ADDRESS: &str = "127.0.0.1:7878";

#[derive(Default)]
pub struct Session {
    pub need: Option<Need>,
    pub steps: Vec<Step>,
}

pub struct Step {
    /// The page and line.
    pub place: String,
    pub code: String,
    /// None if the page does not show this step.
    pub output: Option<Expected>,
    pub exit: i32,
}

impl Step {
    pub fn hidden(place: String, code: String) -> Self {
        Self { place, code, output: None, exit: 0 }
    }
}

/// The output that a page shows, with `…` in the place of each part that varies.
pub struct Expected(String);

/// Makes durations and white space uniform, since the widths of a table's columns depend on its cells.
fn normalise(text: &str) -> String {
    static DURATION: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\b([0-9]+m)?[0-9]+(\.[0-9]+)?m?s\b").unwrap());
    let lines = text.trim().lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
    DURATION.replace_all(&lines.collect::<Vec<_>>().join("\n"), "0s").into()
}

impl Expected {
    pub fn new(shown: &str, varying: &[String]) -> Self {
        Self(normalise(&varying.iter().fold(shown.into(), |text: String, word| text.replace(word, "…"))))
    }

    fn matches(&self, printed: &str) -> bool {
        let pattern = regex::escape(&self.0).replace('…', ".+");
        Regex::new(&format!("^{pattern}$")).unwrap().is_match(&normalise(printed))
    }
}

impl Session {
    /// Returns a message for each step that has not done what the page says.
    pub fn run(&self, variables: &[(String, String)]) -> Vec<String> {
        let world = World::without_server();
        let (address, logs) = (world.address.to_string(), world.path(".."));
        let mut script = include_str!("session.sh").to_owned();
        for (number, step) in self.steps.iter().enumerate() {
            let log = logs.join(number.to_string()).display().to_string();
            script += &format!("{{ {}\n}} >{log}.out 2>&1; echo $? >{log}.exit\n", step.code);
        }
        let mut shell = world.command("timeout");
        shell.args(["120", "bash", &world.write("../script", script)]).envs(variables.iter().cloned());
        let ran = Ran::of(shell.env("ADDRESS", &address).env("REPOSITORY", REPOSITORY), b"");

        let mut differences = Vec::new();
        for (number, Step { place, code, output, exit }) in self.steps.iter().enumerate() {
            let printed = world.read(&format!("../{number}.out")).replace(&address, USUAL_ADDRESS);
            let status = world.read(&format!("../{number}.exit")).trim().parse::<i32>().ok();
            if status != Some(*exit) || output.as_ref().is_some_and(|output| !output.matches(&printed)) {
                differences
                    .push(format!("{place}: exit status {status:?}\n$ {code}\n{printed}{}", ran.stderr));
            }
            if status.is_none() {
                break;
            }
        }
        differences
    }
}

#[test]
fn only_the_marked_parts_of_an_output_may_vary() {
    let expected = Expected::new("\nJOB  HOST\n1.1  pc17\ndone in 0.3s", &["pc17".into()]);
    assert!(expected.matches("JOB HOST\n1.1    other\ndone in 45ms\n"));
    for wrong in
        ["JOB HOST\n1.2 pc17\ndone in 1s", "JOB HOST\n1.1 a\nb\ndone in 1s", "JOB HOST\n1.1 pc17", ""]
    {
        assert!(!expected.matches(wrong), "{wrong}");
    }
    assert!(!Expected::new("", &[]).matches("warning"));
}
