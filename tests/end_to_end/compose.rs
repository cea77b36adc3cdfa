//! The real Dockerfile and compose file, on stand-ins for their base images.

use std::process::Command;
use test_support::world::{REPOSITORY, Ran, World, own_address, search_path};

struct Project {
    name: String,
    ports: [String; 2],
    world: World,
}

impl Project {
    fn sh(&self, line: &str) -> Ran {
        let mut command = Command::new("sh");
        command
            .args(["-c", line])
            .current_dir(REPOSITORY)
            .env("PATH", format!("{}:{}", std::env::var("PATH").unwrap(), search_path()));
        for (variable, image) in [
            ("BUILD", "build"),
            ("RUN", "run"),
            ("POSTGRES", "postgres"),
            ("BALANCER", "balancer"),
            ("JOBSPACE", "jobspace"),
        ] {
            command.env(format!("{variable}_IMAGE"), format!("{}-{image}", self.name));
        }
        command.env("JOBSPACE_PORT", &self.ports[0]).env("JOBSPACE_CLUSTER_PORT", &self.ports[1]);
        Ran::of(
            command
                .env("COMPOSE_PROJECT_NAME", &self.name)
                .env("DOCKER_BUILDKIT", "0")
                .env("COMPOSE_DOCKER_CLI_BUILD", "0"),
            b"",
        )
    }

    /// Runs a batch from outside the containers, with this command midway.
    fn survives(&self, server: &str, port: &str, midway: &str) {
        let access =
            self.sh(&format!("docker-compose --profile cluster exec -T {server} cat /data/access.toml")).ok();
        let (_, rest) = access.split_once('\n').unwrap();
        self.world.write("outside.toml", format!("url = 'https://{port}'\n{rest}"));
        let space = |line| self.world.sh_as("outside", line).ok();
        space("space submit --range 1-60 --shell -- 'sleep 0.2; seq {} 3000; id -u' && space wait 1.1-10");
        self.sh(&format!("docker-compose --profile cluster {midway}")).ok();
        assert!(
            space("space wait 1 && space cat 1")
                == self.world.sh("for n in $(seq 60); do seq $n 3000; echo 10001; done").ok()
        );
        assert_eq!(space("space jobs 1 --json | jq .taker | sort -u | wc -l").trim(), "2");
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.sh("docker-compose --profile cluster logs --tail 30").stdout);
        }
        self.sh("docker-compose --profile cluster down -t 1 --volumes");
        self.sh("docker rmi $JOBSPACE_IMAGE $BUILD_IMAGE $POSTGRES_IMAGE $BALANCER_IMAGE $RUN_IMAGE");
    }
}

#[test]
#[ignore = "needs Docker, PostgreSQL, HAProxy and jq"]
fn compose_brings_up_a_server_with_takers_and_a_cluster() {
    let _interfaces = crate::browser::INTERFACES.write();
    let (name, ports) =
        (format!("jobspace-test-{}", std::process::id()), [(); 2].map(|()| own_address().to_string()));
    let project = Project { name, ports, world: World::without_server() };
    let programs = std::path::Path::new(env!("CARGO_BIN_EXE_space")).parent().unwrap().display();
    project.sh(&format!("tests/containers/stand-ins {programs} && docker-compose build server")).ok();

    project.sh("docker-compose up -d --scale taker=2").ok();
    project.survives("server", &project.ports[0], "restart server");
    test_support::world::until("all three are healthy", || {
        (project.sh("docker-compose ps").ok().matches("(healthy)").count() == 3).then_some(())
    });
    project.sh("docker-compose stop").ok();

    project.sh("docker-compose --profile cluster up -d --scale cluster-taker=2 cluster-taker").ok();
    project.survives("server-b", &project.ports[1], "kill server-a");
}
