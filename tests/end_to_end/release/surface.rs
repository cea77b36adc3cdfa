//! Checks that the routes, commands, keys and client code which a release's manual shows still work.

use super::{read, releases};
use serde_json::Value;
use std::collections::BTreeSet;
use test_support::world::{REPOSITORY, Ran, World, cargo};

type Facts = BTreeSet<String>;

/// Compares what `facts` finds in the current text and in each release's.
fn assert_none_gone(part: &str, current: &str, facts: impl Fn(&str) -> Facts) {
    for release in releases(part, |release| std::fs::write(release.join(part), current).unwrap()) {
        let (old, new) = (facts(&read(&release, part)), facts(current));
        let gone: Vec<_> = old.difference(&new).collect();
        assert!(old.len() > 90 && gone.is_empty(), "{} promised {gone:#?}", release.display());
    }
}

fn lines(text: &str) -> Facts {
    text.lines().map(String::from).collect()
}

/// Each value with the path to it. What is required is one fact, since more of that breaks callers too.
fn flatten(value: &Value, path: &str, facts: &mut Facts) {
    match value {
        Value::Object(object) => {
            if object.contains_key("properties") || object.contains_key("responses") {
                let parameters = value["parameters"].as_array().into_iter().flatten();
                let needed = parameters
                    .filter(|parameter| parameter["required"] == true)
                    .map(|parameter| &parameter["name"]);
                facts.insert(format!(
                    "{path} requires {} {:?}",
                    value["required"],
                    needed.collect::<Vec<_>>()
                ));
            }
            let is_prose = |key: &str, value: &Value| {
                value.is_string() && ["description", "summary", "version"].contains(&key)
            };
            for (key, value) in object.iter().filter(|(key, value)| !is_prose(key, value)) {
                facts.insert(format!("{path}/{key}"));
                flatten(value, &format!("{path}/{key}"), facts);
            }
        }
        Value::Array(list) => {
            for item in list {
                flatten(item, &format!("{path}/{}", item["name"].as_str().unwrap_or("*")), facts);
            }
        }
        _ => _ = facts.insert(format!("{path} = {value}")),
    }
}

#[test]
fn no_route_or_key_is_gone() {
    assert_none_gone("openapi.json", &format!("{}\n", space_server::openapi()), |text| {
        let mut facts = Facts::new();
        flatten(&serde_json::from_str(text).unwrap(), "", &mut facts);
        // A job's cores and GPUs were integers in 0.1.0, and are numbers now. Whole amounts are still written as integers.
        for schema in ["JobSpec", "Submission", "SubmittedJob"] {
            for key in ["cpus", "gpus"] {
                facts.retain(|fact| {
                    !fact.starts_with(&format!("/components/schemas/{schema}/properties/{key}/"))
                });
            }
        }
        facts
    });
}

fn help_of_all(world: &World, command: &str) -> String {
    // The `-h` of these has only the common options.
    let flag = if ["space run", "space submit", "space call"].contains(&command) { "--help" } else { "-h" };
    let help = world.sh(&format!("{command} {flag}")).ok();
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let verbs = listed
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|verb| !["", "help"].contains(verb));
    let below: String = verbs.map(|verb| help_of_all(world, &format!("{command} {verb}"))).collect();
    format!("$ {command}\n{help}\n{below}")
}

/// Each command, and each of its flags and their possible values, on a line of its own.
fn commands_and_flags(help: &str) -> Facts {
    let (mut facts, mut command) = (Facts::new(), "");
    let unwrapped = help.replace(&format!("\n{:9}", ""), " ");
    for line in unwrapped.lines() {
        let words = line.split_whitespace().collect::<Vec<_>>().join(" ");
        let values = words.split_once("[possible values: ").map(|(_, values)| values.split([',', ' ', ']']));
        facts.extend(values.into_iter().flatten().map(|value| format!("{command} takes {value}")));
        if let Some(name) = line.strip_prefix("$ ") {
            command = name;
            facts.insert(name.into());
        } else if line.starts_with("  -") || line.starts_with("      --") {
            let synopsis = line.trim().split("  ").next().unwrap();
            let flags = synopsis.split([',', ' ', '[']).filter(|word| word.starts_with('-'));
            facts.extend(flags.map(|flag| format!("{command} {flag}")));
        }
    }
    facts
}

#[test]
fn no_command_or_flag_of_the_manual_is_gone() {
    let world = World::without_server();
    // Batch scripts that are still queued call the last.
    let programs = ["space", "space-server", "job-taker", "job-taker inside"];
    let current = commands_and_flags(&programs.map(|program| help_of_all(&world, program)).concat());
    let record = |release: &std::path::Path| {
        let manual =
            world.sh(&format!("cd {REPOSITORY}; cat README.md docs/*.md docs/*/*.md examples/*.sh")).ok();
        let words: BTreeSet<_> =
            manual.split(|c: char| !c.is_alphanumeric() && c != '-').chain(["inside"]).collect();
        let shown = current
            .iter()
            .filter(|fact| words.contains(fact.rsplit(' ').next().unwrap()) && !fact.ends_with(' '));
        std::fs::write(
            release.join("commands.txt"),
            shown.map(|fact| format!("{fact}\n")).collect::<String>(),
        )
        .unwrap();
    };
    for release in releases("commands.txt", record) {
        let promised = lines(&read(&release, "commands.txt"));
        let gone: Vec<_> = promised.difference(&current).collect();
        assert!(promised.len() > 90 && gone.is_empty(), "{} promised {gone:#?}", release.display());
    }
}

