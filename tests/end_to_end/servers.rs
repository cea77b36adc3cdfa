//! Several servers on one database, and a load under which every acknowledged job is accounted for.

use space_client::blocking::Client;
use space_client::{Access, Axis, JobInfo, JobSpec, Range};
use space_model::wire::AccessFile;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use test_support::postgres::Postgres;
use test_support::world::{Process, STORES, World, own_address, until};

pub struct Server {
    pub address: SocketAddr,
    pub store: String,
    pub process: Option<Process>,
}

pub struct Servers {
    pub all: Vec<Server>,
    /// Its commands find all servers.
    pub world: World,
    pub postgres: Postgres,
    pub options: Vec<String>,
}

impl Servers {
    /// None runs yet.
    pub fn planned(count: usize) -> Self {
        let (mut world, postgres) = (World::without_server(), Postgres::new());
        let server = |_| Server { address: own_address(), store: postgres.url("postgres"), process: None };
        world.env.push(("SPACE_ACCESS".into(), "server0/access.toml".into()));
        Self {
            all: (0..count).map(server).collect(),
            world,
            postgres,
            options: ["--files=files", "--term=1s", "--secret-file=secret"].map(String::from).into(),
        }
    }

    pub fn started(mut self) -> Self {
        (0..self.all.len()).for_each(|number| self.start(number));
        self
    }

    pub fn url(&self, number: usize) -> String {
        format!(
            "http{}://{}",
            if self.options.iter().any(|option| option == "--tls") { "s" } else { "" },
            self.all[number].address
        )
    }

    /// The first one to start owns the default space when this returns.
    pub fn start(&mut self, number: usize) {
        let (urls, log) = (
            Vec::from_iter((0..self.all.len()).map(|number| self.url(number))).join(","),
            format!("server{number}.log"),
        );
        let (world, server) = (&self.world, &mut self.all[number]);
        server.process = None;
        let (starts, mut command) =
            (world.read(&log).matches("listening").count(), world.command("space-server"));
        command.args([
            "--data",
            &format!("server{number}"),
            "--listen",
            &server.address.to_string(),
            "--store",
            &server.store,
            "--url",
            &urls,
        ]);
        let process = server.process.insert(world.spawn(command.args(&self.options), &log));
        until("a server listens", || {
            assert!(process.0.try_wait().unwrap().is_none(), "{}", world.read(&log));
            (world.read(&log).matches("listening").count() > starts).then_some(())
        });
        self.client().info().unwrap();
    }

    pub fn access(&self) -> Access {
        Access::from_file(self.world.path("server0/access.toml")).unwrap()
    }

    pub fn access_file(&self, number: usize) -> AccessFile {
        toml::from_str(&self.world.read(&format!("server{number}/access.toml"))).unwrap()
    }

    pub fn client(&self) -> Client {
        Client::new(self.access()).unwrap()
    }

    /// The servers that own the spaces, in the order of their creation.
    pub fn owners(&self) -> Vec<usize> {
        let urls = self.postgres.sql(
            "postgres",
            "SELECT url FROM jobspace_spaces JOIN jobspace_servers ON id = owner ORDER BY space",
        );
        urls.lines().map(|url| (0..self.all.len()).find(|number| self.url(*number) == url).unwrap()).collect()
    }

    pub fn owner(&self) -> usize {
        until("the space has an owner", || self.owners().first().copied())
    }

    pub fn process(&mut self, number: usize) -> &mut Process {
        self.all[number].process.as_mut().unwrap()
    }

    /// The status of a GET without a token.
    pub fn status(&self, number: usize, path: &str) -> Option<u16> {
        let http =
            reqwest::blocking::Client::builder().no_proxy().tls_built_in_root_certs(false).build().unwrap();
        Some(http.get(format!("{}{path}", self.url(number))).send().ok()?.status().as_u16())
    }

    /// Runs batches all through the faults, which get a function that returns once a whole further batch has run.
    /// One job runs, and one client waits for it, from before the first fault until after the last.
    pub fn under_load(mut self, faults: impl FnOnce(&mut Self, &dyn Fn())) {
        let (client, world) = (self.client().with_patience(std::time::Duration::from_secs(100)), &self.world);
        let _takers = ["a", "b"].map(|name| world.taker(name, &["--cpus", "3"]));
        let long = format!("{}; {}", world.note("long", "started"), world.gate("over"));
        let mut waiter =
            world.spawn(world.command("space").args(["run", "--shell", "--", &long]), "waiter.log");
        world.words("long", 1);
        // Every fifth output is a file in the store.
        let code = format!(
            "{}; echo $SPACE_JOB_ID; [ $(({{}} % 5)) != 0 ] || seq 9999",
            world.note("runs", "$SPACE_JOB_ID")
        );
        let sweep = JobSpec::shell(code).sweep(Axis::range("", Range::new(1, 20, 1)));
        let results = |client: &Client, batch| {
            Vec::from_iter(client.results(batch, 0).map(|result| result.unwrap().job))
        };
        let finished = Arc::new(AtomicUsize::new(0));
        // It ends once the counter is dropped. A scope would join it after a failure too, when it waits for a dead server.
        let (counter, submitter) = (Arc::downgrade(&finished), client.clone());
        let load = std::thread::spawn(move || {
            let mut seen = Vec::<Vec<JobInfo>>::new();
            while counter.upgrade().map(|finished| finished.store(seen.len(), SeqCst)).is_some() {
                seen.push(results(&submitter, submitter.submit([sweep.clone()]).unwrap().batch));
            }
            seen
        });
        let progress = || {
            let wanted = finished.load(SeqCst) + 2;
            until("further batches have run", || {
                (finished.load(SeqCst) >= wanted || load.is_finished()).then_some(())
            });
        };
        progress();
        faults(&mut self, &progress);
        progress();
        drop(finished);
        let seen = load.join().unwrap();
        self.world.write("over", "");
        assert_eq!((waiter.exit_code(), self.world.words("long", 1).len()), (Some(0), 1));
        assert_eq!(client.info().unwrap().jobs as usize, 1 + 20 * seen.len());
        let runs = self.world.words("runs", 20 * seen.len());
        for (batch, seen) in (2..).zip(&seen) {
            assert!(seen.len() == 20 && results(&client, batch) == *seen, "batch {batch} has changed");
            for job in seen {
                let stdout = String::from_utf8(client.bytes(job.stdout.as_ref()).unwrap()).unwrap();
                assert!(job.succeeded() && runs.iter().filter(|id| **id == job.id).count() == 1, "{job:?}");
                assert_eq!(
                    (stdout.lines().next(), stdout.lines().count()),
                    (Some(&*job.id), if job.index % 5 == 0 { 10_000 } else { 1 })
                );
            }
        }
        self.all.iter_mut().for_each(|server| server.process = None);
        let check = format!("space-server check --store '{}' {}", self.all[1].store, self.options[0]);
        until("the database has noticed", || {
            Some(self.world.sh(&check)).filter(|ran| !ran.stderr.contains("is using"))
        })
        .ok();
    }
}

/// Runs a test of one server with its store in PostgreSQL.
pub fn on_postgres(test: fn()) {
    let postgres = Postgres::shared();
    STORES.set(Some(Box::new(move || postgres.new_database())));
    test();
    STORES.set(None);
}
