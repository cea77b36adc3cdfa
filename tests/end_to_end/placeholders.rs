//! What placeholders, their escapes and other braces become.

use test_support::world::World;

#[test]
fn values_stay_exact_in_here_documents_and_are_refused_in_arithmetic() {
    let world = World::without_server();
    let run =
        |values: &str, words: &[&str]| world.space(&[&["run", "--local", "--param", values], words].concat());
    let code = "cat <<EOF\nit's {v}\nEOF\ncat <<'EOF'\n$HOME {v}\nEOF\nprintf '%s\\n' \"a\\{v}\"";
    assert_eq!(
        run("v=Müller,a b", &["--shell", "--", code]).ok(),
        "it's Müller\n$HOME Müller\na\\Müller\nit's a b\n$HOME a b\na\\a b\n"
    );
    assert_eq!(run("v=a; echo b", &["--", "sh", "-c", "echo {v}"]).ok(), "a; echo b\n");
    assert_eq!(run("v=echo a; echo b", &["--", "sh", "-c", "{v}"]).ok(), "a\nb\n");
    assert_eq!(
        run("v=a; echo b", &["--", "timeout", "9", "bash", "-c", "-e", "echo {v} $1", "_", "{v}"]).ok(),
        "a; echo b a; echo b\n"
    );
    let script = world.write("show.sh", "echo \"$2\"");
    assert_eq!(run("v=a b", &["--", "bash", "-e", &script, "-c", "{v}.cfg"]).ok(), "a b.cfg\n");
    run("v=1,a[$(date)]", &["--shell", "--", "echo $(({v} + 1))"]).ends(2, "only whole numbers");
}

#[test]
fn doubled_braces_are_text() {
    let world = World::without_server();
    world.write("q{1}", "AAT\nA2T\n");
    let run =
        "space run --local --range 1-1 --range 7-7 --input 'q{{1}}' -- grep -E '^A{{2}}T|{3}x{2}' 'q{{1}}'";
    assert_eq!(world.sh(run).ok(), "AAT\n");
    assert_eq!(world.sh("V='{} {x}' space run --local --param n=1 --env V -- printenv V").ok(), "{} {x}\n");
    let dry = |options: &str| world.sh(&format!("space submit --dry-run {options}")).ok();
    assert_eq!(
        dry("--param n=1 -- echo '{n} {{n}} {{}} {{x}} {{.Id}}'"),
        "1\techo '1 {n} {} {{x}} {{.Id}}'\n"
    );
    assert_eq!(dry("-- echo '{{n}} {{}}'"), "1\techo '{{n}} {{}}'\n");
}

#[test]
fn a_placeholder_without_a_value_is_refused() {
    let world = World::without_server();
    world.write("doses.csv", "drug,dose\na,1\n");
    let dry = |options: &str| world.sh(&format!("space submit --dry-run {options}"));
    for (options, name) in [
        ("--table doses.csv -- echo {drug} {dosis}", "{dosis}"),
        ("--table doses.csv --output 'out-{dosis/.}' -- echo {drug}", "{dosis/.}"),
        ("--each-line doses.csv -- echo {line}", "{line}"),
        ("--table doses.csv -- echo {drug} {dose} --seed={seed}", "{seed}"),
        ("--table doses.csv --shell -- 'echo {dose} >{seed}.txt'", "{seed}"),
        ("--table doses.csv -- echo {drug} 'x = {dose.}{dose s}'", "{dose s}"),
        ("--range 1-2 -- echo {} {1.}", "{1.}"),
        ("--range 1-2 -- echo {1}", "{1}"),
        ("--param a=1 --param b=2 -- echo {}", "{}"),
    ] {
        dry(options).ends(2, &format!("{name} names no value"));
    }
    dry("-- echo {} ::: a b").ends(2, "GNU parallel");
    assert_eq!(
        dry("--param t=3 -- sed 's/{{TEMP}}/{t}/' -e '1{p}'").ok(),
        "1\tsed 's/{{TEMP}}/3/' -e '1{p}'\n"
    );
    dry(r#"--param t=3 --shell -- "jq '{name}' {t}; python -c 'print(f\"a {x} b\")'""#).ok();
    let others = r"{print} {print $1} ${HOME} %{url} \end{table} {} A{2}";
    assert_eq!(
        dry(&format!("--table doses.csv -- x {{dose}} '{others}'")).ok(),
        format!("1\tx 1 '{others}'\n")
    );
}

#[test]
fn a_path_that_starts_with_a_value_is_found_beside_its_file() {
    let world = World::without_server();
    for (name, text) in [("new/a.fa", "a\n"), ("new/a.fa.fai", "new\n"), ("here/a.fa.fai", "old\n")] {
        world.write(name, text);
    }
    assert_eq!(
        world.sh("cd here; space run --local --each-file '../new/*.fa' --input {}.fai -- cat {} {}.fai").ok(),
        "a\nnew\n"
    );
    assert_eq!(world.sh("space run --local --each-file 'new/*.fa' --cwd {//} -- cat {/}.fai").ok(), "new\n");
    assert_eq!(world.sh("space run --local --param f=here/x --cwd {f//} -- cat a.fa.fai").ok(), "old\n");
    world.sh("space run --local --param d=here,/ --cwd {d} -- true").ends(2, "write all alike");
    world.sh("seq 3 | space run --local --split-lines -:3 --into o --as {file} --shell -- 'sort -r >{}.sorted'").ok();
    assert_eq!(world.sh("cat o/*.sorted").ok(), "3\n2\n1\n");
}