#[test]
fn no_key_of_a_site_file_or_the_server_s_is_gone() {
    let (world, mut current) = (World::without_server(), String::new());
    let site = ["", "limits.", "staging.", "staging.schemes.x.", "batch.", "pilots.", "commands."];
    for (program, tables) in
        [("job-taker", &site[..]), ("space-server", &["", "oidc.", "client_certificates."])]
    {
        for table in tables {
            // The refusal of an unknown key lists the known ones.
            world.write("file", format!("{table}unheard = 1"));
            let said = world.sh(&format!("{program} --config file")).stderr;
            let (_, known) = said.split_once("`unheard`, expected").unwrap_or_else(|| panic!("{said}"));
            let keys = known.lines().next().unwrap().split('`').skip(1).step_by(2);
            current.extend(keys.map(|key| format!("{program} {table}{key}\n")));
        }
    }
    assert_none_gone("keys.txt", &current, lines);
}

/// Each is run with `--json`, in this order. Batch 1 has a failure, and batch 2 never starts.
const WITH_JSON: [&str; 30] = [
    "submit --dry-run in.toml",
    "run --name n --range 0-1 --shell -- 'echo >out; echo oops >&2; exit {}'",
    "submit --tag none --after 1.1 in.toml",
    "wait 1.1",
    "status",
    "status 2",
    "jobs 1",
    "why 1",
    "why 2",
    "fetch 1 --into out",
    "goal 2 --budget 9",
    "hold 2",
    "events 1",
    "takers",
    "usage",
    "data put kept in.toml",
    "data list",
    "tuple write note.xml",
    "tuple count --explain note.xml",
    "tuple take --lease 1m note.xml",
    "spaces list",
    "token create ann --role user --expires 1d",
    "token list",
    "quota list",
    "whoami",
    "profile list",
    "audit",
    "dashboard",
    "simulate trace.swf --sites 4",
    "takers drain t",
];

fn keys(value: &Value, path: &str, facts: &mut Facts) {
    for (key, value) in value.as_object().into_iter().flatten() {
        facts.insert(format!("{path} {key}\n"));
        keys(value, &format!("{path} {key}"), facts);
    }
    value.as_array().into_iter().flatten().for_each(|item| keys(item, path, facts));
}

#[test]
fn no_key_that_a_command_prints_is_gone() {
    let mut world = World::new();
    world.env.push(("XDG_CONFIG_HOME".into(), world.path("config").display().to_string()));
    let _taker = world.taker("t", &[]);
    world.write("in.toml", "[[step]]\nname = 'a'\ncommand = 'true'");
    world.write("note.xml", "<note/>");
    world.write("trace.swf", "1 0 0 60 1 -1 -1 1 60 -1 1 1 1 1 1 1 -1 -1\n");
    world
        .sh("space quota set ann --queued 9 && space profile add here --access ../jobspace/access.toml")
        .ok();
    let mut facts = Facts::new();
    for command in WITH_JSON {
        let ran = world.sh(&format!("space --json {command}"));
        assert!(!ran.stdout.is_empty(), "{command}: {ran:?}");
        let verb: Vec<_> =
            command.split(' ').take_while(|word| word.chars().all(char::is_alphabetic)).take(2).collect();
        ran.json().iter().for_each(|line| keys(line, &format!("{}:", verb.join(" ")), &mut facts));
    }
    assert_none_gone("json.txt", &facts.into_iter().collect::<String>(), lines);
}

fn blocks<'a>(manual: &'a str, language: &str) -> Vec<&'a str> {
    manual
        .split(&format!("```{language}\n"))
        .skip(1)
        .map(|block| block.split("```").next().unwrap())
        .collect()
}

#[test]
#[ignore = "builds the client's dependencies a second time"]
fn a_project_with_the_client_alone_compiles_every_manual_and_finds_its_methods() {
    let (world, target) = (World::without_server(), format!("{REPOSITORY}/target/client-alone"));
    let current = std::fs::read_to_string(format!("{REPOSITORY}/docs/reference/rust-client.md")).unwrap();
    let record =
        |release: &std::path::Path| std::fs::write(release.join("rust-client.md"), &current).unwrap();
    let released: String =
        releases("rust-client.md", record).iter().map(|release| read(release, "rust-client.md")).collect();
    let manuals = current.clone() + &released;
    let dependencies = blocks(&current, "toml")[0].replace("../jobspace", REPOSITORY);
    world.write("Cargo.toml", format!("[package]\nname = 'mine'\nedition = '2024'\n{dependencies}"));
    world.write("Cargo.lock", std::fs::read(format!("{REPOSITORY}/Cargo.lock")).unwrap());
    for (number, example) in BTreeSet::from_iter(blocks(&manuals, "rust")).into_iter().enumerate() {
        world.write(&format!("src/bin/example{number}.rs"), example);
    }
    // Rustdoc finds a method by its name alone, where code would need its arguments.
    let rows = manuals.lines().filter(|line| line.starts_with("| "));
    let methods: BTreeSet<_> = rows.flat_map(|row| row.split('`').skip(1).step_by(2)).collect();
    let links =
        |method| format!("//! [space_client::Client::{method}] [space_client::blocking::Client::{method}]\n");
    assert!(methods.len() > 30);
    world.write("src/lib.rs", methods.into_iter().map(links).collect::<String>());
    let run = |arguments: &str| {
        let mut cargo = cargo();
        cargo.env("CARGO_TARGET_DIR", &target).env("RUSTDOCFLAGS", "-D warnings").current_dir(world.path(""));
        Ran::of(cargo.arg("--offline").args(arguments.split(' ')), b"").ok()
    };
    run("check");
    run("doc --no-deps --lib --package mine --package space-client");
    let tree = run("tree --prefix none");
    assert!(
        tree.contains("space-model")
            && !["space-server", "sled", "axum", "postgres"].iter().any(|name| tree.contains(name))
    );
}
