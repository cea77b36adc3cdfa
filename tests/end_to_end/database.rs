//! The store in PostgreSQL: crashes of one server, what several share, and moving there and back.

use crate::servers::{Servers, on_postgres};
use crate::storage::{WAYS_IN, world_with_backups};
use crate::{chaos, restarts};
use rustix::process::Signal;
use test_support::postgres::Postgres;
use test_support::world::{World, noise, until};

#[test]
#[ignore = "needs PostgreSQL"]
fn it_passes_the_crash_tests_of_the_data_folder() {
    let tests = [
        restarts::jobs_that_finish_during_an_outage_run_once_and_are_delivered,
        restarts::kills_under_load_lose_nothing_that_was_acknowledged,
        restarts::a_submission_whose_reply_is_lost_happens_once,
        restarts::a_late_report_changes_nothing,
        restarts::results_outlive_their_taker_in_its_spool,
        restarts::half_an_output_is_never_offered,
        chaos::no_job_is_lost_and_none_gets_two_results,
    ];
    let _kept = Postgres::shared();
    tests.into_iter().for_each(on_postgres);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn spaces_spread_and_every_server_goes_by_the_same_tokens() {
    let mut servers = Servers::planned(2);
    servers.options.extend(["--tls".into(), "--term=3s".into()]);
    let mut servers = servers.started();
    let urls = [0, 1].map(|number| servers.url(number));
    // Runs a line with an access file that names only one server.
    let at = |world: &World, number: usize, access: &str, line: &str| {
        world.sh(&format!("sed 's|^url.*|url = \"{}\"|' {access} >one{number}.toml; export SPACE_ACCESS=one{number}.toml; {line}", urls[number]))
    };
    let (world, admin) = (&servers.world, "server1/access.toml");
    for (number, name) in [(0, "a"), (0, "b"), (1, "c"), (1, "gone")] {
        at(
            world,
            number,
            admin,
            &format!("space spaces create {name} && echo '<{name}/>' | space --space {name} tuple write -"),
        )
        .ok();
    }
    at(world, 0, admin, "space spaces rm gone").ok();
    at(world, 1, admin, "space --space gone tuple count '<gone/>'").ends(3, "no space");
    until("each has two", || {
        Some(servers.owners()).filter(|owners| owners.len() == 4 && owners.iter().sum::<usize>() == 2)
    });
    for number in [0, 1] {
        assert_eq!(
            at(world, number, admin, "for s in a b c; do space --space $s tuple count \"<$s/>\"; done").ok(),
            "1\n1\n1\n"
        );
        assert_eq!(at(world, number, admin, "space spaces list --json").json().len(), 4);
        at(
            world,
            number,
            admin,
            &format!("space token create ann{number} --role user --access-file ann{number}.toml"),
        )
        .ok();
        let ann = format!("ann{number}.toml");
        at(world, 1 - number, &ann, "space status --json; space spaces list").ok();
        let mut waiter = world.spawn(
            world.command("space").args(["--access", &ann, "tuple", "take", "--wait", "1h", "<never/>"]),
            "waiter.log",
        );
        until("it waits", || (servers.client().info().unwrap().waiters > 0).then_some(()));
        at(world, number, admin, &format!("space token revoke ann{number}")).ok();
        at(world, 1 - number, &ann, "space spaces list").ends(3, "revoked");
        assert_eq!(waiter.exit_code(), Some(3));
    }
    let at_once = "for n in 1 2 3 4 5 6; do space --access one$((n % 2)).toml token create t$n --role user & done; wait";
    (0..2).for_each(|number| drop(at(world, number, admin, "true")));
    assert_eq!(world.sh(at_once).ok().lines().count(), 6);
    world
        .sh(&format!("space-server --data third --listen 127.0.0.1:0 --store {}", servers.all[0].store))
        .ends(2, "same shared folder");
    servers.process(1).signal(Signal::TERM);
    until("one has all", || (servers.owners() == [0; 4]).then_some(()));
    assert_eq!(servers.process(1).exit_code(), Some(0));
    servers.world.sh("space-server --data server1 --listen 127.0.0.1:0").ends(2, "last used with --store");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn an_installation_moves_to_the_database_and_back_whole() {
    let (mut world, postgres) = (World::new(), Postgres::new());
    let (url, _taker) = (postgres.url("postgres"), world.taker("t", &[]));
    world.write("folder/input", noise(1, 50_000));
    world.enrol("ann", "--role user");
    world.sh("space spaces create other; echo '<kept/>' | space --space other tuple write -; space quota set ann --queued 7").ok();
    world.sh("space submit --range 1-30 --input folder --shell -- 'seq {} 9999; cksum folder/input' && space wait 1").ok();
    world.sh_as("ann", "space submit --input folder -- true").ok();
    let all = "space jobs 1 --json; space cat 1; space token list --json; space quota list --json; space --space other tuple read '<kept/>'; SPACE_ACCESS=ann.toml space jobs 2";
    let before = world.sh(all).ok();
    world.sh("space-server backup first").ok();
    world.server = None;
    world.sh(&format!("head -c 100000 first | space-server restore --store {url} -")).ends(1, "cut short");
    world.sh(&format!("space-server --store {url} --listen 127.0.0.1:0")).ends(2, "not finished");
    world.sh(&format!("space-server restore --store {url} first && space-server check --store {url}")).ok();
    world.sh(&format!("space-server restore --store {url} first")).ends(2, "nothing was changed");
    world.start_server(&["--store", &url]);
    assert!(world.sh(all).ok() == before);
    world.sh(&format!("space run -- seq 77777 >/dev/null && space-server backup --store {url} second")).ok();
    world.sh(&format!("space-server check --store {url}")).ends(2, "stop it");
    world.server = None;
    world.sh("rm -r $XDG_DATA_HOME/jobspace/store $XDG_DATA_HOME/jobspace/files; space-server restore second && space-server check").ok();
    world.start_server(&[]);
    assert!(world.sh(all).ok() == before);
    assert_eq!(world.sh("space cat 3 | wc -l").ok().trim(), "77777");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_database_of_a_later_version_is_refused_untouched() {
    let (mut world, postgres) = (world_with_backups(), Postgres::new());
    let (url, sql) = (postgres.url("postgres"), |statement: &str| postgres.sql("postgres", statement));
    let tables = || sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1");
    world.sh(&format!("space-server --store {url} restore - <later")).ends(2, "backup has format 3");
    assert_eq!(tables(), "");

    world.sh(&format!("space-server --store {url} restore ours")).ok();
    world.start_server(&["--store", &url]);
    world.client().info().unwrap();
    sql("INSERT INTO jobspace_migrations VALUES (99, 1)");
    let ours = "FROM pg_stat_activity WHERE application_name = 'jobspace'";
    sql(&format!("SELECT pg_terminate_backend(pid) {ours}"));
    until("a running server notices", || world.read("server.log").contains("version 99").then_some(()));
    until("it is not ready", || (world.sh("space ready").code == Some(3)).then_some(()));
    world.server = None;
    until("its statements are over", || (sql(&format!("SELECT count(*) {ours}")) == "0").then_some(()));

    // A row that is written again gets another xmin, even with the same values.
    let rows = |table: &str| {
        format!("{table}: {}", sql(&format!("SELECT xmin::text, t::text FROM {table} t ORDER BY 2")))
    };
    let all = || (tables().lines().map(rows).collect::<Vec<_>>(), world.files_in("jobspace/files"));
    for (change, words) in [
        ("SELECT", "version 99"),
        ("INSERT INTO jobspace_settings VALUES ('restoring', '')", "version 99"),
        (
            "DELETE FROM jobspace_migrations WHERE version = 99; UPDATE jobspace_migrations SET format = 3",
            "format 3",
        ),
    ] {
        sql(change);
        let before = all();
        for way in WAYS_IN {
            world.sh(&format!("space-server {way} --store {url}")).ends(2, words);
            assert!(all() == before && !world.path("new").exists(), "{way}");
        }
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_database_is_verified_and_its_password_stays_out_of_messages() {
    let (mut world, mut postgres) = (World::without_server(), Postgres::new());
    postgres.sql("postgres", "CREATE ROLE ann SUPERUSER LOGIN PASSWORD 'sesame'");
    let address = postgres.address;
    let refused = |world: &World, password: &str, query: &str, words: &str| {
        let ran = world.sh(&format!(
            "space-server --listen 127.0.0.1:0 --store 'postgres://ann{password}@{address}/postgres?{query}'"
        ));
        assert!(!ran.ends(2, words).stderr.contains("sesam"));
    };
    refused(&world, ":sesame", "sslmode=require", "does not speak TLS");
    refused(&world, ":sesam?e", "", "password authentication failed");
    refused(&world, ":sesam", "", "password authentication failed");
    refused(&world, "", "", "PGPASSWORD");
    refused(&world, ":sesame", "colour=red", "colour");

    let own = rcgen::generate_simple_self_signed([address.ip().to_string()]).unwrap();
    for (name, text) in [("server.crt", own.cert.pem()), ("server.key", own.key_pair.serialize_pem())] {
        // The copy gets the owner and the mode that PostgreSQL insists on.
        let (model, path) = (postgres.data().join("PG_VERSION"), postgres.data().join(name));
        world.sh(&format!("cp -p {} {}", model.display(), path.display())).ok();
        std::fs::write(path, text).unwrap();
    }
    postgres.crash();
    postgres.configure("ssl = on\nfsync = off");
    postgres.start();
    refused(&world, ":sesame", "sslmode=require", "sslrootcert=FILE");
    world.env.push(("PGPASSWORD".into(), "sesame".into()));
    let url =
        format!("postgres://ann@{address}/postgres?sslrootcert={}", world.write("ca.pem", own.cert.pem()));
    world.start_server(&["--store", &url]);
    world.sh("space ready && echo '<a/>' | space tuple write -").ok();
    let secured =
        "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = 'ann'";
    assert_eq!(postgres.sql("postgres", secured), "t");
    assert!(world.read("server.log").contains("has fsync off"));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_damaged_space_or_few_connections_stop_nothing_else() {
    let (mut world, postgres) = (World::without_server(), Postgres::new());
    postgres.sql(
        "postgres",
        "CREATE ROLE few LOGIN PASSWORD 'x' CONNECTION LIMIT 4; GRANT ALL ON SCHEMA public TO few",
    );
    let store = ["--store", &format!("postgres://few:x@{}/postgres", postgres.address)];
    world.start_server(&store);
    let client = world.client().with_patience(std::time::Duration::ZERO);
    client.info().unwrap();
    std::thread::scope(|scope| {
        (0..20).for_each(|seed| {
            drop(scope.spawn({
                let client = &client;
                move || client.put_bytes(noise(seed, 100)).unwrap()
            }))
        })
    });
    // The pool has taken all connections by now, and a backup needs two of its own.
    let mut backup = Vec::new();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let access = space_client::Access::from_file(world.data().join("access.toml")).unwrap();
    runtime.block_on(space_client::Client::new(access).unwrap().backup(&mut backup)).unwrap();
    assert_eq!(space_server::maintenance::verify(&backup[..]).unwrap().files, 20);
    world.sh("space spaces create other && space --space other submit -- true").ok();
    postgres.sql(
        "postgres",
        r"UPDATE jobspace_records SET value = '\xc1' WHERE space = 2 AND key >= 'b' AND key < 'c'",
    );
    world.start_server(&store);
    world.sh("space --space other status").ends(3, "\"other\" is out of service");
    world.sh("space ready && space submit -- true && space spaces rm other").ok();
    until("it is erased", || {
        (postgres.sql("postgres", "SELECT count(*) FROM jobspace_records WHERE space = 2") == "0")
            .then_some(())
    });
}
