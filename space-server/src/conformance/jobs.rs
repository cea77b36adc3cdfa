//! Tests the job rules: the plain verbs on every subject, and the exchange on a virtual clock.

use super::direct::{Direct, RETAIN};
use super::model::brute_force;
use super::{Subject, against_all, ask, on_lease};
use space_core::jobs::{Order, PreparedPage, Upload};
use space_core::state_machine::{Control, ControlJobs, Exchange, GetJob, GetStatus, ListResults};
use space_model::id::Id;
use space_model::job::{JobInfo, JobResult, NAMESPACE, Outcome, Status};
use space_model::jsdl::CORE;
use space_model::limits;
use space_model::page::PagePacker;
use space_model::spec::{Axis, JobSpec, Offer, Queue, Range};
use space_model::wire::{BatchStatus, Finished, Orders, Report};
use space_store::{Key, Table};
use std::time::Duration;

against_all! { the_papers_protocol_works, a_write_forges_nothing, jobs_answer_any_template, watchers_see_each_status, whatever_job_is_accepted_can_be_shown }

const NEW: &str = "<Job><Status>NEW</Status></Job>";
const LEASE: Duration = Duration::from_secs(120);

fn jsdl(application: &str) -> String {
    format!(
        "<j:JobDefinition xmlns:j='{CORE}'><!-- mine --><j:JobDescription><j:Application><j:ApplicationName>{application}</j:ApplicationName></j:Application></j:JobDescription></j:JobDefinition>"
    )
}

pub fn job(id: &str, application: &str) -> String {
    format!(
        "<Job xmlns='{NAMESPACE}'><JobID>{id}</JobID><ServerID/><Status>NEW</Status><JSDL>{}</JSDL><colour xmlns='mine'>red</colour></Job>",
        jsdl(application)
    )
}

fn done(fields: &str) -> String {
    format!("<Job xmlns='{NAMESPACE}'><Status>DONE</Status>{fields}</Job>")
}

fn the_papers_protocol_works(space: &mut dyn Subject) {
    let mine = "<Job><JobID>mine</JobID><Status>DONE</Status></Job>";
    let client = space.park(ask("take", mine));
    space.write(&job("mine", "Date"));
    let taken = space.ok(ask("take", NEW)).tuples.remove(0);
    assert!(
        taken.xml.contains("<Status>SUBMITTED</Status>") && taken.xml.contains("<!-- mine -->"),
        "{}",
        taken.xml
    );
    space.ok(on_lease(
        "complete",
        &taken,
        &done("<ServerID>north</ServerID><ServerJobID>48</ServerJobID><ExitCode>3</ExitCode>"),
    ));
    let result = space.finish(client).tuples.remove(0).xml;
    let expected = "<Job><ServerID>north</ServerID><ServerJobID>48</ServerJobID><Outcome>FAILED</Outcome><Owner>admin</Owner><colour>red</colour></Job>";
    assert!(
        brute_force(expected, &result) && result.contains("/v1/spaces/main/jobs/1.1</Address>"),
        "{result}"
    );
    space.restart();
    assert_eq!((space.count(mine), space.info().jobs), (0, 1));
    assert_eq!(space.call(ask("write", &job("mine", "Date"))).refused, Some(409));
}

fn a_write_forges_nothing(space: &mut dyn Subject) {
    let forged = [
        "<Owner>other</Owner>",
        "<ServerID>north</ServerID>",
        "<Outcome>SUCCEEDED</Outcome>",
        "<Status>DONE</Status>",
        "<Owner xmlns='mine'>other</Owner>",
    ];
    let documents = forged.map(|field| job("a", "Date").replace("<ServerID/>", field));
    for document in documents.into_iter().chain(["12", "12.7", "12.1-50", "last"].map(|id| job(id, "Date"))) {
        assert_eq!(space.call(ask("write", &document)).refused, Some(400), "{document}");
    }
    space.write_all([job("a", "Date"), job("b", "Date")]);
    let taken = space.lease(NEW, "1h");
    for body in [done("<JobID>b</JobID>"), String::new()] {
        assert_eq!(space.call(on_lease("complete", &taken, &body)).refused, Some(400), "{body}");
    }
    assert_eq!(space.count("<Job><Status>DONE</Status></Job>"), 0);
}

