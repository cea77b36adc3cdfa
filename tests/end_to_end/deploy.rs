//! `space deploy`, over a real sshd on loopback.

use test_support::world::{World, own_address, until};

#[test]
#[ignore = "needs root and OpenSSH"]
fn takers_are_started_checked_and_stopped_on_a_list_of_hosts() {
    let (world, address) = (World::new(), own_address());
    let (here, host, port) = (world.path("").display().to_string(), address.ip(), address.port());
    world
        .sh("mkdir -p /run/sshd home; for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done")
        .ok();
    let settings = format!(
        "ListenAddress {address}\nHostKey {here}host\nAuthorizedKeysFile {here}user.pub\nStrictModes no\nPidFile none\nSetEnv HOME={here}home TMPDIR={here}home\n"
    );
    let _sshd = world.spawn(
        world.command("/usr/sbin/sshd").args(["-D", "-e", "-f", &world.write("sshd.conf", settings)]),
        "sshd.log",
    );
    until("sshd listens", || std::net::TcpStream::connect(address).ok());
    let common = format!(
        "HostName {host}\nPort {port}\nIdentityFile {here}user\nUserKnownHostsFile {here}known\nStrictHostKeyChecking no\nLogLevel error"
    );
    world.write("ssh.conf", format!("Host dead\nPort 1\nHost *\n{common}"));
    let deploy = |rest: &str| world.sh(&format!("space deploy --ssh 'ssh -F ssh.conf' {rest}"));

    world.write("hosts", "\u{feff}# the lab\r\none --name 'the one' --cpus 1\r\n\r\ntwo --name '$(two)' # its name is text\r\n");
    world.write("site.toml", "tags = ['lab']");
    assert_eq!(deploy("hosts --config site.toml").ok(), "one: started\ntwo: started\n");
    // Nothing below may fail before the takers are stopped again.
    let (again, checked, ran) = (
        deploy("hosts"),
        deploy("hosts check"),
        world.sh("space run --tag lab --site '$(two)' -- echo hello"),
    );
    let seen = world
        .sh("cat /proc/[0-9]*/cmdline; stat -c %a home/.local/share/jobspace-deploy/one/access.toml")
        .stdout;
    assert_eq!(deploy("hosts stop").ok(), "one: stopped\ntwo: stopped\n");
    assert_eq!(
        [again.ok(), checked.ok(), ran.ok()],
        ["one: running\ntwo: running\n", "one: running\ntwo: running\n", "hello\n"]
    );
    assert!(!seen.contains(&world.access().token) && seen.ends_with("700\n"));
    assert_eq!(world.client().takers().unwrap(), []);
    assert!(deploy("hosts check").ends(1, "2 of 2").stdout.contains("no taker runs"));

    world.write("bad", "dead\none --cpus 0");
    let failed = deploy("bad").ends(1, "2 of 2").stdout;
    assert!(failed.contains("Connection refused") && failed.contains("at least one core"), "{failed}");
    world.write("bad", "-oProxyCommand=x");
    deploy("bad").ends(2, "line 1");
}
