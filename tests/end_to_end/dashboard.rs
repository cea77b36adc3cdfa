//! The dashboard and the report in a real browser.

use crate::browser::{Browser, ENTER, ESCAPE, HOME, TAB};
use serde_json::json;
use test_support::pages::PAGES;
use test_support::world::{World, own_address, until};

const HOSTILE: &str = "</script><img src=x onerror=window.ran=1><script>window.ran=1</script>\"'";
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
