//! Reverse proxies before the server, and forward proxies before its clients.

use crate::authority::Authority;
use space_client::blocking::Client;
use space_client::{Access, Query};
use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use test_support::world::{World, noise, own_address, until};

#[test]
#[ignore = "needs nginx"]
fn all_works_behind_a_proxy_with_tls_and_a_path_prefix() {
    let mut world = World::without_server();
    let (_nginx, url) = {
        let lines = format!(
            "ssl_certificate proxy.pem; ssl_certificate_key proxy.key; location /jobs/ {{ proxy_pass http://{}/;
             proxy_http_version 1.1; proxy_set_header X-Forwarded-For 192.0.2.7; }}",
            world.address
        );
        let address = own_address();
        Authority::new(&world, "ca").issue(&world, "proxy", address.ip());
        (world.nginx_with(address, "ssl", &lines), format!("https://{address}/jobs"))
    };
    world.start_server(&["--behind-proxy", "--url", &url, "--ca", "ca.pem"]);
    world.enrol("ann", "--role user");
    assert!(world.read("ann.toml").contains(&url));
    let _taker = world.taker("t", &["--access", "ann.toml"]);
    world.write("in", noise(1, 3 << 20));
    world.sh_as("ann", "space run --input in -- cat in | cmp - in").ok();
    let mut watch = world.command("space");
    let mut watch = world.spawn(
        watch.args(["tuple", "watch", "--after", "0"]).stdout(std::process::Stdio::piped()),
        "watch.log",
    );
    assert!(
        BufReader::new(watch.0.stdout.take().unwrap()).lines().next().is_some(),
        "the proxy holds events back"
    );
    assert!(world.sh("space audit --user ann").ok().contains("192.0.2.7"));
}

#[test]
#[ignore = "needs nginx"]
fn error_pages_of_a_proxy_delay_a_result_and_lose_nothing() {
    let (world, address) = (World::new(), own_address());
    let fails = [502, 504].map(|status| {
        format!("if (-f {}) {{ return {status}; }}", world.path(&status.to_string()).display())
    });
    let lines = format!(
        "access_log requests; location / {{ {} proxy_pass http://{}; }}",
        fails.concat(),
        world.address
    );
    let _nginx = world.nginx_with(address, "", &lines);
    world.write("proxy.toml", format!("url = 'http://{address}'\ntoken = '{}'", world.access().token));
    let mut taker = world.taker("t", &["--access", "proxy.toml", "--cpus", "2"]);
    let script = format!("{}; {}; echo result", world.note("runs", "x"), world.gate("go"));
    world.space(&["submit", "--shell", "--", &script]).ok();
    world.words("runs", 1);

    let began = std::time::Instant::now();
    for status in ["502", "504"] {
        world.write(status, "");
        world.write("go", "");
        world.sh_as("proxy", "space status").ends(3, &format!("HTTP {status}"));
        // The outage lasts as long as the taker's back-off takes to spend these tries.
        let tries = || {
            world
                .read("requests")
                .lines()
                .filter(|line| line.contains(&format!("exchange HTTP/1.1\" {status}")))
                .count()
        };
        until("the taker has tried for a while", || {
            (tries() > 3 && began.elapsed().as_secs() >= if status == "502" { 15 } else { 30 }).then_some(())
        });
        assert!(tries() < 40, "the taker does not back off");
        std::fs::remove_file(world.path(status)).unwrap();
    }
    assert_eq!(
        world.sh_as("proxy", "space wait 1 >&2; space cat 1; space run -- echo more").ok(),
        "result\nmore\n"
    );
    assert_eq!((world.words("runs", 1).len(), world.client().results(1, 0).count()), (1, 1));
    assert!(taker.0.try_wait().unwrap().is_none());
}

