//! Where `run` and `fetch` save a workflow's results.

use test_support::world::World;

/// Writes a workflow with the step `fit`, which has these further keys, and a step with the name `last`.
fn write_flow(world: &World, keys: &str, last: &str) {
    let fit = format!("[[step]]\nname = 'fit'\n{keys}\ncommand = 'echo {{#}} >model'");
    world.write(
        "flow.toml",
        format!("{fit}\n[[step]]\nname = '{last}'\nafter = 'fit'\ncommand = 'echo all >sum'"),
    );
}

/// The files below a folder, apart from hidden ones and from standard error.
fn listed(world: &World, folder: &str) -> String {
    let line = format!("cd {folder}; find * -type f ! -name stderr | LC_ALL=C sort | xargs");
    world.sh(&line).ok().trim().into()
}

#[test]
fn each_step_has_a_folder_and_each_job_of_a_sweep_one_inside() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.write(
        "flow.toml",
        r#"
        [[step]]
        name = "list"
        command = "echo a; echo b"
        [[step]]
        name = "fan"
        each-line = "step:list"
        command = "echo {} >f"
        [[step]]
        name = "7"
        range = "5-5"
        command = "echo {} >f"
        "#,
    );
    let all = "7/1/f 7/1/stdout fan/1/f fan/1/stdout fan/2/f fan/2/stdout list/stdout";
    world.sh("space run flow.toml --into ran && space fetch 1 --into ran && space fetch 1 --into got").ok();
    assert_eq!([listed(&world, "ran"), listed(&world, "got")], [all, all]);
    assert_eq!(world.read("ran/fan/2/f"), "b\n");
    world
        .sh("space fetch 1.5 --into got --overwrite && space fetch 1 --step list --into got --overwrite")
        .ok();
    assert_eq!(listed(&world, "got"), all);
    world.sh("space fetch 1.5 --into one && space fetch 1.3-5 --into old --as '{#}'").ok();
    assert_eq!([listed(&world, "one"), listed(&world, "old")], ["fan/2/f fan/2/stdout", "3/f 4/f 5/f"]);
    world.sh("space run --local flow.toml").ok();
    assert_eq!(listed(&world, "results-1"), "7/1/f fan/1/f fan/2/f");
}

#[test]
fn results_of_an_earlier_form_of_the_workflow_are_stale() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    write_flow(&world, "range = '1-3'", "sum");
    world
        .sh("space run --into out -- true && space run flow.toml --into out")
        .ends(2, "out/1 holds earlier results");
    world.sh("space run flow.toml --into out --overwrite && echo mine >out/fit/notes").ok();
    world.sh("space run flow.toml --into out").ends(2, "holds earlier results");
    // A copy has no marks.
    world.sh("cp -r out copy && space run flow.toml --into copy").ends(2, "holds earlier results");

    write_flow(&world, "range = '1-2'", "total");
    world
        .sh("space submit flow.toml && space wait 3 && space fetch 3 --into copy")
        .ends(2, "copy/fit/3 is not from these jobs");
    world.sh("cp -a out/sum out/kept && space fetch 3 --into out --overwrite").ends(0, "was moved to");
    let expected = "fit/1/model fit/1/stdout fit/2/model fit/2/stdout fit/notes kept/stdout kept/sum total/stdout total/sum";
    assert_eq!(listed(&world, "out"), expected);
    assert_eq!(world.sh("cat out/.stale-*/fit/3/model out/.stale-*/sum/sum").ok(), "3\nall\n");

    write_flow(&world, "", "total");
    world.sh("rm -r out/kept && space run flow.toml --into out --overwrite").ok();
    assert_eq!(listed(&world, "out"), "fit/model fit/stdout total/stdout total/sum");
    world.sh("space fetch 3 --into out").ends(2, "out/fit/model is not from these jobs");
    world.sh("space fetch 3 --into out --overwrite && space fetch 3 --into out").ok();
    assert_eq!(
        listed(&world, "out"),
        "fit/1/model fit/1/stdout fit/2/model fit/2/stdout total/stdout total/sum"
    );

    write_flow(&world, "range = '1-2'\ntag = 'none'", "total");
    world
        .sh("space submit flow.toml && space fetch last --into out")
        .ends(2, "out/fit/1 is not from these jobs");
}

#[test]
fn the_users_own_folder_or_file_with_a_steps_name_stays() {
    let world = World::without_server();
    write_flow(&world, "", "sum");
    world.write("here/fit/data.csv", "mine");
    world.write("here/other/1/stdout", "an earlier batch");
    world.write("here/other/1/stderr", "");
    world
        .sh("space run --local flow.toml --into here && space run --local flow.toml --into here --overwrite")
        .ok();
    assert_eq!(listed(&world, "here"), "fit/data.csv fit/model fit/stdout other/1/stdout sum/stdout sum/sum");

    world.write("there/fit", "my program");
    world.sh("space run --local flow.toml --into there --overwrite").ends(2, "there/fit is a link or a file");
    assert_eq!([world.read("there/fit"), world.read("there/job-1.1/model")], ["my program", "{#}\n"]);
}

#[test]
fn only_streams_and_jobs_folders_are_stale_in_a_folder_without_a_mark() {
    let world = World::without_server();
    world.write("here/fit/model.py", "mine");
    world.write("here/fit/7/data", "mine");
    let run = |keys: &str, folder: &str| {
        write_flow(&world, keys, "sum");
        world.sh(&format!("space run --local flow.toml --into {folder} --overwrite")).ok();
        listed(&world, &format!("{folder}/fit"))
    };
    run("range = '1-2'", "here");
    assert_eq!(run("", "here"), "7/data model model.py stdout");
    assert!(!world.path("here/fit/1").exists());
    // A copy has no marks.
    world.sh("cp -r here copy && cp -r here second").ok();
    assert_eq!(run("", "copy"), "7/data model model.py stdout");
    assert_eq!(run("range = '1-1'", "second"), "1/model 1/stdout 7/data model model.py");
}

#[test]
fn a_batch_that_is_no_workflow_leaves_the_folders_of_steps() {
    let world = World::without_server();
    write_flow(&world, "", "sum");
    world.sh("space run --local flow.toml --into .").ok();
    for options in ["", "--overwrite"] {
        world.sh(&format!("space run --local --input sum/sum --into . {options} -- cat sum/sum")).ok();
        assert_eq!([world.read("sum/sum"), world.read("1/stdout")], ["all\n", "all\n"]);
    }
}
