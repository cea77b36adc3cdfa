//! The commands of the README and of the first steps, as they are printed, and the manual's links.

use std::path::Path;
use test_support::world::{REPOSITORY, World};

fn page(name: &str) -> String {
    std::fs::read_to_string(format!("{REPOSITORY}/{name}")).unwrap()
}

/// Runs a page's blocks of shell, each among the files that it speaks of, and returns what they print.
fn follow(name: &str) -> Vec<String> {
    let text = page(name);
    let blocks = text.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap());
    blocks
        .map(|block| {
            let world = World::without_server();
            for name in ["ligands/a.pdbqt", "ligands/b.pdbqt", "receptor.pdbqt", "data/a.txt"] {
                world.write(name, format!("{name}\n"));
            }
            world.write("dock.sh", "#!/bin/sh\ncat receptor.pdbqt \"$1\"");
            world.write("examples/date.jsdl", page("examples/date.jsdl"));
            // The tests' own build stands in for cargo's, a loopback address for the usual one, and a folder for the other machine.
            let block = block
                .replace("cargo run --release --", "space")
                .replace("0.0.0.0:7878", &format!("{} --tls", world.address));
            let block =
                block.replace("space-server &", &format!("space-server --listen {} &", world.address));
            let set_up = r#"export HOME=$PWD; unset XDG_DATA_HOME; chmod +x dock.sh; mkdir node
                trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
                cargo() { :; }; scp() { cp "$1" node; }; ssh() { shift; cd node; HOME=$PWD exec "$@"; }"#;
            world.write("block", format!("set -e\n{set_up}\n{block}"));
            world.sh("bash block").ok()
        })
        .collect()
}

#[test]
fn the_commands_of_the_readme_work() {
    let printed = follow("README.md");
    assert_eq!(printed[0].lines().count(), 100);
    assert!(
        printed[2].starts_with("receptor.pdbqt\nligands/a.pdbqt\nreceptor.pdbqt\nligands/b.pdbqt\nhttp://"),
        "{printed:?}"
    );
}

#[test]
fn the_commands_of_the_first_steps_work() {
    let printed = follow("docs/guide/first-steps.md");
    assert!(printed[0].contains("job 10\n") && printed[0].contains("1 data/a.txt"), "{printed:?}");
    assert!(printed[1].contains("\n100: 2 2 5 5\n") && printed[2].ends_with("hello\n"), "{printed:?}");
}

#[test]
fn every_link_leads_somewhere_and_every_page_is_listed() {
    let files = walkdir::WalkDir::new(format!("{REPOSITORY}/docs")).into_iter().flatten();
    let files = files.filter(|entry| entry.file_type().is_file());
    let mut pages: Vec<_> =
        files.map(|entry| entry.path().strip_prefix(REPOSITORY).unwrap().display().to_string()).collect();
    pages.iter().for_each(|name| assert!(page("README.md").contains(name), "{name}"));
    pages.retain(|name| name.ends_with(".md"));
    let anchor = |heading: &str| {
        heading
            .trim_start_matches(['#', ' '])
            .to_lowercase()
            .replace(' ', "-")
            .replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    for name in pages.iter().map(String::as_str).chain(["README.md"]) {
        for link in page(name).split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { name.into() } else { Path::new(name).with_file_name(file) };
            assert!(
                link.starts_with("https:") || Path::new(REPOSITORY).join(&target).exists(),
                "{name}: {link}"
            );
            let has_heading = || {
                page(target.to_str().unwrap())
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            assert!(heading.is_empty() || has_heading(), "{name}: {link}");
        }
    }
}
