//! Tests the substitution of values by running the resulting code in Bash.

use crate::spec::{Axis, Bindings, JobSpec};
use std::collections::BTreeMap;

/// Pairs of shell code and the one line that it must print. In both, `{v}` is the value.
const LINES: &[(&str, &str)] = &[
    (r"printf '%s\n' {v}", "{v}"),
    (r#"printf '%s\n' "it's {v}"'"{v}'x{v}"#, "it's {v}\"{v}x{v}"),
    (r#"printf '%s\n' "a\{v}" # it's {v}"#, r"a\{v}"),
    (r#"printf '%s\n' a\{v}'\{v}'"\\{v}""#, r"a{v}\{v}\{v}"),
    (r#"printf '%s\n' $'\'\t{v}\x4{v}\{v}'$"{v}""#, "'\t{v}\x04{v}\\{v}{v}"),
    (r#"a=1; printf '%s\n' $a{v}"$a{v}"a#'{v}'"#, "1{v}1{v}a#{v}"),
    (r#"printf '%s\n' "$(printf %s "$(printf %s {v}.)" '{v}.')""#, "{v}.{v}."),
    (r#"printf '%s\n' "`printf '%s' {v} "{v}" .`""#, "{v}{v}."),
    (r#"printf '%s\n' "$(case {v} in (x) ;; y|{v}) printf %s {v}.;; esac){v}""#, "{v}.{v}"),
    ("echo \"$(case 1 in\n 1) case 2 in 2) printf %s {v};; esac\n esac; printf %s {v}.)\"", "{v}{v}."),
    (r#"printf '%s\n' "${none:-{v}}"${none:-{v}}${none:-'{v}'}"${none:-"{v}"}""#, "{v}{v}{v}{v}"),
    (r#"a=x{v}; b=-; printf '%s\n' "${a%{v}}${b/-/{v}}${#b}""#, "x{v}1"),
    (r#"printf '%s\n' $((1 << 2)){v}$(( $(printf %s {v} | wc -c) * 0 ))"#, "4{v}0"),
    (r"((1 << 2)); ((printf %s {v}); echo)", "{v}"),
    (r"[[ {v} == {v} && x{v} =~ ^x{v}$ ]] && printf '%s\n' {v}", "{v}"),
    (r#"a=({v} '{v}'); printf '%s\n' "${a[0]}${a[1]}""#, "{v}{v}"),
    (r"[[ $(printf %s {v} | wc -c) -ge 0 ]] && echo", ""),
    (r"cat <<<{v}", "{v}"),
    (r"cat <(printf '%s\n' {v})", "{v}"),
    (r"printf '%s\n' {v}>&1", "{v}"),
    (r"printf '%s\n' '{{v}}'{v}", "{{v}}{v}"),
    ("cat <<EOF\n{v}\nEOF", "{v}"),
    (
        "cat <<EOF # it's\nit's \"{v}\" \\{v} $(printf %s {v}.) ${none:-{v}} \\$\nEOF",
        "it's \"{v}\" \\{v} {v}. {v} $",
    ),
    ("cat <<'EOF'\n{v}\nEOF", "{v}"),
    ("cat <<\"E F\" | cat\n$a `b` it's \\{v} \\\\ '{v}' \\\nE F", "$a `b` it's \\{v} \\\\ '{v}' \\"),
    ("cat <<-\\EOF\n\t\t{v}$\n\tEOF", "{v}$"),
    ("cat <<- EOF\n\t{v}\\\nEOF\n\tEOF", "{v}EOF"),
    ("cat <<A >/dev/null; cat <<'B'; : {v}\n'{v}\nA\n\"{v}\nB", "\"{v}"),
    ("printf '%s\\n' \"$(cat <<'EOF'\n) it's {v}.\nEOF\n){v}\"", ") it's {v}.{v}"),
    ("cat <<'EOF'\nit's $a\nEOF", "it's $a"),
];

const PARTS: &[&str] = &[
    "",
    "a",
    "2",
    "EOF",
    "esac",
    "-n",
    "-f",
    "a.b",
    " ",
    "\t",
    "\n",
    "'",
    "\"",
    "\\",
    "`echo run`",
    "$(echo run)",
    "a[$(echo run >&2)]",
    "$a",
    "*",
    "&",
    ";",
    ")",
    "}",
    "#",
    "~",
    "{v}",
    "ü",
    "\nEOF\n",
    "!",
    "%s",
    "/",
];

fn sweep(code: &str, value: &str) -> JobSpec {
    JobSpec::shell(code).sweep(Axis::list("v", [value]))
}

fn run(code: &str, variables: BTreeMap<String, String>) -> (String, String) {
    let output = std::process::Command::new("bash").args(["-c", code]).envs(variables).output().unwrap();
    (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

fn output(code: &str, value: &str) -> (String, String) {
    let spec = sweep(code, value);
    spec.check().unwrap_or_else(|error| panic!("{code}: {error}"));
    let (_, job) = spec.jobs(1).next().unwrap();
    run(&job.command.arguments[1], job.command.env)
}

#[test]
fn any_value_comes_out_exactly_in_any_order_of_contexts() {
    for seed in 0..PARTS.len() as u64 + 30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mixed = (0..4).map(|_| PARTS[random.usize(..PARTS.len())]).collect();
        let value: String = PARTS.get(seed as usize).map_or(mixed, |part| part.to_string());
        let mut lines = LINES.to_vec();
        random.shuffle(&mut lines);
        let (code, expected): (String, String) =
            lines.iter().map(|(code, line)| (format!("{code}\n"), format!("{line}\n"))).unzip();
        let expected = Bindings::new(1, vec![("v".into(), value.clone())]).fill(&expected);
        assert_eq!(output(&code, &value), (expected, String::new()), "seed {seed}, {value:?} in:\n{code}");
    }
}

#[test]
fn where_bash_evaluates_data_only_harmless_values_are_accepted() {
    let evaluating = [
        "echo $(({v} + 0))",
        "echo \"$[{v}]\"",
        "((a = {v})); echo $a",
        "let a={v}; echo $a",
        "for ((a = {v}; a < 3; a++)); do echo $a; done",
        "[[ {v} -eq 2 ]] && echo 2",
        "if [[ 2 -eq \"{v}\" ]]; then echo 2; fi",
        "[[ ( {v} -eq 2 ) ]] && echo 2",
        "declare -i a={v}; echo $a",
        "a=0123; echo ${a:{v}:1}",
        "a=(0 1 2); echo ${a[{v}]}",
        "a[{v}]=x; echo ${!a[@]}",
        "a2=2; echo ${a{v}}",
        "(echo 2 >&{v}) 2>&1",
        "echo `echo \\`echo {v}\\``",
        "cat <<EOF\n$(({v}))\nEOF",
    ];
    for code in evaluating {
        assert_eq!(output(code, "2").0, "2\n", "{code}");
        let hostile = sweep(code, "a[$(echo run)]");
        assert!(hostile.check().unwrap_err().0.starts_with("{v} is \"a[$(echo run)]\""), "{code}");
        let (_, job) = hostile.jobs(1).next().unwrap();
        assert!(run(&job.command.arguments[1], job.command.env).1.starts_with("{v} is"), "{code}");
    }
    assert!(sweep("echo $(({v}))", "010").check().unwrap_err().0.contains("10#{v}"));
    assert_eq!(output("echo $((10#{v}))", "010").0, "10\n");
    for code in ["cat <<{v}\na\n{v}", "echo `cat <<'E'\n{v}\nE\n`", &("$(".repeat(100_000) + " {v}")] {
        assert!(sweep(code, "a").check().unwrap_err().0.contains("cannot stand"));
    }
}

#[test]
fn any_text_is_read_without_a_panic() {
    let parts: Vec<_> =
        "{v} \\ ' \" ` $ ( ) (( { } [ ]= << <<- E \n é # case in [[ -eq >& : ${".split(' ').collect();
    for seed in 0..5000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut part = |_| if random.u8(..8) == 0 { " " } else { parts[random.usize(..parts.len())] };
        let code: String = (0..12).map(&mut part).collect();
        let (_, job) = sweep(&code, "a b").jobs(1).next().unwrap();
        assert!(!job.command.arguments[1].contains('\0'), "{code:?}");
    }
}