#[test]
#[ignore = "needs nginx"]
fn programs_turn_from_a_url_where_no_server_answers() {
    let (world, address) = (World::new(), own_address());
    let answers = r#"location /json { return 404 '{"status":404}'; } location /closed { return 403; }
        location /moved { return 302 /; } location /gone { return 404; }
        location /busy { add_header Retry-After 3600 always; return 503; }"#;
    let _nginx = world.nginx_with(address, "", answers);
    let write = |name: &str, urls: &str| {
        world.write(name, format!("url = '{urls}'\ntoken = '{}'", world.access().token))
    };
    for (name, url, complaint) in [
        ("a", format!("http://{address}/gone"), "HTTP 404"),
        ("b", format!("http://{address}/json"), "HTTP 404"),
        ("c", format!("http://{address}/closed"), "HTTP 403"),
        ("d", format!("http://{address}/moved"), "HTTP 302"),
        ("e", format!("https://{address}"), "no secure connection"),
        ("f", format!("http://{address}/busy"), "HTTP 503"),
    ] {
        write("alone.toml", &url);
        world.sh_as("alone", "space status").ends(3, complaint);
        let _taker =
            world.taker(name, &["--access", &write("both.toml", &format!("{url},http://{}", world.address))]);
        assert_eq!(world.sh_as("both", "space run -- echo hello").ok(), "hello\n");
    }
    write("neither.toml", &format!("http://{address}/closed,http://{address}/moved"));
    world.sh_as("neither", "job-taker").ends(3, "HTTP 302");

    // One of these may come back.
    let mixed = write("mixed.toml", &format!("http://{address}/closed,http://{address}/busy"));
    world.sh_as("mixed", "space status").ends(3, "HTTP 403");
    let _taker = world.spawn(world.command("job-taker").args(["--access", &mixed]), "mixed.log");
    until("the taker goes round", || (world.read("mixed.log").matches("HTTP 403").count() > 1).then_some(()));
}

#[test]
#[ignore = "needs nginx"]
fn a_lease_outlasts_a_proxy_that_has_lost_its_server() {
    let (world, address) = (World::new(), own_address());
    let (away, server) = (world.write("away", ""), world.address);
    let renewals =
        format!("location ~ /renew {{ if (-f {away}) {{ return 404; }} proxy_pass http://{server}; }}");
    let lines = format!("access_log requests; {renewals} location / {{ proxy_pass http://{server}; }}");
    let _nginx = world.nginx_with(address, "", &lines);
    let client = Client::new(Access::new(format!("http://{address}"), world.access().token)).unwrap();
    let client = client.with_patience(Duration::ZERO);
    world.sh("echo '<task/>' | space tuple write -").ok();
    let lease = client.lease(&Query::new("<task/>").lease(Duration::from_secs(15))).unwrap().remove(0);
    world.shows("cat requests", "renew HTTP/1.1\" 404");
    world.shows("rm -f away; cat requests", "renew HTTP/1.1\" 20");
    assert!(!lease.is_lost());
}

/// A proxy that tunnels every CONNECT to this world's server. Returns its URL and the requests' lines.
fn tunnel(world: &World) -> (String, Arc<Mutex<Vec<String>>>) {
    let (address, target, lines) = (own_address(), world.address, Arc::<Mutex<Vec<String>>>::default());
    let (listener, seen) = (TcpListener::bind(address).unwrap(), lines.clone());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head =
                BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            seen.lock().unwrap().extend(head);
            let server = TcpStream::connect(target).unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                std::thread::spawn(move || {
                    std::io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write))
                });
            }
        }
    });
    (format!("http://{address}"), lines)
}

#[test]
fn the_usual_variables_name_a_proxy() {
    let world = World::with_server(&["--tls", "--url", "https://jobs.invalid"]);
    let (proxy, seen) = tunnel(&world);
    let _taker = world.taker_as("t", world.command("job-taker").env("HTTPS_PROXY", &proxy));
    assert_eq!(world.sh(&format!("https_proxy={proxy} space run -- echo hello")).ok(), "hello\n");
    let seen = seen.lock().unwrap().join("\n");
    assert!(seen.contains("CONNECT jobs.invalid:443") && !seen.contains(&world.access().token), "{seen}");
}
