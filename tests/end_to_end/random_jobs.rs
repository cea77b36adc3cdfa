//! Random values go into a job that leaves a random tree, and all must be as if the command had been run directly.

use fastrand::Rng;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use test_support::world::{Ran, World};

const PIECES: [&str; 24] = [
    "a", "B", "7", " ", "  ", "-", ".", "'", "\"", "\\", "$x", "`", "*", "?", "[", "{}", "{#}", "%s", "é",
    "日", ";", "&", "#", "\t",
];
const NAMES: [&str; 4] = ["stdout.stream", ".hidden", "files-1.tar.zst", "-rf"];

fn text(random: &mut Rng) -> String {
    (0..random.usize(1..6)).map(|_| PIECES[random.usize(..PIECES.len())]).collect()
}

/// A new name in a folder, as a word of Bash.
fn name(random: &mut Rng, number: usize) -> String {
    let mut bytes = match NAMES.get(number) {
        Some(name) => name.to_string(),
        None => format!("{}{number}", text(random)),
    }
    .into_bytes();
    bytes.extend(
        [&b""[..], b"", b"\n", b"\xe9", b"\x1b[0m"][if number < NAMES.len() { 0 } else { random.usize(..5) }],
    );
    format!("$'{}'", bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>())
}

/// Code that makes files, folders and links, and gives each a mode and a time.
fn script(random: &mut Rng) -> String {
    let (mut code, mut folders, mut files) = (String::from("set -e\n"), vec![".".to_owned()], Vec::new());
    for number in 0..25 {
        let path = format!("{}/{}", folders[random.usize(..folders.len())], name(random, number));
        code += &match random.u8(..6) {
            0 => {
                folders.push(path.clone());
                format!("mkdir -m {} {path}\n", ["755", "700", "750"][random.usize(..3)])
            }
            1 if !files.is_empty() => format!("ln -sr {} {path}\n", files[random.usize(..files.len())]),
            _ => {
                files.push(path.clone());
                let (size, mode) = (
                    [0, 1, 8192, 8193, 300_000][random.usize(..5)],
                    ["644", "600", "755", "444", "4755", "666"][random.usize(..6)],
                );
                let time = format!("{}.{:09}", random.u32(..2_000_000_000), random.u32(..1_000_000_000));
                format!(
                    "head -c {size} <(yes -- \"$1\"{number}) >{path}; chmod {mode} {path}; touch -d @{time} {path}\n"
                )
            }
        };
    }
    code
}

/// The mode of all below a folder, less a umask of 022 and setuid, and each file's time and content.
fn tree(root: &Path) -> BTreeMap<OsString, String> {
    let entries = walkdir::WalkDir::new(root).min_depth(1).follow_links(true).into_iter().map(Result::unwrap);
    let describe = |entry: walkdir::DirEntry| {
        let metadata = entry.metadata().unwrap();
        let file = std::fs::read(entry.path())
            .ok()
            .map(|bytes| (metadata.modified().unwrap(), xxhash_rust::xxh3::xxh3_64(&bytes)));
        (entry.path().strip_prefix(root).unwrap().into(), format!("{:o} {file:?}", metadata.mode() & 0o755))
    };
    entries.map(describe).filter(|(name, _)| name != "stdout" && name != "stderr").collect()
}

#[test]
fn a_job_leaves_what_its_command_does_when_run_directly() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    for seed in 0..6 {
        let mut random = Rng::with_seed(seed);
        world.write("make.sh", script(&mut random));
        let values: Vec<String> = (0..2).map(|_| format!("<{}>", text(&mut random))).collect();
        world.write("values", values.join("\n"));
        let (place, into) = (if seed % 2 == 0 { "--local" } else { "" }, format!("r{seed}"));
        let code = r#"bash make.sh {}; printf "%s\n" {} "{}"; cat <<END
{}
END"#;
        let run = format!(
            "umask 022; space run {place} --into {into} --input make.sh --each-line values --shell -- '{code}'"
        );
        let printed = world.sh(&run).ok();
        assert_eq!(printed, values.iter().map(|value| format!("{value}\n").repeat(3)).collect::<String>());
        for (index, value) in (1..).zip(&values) {
            let direct = format!("direct{seed}.{index}");
            let line = format!("mkdir {direct}; cd {direct}; bash ../make.sh \"$0\"");
            Ran::of(world.command("sh").args(["-c", &line, value]), b"").ok();
            let (expected, fetched) = (tree(&world.path(&direct)), world.path(&format!("{into}/{index}")));
            assert_eq!(expected.len(), 25);
            assert_eq!(tree(&fetched), expected, "seed {seed}");
        }
        assert_eq!(world.sh(&format!("find {into} -type l -o -perm /6022")).ok(), "");
    }
}