fn jobs_answer_any_template(space: &mut dyn Subject) {
    for batch in 0..3 {
        space.write_all((0..20).map(|n| job(&format!("j{batch}-{n}"), ["Date", "Sleep"][n % 2])));
    }
    for n in 0..30 {
        let taken = space.lease(&format!("<Job><JobID>j{}-{}</JobID></Job>", n % 3, n / 3), "1h");
        if n % 4 > 0 {
            space.ok(on_lease(
                "complete",
                &taken,
                &done(&format!("<ServerID>t{}</ServerID><ExitCode>{}</ExitCode>", n % 2, n % 5)),
            ));
        }
    }
    space.lease("<Job><Status>DONE</Status></Job>", "1h");
    let all = space.read_all("");
    let date = "<JSDL><JobDefinition><JobDescription><Application><ApplicationName>Date</ApplicationName></Application></JobDescription></JobDefinition></JSDL>";
    let fields = [
        "<Status>NEW</Status>",
        "<Status s:one-of='DONE|SUBMITTED'/>",
        "<Status xmlns='other'>NEW</Status>",
        "<Batch>2</Batch>",
        "<Batch>02</Batch>",
        "<Batch s:gt='1'/>",
        "<JobID>j1-1</JobID>",
        "<JobID>2.2</JobID>",
        "<ServerID>t1</ServerID>",
        "<ServerID>admin</ServerID>",
        "<Owner>admin</Owner>",
        "<Outcome>FAILED</Outcome>",
        "<Outcome s:absent='true'/>",
        date,
        "",
    ];
    for (position, first) in fields.iter().enumerate() {
        for second in &fields[position..] {
            let template = format!("<Job xmlns:s='urn:jobspace:1'>{first}{second}</Job>");
            let expected: Vec<_> = all.iter().filter(|job| brute_force(&template, job)).cloned().collect();
            assert_eq!(space.read_all(&template), expected, "{template}");
        }
    }
    let explained = space.ok(ask("count", &format!("<Job><Batch>2</Batch><Status>NEW</Status>{date}</Job>")));
    assert_eq!(
        (explained.count, explained.explanation.examined, explained.explanation.indexes),
        (5, 10, vec!["/Job/Status".into(), "/Job/Batch".into()])
    );
}

fn watchers_see_each_status(space: &mut dyn Subject) {
    let watcher = space.watch("<Job/>", None);
    space.write(&job("a", "Date"));
    for (verb, body) in [("release", String::new()), ("complete", done(""))] {
        let taken = space.lease(NEW, "1h");
        space.ok(on_lease(verb, &taken, &body));
    }
    for status in ["NEW", "SUBMITTED", "NEW", "SUBMITTED", "DONE"] {
        assert!(space.event(watcher).unwrap().xml.contains(&format!("<Status>{status}<")), "{status}");
    }
}

fn sweep(spec: JobSpec, jobs: i64) -> JobSpec {
    spec.sweep(Axis::range("", Range::new(1, jobs, 1)))
}

fn upload(spec: JobSpec) -> Upload {
    let pages = PreparedPage::pack(PagePacker::default(), [spec], Vec::new()).unwrap();
    Upload { pages, last: true, ..Upload::default() }
}

/// A taker with two cores, as the server sees it.
struct Taker(Report);

impl Taker {
    fn new(name: &str) -> Self {
        let mut offer = Offer::default();
        (offer.resources.cpus, offer.prefetch) = (2, true);
        Self(Report { name: name.into(), incarnation: name.into(), offer: Some(offer), ..Report::default() })
    }

