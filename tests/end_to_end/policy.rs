//! What a site allows, and as whom it runs jobs.

use crate::callers::ACCOUNTS;
use serde_json::json;
use space_client::JobSpec;
use test_support::world::{Process, Ran, World};

fn with_users() -> World {
    let world = World::new();
    for (name, role) in [("ann", "user"), ("bob", "user"), ("cy", "user"), ("site", "taker")] {
        world.enrol(name, &format!("--role {role}"));
    }
    world
}

fn taker(world: &World, access: &str, site: &str) -> Process {
    world.write("policy.toml", site);
    let mut command = world.command("job-taker");
    command.args(["--access", &format!("{access}.toml"), "--config", "policy.toml", "--cpus", "2"]);
    world.taker_as("t", command.env("HOME", world.path("home")))
}

fn refused_start(world: &World, site: &str) -> Ran {
    world.write("policy.toml", site);
    world.sh_as("site", "job-taker --config policy.toml")
}

/// Asserts that a job with these options stays queued, and that `space why` has these words.
#[track_caller]
fn stays(world: &World, user: &str, options: &str, words: &str) {
    let why = world
        .sh_as(user, &format!("space submit {options} >&2 && space why last && space status last --json"))
        .ok();
    assert!(why.contains(words) && why.contains(r#""new":1"#), "{why}");
}

/// Writes a job that sends a file to this path, and returns its file's name.
fn delivery(world: &World, path: &str) -> String {
    let mut spec = JobSpec::shell("echo >x");
    spec.files
        .outputs
        .push(serde_json::from_value(json!({ "name": "x", "target": format!("file://{path}") })).unwrap());
    world.write("delivery.jsdl", space_model::jsdl::write(&spec).to_string())
}

#[test]
fn a_personal_taker_runs_only_its_owners_jobs() {
    let world = with_users();
    for owner in ["ann", "admin"] {
        world.write("admin.toml", toml::to_string(&world.access()).unwrap());
        let _taker = taker(&world, owner, "");
        stays(&world, "bob", "-- true", "taker");
        world.sh_as(owner, "space run -- true").ok();
    }
    assert!(!world.sh_as("bob", "space jobs").ok().contains("DONE"));
}

#[test]
fn a_taker_for_many_must_say_how_it_keeps_them_apart() {
    let world = with_users();
    refused_start(&world, "").ends(3, "shared_account");
    refused_start(&world, "shared_account = true\naccounts.ann = 'x'").ends(2, "keep one");
    let _taker = taker(&world, "site", "shared_account = true\nowners = ['ann', 'bob']");
    stays(&world, "cy", "-- true", "cy");
    world.write("in", "x".repeat(100_000));
    for user in ["ann", "bob"] {
        world.sh_as(user, "space run --input in -- cat in | cmp - in").ok();
    }
}

#[test]
fn a_site_can_allow_only_its_applications_within_its_limits() {
    let world = with_users();
    let site = "applications_only = true\napplications = { Echo = 'echo', Nap = 'sleep' }\nlimits = { time = '1s', cpus = 1 }";
    let _taker = taker(&world, "ann", site);
    for options in ["-- sh", "--app Echo --env LD_PRELOAD=x", "--app Echo --setup id"] {
        stays(&world, "ann", options, "own program");
    }
    stays(&world, "ann", "--app Date", "Date");
    stays(&world, "ann", "--app Echo --input file:///etc/hostname", "file");
    stays(&world, "ann", "--app Echo --cpus 2", "more cores than 1");
    stays(&world, "ann", "--app Echo --time 2s", "more time than 1s");
    assert_eq!(world.sh_as("ann", "space run --app Echo -- '$(id)'").ok(), "$(id)\n");
    world.sh_as("ann", "space run --app Nap -- 600").ends(1, "time");
}

#[test]
fn staging_keeps_off_the_takers_own_files() {
    let world = with_users();
    let key = world.write("home/.ssh/id", "secret");
    let (_taker, open) = (taker(&world, "ann", ""), world.write("open", "fine\n"));
    assert_eq!(world.sh_as("ann", &format!("space run --input file://{open}=x -- cat x")).ok(), "fine\n");
    world.sh("ln -s ann.toml link").ok();
    let own = ["ann.toml", "link", "policy.toml", "../jobspace/access.toml"]
        .map(|name| world.path(name).display().to_string());
    for path in own.iter().chain([&key, &"/proc/self/environ".into()]) {
        let before = std::fs::read(path).unwrap();
        for options in [format!("--input file://{path}=x -- cat x"), delivery(&world, path)] {
            world.sh_as("ann", &format!("space run --site-retries 0 {options}")).ends(1, "does not allow");
        }
        assert_eq!(std::fs::read(path).unwrap(), before);
    }
}

#[test]
fn under_a_shared_account_staging_reaches_neither_files_nor_loopback() {
    let world = with_users();
    let _taker = taker(&world, "site", "shared_account = true");
    let (open, port) = (world.write("open", ""), world.address.port());
    for uri in [format!("{}/healthz", world.access().url), format!("http://localhost:{port}/healthz")] {
        world
            .sh_as("ann", &format!("space run --site-retries 0 --input {uri}=x -- true"))
            .ends(1, "own machine");
    }
    stays(&world, "ann", &format!("--input file://{open}=x -- true"), "file");
}

#[test]
#[ignore = "needs nginx"]
fn web_transfers_keep_to_the_sites_authority_limits_and_hosts() {
    let (world, address) = (with_users(), test_support::world::own_address());
    crate::authority::Authority::new(&world, "ca").issue(&world, "web", address.ip());
    let lines =
        "ssl_certificate web.pem; ssl_certificate_key web.key; root web; location /slow { limit_rate 1; }";
    let _nginx = world.nginx_with(address, "ssl", lines);
    for (name, bytes) in [("small", 9), ("large", 1025), ("slow", 999)] {
        world.write(&format!("web/{name}"), "x".repeat(bytes));
    }
    let fetch =
        |url: String| world.sh_as("ann", &format!("space run --site-retries 0 --input {url} -- true"));
    let plain = taker(&world, "ann", "");
    fetch(format!("https://{address}/small")).ends(1, "--ca");
    drop(plain);

    let site = format!(
        "shared_account = true\nlimits = {{ time = '2s', file_size = '1K' }}\nstaging.hosts = ['{}']\ntags = ['strict']",
        address.ip()
    );
    let mut command = world.command("job-taker");
    command.args(["--access", "site.toml", "--ca", "ca.pem", "--config", &world.write("strict.toml", site)]);
    let _strict = world.taker_as("strict", &mut command);
    fetch(format!("https://{address}/small --tag strict")).ok();
    fetch(format!("https://{address}/large --tag strict")).ends(1, "limit of 1K");
    fetch(format!("https://{address}/slow --tag strict")).ends(1, "time limit of 2s");

    let mut command = world.command("job-taker");
    command.args([
        "--access",
        "site.toml",
        "--tag",
        "proxied",
        "--config",
        &world.write("proxied.toml", "shared_account = true"),
    ]);
    let _proxied = world
        .taker_as("proxied", command.env("HTTP_PROXY", "http://localhost:1").env("NO_PROXY", "localhost"));
    fetch(format!("http://localhost:{}/x --tag proxied", address.port())).ends(1, "own machine");
}

#[test]
#[ignore = "needs root, and the accounts that .ci/run creates"]
fn each_owner_runs_and_stages_as_their_own_account() {
    let world = with_users();
    refused_start(&world, "accounts.ann = 'root'").ends(2, "is root");
    refused_start(&world, "accounts.ann = 'jobspace-none'").ends(2, "no account");
    world.sh("chmod 755 ..; chmod 644 site.toml").ok();
    refused_start(&world, ACCOUNTS).ends(2, "can read the taker's secret");
    world.sh("chmod 600 site.toml; mkdir -m 700 anns; echo hers >anns/x; chown -R jobspace-a anns; mkdir -m 777 all").ok();
    let (_taker, here) = (taker(&world, "site", ACCOUNTS), world.path("").display().to_string());
    let run = |user, options: &str| world.sh_as(user, &format!("space run --site-retries 0 {options}"));

    world.write("in", "input\n");
    for (user, account) in [("ann", "jobspace-a"), ("bob", "jobspace-b"), ("ann", "jobspace-a")] {
        let told =
            run(user, "--input in --shell -- 'id -un; id -Gn; echo $USER; stat -c %U .; cat in; touch new'")
                .ok();
        let groups = world.sh(&format!("id -Gn {account}")).ok();
        assert_eq!(told, format!("{account}\n{groups}{account}\n{account}\ninput\n"));
    }
    stays(&world, "cy", "-- true", "cy");

    let fetch = format!("--input file://{here}anns/x=x -- cat x");
    assert_eq!(run("ann", &fetch).ok(), "hers\n");
    run("bob", &fetch).ends(1, "Permission denied");
    run("bob", &format!("--output x -- ln -s {here}anns/x x")).ends(1, "x");
    run("ann", "--input file:///home/jobspace-a/.ssh/id -- true").ends(1, "hidden in a home");
    let deliver = delivery(&world, &format!("{here}anns/y"));
    run("bob", &deliver).ends(1, "Permission denied");
    run("ann", &deliver).ok();
    assert_eq!(world.sh("stat -c %U anns/y").ok(), "jobspace-a\n");

    let script = format!("echo $$ $PWD >{here}all/job; {}", world.gate("go"));
    world.sh_as("ann", &format!("space submit --input in --shell -- '{script}'")).ok();
    let job = world.words("all/job", 2);
    for command in [format!("kill {}", job[0]), format!("cat {}/in", job[1]), "kill $PPID".into()] {
        run("bob", &format!("--shell -- '{command}'")).ends(1, "");
    }
    assert_eq!(run("bob", &format!("--shell -- 'grep -rls input {here}../tmp; true'")).ok(), "");
    world.write("go", "");
    world.sh_as("ann", "space wait last").ok();
}

#[test]
#[ignore = "needs bubblewrap"]
fn the_manuals_wrapper_encloses_each_job() {
    let world = with_users();
    let manual =
        std::fs::read_to_string(format!("{}/docs/operating/sites.md", test_support::world::REPOSITORY))
            .unwrap();
    let wrapper = manual.split("```toml\n").find(|block| block.starts_with("wrapper")).unwrap();
    let _taker =
        taker(&world, "site", &format!("shared_account = true\n{}", wrapper.split("```").next().unwrap()));
    let run = |options: &str| world.sh_as("ann", &format!("space run --site-retries 0 {options}"));
    world.write("in", "input\n");
    assert_eq!(
        run("--input in --env 'A=a \"b' --output out --into got --shell -- 'cat in; echo $A; cp in out'")
            .ok(),
        "input\na \"b\n"
    );
    assert_eq!(world.sh("find got -name out -exec cat {} +").ok(), "input\n");
    run(&format!("-- cat {}", world.path("site.toml").display())).ends(1, "No such file");
    run("-- touch /usr/x").ends(1, "Read-only");
    assert_eq!(
        run("--shell -- 'grep -ls job-taker /proc/*/comm; tail -n +3 /proc/net/dev | grep -c lo:'").ok(),
        "1\n"
    );
    let patient = run("--time 1s --shell -- 'trap \"sleep 0.5; echo cleaned\" TERM; sleep 600 & wait'");
    assert_eq!(patient.ends(1, "time").stdout, "cleaned\n");
    run("--cwd /var -- true").ends(1, "126");
}
