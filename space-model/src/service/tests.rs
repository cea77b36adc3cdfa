use super::*;
use crate::spec::{Axis, Range};
use serde_json::json;

fn field(declared: Value) -> Field {
    serde_json::from_value(declared).unwrap()
}

fn service(version: &str, inputs: Value) -> Service {
    let declared = json!({ "name": "fit", "version": version, "inputs": inputs });
    serde_json::from_value::<Service>(declared).unwrap().signed().unwrap()
}

#[test]
fn typed_values_are_read_as_users_write_them() {
    for (declared, text, value) in [
        (json!({ "type": "int" }), " 007 ", json!(7)),
        (json!({ "type": "int" }), "1e3", json!(1000)),
        (json!({ "type": "int" }), "9007199254740993", json!(9007199254740993i64)),
        (json!({ "type": "float", "choices": [1, 2] }), "2", json!(2.0)),
        (json!({ "type": "float", "default": 0.5 }), "", json!(0.5)),
        (json!({ "type": "bool" }), "TRUE", json!(true)),
        (json!({ "type": "string", "default": "x" }), "", json!("")),
        (json!({ "type": "float", "list": true }), "1, 2.5", json!([1.0, 2.5])),
        (json!({ "type": "string", "list": true }), r#"["a,b"]"#, json!(["a,b"])),
    ] {
        assert_eq!(field(declared).parse(text).unwrap(), value);
    }
    for (declared, text) in [
        (json!({ "type": "int" }), "1.5"),
        (json!({ "type": "int" }), "99999999999999999999"),
        (json!({ "type": "int", "max": 3 }), "4"),
        (json!({ "type": "float" }), "nan"),
        (json!({ "type": "float" }), "1e999"),
        (json!({ "type": "float" }), "2,5"),
        (json!({ "type": "float" }), ""),
        (json!({ "type": "file" }), ""),
        (json!({ "type": "string", "choices": ["a"] }), "A"),
        (json!({ "type": "int", "list": true }), "1,,2"),
    ] {
        assert!(field(declared).parse(text).is_err(), "{text}");
    }
}

#[test]
fn any_arguments_reach_the_program_exactly() {
    let service = service(
        "1",
        json!([{ "name": "x", "type": "float" }, { "name": "n", "type": "int" }, { "name": "s", "type": "string" }, { "name": "l", "type": "string", "list": true }]),
    );
    let mut random = fastrand::Rng::with_seed(1);
    let pieces = ["{x}", "{}", "{#}", "{{s}}", "=", ",", " ", "\n", "[", "\"", "$", "é", "{fs:a}/"];
    let mut call = || {
        let x = Some(f64::from_bits(random.u64(..))).filter(|x| x.is_finite()).unwrap_or(0.0);
        let mut text =
            || (0..random.usize(..4)).map(|_| pieces[random.usize(..pieces.len())]).collect::<String>();
        let (s, l) = (text(), [text(), text()]);
        let written = json!({ "x": x, "n": random.i64(..), "s": s, "l": l });
        let read: Arguments = serde_json::from_str(&written.to_string()).unwrap();
        assert_eq!(read["x"], x);
        read
    };
    let calls: Vec<_> = (0..500).map(|_| call()).collect();
    let cells = calls.iter().map(|call| service.cells(call.clone()).unwrap()).collect();
    let [spec] = &service.describe(cells, &JobSpec::default())[..] else { panic!("they are one sweep") };
    service.check_calls(spec, false).unwrap();
    let given = spec.jobs(1).map(|(_, job)| service.read_arguments(&job.command.arguments).unwrap());
    assert_eq!(given.collect::<Vec<_>>(), calls);
}

#[test]
fn one_bad_value_refuses_a_sweep() {
    let service = service("1", json!([{ "name": "n", "type": "int", "max": 5_000 }]));
    let check = |text: &str, axes: Vec<Axis>| {
        let mut spec = axes.into_iter().fold(JobSpec::application("fit").arg(text), JobSpec::sweep);
        service.assign(&mut spec);
        service.check_calls(&spec, false).map_err(|error| error.0)
    };
    let (range, list) = (|end| Axis::range("", Range::new(1, end, 1)), Axis::list("k", ["1", "x", "3"]));
    assert_eq!(check("n={}", vec![range(5_000), list.clone()]), Ok(()));
    assert!(check("n={}", vec![range(5_001)]).unwrap_err().contains("the argument n: 5001 is not"));
    assert!(
        check("n={k}", vec![range(9), list.clone()]).unwrap_err().contains("\"x\" is not a whole number")
    );
    assert!(check("n={}", vec![list]).unwrap_err().contains("\"x\" is not"));
}

#[test]
fn a_name_that_could_mean_two_things_is_refused() {
    let (int, float) = (json!([{ "name": "n", "type": "int" }]), json!([{ "name": "n", "type": "float" }]));
    let helpful = service("1", json!([{ "name": "n", "type": "int", "help": "how many" }]));
    let all = [
        ("a", service("1", int.clone())),
        ("b", helpful),
        ("c", service("2", int)),
        ("d", service("2", float)),
    ];
    let list = ServiceList::of(all.iter().map(|(site, service)| (*site, service)));
    assert_eq!(list.services.iter().map(|offered| offered.conflicts.len()).collect::<Vec<_>>(), [0, 1, 1]);
    assert_eq!(list.find("fit@1", &[]).unwrap(), all[0].1);
    assert_eq!(list.find("fit", &["d".into()]).unwrap(), all[3].1);
    for (title, words) in [("fit", "fit@1, fit@2"), ("fit@2", "c, d offer"), ("fat", "on offer: fit@1")] {
        assert!(list.find(title, &[]).unwrap_err().0.contains(words), "{title}");
    }
}
