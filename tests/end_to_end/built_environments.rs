//! Environments that takers build with uv and micromamba, from an index and a channel on loopback.

use crate::callers::ACCOUNTS;
use test_support::batch_system::{HASTY, Instance};
use test_support::world::{Process, World};

/// Writes the wheels of `greeting` 1 and 2, and a conda channel with a package of that name.
const PACKAGES: &str = r##"import hashlib, io, json, os, sys, tarfile, zipfile
os.chdir(sys.argv[1])
os.makedirs("simple/greeting")
for version in "12":
    name, info = f"greeting-{version}-py3-none-any.whl", f"greeting-{version}.dist-info"
    with zipfile.ZipFile(f"simple/greeting/{name}", "w") as wheel:
        wheel.writestr("greeting.py", f"print('hello {version}')")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: greeting\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    print(f'<a href="{name}">{name}</a>', file=open("simple/greeting/index.html", "a"))
os.makedirs("channel/noarch")
index = {"name": "greeting", "version": "1", "build": "0", "build_number": 0, "depends": [], "subdir": "noarch"}
files = {"bin/greet": "#!/bin/sh\necho hello conda", "info/index.json": json.dumps(index), "info/files": "bin/greet"}
with tarfile.open("channel/noarch/greeting-1-0.tar.bz2", "w:bz2") as package:
    for name, text in files.items():
        entry = tarfile.TarInfo(name)
        entry.size, entry.mode = len(text), 0o755
        package.addfile(entry, io.BytesIO(text.encode()))
index["sha256"] = hashlib.sha256(open("channel/noarch/greeting-1-0.tar.bz2", "rb").read()).hexdigest()
index["size"] = os.path.getsize("channel/noarch/greeting-1-0.tar.bz2")
json.dump({"info": {"subdir": "noarch"}, "packages": {"greeting-1-0.tar.bz2": index}}, open("channel/noarch/repodata.json", "w"))
"##;

/// Serves the packages, and writes `1.txt` and `2.txt`, which ask for one version each. Returns the server's URL.
fn serve_packages(world: &World, address: std::net::SocketAddr) -> (Process, String) {
    world.write("web/.keep", "");
    world.sh(&format!("python3 {} web", world.write("packages.py", PACKAGES))).ok();
    let line =
        format!("exec python3 -m http.server --directory web --bind {} {}", address.ip(), address.port());
    let server = world.spawn(world.command("sh").args(["-c", &line]), "web.log");
    test_support::world::until("the index listens", || std::net::TcpStream::connect(address).ok());
    world.write("index.txt", format!("--index-url http://{address}/simple\n"));
    for version in [1, 2] {
        world.write(
            &format!("{version}.txt"),
            format!("\u{feff}-r index.txt  # ours\r\ngreeting=={version}\r\n"),
        );
    }
    (server, format!("http://{address}"))
}

/// A taker must not ask the package index of whoever runs the tests.
fn site(url: &str, more: &str) -> String {
    format!(
        "env = {{ UV_DEFAULT_INDEX = '{url}/simple', UV_PYTHON_DOWNLOADS = 'never', UV_PYTHON = '/usr/bin/python3' }}\n{more}"
    )
}

const GREET: &str = "-- python -c 'import greeting'";

#[test]
#[ignore = "needs uv, micromamba and Python"]
fn each_kind_of_file_is_built_once_and_a_failure_shows_one_log() {
    let world = World::new();
    let (_index, url) = serve_packages(&world, test_support::world::own_address());
    let _taker = world.site("t", &site(&url, "cpus = 3\nsoftware_cache = '1B'"));
    let run = |options: &str| world.sh(&format!("space run --environment {options}"));
    assert_eq!(run(&format!("1.txt --range 1-6 {GREET}")).ok(), "hello 1\n".repeat(6));
    assert_eq!(run("1.txt --shell -- 'ls -A; stat -c %a $VIRTUAL_ENV'").ok(), "555\n");
    assert_eq!(world.read("t.log").matches("preparing").count(), 1);
    run("1.txt -- pip list").ends(1, "No module named pip");
    let first = run("1.txt --shell -- 'echo $VIRTUAL_ENV'").ok();
    assert_eq!(run(&format!("2.txt {GREET}")).ok(), "hello 2\n");
    assert!(!std::path::Path::new(first.trim()).exists(), "the cache passes its bound");

    let project = format!(
        "[project]\nname = 'p'\nversion = '1'\ndependencies = ['greeting']\n[[tool.uv.index]]\nurl = '{url}/simple'\ndefault = true"
    );
    world.write("p/pyproject.toml", project);
    assert_eq!(run(&format!("p/pyproject.toml {GREET}")).ok(), "hello 2\n");
    world.sh(&format!("cd p && uv lock --no-cache --python /usr/bin/python3 --default-index {url}/simple --upgrade-package greeting==1")).ok();
    assert_eq!(run(&format!("p/uv.lock {GREET}")).ok(), "hello 1\n");
    world.sh("sed -i \"s/'greeting'/'greeting>1'/\" p/pyproject.toml").ok();
    assert_eq!(run(&format!("p/pyproject.toml {GREET}")).ok(), "hello 2\n");
    world.write(
        "environment.yml",
        format!("name: x\nchannels: [{url}/channel, nodefaults]\ndependencies: [greeting]\nvariables: {{WORD: \"it's $so\"}}"),
    );
    assert_eq!(run("environment.yml --shell -- 'greet; echo $WORD'").ok(), "hello conda\nit's $so\n");

    world.write("bad.txt", "-r index.txt\ngreeting==3");
    let failed = run(&format!("bad.txt --range 1-5 {GREET}")).ends(1, "its environment cannot be built");
    assert_eq!(failed.stderr.matches("No solution found").count(), 1, "{}", failed.stderr);
    assert_eq!(
        world
            .sh("space retry last --environment 2.txt && space wait last && space cat last.5")
            .stdout
            .lines()
            .last(),
        Some("hello 2")
    );
}

