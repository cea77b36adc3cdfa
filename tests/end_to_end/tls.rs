//! Certificates, pins and authorities.

use crate::authority::Authority;
use space_client::blocking::Client;
use space_client::{Access, Error};
use test_support::world::{Ran, World};

/// A server with a certificate of the authority `ca.pem`, and `plain.toml`, which names no authority.
fn certified() -> (World, Authority) {
    let mut world = World::without_server();
    let authority = Authority::new(&world, "ca");
    authority.issue(&world, "server", world.address.ip());
    world.start_server(&["--tls-cert", "server.pem", "--tls-key", "server.key"]);
    world.write("plain.toml", toml::to_string(&world.access()).unwrap());
    (world, authority)
}

/// Asserts that the command line, the taker and the crate all give up with these words.
fn all_refuse(world: &World, ca: Option<&str>, words: &str) {
    let option = ca.map(|ca| format!("--ca {ca}")).unwrap_or_default();
    for program in ["space status", "job-taker"] {
        world.sh_as("plain", &format!("{program} {option}")).ends(3, words);
    }
    let access = Access::from_file(world.path("plain.toml")).unwrap();
    let access = ca.iter().fold(access, |access, ca| access.ca(world.path(ca)));
    let error = Client::new(access).unwrap().info().unwrap_err();
    assert!(matches!(&error, Error::Untrusted(text) if text.contains(words)), "{error}");
}

#[test]
fn all_three_need_the_authority_and_the_right_name() {
    let (world, authority) = certified();
    let _taker = world.taker("t", &["--access", "plain.toml", "--ca", "ca.pem"]);
    for line in ["space --ca ca.pem", "SPACE_CA=ca.pem space", "SSL_CERT_FILE=ca.pem space"] {
        assert_eq!(world.sh_as("plain", &format!("{line} run -- echo hello")).ok(), "hello\n");
    }
    let access = Access::from_file(world.path("plain.toml")).unwrap().ca(world.path("ca.pem"));
    assert_eq!(Client::new(access).unwrap().batches().count(), 3);
    all_refuse(&world, None, "no authority that is trusted");
    authority.issue(&world, "server", "elsewhere.example.org");
    all_refuse(&world, Some("ca.pem"), "not valid for name");
}

#[test]
fn a_renewed_certificate_is_used_at_once_and_a_broken_one_never() {
    let (world, _) = certified();
    Authority::new(&world, "next").issue(&world, "server", world.address.ip());
    world.sh("space status --ca next.pem").ok();
    world.sh("space status --ca ca.pem").ends(3, "no authority");
    world.write("server.pem", "half a certificate");
    world.sh("space status --ca next.pem").ok();
    assert!(world.read("server.log").contains("the earlier certificate stays"));
}

#[test]
fn a_generated_certificate_is_pinned_and_outlasts_a_restart() {
    let mut world = World::with_server(&["--tls"]);
    world.enrol("ann", "--role user");
    world.start_server(&["--tls"]);
    let _taker = world.taker("t", &["--access", "ann.toml"]);
    assert_eq!(world.sh_as("ann", "space run -- echo hello").ok(), "hello\n");
    world.sh("sed s/https/http/ ann.toml >http.toml; space status --access http.toml").ends(2, "only TLS");

    std::fs::remove_file(world.data().join("tls-key.pem")).unwrap();
    world.start_server(&["--tls"]);
    world.sh_as("ann", "space status").ends(3, "pinned key");
}

#[test]
fn a_client_certificate_says_who_is_calling() {
    let mut world = World::without_server();
    let (users, strangers) = (Authority::new(&world, "users"), Authority::new(&world, "strangers"));
    world.write("server.toml", "[client_certificates]\nca = 'users.pem'\nroles.ann = 'user'");
    world.start_server(&["--config", "server.toml"]);
    let whoami = |authority: &Authority, name: &str| {
        authority.issue(&world, "me", name);
        let (url, pin) = (world.access().url, world.access().pin.unwrap());
        world.write(
            "me.toml",
            format!("url = '{url}'\npin = '{pin}'\ncertificate = 'me.pem'\nkey = 'me.key'"),
        );
        world.sh_as("me", "space whoami")
    };
    assert!(whoami(&users, "ann").ok().starts_with("ann, with the role user"));
    whoami(&users, "bob").ends(3, "bob has none");
    whoami(&users, "admin").ends(3, "cannot be the name");
    whoami(&strangers, "ann").ends(3, "refuses this client's certificate");
    world.sh("space whoami").ok();
}

#[test]
#[ignore = "needs the right to make a network namespace, ip and curl"]
fn beyond_loopback_plain_http_needs_a_proxy_in_front() {
    let world = World::without_server();
    let answer = |options: &str| {
        let script = format!(
            "ip link set lo up; space-server --listen 0.0.0.0:7878 {options} 2>log & trap 'kill $!; wait' EXIT
             until grep -qs listening log; do kill -0 $! || exit; sleep 0.02; done
             curl -s http://127.0.0.1:7878/healthz; rm log"
        );
        Ran::of(world.command("unshare").args(["-n", "sh", "-c", &script]), b"").ok()
    };
    assert!(answer("").contains("only TLS"));
    assert_eq!(answer("--behind-proxy --url https://jobs.example.org"), "ok\n");
}

#[test]
fn a_balancer_that_hangs_up_during_the_handshake_is_tried_again() {
    let world = World::with_server(&["--tls"]);
    let relay = test_support::relay::Relay::to_address(world.address);
    let cut = |is_cut| relay.cut.store(is_cut, std::sync::atomic::Ordering::SeqCst);
    let access = toml::to_string(&world.access()).unwrap();
    let access =
        world.write("behind.toml", access.replace(&world.address.to_string(), &relay.address.to_string()));
    cut(true);
    let mut status = world.spawn(world.command("space").args(["--access", &access, "status"]), "status.log");
    world.shows("cat status.log", "still trying");
    cut(false);
    assert_eq!(status.exit_code(), Some(0));
}
