//! What placeholders, their escapes and other braces become.

use crate::world::World;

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
    assert_eq!(dry("--param n=1 -- echo '{n} {{n}} {{}} {{x}} {{.Id}}'"), "1\techo '1 {n} {} {x} {{.Id}}'\n");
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
        ("--range 1-2 -- echo {1}", "{1}"),
        ("--param a=1 --param b=2 -- echo {}", "{}"),
    ] {
        dry(options).ends(2, &format!("{name} names no value"));
    }
    let others = r"{print} {print $1} ${HOME} %{url} \end{table} {} A{2}";
    assert_eq!(
        dry(&format!("--table doses.csv -- x {{dose}} '{others}'")).ok(),
        format!("1\tx 1 '{others}'\n")
    );
}
