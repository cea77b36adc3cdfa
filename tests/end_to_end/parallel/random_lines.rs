//! Compares seeded random command lines with GNU parallel. `PARALLEL_SEEDS=100..2000` tries others.

use super::{files, gnu_home, map_in_threads};
use fastrand::Rng;
use std::path::Path;
use test_support::world::{Ran, World};

const VALUES: [&str; 20] = [
    "a",
    "b.txt",
    "d/e.tar.gz",
    "/x/y",
    "two words",
    "it's",
    "\"q\"",
    "$HOME",
    "a;b",
    "*",
    "é",
    "x,y",
    "1, 2,",
    ".rc",
    "dir/",
    "{}",
    "a\\b",
    "`z`",
    "#",
    " pad ",
];
const WORDS: [&str; 16] = [
    "{}", "{.}", "{/}", "{//}", "{/.}", "{#}", "{1}", "{2}", "{-1}", "{1/.}", "{2//}", "p{}q", "{1}-{2}",
    "{.}_{#}", "word", "{h1}",
];

#[derive(Debug, Default)]
struct Case {
    words: Vec<String>,
    stdin: String,
    files: Vec<(String, String)>,
}

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[random.usize(..choices.len())]
}

impl Case {
    /// Adds the words of one of the choices.
    fn choose(&mut self, random: &mut Rng, choices: &[&str]) {
        self.words.extend(pick(random, choices).split_whitespace().map(String::from));
    }

    fn with_values(random: &mut Rng) -> Self {
        let mut case = Self::default();
        case.choose(random, &["-kj1", "-k -j 2", "--keep-order --jobs=3"]);
        case.choose(random, &["", "", "", "-X", "-m", "-n2", "-N2", "-N1", "-N3", "-N0", "-X -n3", "-m -n2"]);
        case.choose(
            random,
            &["", "", "--dry-run", "--dry-run", "--tag", "--tag --lb", "--tag --dry-run", "--joblog log"],
        );
        case.choose(random, &["", "", "", "-q", "--link", "--colsep ,", "-I word"]);
        let (has_header, end) = (random.u8(..5) == 0, pick(random, &["\n", "\n", "\n", "\0", ":"]));
        case.choose(random, &[if has_header { "--header :" } else { "" }]);
        case.choose(
            random,
            &[[("\0", "-0"), (":", "-d :")]
                .iter()
                .find(|(own, _)| *own == end)
                .map_or("", |(_, option)| option)],
        );
        case.words.push("echo".into());
        // The manual lists what differs with -N0, and with -X or -m after `:::+`.
        let has = |option: &str| case.words.iter().any(|word| word == option);
        let (has_none, fills) = (has("-N0"), has("-X") || has("-m"));
        if has_none && has("--colsep") {
            return Self::with_values(random);
        }
        (0..random.usize(..4))
            .for_each(|_| case.choose(random, if has_none { &["{#}", "p{}q"] } else { &WORDS }));
        let sources = random.usize(..if has_none { 2 } else { 4 });
        for source in 1..=sources.max(1) {
            let mut values: Vec<String> = has_header.then(|| format!("h{source}")).into_iter().collect();
            values.extend((0..random.usize(1..5)).map(|_| pick(random, &VALUES).into()));
            let text = values.join(end) + pick(random, &[end, ""]);
            let link = if source > 1 && !fills { pick(random, &["", "+"]) } else { "" };
            if sources == 0 {
                case.stdin = text;
            } else if random.bool() {
                case.words.extend([format!(":::{link}")].into_iter().chain(values));
            } else {
                case.words.extend([format!("::::{link}"), format!("f{source}")]);
                case.files.push((format!("f{source}"), text));
            }
        }
        case
    }

    fn with_blocks(random: &mut Rng) -> Self {
        let mut case = Self::default();
        let lines = (0..random.usize(3..25))
            .map(|line| format!("{}{line}{}\n", pick(random, &[">", ""]), "x".repeat(random.usize(..9))));
        let text: String = lines.collect();
        case.choose(random, &["-kj1", "-kj3", "-kj2 --tag"]);
        if random.bool() {
            case.choose(random, &["--pipe --block 40", "--pipe --block 64", "--pipe -N3", "--pipe"]);
            case.stdin = text;
        } else {
            case.choose(random, &["--pipepart -a f --block 30", "--pipepart -a f --block -2"]);
            case.files.push(("f".into(), text));
        }
        case.choose(
            random,
            &["", "", "--recstart >", r"--recend \n --recstart >", "--header :", "--header 2"],
        );
        case.words.push("echo job {#}; cat".into());
        case
    }

    fn with_failures(random: &mut Rng) -> Self {
        let mut case = Self::default();
        let [when, what] =
            [&["now", "soon"][..], &["fail", "success", "done"]].map(|choices| pick(random, choices));
        let halt = format!("--halt {when},{what}={}", pick(random, &["1", "2", "40%"]));
        case.choose(random, &["", &halt, &halt]);
        case.choose(
            random,
            &[
                "-j1",
                "-j1 --retries 2",
                "-j1 --joblog log",
                "-j1 --results out",
                "-j1 --results {1}-{#}/",
                "-j1 -u",
            ],
        );
        case.words.extend(["echo {} | tee -a tries; exit {}", ":::"].map(String::from));
        (0..random.usize(1..7)).for_each(|_| case.choose(random, &["0", "0", "1", "7"]));
        case
    }

    /// The exit status, the output, and the files with all but the joblog's times.
    fn run(&self, program: &[&str], home: &Path) -> String {
        let world = World::without_server();
        self.files.iter().for_each(|(name, text)| _ = world.write(name, text));
        let mut command = world.command("timeout");
        command
            .args(["-sKILL", "100"])
            .args(program)
            .args(&self.words)
            .env("HOME", home)
            .env("PARALLEL_SHELL", "/bin/bash");
        let ran = Ran::of(&mut command, self.stdin.as_bytes());
        let mut files = files(&world.path(""));
        // GNU parallel logs no size for a part of a file.
        let own: &[_] =
            if self.words.iter().any(|word| word.starts_with("--pipepart")) { &[2, 3, 4] } else { &[2, 3] };
        let timeless = |line: &str| {
            line.split('\t')
                .enumerate()
                .filter(|(column, _)| !own.contains(column))
                .map(|(_, text)| text)
                .collect::<Vec<_>>()
                .join("|")
        };
        files.insert("log".into(), world.read("log").lines().map(timeless).collect());
        format!("{:?} {:?} {files:?}", ran.code, ran.stdout)
    }
}

#[test]
#[ignore = "needs GNU parallel"]
fn random_command_lines_give_what_gnu_parallel_gives() {
    let range = std::env::var("PARALLEL_SEEDS").unwrap_or_else(|_| "0..100".into());
    let (first, end) = range.split_once("..").unwrap();
    let seeds: Vec<u64> = (first.parse().unwrap()..end.parse().unwrap()).collect();
    let home = gnu_home();
    let differences = map_in_threads(&seeds, |seed| {
        let make =
            [Case::with_values, Case::with_values, Case::with_values, Case::with_blocks, Case::with_failures];
        let case = make[*seed as usize % make.len()](&mut Rng::with_seed(*seed));
        let (ours, theirs) =
            (case.run(&["space", "parallel"], home.path()), case.run(&["parallel"], home.path()));
        (ours != theirs).then(|| format!("seed {seed}: {case:?}\n  ours:   {ours}\n  theirs: {theirs}\n"))
    });
    let differences: String = differences.into_iter().flatten().collect();
    assert!(differences.is_empty(), "{differences}");
}