    fn with_queue(name: &str, pilot_seconds: Option<f64>, template: Option<&str>) -> Self {
        let (mut taker, mut queue) = (Self::new(name), Queue::default());
        (queue.jobs, queue.waiting, queue.patience_seconds, queue.pilot_seconds) = (9, 9, 1.0, pilot_seconds);
        let offer = taker.0.offer.as_mut().unwrap();
        (offer.queue, offer.template) = (Some(queue), template.map(String::from));
        taker
    }

    fn exchange(
        &mut self,
        space: &mut Direct,
        holding: Option<&[&String]>,
        finished: &[(&String, i32)],
    ) -> Orders {
        self.0.number += 1;
        let finished = finished.iter().map(|(lease, code)| {
            let mut result = JobResult::default();
            result.exit_code = Some(*code);
            Finished { lease: (*lease).clone(), result }
        });
        let report = Report {
            holding: holding.map(|leases| leases.iter().copied().cloned().collect()),
            finished: finished.collect(),
            ..self.0.clone()
        };
        space.request(Exchange { reports: vec![report], relay: None }).unwrap().takers.remove(0)
    }
}

impl Direct {
    fn submit(&mut self, upload: Upload) -> Result<BatchStatus, u16> {
        self.request(upload).map_err(|refusal| crate::http::render::problem(&refusal).status)
    }

    fn jobs(&mut self, results: ListResults) -> Vec<JobInfo> {
        self.request(results).unwrap().jobs.into_iter().map(|job| job.info).collect()
    }

    fn job(&mut self, index: u64) -> JobInfo {
        self.request(GetJob(Id::Job(1, index))).unwrap().info
    }
}

fn ids(orders: &Orders) -> Vec<&str> {
    orders.jobs.iter().map(|job| job.id.as_str()).collect()
}

#[test]
fn a_lost_reply_strands_nothing_and_spends_no_attempt() {
    let (space, mut taker) = (&mut Direct::in_memory(), Taker::new("a"));
    space.submit(upload(sweep(JobSpec::program("x"), 3))).unwrap();
    assert!(taker.exchange(space, None, &[]).resync);
    assert_eq!(ids(&taker.exchange(space, Some(&[]), &[])), ["1.1", "1.2"]);
    assert_eq!(ids(&taker.exchange(space, None, &[])), [""; 0]);
    let again = taker.exchange(space, Some(&[]), &[]);
    assert_eq!((ids(&again), again.jobs[0].attempt), (vec!["1.1", "1.2"], 1));
    taker.0.number -= 2;
    assert!(taker.exchange(space, Some(&[]), &[]).resync, "a late message must take nothing back");
    assert_eq!(space.job(1).status, Status::Submitted);
}

#[test]
fn a_lapsed_attempt_revives_unless_another_has_followed_it() {
    let (space, mut first, mut second) = (&mut Direct::in_memory(), Taker::new("a"), Taker::new("b"));
    space.submit(upload(sweep(JobSpec::program("x"), 2))).unwrap();
    let old = first.exchange(space, Some(&[]), &[]).jobs;
    space.restart();
    space.pass(LEASE - Duration::from_secs(1));
    assert_eq!(space.job(1).status, Status::Submitted);
    space.pass(Duration::from_secs(1));
    let taken = (space as &mut dyn Subject).lease(NEW, "1h");
    (space as &mut dyn Subject).ok(on_lease("complete", &taken, &done("")));

    let orders = first.exchange(space, Some(&[&old[1].lease]), &[(&old[0].lease, 1)]);
    assert_eq!((orders.end, orders.jobs.len()), (vec![old[0].lease.clone()], 0));
    assert_eq!(ids(&second.exchange(space, Some(&[]), &[])), [""; 0]);
    first.exchange(space, None, &[(&old[1].lease, 0)]);
    let ends = [1, 2].map(|index| space.job(index)).map(|job| (job.outcome, job.attempts));
    assert_eq!(ends, [(Some(Outcome::Succeeded), 2), (Some(Outcome::Succeeded), 1)]);
}

