//! Compares the examples of GNU parallel's installed tutorial and manual. `--nocapture` shows the counts.
//!
//! Only reviewed examples are run as shell code. Of the others, each call of `parallel` is cut out and given `--dry-run`, without
//! a shell. Both happen without a network, and can write only to a throw-away folder.

use super::{files, gnu_home, map_in_threads};
use regex::Regex;
use sha2::{Digest, Sha256};
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use test_support::world::{Ran, World, programs};

const PAGES: [&str; 3] = ["parallel_tutorial", "parallel_examples", "parallel"];

/// The start of the SHA-256 of each example that only prints or writes small files, and does not depend on timing.
const REVIEWED: &str = "e4660a94 5bb2ea9c ee608057 143ed5a7 b474bfb4 84550fd0 8892a5f9 a3d9764d d170f9e7 a8efb82c ba84feed \
    e6d2c9c4 568b0a1a e7daac06 8b7ec14a e317a84c 1738b712 d635c3ce 892aa55d b11c944f 82f3c7f3 45c55f75 7b5d7e95 ee1dc314 \
    2f281512 398c5175 2484ee33 aca282df c623b8b7 dac8fe5c d198f506 d5593203 98e1f756 eac4b9a0 70c19be0 83040958 cab0b1ff \
    ad799b8f 91670605 6cdc7598 57446fcb ffd1fd45 8f3345f3 c70e72a0 c655c9f3 715a6a9a c6eb6a50 9be6e1cc 08067ab9 \
    19c224d0 8fca1705 417b5012 13fb2591 4195d010 4a4b8ad4 31753c91 882cff86 96caad66 4c9cfe90 75027576 d9cae19e ba4cab6e \
    801a02c4 0ab82965 7a4d2902 3bf47226 d8efe917 dabaf3c8 fb841cea cb31ae9d 75b740f5 f2f44f7e e0cad0a1 761ad3a8 a135e2a3 \
    8b07afa8 cf255918 d6f360e8 d2270a71 c3ddbc6e 099bf0f9 aadb986f 6532544a 4908fba7 9b177ead 1ccc15b7";

/// Examples that are known to differ, with the reason.
const DIFFERENT: [(&str, &str); 3] = [
    ("64f07f1b", "--help shows our own help"),
    ("c61ab8e4", "in a dry run, --halt counts no job as having succeeded"),
    ("e9127aa0", "a dry run prints the commands also with --results"),
];

struct Example {
    hash: String,
    code: String,
    /// The arguments of each call of `parallel`.
    calls: Vec<Vec<String>>,
}

#[derive(Debug, PartialEq)]
enum Verdict {
    AgreesWhenRun,
    AgreesWhenDry,
    /// Both refuse it here, as for a file that does not exist.
    FailsInBoth,
    Needs(String),
    Differs(String),
}

fn examples() -> Vec<Example> {
    let block = Regex::new(r"(?s)<pre><code>(.*?)</code></pre>").unwrap();
    // A call ends at the first operator outside quotes.
    let call = r#"(?m)(?:^|[|;(]|^\$|time|sudo) *parallel +((?:\\(?s:.)|'[^']*'|"(?:\\(?s:.)|[^"\\])*"|[^\\'"|;&<>()\n])+)"#;
    let call = Regex::new(call).unwrap();
    let mut examples = BTreeMap::new();
    for page in PAGES.map(|page| format!("/usr/share/doc/parallel/{page}.html")) {
        let text = std::fs::read_to_string(&page).unwrap_or_else(|error| panic!("{page}: {error}"));
        for found in block.captures_iter(&text) {
            let entities = [("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&#39;", "'"), ("&amp;", "&")];
            let code =
                entities.iter().fold(found[1].to_owned(), |code, (entity, text)| code.replace(entity, text));
            let calls: Vec<_> =
                call.captures_iter(&code).filter_map(|found| shlex::split(&found[1])).collect();
            let hash = format!("{:x}", Sha256::digest(&found[1]))[..8].to_owned();
            if !calls.is_empty() {
                examples.insert(hash.clone(), Example { hash, code, calls });
            }
        }
    }
    examples.into_values().collect()
}

/// A folder in which `parallel` is this program.
struct Sandbox<'h>(World, &'h Path);

impl<'h> Sandbox<'h> {
    fn new(program: &str, example: &Example, home: &'h Path) -> Self {
        let world = World::without_server();
        let numbers = |last: u32| (1..=last).map(|number| format!("{number}\n")).collect::<String>();
        for (name, text) in [
            ("abc-file", "A\nB\nC\n".into()),
            ("def-file", "D\nE\nF\n".into()),
            ("abc0-file", "A\0B\0C\0".into()),
            ("abc_-file", "A_B_C_".into()),
            ("tsv-file.tsv", "f1\tf2\nA\tB\nC\tD\n".into()),
            ("fixedlen", "HHHHAAABBBCCC".into()),
            ("num_%header", format!("%one\n%two\n{}", numbers(10))),
            ("num8", numbers(8)),
            ("num128", numbers(128)),
        ] {
            world.write(name, text);
        }
        if example.code.contains("num1000000") {
            world.write("num1000000", numbers(500_000));
        }
        // -k makes the output comparable.
        let shim = world.write("../bin/parallel", format!("#!/bin/sh\nexec {program} -k -j2 \"$@\"\n"));
        std::fs::set_permissions(shim, PermissionsExt::from_mode(0o755)).unwrap();
        Self(world, home)
    }