#[test]
fn files_that_a_taker_could_not_build_are_refused() {
    let world = World::new();
    for (text, words) in [
        ("-e .", "installs from this machine"),
        ("tool @ /wheels/tool-1-py3-none-any.whl", "installs from this machine"),
        ("dist/tool-1.tar.gz", "installs from this machine"),
        ("--find-links wheels", "installs from this machine"),
        ("-r ../x.txt", "outside its folder"),
        ("-rgone.txt", "gone.txt"),
    ] {
        world.write("requirements.txt", text);
        world.sh("space submit --environment requirements.txt -- true").ends(2, words);
    }
    for text in ["tool.uv.sources.tool.path = '/tool'", "project.dependencies = ['tool @ file:///tool']"] {
        world.write("pyproject.toml", text);
        world.sh("space submit --environment pyproject.toml -- true").ends(2, "installs from this machine");
    }
    world.write("pyproject.toml", "tool.poetry.dependencies.six = '*'");
    world.sh("space submit --environment pyproject.toml -- true").ends(2, "poetry export");
    world.sh("space submit --environment Pipfile -- true").ends(2, "takes a requirements.txt");
}

#[test]
#[ignore = "needs root, uv, Python, and the accounts jobspace-a and jobspace-b"]
fn a_build_has_its_owners_account_the_wrapper_and_only_the_allowed_hosts() {
    let (world, address) = (World::new(), test_support::world::own_address());
    // The accounts may not be able to reach the program where it is installed.
    world
        .sh("chmod 755 . .. ../tmp; mkdir bin; cp $(command -v uv) bin; touch wrapped; chmod 666 wrapped")
        .ok();
    let (_index, url) = serve_packages(&world, address);
    ["ann", "bob"].into_iter().for_each(|name| drop(world.enrol(name, "--role user")));
    let wrapper =
        format!("['sh', '-c', 'id -un >>{}; exec \"$@\"', 'wrapper']", world.path("wrapped").display());
    let more =
        format!("runtimes = ['uv']\nwrapper = {wrapper}\nstaging.hosts = ['{}']\n{ACCOUNTS}", address.ip());
    world.enrol("site", "--role taker");
    let path = format!("{}:{}", world.path("bin").display(), test_support::world::search_path());
    let mut command = world.command("job-taker");
    command
        .args(["--access", "site.toml", "--config", &world.write("t.site", site(&url, &more))])
        .env("PATH", path);
    let _taker = world.taker_as("t", &mut command);
    for user in ["ann", "bob", "ann"] {
        assert_eq!(world.sh_as(user, &format!("space run --environment 1.txt {GREET}")).ok(), "hello 1\n");
    }
    assert_eq!(world.words("wrapped", 5), ["a", "a", "b", "b", "a"].map(|name| format!("jobspace-{name}")));
    world.write(
        "other.txt",
        format!("greeting @ http://{}/greeting-1-py3-none-any.whl", world.address)
            .replace(&world.address.ip().to_string(), "localhost"),
    );
    world
        .sh_as("ann", &format!("space run --site-retries 0 --environment other.txt {GREET}"))
        .ends(1, "does not allow staging with the host");
}

#[test]
#[ignore = "needs root, Slurm, uv and Python"]
fn the_head_node_builds_for_pilots_and_batch_jobs_and_keeps_that_over_a_restart() {
    let slurm = Instance::start("slurm-up");
    let world = slurm.world(&[]);
    let (_index, url) = serve_packages(&world, test_support::world::own_address());
    for (name, mode) in [("north", "mode = 'pilot'\npilots.idle = '2s'"), ("south", "mode = 'direct'")] {
        for _ in 0..2 {
            let _head = world.site(name, &site(&url, &format!("backend = 'slurm'\n{mode}\n{HASTY}")));
            let printed =
                world.sh(&format!("space run --site {name} --range 1-2 --environment 1.txt {GREET}")).ok();
            assert_eq!(printed, "hello 1\nhello 1\n");
        }
        assert_eq!(world.read(&format!("{name}.log")).matches("preparing").count(), 1);
    }
}
