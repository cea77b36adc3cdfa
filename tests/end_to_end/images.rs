//! Jobs in containers of Docker, Podman and Apptainer, with images that are made here and a registry on loopback.

use crate::callers::{ACCOUNTS, taker_for_many};
use test_support::world::{Process, World, own_address, until};

/// A registry, and an image of BusyBox whose file `/version` has a word.
struct Registry<'a> {
    world: &'a World,
    image: String,
    _process: Process,
}

impl<'a> Registry<'a> {
    fn start(world: &'a World) -> Self {
        let address = own_address();
        let settings = format!(
            "version: 0.1\nlog: {{accesslog: {{disabled: true}}}}\nstorage: {{filesystem: {{rootdirectory: {}}}}}\nhttp: {{addr: '{address}'}}",
            world.path("registry").display()
        );
        let mut command = world.command("docker-registry");
        let process =
            world.spawn(command.args(["serve", &world.write("registry.yml", settings)]), "registry.log");
        until("the registry listens", || std::net::TcpStream::connect(address).ok());
        Self { world, image: format!("{address}/tool:v1"), _process: process }
    }

    fn push(&self, word: &str) {
        let image = &self.image;
        let script = format!(
            "mkdir -p root/bin root/tmp root/etc && cp /bin/busybox root/bin && echo {word} >root/version
            for name in $(busybox --list | grep -vx busybox); do ln -sf busybox root/bin/$name; done
            tar -C root -c . | docker import -c 'ENV PATH=/bin' -c 'ENV A=image' -c 'ENTRYPOINT [\"false\"]' - {image}
            docker push {image} && docker save --output {word}.tar {image} && docker rmi {image}"
        );
        self.world.sh(&script).ok();
    }

    fn pulls(&self) -> usize {
        self.world
            .read("registry.log")
            .lines()
            .filter(|line| line.contains("=GET") && line.contains("/blobs/"))
            .count()
    }
}

fn count_processes(word: &str) -> usize {
    let commands = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| std::fs::read(entry.path().join("cmdline")).ok());
    commands.filter(|command| command.starts_with(format!("sleep\0{word}").as_bytes())).count()
}

fn behaves_as_without_a_container(runtime: &str) {
    let world = World::new();
    // Podman's own defaults need rights and control groups that a machine for tests may lack.
    let settings =
        "[containers]\ndefault_ulimits = ['nofile=999:999', 'nproc=9999:9999']\n[engine]\nruntime = 'runc'";
    let settings = world.path(&world.write("containers.conf", settings));
    let site =
        format!("cpus = 2\ngrace = '2s'\nruntimes = ['{runtime}']\nenv.CONTAINERS_CONF = {settings:?}");
    let registry = Registry::start(&world);
    let image = &registry.image;
    registry.push("one");
    world.write("in, put", "input");
    let code = r#"cat /version "in, put" >out; touch "$TMPDIR/t"; echo {} "$A" $SPACE_JOB_INDEX $OMP_NUM_THREADS $B"#;
    let options = "--range 1-3 --input 'in, put' --env 'A=a $b \"c' --setup 'export B=$(cat /version)'";
    world.sh(&format!("space submit --image {image} {options} --shell -- '{code}'")).ok();
    registry.push("two");
    let mut taker = world.site("t", &site);
    world
        .sh("space wait 1 && space fetch 1 --into got || { space why 1.1; space cat --stderr 1.1; false; }")
        .ok();
    assert_eq!(world.sh("space cat 1.3; cat got/3/out").ok(), "3 a $b \"c 3 1 one\none\ninput");
    assert_eq!(world.read("t.log").matches("preparing").count(), 1);
    assert!(registry.pulls() > 0);

    let run = |options: &str| world.sh(&format!("space run --site-retries 0 --image {options}"));
    assert_eq!(run(&format!("{image} -- cat /version")).ok(), "two\n");
    assert_eq!(run("one.tar -- cat /version").ok(), "one\n");
    let local =
        format!("A=shell C=shell space run --local --config t.site --image {image} --shell -- 'echo $A$C'");
    assert_eq!(world.sh(&local).ok(), "image\n");
    // Loading the archive has not given its name to the old image.
    assert_ne!(world.sh(&format!("{runtime} image inspect {image}")).code, Some(0));
    if runtime != "apptainer" {
        let pinned = world
            .sh(&format!("{runtime} images --all --digests --format '{{{{.Repository}}}} {{{{.ID}}}}'"))
            .ok();
        let ours = pinned.lines().filter(|line| line.contains(image.split('/').next().unwrap()));
        ours.for_each(|line| {
            drop(world.sh(&format!("{runtime} rmi --force {}", line.split(' ').nth(1).unwrap())))
        });
        run(&format!("{image} -- true")).ends(1, "its image was removed");
        assert_eq!(run(&format!("{image} --env HOME=/x --shell -- 'echo $HOME'")).ok(), "/x\n");
    }
    run(&format!("{image}x -- true")).ends(2, "is not found in its registry");
    run(&format!("{image} --shell -- 'exit 7'")).ends(1, "exited with code 7");
    run(&format!("{image} --memory 50M --shell -- '(head -c 200m /dev/zero; sleep 600) | tail -n 1'"))
        .ends(1, "memory limit");

    // The first job ends in order, the second ignores the request, and the third loses its taker.
    let seconds = format!("7{}", world.address.port());
    for (trap, end) in [("echo bye; exit", "cancel"), ("", "cancel"), ("", "kill")] {
        let code = format!("trap \"{trap}\" TERM; sleep {seconds} & wait");
        world.sh(&format!("space submit --image {image} --shell -- '{code}'")).ok();
        until("the job runs", || (count_processes(&seconds) == 1).then_some(()));
        if end == "kill" {
            taker.0.kill().unwrap()
        } else {
            drop(world.sh("space cancel last").ok())
        }
        until("its process is gone", || (count_processes(&seconds) == 0).then_some(()));
        if !trap.is_empty() {
            world.shows("space cat last.1", "bye");
        }
        let listing = format!("{runtime} ps --all --no-trunc --format '{{{{.Command}}}}'");
        until("no container is left", || {
            (runtime == "apptainer" || !world.sh(&listing).ok().contains(&seconds)).then_some(())
        });
    }
    if runtime != "apptainer" {
        world.sh(&format!("{runtime} images --all --format '{{{{.Repository}}}} {{{{.ID}}}}' | grep {} | cut -d' ' -f2 | xargs {runtime} rmi --force", image.split('/').next().unwrap()));
    }
}