#[test]
fn a_hundred_million_jobs_are_submitted_and_cancelled_in_a_few_records() {
    let (space, mut taker) = (&mut Direct::in_memory(), Taker::new("a"));
    space.submit(upload(sweep(JobSpec::program("x").arg("{}"), limits::JOBS_PER_BATCH as i64))).unwrap();
    let running = taker.exchange(space, Some(&[]), &[]).jobs;
    let waiting = (space as &mut dyn Subject)
        .park(ask("read", "<Job><JobID>1.77777</JobID><Status>DONE</Status></Job>"));
    assert_eq!(space.control("1", Control::Cancel), limits::JOBS_PER_BATCH);
    assert!(space.finish(waiting).tuples[0].xml.contains("CANCELLED"));
    assert_eq!(taker.exchange(space, None, &[]).end, [running[0].lease.clone(), running[1].lease.clone()]);
    assert!(space.store().scan(&Key::EMPTY.all(), 100).unwrap().len() < 20);
    space.restart();
    let last = space.jobs(ListResults {
        of: Id::Last,
        order: Order::Finishing,
        after: limits::JOBS_PER_BATCH - 1,
        max: 9,
    });
    assert_eq!(
        (last.len(), last[0].outcome, last[0].values[""].as_str()),
        (1, Some(Outcome::Cancelled), "100000000")
    );
}

#[test]
fn a_job_that_fits_nobody_blocks_nobody_and_cached_inputs_are_preferred() {
    let (space, mut taker) = (&mut Direct::in_memory(), Taker::new("a"));
    let with_input =
        |digit: &str| upload(sweep(JobSpec::program("x").cpus(2).input("db", digit.repeat(64)), 1));
    for upload in [
        upload(sweep(JobSpec::program("x").tag("rare"), 1_000_000)),
        with_input("a"),
        with_input("b"),
        with_input("a"),
    ] {
        space.submit(upload).unwrap();
    }
    let mut orders = taker.exchange(space, Some(&[]), &[]);
    for expected in ["2.1", "4.1", "3.1"] {
        assert_eq!(ids(&orders), [expected]);
        orders = taker.exchange(space, None, &[(&orders.jobs[0].lease, 0)]);
    }
    let status = space.request(GetStatus(Id::Batch(1))).unwrap();
    assert_eq!(status.blocked.unwrap(), "no taker fits: a lacks the tag rare");
}

#[test]
fn an_upload_stays_unseen_resumes_under_its_key_and_is_dropped_if_abandoned() {
    let space = &mut Direct::in_memory();
    let lines = |key: &str, tail: &str| {
        let values = (0..5000).map(|n| format!("value {n}")).chain([tail.into()]);
        Upload { key: Some(key.into()), ..upload(JobSpec::program("x").sweep(Axis::list("", values))) }
    };
    let half = |key| {
        let mut upload = lines(key, "end");
        upload.pages.truncate(2);
        Upload { last: false, ..upload }
    };
    assert_eq!([half("k"), half("abandoned")].map(|upload| space.submit(upload).unwrap().batch), [1, 2]);
    space.restart();
    assert_eq!(space.info().jobs, 0);
    for _ in 0..2 {
        assert_eq!(space.submit(lines("k", "end")).map(|status| (status.batch, status.jobs)), Ok((1, 5001)));
    }
    assert_eq!(
        [lines("k", "other"), Upload { last: true, ..half("k") }].map(|upload| space.submit(upload)),
        [Err(409), Err(409)]
    );
    assert_eq!(space.job(5001).values[""], "end");
    space.pass(limits::DRAFT_LIFE);
    let pages = space.store().scan(&Key::new(Table::Page).number(2).all(), 10).unwrap();
    assert!(pages.is_empty(), "{} pages are left", pages.len());
    assert_eq!(space.submit(lines("abandoned", "other")).unwrap().batch, 3);
}

