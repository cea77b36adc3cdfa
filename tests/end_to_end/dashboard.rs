//! The dashboard and the report in a real browser.

use crate::browser::{Browser, ENTER, ESCAPE, HOME, TAB};
use serde_json::json;
use test_support::pages::PAGES;
use test_support::world::{World, own_address, until};

pub const HOSTILE: &str = "</script><img src=x onerror=window.ran=1><script>window.ran=1</script>\"'";
const SEARCH: &str = "//input[@type='search']";

#[track_caller]
fn is_unharmed(browser: &Browser) {
    let harm = browser.eval("[window.ran ?? 0, document.querySelectorAll('main img, main script').length]");
    assert_eq!((harm, browser.errors()), (json!([0, 0]), Vec::new()));
}

#[test]
#[ignore = "needs Chromium"]
fn every_page_shows_hostile_text_as_text() {
    let mut world = World::new();
    world.env.push(("BAD".into(), HOSTILE.into()));
    let mut taker = world.command("job-taker");
    let _taker = world.taker_as("<img src=x onerror=window.ran=1>", taker.args(["--cpus", "4"]));
    world.write(
        "values",
        format!("{HOSTILE}\n{}", (2..=30).map(|n| format!("ligand{n}\n")).collect::<String>()),
    );
    world.write(
        "job.sh",
        "echo \"$1\" | tee '<img src=x>.html' /dev/stderr; exit $((SPACE_JOB_INDEX % 10 == 1))",
    );
    world
        .sh(r#"space submit --name "$BAD" --each-line values --input job.sh -- sh job.sh {}; space wait 1"#)
        .ends(1, "3 failed");
    world.write("flow.toml", "[[step]]\nname='first'\ncommand=['true']\n[[step]]\nname='second'\nafter=['first']\ncommand=['true']");
    world.sh("space submit flow.toml && space wait 2").ok();
    world.client().write(format!("<note><![CDATA[{HOSTILE}]]></note>")).unwrap();

    let browser = Browser::new(&world);
    browser.open(&world.sh("space dashboard").ok());
    let words: [&[&str]; 5] = [
        &[&HOSTILE[..60], "30 of 30, 3 failed", "Batch 1 finished", "Throughput"],
        &[HOSTILE, "3 jobs", "exited with code 1", "27 succeeded", "Run times", "ligand25"],
        &[HOSTILE, "Attempt 1", "<img src=x>.html", "JobDefinition"],
        &["<img src=x onerror", "4 cores", "Usage so far"],
        &["Try a template in main"],
    ];
    browser.shows(words[0]);
    for ((page, requests), words) in PAGES.into_iter().zip(words).rev() {
        browser.open("about:blank");
        browser.open(&format!("{}/#/main/{page}", world.access().url));
        browser.shows(words);
        is_unharmed(&browser);
        let asked = browser.eval("performance.getEntriesByType('resource').map((entry) => entry.name)");
        let asked = asked
            .as_array()
            .unwrap()
            .iter()
            .map(|url| url.as_str().unwrap().strip_prefix(&world.access().url).unwrap());
        let asked =
            asked.filter_map(|path| path.strip_prefix("/v1/spaces")).filter(|path| *path != "/main/account");
        assert_eq!(asked.collect::<std::collections::BTreeSet<_>>(), requests.iter().copied().collect());
    }

    browser.go("batches/1");
    browser.shows(&["Timeline"]);
    browser.fill("//input[@type='range']", HOME);
    browser.shows(&["after 0 s: 0 succeeded"]);
    browser.click("Replay");
    browser.shows(&["27 succeeded, 3 failed, 0 running, 0 to go"]);
    browser.press(&format!("/LIGAND27{ENTER}"));
    until("one job is left", || {
        Some(browser.text()).filter(|text| text.contains("1.27") && !text.contains("ligand3"))
    });
    browser.click("Report");
    browser.go("jobs/1.1");
    browser.click("<img src=x>.html");
    until("both are saved", || {
        (world
            .files_in("here/downloads")
            .iter()
            .filter(|path| path.extension().unwrap_or_default() == "html")
            .count()
            == 2)
            .then_some(())
    });
    browser.go("batches/2");
    browser.shows(&["Workflow", "second"]);
    assert_eq!(browser.eval("document.querySelectorAll('.graph .edge').length"), 1);
    browser.go("spaces");
    browser.fill("//textarea", "<note/>");
    browser.click("Find matches");
    browser.shows(&["1 tuple found", "onerror=window.ran=1"]);
    browser.fill("//textarea", "<");
    browser.click("Find matches");
    browser.shows(&["line 1"]);
    is_unharmed(&browser);

    browser.be_a_phone();
    for ((page, _), words) in PAGES.into_iter().zip(words) {
        browser.go(page);
        browser.shows(&words[words.len() - 1..]);
        assert_eq!(browser.eval("document.documentElement.scrollWidth <= innerWidth"), true, "{page}");
    }
    let background = || browser.eval("getComputedStyle(document.body).backgroundColor");
    let light = background();
    browser.fill("//button[@data-key='theme']", ENTER);
    assert_ne!(background(), light);

    world.sh("space report 1 >report.html").ok();
    world.server = None;
    browser.open(&format!("file://{}", world.path("report.html").display()));
    browser.shows(words[1]);
    browser.fill(SEARCH, "nothing like it");
    browser.shows(&["No job matches"]);
    assert_eq!(browser.eval("performance.getEntriesByType('resource').length"), 0);
    is_unharmed(&browser);
}

#[test]
#[ignore = "needs Chromium and nginx"]
fn a_user_follows_and_steers_their_own_jobs_behind_a_proxy() {
    let (mut world, front) = (World::without_server(), own_address());
    let options = ["--behind-proxy", "--url", &format!("http://{front}/jobs")];
    world.start_server(&options);
    let _proxy =
        world.nginx_with(front, "", &format!("location /jobs/ {{ proxy_pass http://{}/; }}", world.address));
    world.enrol("ann", "--role user");
    world.sh("space submit --name secret --tag none -- true").ok();
    let (browser, link) = (Browser::new(&world), world.sh_as("ann", "space dashboard").ok());
    browser.open(&format!("http://{front}/jobs/"));
    browser.shows(&["space dashboard"]);
    browser.open(&link);
    browser.shows(&["No jobs yet", "ann"]);
    assert_eq!(browser.eval("[location.href.includes('sign-in'), document.cookie]"), json!([false, ""]));
    browser.go("batches/1");
    browser.shows(&["there is no batch 1"]);

    browser.go("");
    world.write("job.sh", format!("echo started $SPACE_ATTEMPT; {}; exit 3", world.gate("go")));
    world.sh_as("ann", "space submit --name mine --range 1-2 --input job.sh -- sh job.sh").ok();
    browser.click("2 mine");
    browser.shows(&["Why jobs wait"]);
    browser.click("Hold");
    browser.press(ESCAPE);
    assert_eq!(world.client().status(2).unwrap().waiting, 0);
    browser.fill("//button[.='Hold']", ENTER);
    browser.press(&format!("{TAB}{ENTER}"));
    browser.shows(&["2 jobs put on hold", "On hold"]);
    browser.click("Release");
    browser.click("Release batch 2");
    browser.go("jobs/2.1");
    browser.shows(&["Why it waits"]);
    let mut taker = world.taker("north", &["--access", "ann.toml", "--cpus", "1"]);
    browser.shows(&["started 1", "under way"]);
    browser.go("jobs/2.2");
    browser.shows(&["Job 2.2"]);
    browser.click("Cancel");
    browser.click("Cancel job 2.2");
    browser.shows(&["cancelled by ann"]);
    world.write("go", "");
    browser.go("batches/2");
    browser.click("Retry");
    browser.click("Retry batch 2");
    browser.go("jobs/2.1");
    browser.shows(&["started 2", "Exit code"]);
    browser.go("sites");
    browser.click("Drain");
    browser.click("Drain it");
    assert_eq!(taker.exit_code(), Some(0));
    browser.shows(&["No taker is connected"]);

    world.server = None;
    browser.shows(&["No connection", "Offline", "No taker is connected"]);
    world.start_server(&options);
    browser.shows(&["Live"]);
    browser.click("Sign out");
    browser.shows(&["space dashboard"]);
    browser.open(&link);
    browser.shows(&["This link was used before"]);
    is_unharmed(&browser);
}

#[test]
#[ignore = "needs Chromium"]
fn what_a_batch_system_says_of_a_waiting_job_is_shown() {
    let world = crate::batch_failures::mocked();
    world.sh("touch mock/hold; echo WaitingForTheTide >mock/reason").ok();
    let _head = world
        .site("head", &format!("backend = 'slurm'\nmode = 'direct'\n{}", test_support::batch_system::HASTY));
    world.sh("space submit -- true").ok();
    let browser = Browser::new(&world);
    browser.open(&world.sh("space dashboard").ok());
    browser.shows(&["Throughput"]);
    for (page, heading) in
        [("batches/1", "Why jobs wait"), ("jobs/1.1", "Why it waits"), ("sites", "In trouble")]
    {
        browser.go(page);
        browser.shows(&[heading, "WaitingForTheTide"]);
    }
}

/// Returns once the job table's column with this title starts with these cells.
#[track_caller]
fn column_starts(browser: &Browser, title: &str, cells: &[&str]) {
    let script = format!(
        "[...document.querySelectorAll('[data-key=Jobs] th bdi')].filter((title) => title.textContent === {})
            .flatMap((title) => [...title.closest('table').tBodies[0].rows].map((row) => row.cells[title.closest('th').cellIndex].textContent))
            .slice(0, {})",
        json!(title),
        cells.len()
    );
    until(&format!("{title} starts with {cells:?}"), || {
        (browser.eval(&script) == json!(cells)).then_some(())
    });
}

#[test]
#[ignore = "needs Chromium"]
fn the_job_table_sorts_and_plots_all_jobs_by_values_and_output() {
    let mut world = World::new();
    let _taker = world.taker("t", &[]);
    world.env.push(("BAD".into(), HOSTILE.into()));
    world.write(
        "odd.json",
        json!({ "<img src=x onerror=window.ran=1>": HOSTILE, "__proto__": 1, "loss": "n/a" }).to_string(),
    );
    world.write(
        "fit.sh",
        r#"case $1 in
        3) cat odd.json;;
        4) echo "$2"; echo 'it diverged' >&2; exit 1;;
        5) seq 9000;;
        *) echo "{\"loss\": $(( ($1 - 41) * ($1 - 41) - 20 )).50, \"n\": 900719925474099$((100 - $1))}";;
        esac"#,
    );
    let numbers = Vec::from_iter((1..=60).map(|n| n.to_string())).join(",");
    world.write("notes", HOSTILE);
    world
        .sh(&format!("space run --param n={numbers} --each-line notes --input fit.sh --input odd.json -- sh fit.sh {{n}} {{}}"))
        .ends(1, "1 failed");
    let browser = Browser::new(&world);
    browser.open(&world.sh("space dashboard 1").ok());
    browser.shows(&["Peak memory", "42.9 KiB", "<img src=x onerror", "__proto__"]);
    column_starts(&browser, "loss", &["1580.50", "1501.50", "n/a", ""]);
    browser.click("loss");
    column_starts(&browser, "loss", &["-20.50", "-19.50", "-19.50", "-16.50"]);
    browser.shows(&["cover all 60 jobs"]);
    browser.click("loss ↑");
    column_starts(&browser, "loss", &["1580.50", "1501.50", "1205.50"]);
    browser.click("stdout.n");
    column_starts(&browser, "stdout.n", &["90071992547409940", "90071992547409941"]);
    browser.click("n");
    browser.click("n ↑");
    column_starts(&browser, "n", &["60", "59"]);
    browser.click("Next");
    column_starts(&browser, "n", &["35", "34"]);

    browser.click("Job order");
    column_starts(&browser, "n", &["1", "2"]);
    browser.click("Plot");
    browser.shows(&["for lack of a number: 3 of 60 jobs"]);
    let titles = "[...document.querySelectorAll('.scatter a title')].map((title) => title.textContent)";
    assert_eq!(browser.eval(&format!("{titles}[0]")), "Job 1.1\nn: 1\nloss: 1580.50");
    assert_eq!(
        browser.eval("document.querySelector('.scatter .y-axis').innerText"),
        "1750\n1500\n1250\n1000\n750\n500\n250\n0\n-250"
    );
    browser.screenshot("table");
    browser.fill("//select[@name='y']", "Peak");
    until("all jobs are drawn", || (browser.eval(&format!("{titles}.length")) == 60).then_some(()));
    browser.fill("//button[@data-key='theme']", ENTER);
    browser.screenshot("table-dark");
    browser.be_a_phone();
    assert_eq!(browser.eval("document.documentElement.scrollWidth <= innerWidth"), true);
    browser.screenshot("table-phone");
    is_unharmed(&browser);

    world.sh("space submit --open --max-running 3 --tag none --range 1-10001 -- true {}").ok();
    browser.go("batches/2?sort=value.&descending=1&plot=1");
    browser.shows(&[
        "only the first 10,000 jobs, up to job 2.10000",
        "open for more jobs",
        "at most 3 at once",
    ]);
    column_starts(&browser, "Value", &["10000", "9999"]);
    is_unharmed(&browser);
}

