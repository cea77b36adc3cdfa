//! The dashboard's forms in a real browser.

use crate::browser::Browser;
use crate::dashboard::HOSTILE;
use crate::services::{SITE, write_programs};
use serde_json::json;
use test_support::world::{World, until};

fn named(name: &str) -> String {
    format!("//*[@name='{name}']")
}

fn set(browser: &Browser, name: &str, value: &str) {
    let control = format!("document.getElementsByName({})[0]", json!(name));
    until("the control is there", || browser.eval(&format!("Boolean({control})")).as_bool().filter(|is| *is));
    browser
        .eval(&format!("({control}.value = {}, {control}.dispatchEvent(new Event('input')))", json!(value)));
}

fn run(browser: &Browser, world: &World, batch: u64) -> String {
    browser.click("Run");
    browser.shows(&[&format!("Batch {batch}"), "100%", "Download all"]);
    assert_eq!((browser.eval("window.ran ?? 0"), browser.errors()), (json!(0), Vec::new()));
    world.sh(&format!("space cat {batch}")).stdout
}

fn pictures(browser: &Browser, name: &str) {
    for theme in ["dark", "light"] {
        browser.eval(&format!("document.documentElement.dataset.theme = '{theme}'"));
        browser.screenshot(&format!("{name}-{theme}"));
    }
    assert_eq!(browser.eval("document.documentElement.scrollWidth <= innerWidth"), true, "{name}");
}

#[test]
#[ignore = "needs Chromium"]
fn a_service_is_called_swept_and_run_again_with_hostile_text() {
    let world = World::new();
    write_programs(&world);
    let bad = json!(HOSTILE);
    let hostile = format!(
        "[services.bad]\ncommand = ['sh', 'echo.sh']\nhelp = {bad}\noutputs.x = {{ type = 'string', help = {bad} }}\n\
         inputs.x = {{ type = 'string', choices = [{bad}, 'a'], default = {bad}, help = {bad} }}"
    );
    let _taker = world.site("lab", &format!("{SITE}{hostile}"));
    let browser = Browser::new(&world);
    browser.open(&world.sh("space dashboard").ok());
    browser.click("Services");
    browser.shows(&["The area of a rectangle", HOSTILE]);
    pictures(&browser, "services");
    browser.click("bad");
    browser.shows(&["Outputs", HOSTILE]);
    assert_eq!(run(&browser, &world, 1).trim(), json!({ "x": HOSTILE }).to_string());

    browser.go("services/area");
    browser.fill(&named("width"), HOSTILE);
    browser.click("Run");
    browser.shows(&["the argument width", "is not a number"]);
    set(&browser, "width.mode", "many");
    browser.fill(&named("width.values"), "1-3\n0.5");
    set(&browser, "height", "2");
    // What was typed outlasts the page's updates.
    browser.eval("document.dispatchEvent(new Event('visibilitychange'))");
    pictures(&browser, "form");
    let areas =
        |areas: &[f64]| areas.iter().map(|area| format!("{{\"area\":{area:?}}}\n")).collect::<String>();
    assert_eq!(run(&browser, &world, 2), areas(&[2.0, 4.0, 6.0, 1.0]));
    browser.click("Run again");
    browser.shows(&["Each call keeps its own value"]);
    set(&browser, "height", "10");
    assert_eq!(run(&browser, &world, 3), areas(&[10.0, 20.0, 30.0, 5.0]));

    browser.go("services/echo");
    browser.shows(&["A table of rows"]);
    browser.eval("document.querySelector('details').open = true");
    let table = format!("Text;numbers\n\"{}\";1, 2\n", HOSTILE.replace('"', "\"\""));
    browser.fill(&named("table.file"), &world.write("rows.csv", table));
    let answer = json!({ "text": HOSTILE, "numbers": [1, 2], "mode": "a" });
    assert_eq!(serde_json::from_str::<serde_json::Value>(&run(&browser, &world, 4)).unwrap(), answer);
    browser.shows(&["stdout.numbers", &HOSTILE[..50]]);

    browser.go("services/upper");
    browser.fill(&named("text"), &world.write("<img src=x onerror=window.ran=1>.txt", HOSTILE));
    assert!(run(&browser, &world, 5).contains("<img src=x"));
    browser.click("Run again");
    browser.shows(&["Unless you choose another: <img"]);
    browser.be_a_phone();
    pictures(&browser, "form-phone");
    run(&browser, &world, 6);
    browser.go("jobs/6.1");
    browser.shows(&["Previews", &HOSTILE.to_uppercase()]);
    assert_eq!((browser.eval("window.ran ?? 0"), browser.errors()), (json!(0), Vec::new()));
}

#[test]
#[ignore = "needs Chromium"]
fn a_command_is_submitted_changed_and_shows_its_images() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let drawing = "<svg xmlns='http://www.w3.org/2000/svg' width='200' height='90' onload='top.ran=1'>\
        <script>top.ran=1</script><circle cx='100' cy='45' r='40' fill='teal'/></svg>";
    let gif = b"GIF89a\x01\0\x01\0\x80\0\0\xff\0\0\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;";
    let browser = Browser::new(&world);
    browser.open(&world.sh("space dashboard").ok());
    browser.click("Services");
    browser.click("Run a command");
    browser.fill(&named("command"), "echo {}; cp in.svg plot.svg; cp in.gif dot.gif; seq 5000 >numbers.txt");
    browser.fill(&named("values."), &format!("{HOSTILE}\n$(touch x)"));
    browser.fill(
        &named("files"),
        &format!("{}\n{}", world.write("in.svg", drawing), world.write("in.gif", gif)),
    );
    browser.fill(&named("memory"), "0.5");
    pictures(&browser, "command");
    assert_eq!(run(&browser, &world, 1), format!("{HOSTILE}\n$(touch x)\n"));
    let are_drawn = |count: usize| {
        let drawn = "Array.from(document.querySelectorAll('main img'), (image) => (image.scrollIntoView(), image.naturalWidth)).filter(Boolean).length";
        until("the images are drawn", || (browser.eval(drawn) == count).then_some(()));
    };
    are_drawn(2);
    pictures(&browser, "results");
    browser.go("jobs/1.1");
    browser.shows(&["Previews", "The first 4"]);
    are_drawn(2);
    pictures(&browser, "previews");

    browser.go("batches/1");
    browser.click("Run again");
    set(&browser, "command", "echo {}; ls in.*");
    set(&browser, "values.", "only");
    browser.be_a_phone();
    pictures(&browser, "again-phone");
    assert_eq!(run(&browser, &world, 2), "only\nin.gif\nin.svg\n");
    assert_eq!(world.client().spec(2).unwrap().requires.memory, Some(512 << 20));
}