#[test]
fn a_large_batch_answers_the_oldest_take_and_throws_no_waiter_out() {
    let space = &mut Direct::in_memory();
    let inside = |part: String| {
        format!(
            "<Job><JSDL><JobDefinition><JobDescription><Application>{part}</Application></JobDescription></JobDefinition></JSDL></Job>"
        )
    };
    let older = (space as &mut dyn Subject)
        .park(ask("take", &inside("<POSIXApplication><Argument>299</Argument></POSIXApplication>".into())));
    let younger = (space as &mut dyn Subject).park(ask("take", NEW).with("max", 1000));
    space.submit(upload(sweep(JobSpec::program("x").arg("{}"), 300))).unwrap();
    assert_eq!([older, younger].map(|take| space.finish(take).tuples.len()), [1, 299]);

    let others = (0..limits::SCANS + 100).map(|n| {
        ask("read", &inside(format!("<ApplicationName>other{n}</ApplicationName>")))
            .with("after", 300)
            .with("wait", "1h")
    });
    let waiting: Vec<_> = others.map(|ask| space.start(ask)).collect();
    space.submit(upload(sweep(JobSpec::program("x"), 20_000))).unwrap();
    (0..100).for_each(|_| drop(space.info()));
    assert!(!waiting.into_iter().any(|request| space.is_answered(request)));
}

#[test]
fn values_cannot_blow_a_description_up() {
    let spec = JobSpec::program("x").arg("{}".repeat(1000)).sweep(Axis::list("", ["v".repeat(100_000)]));
    assert_eq!(Direct::in_memory().submit(upload(spec)), Err(413));
}

fn whatever_job_is_accepted_can_be_shown(space: &mut dyn Subject) {
    let with = |declarations: &str, extras: &str| {
        job("j", "Date").replacen("<Job ", &format!("<Job {declarations} "), 1).replace("<ServerID/>", extras)
    };
    let attributes =
        |count| format!("<x:e xmlns:x='u'{}/>", (0..count).map(|n| format!(" a{n}=''")).collect::<String>());
    let refused = [
        with("", &attributes(limits::ATTRIBUTES - 1)),
        with(&format!("xmlns:x='{}'", "u".repeat(50_000)), &"<x:e/>".repeat(2000)),
        with("xmlns:x='u' x:tag='dropped'", ""),
        with("", "<JobID>second</JobID>"),
    ];
    for document in refused {
        assert_eq!(space.call(ask("write", &document)).refused, Some(400));
    }
    space.write(&with("", &attributes(limits::ATTRIBUTES - 2)));
    assert_eq!(space.count("<Job><e a7=''/></Job>"), 1);
}

#[test]
fn cores_are_kept_free_for_a_more_urgent_job() {
    let (space, mut taker) = (&mut Direct::in_memory(), Taker::new("a"));
    space.submit(upload(sweep(JobSpec::program("x"), 9))).unwrap();
    let running = taker.exchange(space, Some(&[]), &[]).jobs;
    space.submit(Upload { priority: 1, ..upload(JobSpec::program("x").cpus(2)) }).unwrap();
    assert_eq!(ids(&taker.exchange(space, None, &[(&running[0].lease, 0)])), [""; 0]);
    assert_eq!(ids(&taker.exchange(space, None, &[(&running[1].lease, 0)])), ["2.1"]);
}

impl Direct {
    fn control(&mut self, id: &str, control: Control) -> u64 {
        self.request(ControlJobs(id.parse().unwrap(), control)).unwrap().changed
    }

    /// Counts the records outside the event log and the trend, which have their own limits.
    fn records(&self) -> usize {
        self.store()
            .scan(&Key::EMPTY.all(), 99_999)
            .unwrap()
            .iter()
            .filter(|(key, _)| !key.is_in(Table::Log) && !key.is_in(Table::Trend))
            .count()
    }
}