#[test]
#[ignore = "needs Chromium"]
fn a_failed_job_opens_on_its_standard_error_and_has_a_line_that_runs() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    world.write("values", format!("{HOSTILE} \u{202e}$(id) \\\u{1b}\n"));
    let code = "printf \"[%s]\" {} \"$A\" $B; echo went wrong >&2; exit 1";
    let ran = world
        .sh(&format!("space run --each-line values --env 'A=a b' --setup 'export B=1' --shell -- '{code}'"));
    let ran = ran.ends(1, "1 failed");
    let browser = Browser::new(&world);
    browser.open(&world.sh("space dashboard 1.1").ok());
    browser.shows(&["space reproduce 1.1"]);
    assert_eq!(browser.eval("document.querySelector('pre.output').textContent"), "went wrong\n");
    let line = browser.eval("document.querySelector('pre.command').textContent");
    assert!(!line.as_str().unwrap().contains(['\u{202e}', '\u{1b}']), "{line}");
    world.write("line.sh", line.as_str().unwrap());
    assert_eq!(world.sh("bash line.sh").ends(1, "went wrong").stdout, ran.stdout);
    browser.screenshot("job");
    browser.click("stdout");
    browser.shows(&["[a b][1]"]);

    world.sh("space run --reuse -- echo once && space run --reuse -- echo once").ok();
    browser.go("batches/3");
    browser.shows(&["Reused", "once"]);
    browser.go("jobs/3.1");
    browser.shows(&["Reused", "the result of an earlier job"]);
    is_unharmed(&browser);
}