    fn run<'a>(&self, words: impl IntoIterator<Item = &'a str>, stdin: &str) -> Ran {
        let mut command = self.0.command("bwrap");
        command.args([
            "--ro-bind",
            "/",
            "/",
            "--dev",
            "/dev",
            "--proc",
            "/proc",
            "--tmpfs",
            "/run",
            "--bind",
        ]);
        command.arg(self.0.path("..")).arg("/tmp").arg("--ro-bind").arg(programs()).arg("/tmp/programs");
        command.arg("--bind").arg(self.1).arg("/tmp/home");
        command.args(["--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--chdir", "/tmp/here"]);
        command.args([
            "env",
            "-i",
            "PATH=/tmp/bin:/tmp/programs:/usr/bin:/bin",
            "HOME=/tmp/home",
            "PARALLEL_SHELL=/bin/bash",
        ]);
        Ran::of(command.args(["timeout", "-sKILL", "100"]).args(words), stdin.as_bytes())
    }
}

fn compare(example: &Example, home: &Path) -> Verdict {
    let [ours, theirs] =
        ["space parallel", "/usr/bin/parallel"].map(|program| Sandbox::new(program, example, home));
    let differs = |ours: &Ran, theirs: &Ran| {
        let shown = |ran: &Ran| {
            format!(
                "{:?} {:.300?} {:.200?}",
                ran.code,
                ran.stdout.chars().take(300).collect::<String>(),
                ran.stderr
            )
        };
        // After a mistake in its options, GNU parallel prints its usage.
        (ours.code != theirs.code
            || ours.stdout != theirs.stdout
                && !(ours.code == Some(255) && theirs.stdout.starts_with("Usage:")))
        .then(|| Verdict::Differs(format!("ours:   {}\ntheirs: {}", shown(ours), shown(theirs))))
    };
    if REVIEWED.contains(&example.hash) {
        let [our_run, their_run] =
            [&ours, &theirs].map(|sandbox| sandbox.run(["bash", "-c", &example.code], ""));
        assert!(!their_run.stderr.starts_with("bwrap:"), "{their_run:?}");
        let same_files = files(&ours.0.path("")) == files(&theirs.0.path(""));
        let verdict = if same_files { Verdict::AgreesWhenRun } else { Verdict::Differs("the files".into()) };
        return differs(&our_run, &their_run).unwrap_or(verdict);
    }
    let dry = |sandbox: &Sandbox, call: &[String]| {
        let end = if call.iter().any(|word| word == "-0") { "\0" } else { "\n" };
        // Which slot GNU parallel gives to a job depends on timing, so the job's number stands in for it.
        let call: Vec<_> = call.iter().map(|word| word.replace("{%}", "{#}")).collect();
        let words = ["parallel", "--dry-run"].into_iter().chain(call.iter().map(String::as_str));
        sandbox.run(words, &["one.txt", "dir/two words.tar.gz", "it's", ""].join(end))
    };
    // GNU parallel never sees a call that we refuse, since some of those options act even in a dry run.
    let our_runs: Vec<_> = example.calls.iter().map(|call| dry(&ours, call)).collect();
    let refusal = Regex::new(
        r"GNU parallel's (\S+) is not supported|(\{= =\})|(--results as one \w+)|(-\S+) is not an option",
    )
    .unwrap();
    if let Some(found) = our_runs.iter().find_map(|ran| refusal.captures(&ran.stderr)) {
        return Verdict::Needs(found.iter().skip(1).flatten().next().unwrap().as_str().into());
    }
    let difference =
        example.calls.iter().zip(&our_runs).find_map(|(call, ran)| differs(ran, &dry(&theirs, call)));
    let has_failed = our_runs.iter().any(|ran| ran.code != Some(0));
    difference.unwrap_or(if has_failed { Verdict::FailsInBoth } else { Verdict::AgreesWhenDry })
}

#[test]
#[ignore = "needs GNU parallel with its documents, and bubblewrap"]
fn the_examples_of_gnu_parallel_give_the_same() {
    let examples = examples();
    let home = gnu_home();
    let verdicts = map_in_threads(&examples, |example| compare(example, home.path()));
    let count = |wanted: Verdict| verdicts.iter().filter(|verdict| **verdict == wanted).count();
    let (mut needs, mut different) = (BTreeMap::<_, u32>::new(), BTreeSet::new());
    for (example, verdict) in examples.iter().zip(&verdicts) {
        match verdict {
            Verdict::Needs(option) => *needs.entry(option).or_default() += 1,
            Verdict::Differs(how) => {
                println!("{} differs:\n{}\n{how}\n", example.hash, example.code);
                different.insert(example.hash.as_str());
            }
            _ => {}
        }
    }
    let (run, dry, failing) =
        (count(Verdict::AgreesWhenRun), count(Verdict::AgreesWhenDry), count(Verdict::FailsInBoth));
    println!(
        "Of {} examples, {run} agree when run and {dry} in a dry run; {failing} fail in both.",
        examples.len()
    );
    println!("{} differ, and {} need: {needs:?}", different.len(), needs.values().sum::<u32>());
    assert!(different.iter().all(|hash| DIFFERENT.iter().any(|(known, _)| known == hash)), "{different:?}");
    assert!(run >= 80 && dry >= 50, "too few examples were found; has the package changed?");
}