#[test]
fn holding_retrying_and_purging_any_number_of_jobs_takes_a_few_records() {
    let (space, all) = (&mut Direct::in_memory(), limits::JOBS_PER_BATCH);
    space.submit(upload(sweep(JobSpec::program("x"), all as i64))).unwrap();
    let rerun = Control::Rerun(Box::new(space_model::wire::Rerun { cancelled: true, ..Default::default() }));
    let steps = [
        (Control::Hold, Status::Waiting),
        (Control::Cancel, Status::Done),
        (rerun, Status::New),
        (Control::Cancel, Status::Done),
    ];
    for (control, status) in steps {
        assert_eq!(space.control("1", control), all);
        space.restart();
        assert!(space.job(77).status == status && space.records() < 20);
    }
    assert_eq!(
        (space.control("1.1-70000000", Control::Purge), space.info().jobs),
        (70_000_000, all - 70_000_000)
    );
    space.pass(RETAIN - Duration::from_secs(1));
    space.restart();
    assert_eq!(space.job(all).status, Status::Done);
    space.pass(Duration::from_secs(1));
    assert!(space.info().jobs == 0 && space.records() < 5);
}

#[test]
fn a_purged_jobs_name_is_free_at_once_and_watchers_pass_over_it() {
    let space = &mut Direct::in_memory();
    let watcher = space.watch("", None);
    for _ in 0..2 {
        (space as &mut dyn Subject).write(&job("mine", "Date"));
        space.control("mine", Control::Cancel);
        space.control("mine", Control::Purge);
    }
    (space as &mut dyn Subject).write(&job("mine", "Sleep"));
    space.pass(Duration::from_secs(1));
    assert!(space.event(watcher).unwrap().xml.contains("Sleep"));
    assert_eq!(space.control("mine", Control::Hold), 1);
}

#[test]
fn endless_taking_and_releasing_stores_no_more() {
    let space = &mut Direct::in_memory();
    space.submit(upload(JobSpec::program("x").tag("never"))).unwrap();
    space.submit(upload(sweep(JobSpec::program("x"), 20))).unwrap();
    let records = [(); 3].map(|()| {
        for _ in 0..limits::ATTEMPTS_KEPT {
            let space = space as &mut dyn Subject;
            let taken = space.ok(ask("take", "<Job><Batch>2</Batch></Job>").with("max", 20)).tuples;
            taken.iter().for_each(|job| drop(space.ok(on_lease("release", job, ""))));
        }
        space.records()
    });
    assert_eq!((records, space.job(1).status), ([records[0]; 3], Status::New));
}

#[test]
fn a_written_job_can_be_shown_whatever_a_retry_makes_of_it_and_last_stays_purged() {
    let space = &mut Direct::in_memory();
    ["a", "b"].into_iter().for_each(|id| drop((space as &mut dyn Subject).write(&job(id, "Date"))));
    ["a", "b"].into_iter().for_each(|id| _ = space.control(id, Control::Cancel));
    let changes = Some(JobSpec::program("x").args((0..limits::DOCUMENT_ELEMENTS).map(|n| n.to_string())));
    space.control(
        "a",
        Control::Rerun(Box::new(space_model::wire::Rerun { cancelled: true, changes, ..Default::default() })),
    );
    space.control("last", Control::Purge);
    space.restart();
    assert_eq!((space as &mut dyn Subject).count("<Job><Attempts>0</Attempts></Job>"), 1);
    assert!(space.request(ControlJobs(Id::Last, Control::Cancel)).is_err());
}

#[test]
fn a_job_that_was_cancelled_in_a_slow_queue_calls_for_no_pilot() {
    let space = &mut Direct::in_memory();
    let mut slow = Taker::with_queue("slow", None, None);
    let mut pilots = Taker::with_queue("pilots", Some(3600.0), Some("<Job/>"));
    let demand = |orders: Orders| orders.demand.unwrap().iter().map(|group| group.jobs).sum::<u64>();
    space.submit(upload(sweep(JobSpec::program("x"), 3))).unwrap();
    assert_eq!(ids(&slow.exchange(space, Some(&[]), &[])), ["1.1", "1.2", "1.3"]);
    space.pass(Duration::from_secs(2));
    assert_eq!(demand(pilots.exchange(space, Some(&[]), &[])), 3);
    space.control("1.1", Control::Cancel);
    space.control("1.1", Control::Purge);
    assert_eq!(demand(pilots.exchange(space, None, &[])), 2);
}