#[test]
#[ignore = "needs Chromium"]
fn a_jobs_line_starts_as_its_last_attempt_did() {
    let world = World::new();
    let _taker = world.taker("t", &[]);
    let alternative = "--on bad:exit=1:alternative --alternative 'bad=printenv SPACE_JOB_INDEX'";
    world.sh(&format!("space run --range 5-6 {alternative} -- false")).ok();
    world.sh("space run --setup '(exit 7)' --setup true -- echo ran").ends(1, "1 failed");
    let spec = json!({ "executable": "printenv", "arguments": ["VIRTUAL_ENV"], "activate": ["/it's here"] });
    world.client().submit([serde_json::from_value::<space_client::JobSpec>(spec).unwrap()]).unwrap();
    world.write("flow.toml", "[[step]]\nname='a'\ncommand='false'\n[[step]]\nname='b'\ninput='step:a/stdout'\ncommand='echo skipped'");
    world.sh("space run flow.toml").ends(1, "1 failed");
    let browser = Browser::new(&world);
    browser.open(&world.sh("space dashboard").ok());
    for (id, code, printed) in
        [("1.2", 0, "2\n"), ("2.1", 7, ""), ("3.1", 0, "/it's here\n"), ("4.2", 0, "skipped\n")]
    {
        browser.go(&format!("jobs/{id}"));
        browser.shows(&[&format!("space reproduce {id}")]);
        let line = browser.eval("document.querySelector('pre.command').textContent");
        world.write("line.sh", line.as_str().unwrap());
        assert_eq!(world.sh("bash line.sh").ends(code, "").stdout, printed, "{line}");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_of_sites_shows_sensors_and_incidents() {
    let world = World::new();
    world.write("hostile", HOSTILE);
    let site = format!(
        "sensors.heat.command = ['echo', '71']\nsensors.broken.command = ['false']\n\
        [[remedies]]\nname = 'cool'\nwhen = 'heat > 70'\nrun = ['sh', '-c', 'cat {} >&2; false']",
        world.path("hostile").display()
    );
    let _taker = world.site("north", &site);
    let browser = Browser::new(&world);
    browser.open(&world.sh("space dashboard").ok());
    browser.go("sites");
    browser.shows(&["broken unknown", "heat 71", "Remedy", "heat > 70", HOSTILE]);
    browser.go("sites?sensors=north");
    browser.shows(&["free_disk in GiB"]);
    browser.screenshot("sensors");
    is_unharmed(&browser);
}
