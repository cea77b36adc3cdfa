//! One taker for several spaces.

use test_support::world::World;

#[test]
fn the_spaces_of_a_taker_share_its_cores_and_take_turns() {
    let world = World::new();
    world.sh("space spaces create other").ok();
    let mut taker = world
        .taker("t", &["--config", &world.write("site", "cpus = 2\ngpus = ['7']"), "--space", "main,other"]);
    // A job that finds no free slot, or its GPU in use, fails.
    let slot = format!(
        "cd {}; for s in 1 2 none; do mkdir slot$s && break; done; sleep 0.02; rmdir slot$s; [ $s != none ]",
        world.path("").display()
    );
    let gpu = format!(
        "cd {}; mkdir gpu$CUDA_VISIBLE_DEVICES && sleep 0.02 && rmdir gpu7",
        world.path("").display()
    );
    world.sh(&format!("space submit --range 1-1000000 --shell -- '{slot}'; space submit --priority 1 --range 1-10 --gpus 1 --shell -- '{gpu}'")).ok();
    world
        .sh(&format!("space --space other run --range 1-10 --gpus 1 --shell -- '{gpu}' && space wait 2"))
        .ok();
    world.sh(&format!("space --space other run --range 1-20 --shell -- '{slot}'")).ok();
    world.sh("space --space other run --cpus 2 -- true").ok();
    assert_eq!(world.client().status(1).unwrap().failed, 0);
    world.sh("space cancel 1").ok();

    // While long jobs fill it, it asks the other space for nothing.
    let long = format!("{}; {}", world.note("long", "x"), world.gate("open"));
    world.sh(&format!("space submit --range 1-2 --shell -- '{long}'")).ok();
    world.words("long", 2);
    world.sh("space --space other submit -- true").ok();
    world.shows("space --space other takers", "other spaces");
    world.write("open", "");
    world.sh("space --space other wait last").ok();

    // Room is not kept for a job that has gone.
    world.sh(&format!("space submit --shell -- '{}; {}'", world.note("long", "x"), world.gate("end"))).ok();
    world.words("long", 3);
    world.sh("space --space other submit --cpus 2 -- true").ok();
    world.shows("space --space other takers", "other spaces");
    world.sh("space --space other cancel last && space run -- true && touch end").ok();
    taker.signal(rustix::process::Signal::TERM);
    assert_eq!(taker.exit_code(), Some(0));
    world.sh("job-taker --space main,none").ends(3, "no space");
}