#[test]
#[ignore = "needs root, Docker, BusyBox and a registry"]
fn a_job_under_docker_behaves_as_without_a_container() {
    behaves_as_without_a_container("docker");
}

#[test]
#[ignore = "needs root, Docker, Podman, BusyBox and a registry"]
fn a_job_under_podman_behaves_as_without_a_container() {
    behaves_as_without_a_container("podman");
}

#[test]
#[ignore = "needs root, Docker, Apptainer, BusyBox and a registry"]
fn a_job_under_apptainer_behaves_as_without_a_container() {
    behaves_as_without_a_container("apptainer");
}

#[test]
#[ignore = "needs root, Docker, BusyBox, a registry, and the accounts jobspace-a and jobspace-b"]
fn an_image_gives_a_job_no_right_that_its_account_lacks() {
    let world = World::new();
    world.sh("chmod 755 . .. ../tmp").ok();
    let registry = Registry::start(&world);
    registry.push("one");
    ["ann", "bob"].into_iter().for_each(|name| drop(world.enrol(name, "--role user")));
    let _taker = taker_for_many(&world, &format!("runtimes = ['docker']\n{ACCOUNTS}"));
    let run = |user: &str, options: &str| {
        world.sh_as(user, &format!("space run --site-retries 0 --image {options}"))
    };
    let code =
        "id -u; touch made; stat -c %u made; grep CapEff /proc/self/status; ! touch /version 2>/dev/null";
    let account = world.sh("id -u jobspace-a").ok();
    assert_eq!(
        run("ann", &format!("one.tar --shell -- '{code}'")).ok(),
        format!("{account}{account}CapEff:\t0000000000000000\n")
    );
    // Only the first account is in Docker's group.
    run("bob", "one.tar -- true").ends(1, "permission denied");
    run("ann", &format!("{} -- true", registry.image)).ends(1, "own machine");
}

#[test]
#[ignore = "needs root, Docker, BusyBox and a registry"]
fn a_local_image_stands_in_only_for_a_tag_that_the_registry_lacks() {
    let world = World::new();
    let registry = Registry::start(&world);
    registry.push("one");
    let unpushed = registry.image.replace(":v1", ":unpushed");
    world.sh(&format!("tar -C root -c . | docker import - {unpushed}")).ok();
    let submit = format!("space submit --image {unpushed} -- true");
    let with_registry = world.sh(&submit);
    drop(registry);
    let without = world.sh(&submit);
    world.sh(&format!("docker rmi {unpushed}")).ok();
    with_registry.ok();
    without.ends(2, "cannot be asked");
}

#[test]
fn only_a_site_that_allows_it_gets_images_and_environments() {
    let world = World::new();
    let _many = taker_for_many(&world, "shared_account = true");
    let _closed = world
        .site("closed", "runtimes = ['docker', 'uv']\napplications_only = true\napplications.x = 'true'");
    world.write("requirements.txt", "");
    let image = format!("--image tool@sha256:{}", "a".repeat(64));
    for (option, runtimes) in
        [(&*image, "apptainer or podman or docker"), ("--environment requirements.txt", "uv")]
    {
        let why = world.sh(&format!("space submit {option} --app x && space why last")).stdout;
        assert!(why.contains(&format!("closed lacks {runtimes} among")) && why.contains("t lacks"), "{why}");
    }
    world.sh("space submit --image requirements.txt -- true").ends(2, "neither a SIF image");
    world.sh("space submit --image=--privileged -- true").ends(2, "neither a file nor the name of an image");
    let job = serde_json::json!({ "executable": "true", "image": "debian:12" });
    crate::callers::Caller::admin(&world).ask("POST ~/batches", job).is(400, "could change");
}
