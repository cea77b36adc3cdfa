//! Has one test for each promise in `docs/reference/tuple-space.md`.

use super::direct::Direct;
use super::{Subject, against_all, ask, envelope, on_lease};
use space_model::limits;
use space_model::wire::Hints;
use space_store::{Key, Table};
use std::collections::BTreeSet;
use std::time::Duration;

against_all! {
    p01_names_attributes_and_texts_are_equal, p02_each_child_has_its_own_match, p03_what_is_left_out_is_free,
    p04_names_compare_by_namespace, p05_texts_compare_resolved_and_trimmed, p06_conditions_go_beyond_equality,
    p07_hints_change_only_the_cost, p08_documents_come_back_as_written, p09_writes_add_tuples_all_or_nothing,
    p10_exactly_one_take_gets_a_tuple, p11_priority_comes_before_age, p12_paging_returns_each_stayer_once,
    p13_a_take_returns_as_soon_as_there_is_one, p14_a_wait_ends_with_a_match_or_in_time,
    p15_a_write_answers_all_reads_and_the_oldest_take, p16_no_tuple_is_swallowed, p17_returning_tuples_wake_waiters,
    p18_waiters_that_cannot_match_are_left_alone, p19_a_lease_hides_until_it_ends, p20_complete_is_one_step,
    p21_stale_tokens_change_nothing, p22_lifetimes_end, p23_all_survives_a_restart, p24_watchers_see_each_change_once,
    p25_a_watcher_that_falls_behind_is_told,
}

const SHORT: &str = "50ms";
const AFTER_SHORT: Duration = Duration::from_millis(60);

/// Writes a document, and checks which templates match it. `s:` is bound to our namespace.
fn assert_matches(space: &mut dyn Subject, document: &str, matching: &[&str], others: &[&str]) {
    space.write(document);
    for (templates, count) in [(matching, 1), (others, 0)] {
        for template in templates {
            let bound = if template.contains(" s:") {
                template.replacen("<a", "<a xmlns:s='urn:jobspace:1'", 1)
            } else {
                (*template).into()
            };
            assert_eq!(space.count(&bound), count, "{template}");
        }
    }
    space.ok(ask("take", ""));
}

fn numbered(numbers: impl IntoIterator<Item = usize>) -> Vec<String> {
    numbers.into_iter().map(|number| format!("<n>{number}</n>")).collect()
}

fn p01_names_attributes_and_texts_are_equal(space: &mut dyn Subject) {
    let others = ["<b/>", "<a x='2'/>", "<a z='1'/>", "<a x=''/>", "<a>u</a>"];
    assert_matches(space, "<a x='1' y=''>t</a>", &["<a x='1'>t</a>", "<a y=''/>", "<a> \n </a>"], &others);
}

fn p02_each_child_has_its_own_match(space: &mut dyn Subject) {
    let matching = ["<a><c/><b>2</b><b>1</b></a>", "<a><b/><b>1</b></a>", "<a><c><d/></c></a>"];
    assert_matches(
        space,
        "<a><b>1</b><b>2</b><c><d/></c></a>",
        &matching,
        &["<a><b>1</b><b>1</b></a>", "<a><b/><b/><b/></a>", "<a><d/></a>"],
    );
}

fn p03_what_is_left_out_is_free(space: &mut dyn Subject) {
    assert_matches(
        space,
        "<a x='1'>t<b y='2'>u<c/></b></a>",
        &["", " \n", "<a/>", "<a><b/></a>"],
        &["<a><c/></a>"],
    );
}

fn p04_names_compare_by_namespace(space: &mut dyn Subject) {
    let matching =
        ["<a/>", "<a xmlns='u'/>", "<q:a xmlns:q='u' q:x='1'><b/></q:a>", "<a x='1'><b xmlns='v'/></a>"];
    let others = ["<p:a xmlns:p='v'/>", "<a xmlns='u'><b/></a>", "<a xmlns:p='v' p:x='1'/>"];
    assert_matches(space, "<p:a xmlns:p='u' p:x='1'><b xmlns='v'/></p:a>", &matching, &others);
    assert_matches(space, "<a/>", &[], &["<a xmlns='u'/>"]);
}

fn p05_texts_compare_resolved_and_trimmed(space: &mut dyn Subject) {
    let matching = ["<a>x&lt;y Z</a>", "<a x='&#65;'><!-- other --><![CDATA[ x<y Z ]]></a>"];
    assert_matches(
        space,
        "<a x='A'>\n x<![CDATA[<]]><!-- c -->&#121; Z\t</a>",
        &matching,
        &["<a>x&lt;y z</a>", "<a>x&lt;yZ</a>", "<a>c</a>"],
    );
}

fn p06_conditions_go_beyond_equality(space: &mut dyn Subject) {
    let matching = [
        "<a><n s:gt='9' s:lt='1e2'/></a>",
        "<a><n s:ge='10' s:le='10.0'/></a>",
        "<a><t s:prefix='ab'/></a>",
        "<a><t s:one-of='x|abc d'/></a>",
        "<a><z s:absent='true'/><t s:absent='true'>x</t></a>",
        "<a s:attribute='size' s:lt='0'/>",
        "<a s:attribute='colour' s:absent='true'/>",
    ];
    let others = [
        "<a><n s:gt='10'/></a>",
        "<a><n s:lt='10'/></a>",
        "<a><t s:gt='0'/></a>",
        "<a><t s:prefix='b'/></a>",
        "<a><t s:one-of='abc|d'/></a>",
        "<a><n s:absent='true'/></a>",
        "<a s:attribute='size' s:absent='true'/>",
    ];
    for paths in [&[][..], &["/a/n", "/a/t", "/a/@size"]] {
        space.index(paths);
        assert_matches(space, "<a size='-2.5'><n>10</n><t>abc d</t></a>", &matching, &others);
    }
}

fn p07_hints_change_only_the_cost(space: &mut dyn Subject) {
    space.write_all((0..3000).map(|n| format!("<d id='k{n}'><kind>{}</kind><n>{n}</n></d>", n % 2)));
    let cases = [
        ("<d id='k77'><kind>1</kind></d>", "/d/@id", 1),
        ("<d xmlns:s='urn:jobspace:1'><kind>0</kind><n s:ge='2990'/></d>", "/d/n", 10),
        ("<d xmlns:s='urn:jobspace:1' s:attribute='id' s:prefix='k299'><n s:gt='5'/></d>", "/d/@id", 11),
    ];
    let unhinted = cases.map(|(template, ..)| space.ok(ask("read", template).with("max", 1000)));
    space.set_hints(Hints {
        partitions: vec!["/d/kind".into()],
        indexes: vec!["/d/@id".into(), "/d/n".into()],
    });
    space.until(|info| info.indexes.iter().chain(&info.partitions).all(|hint| hint.ready));
    for ((template, index, most), unhinted) in cases.into_iter().zip(unhinted) {
        let hinted = space.ok(ask("read", template).with("max", 1000));
        assert_eq!(hinted.tuples, unhinted.tuples);
        assert_eq!((unhinted.explanation.examined, unhinted.explanation.indexes.len()), (3000, 0));
        assert_eq!(hinted.explanation.indexes[0], index);
        assert!(
            !hinted.tuples.is_empty() && hinted.explanation.examined <= most,
            "{template}: {:?}",
            hinted.explanation
        );
    }
    assert_eq!(
        space.info().partitions[0].counts.iter().map(|count| count.tuples).collect::<Vec<_>>(),
        [1500, 1500]
    );
}

fn p08_documents_come_back_as_written(space: &mut dyn Subject) {
    let document =
        "<!-- é --><p:a  xmlns:p='u' x = \"&#65;\">\r\n mixed <b/> <![CDATA[<]]><?pi?> text</p:a >";
    space.write(&format!("<?xml version='1.0'?>\n{document}\n"));
    assert_eq!(space.ok(ask("take", "")).texts(), [document]);
    space.ok(ask(
        "write",
        "<e:Tuples xmlns:e='urn:jobspace:1' xmlns='u' xmlns:q='v'><a kind='q:x'><b/></a></e:Tuples>",
    ));
    assert_eq!(space.read_all("<a xmlns='u'><b/></a>"), ["<a xmlns=\"u\" xmlns:q=\"v\" kind='q:x'><b/></a>"]);
}

fn p09_writes_add_tuples_all_or_nothing(space: &mut dyn Subject) {
    assert_ne!(space.write("<a/>"), space.write("<a/>"));
    let job = super::jobs::job("same", "Date");
    for (last, status) in [("<p:a/>".into(), 400), (format!("{job}{job}"), 409)] {
        assert_eq!(space.call(ask("write", &envelope(["<a/>".into(), last]))).refused, Some(status));
    }
    assert_eq!(space.count(""), 2);
}

fn p10_exactly_one_take_gets_a_tuple(space: &mut dyn Subject) {
    space.write("<a/>");
    assert_eq!([space.read_all("<a/>"), space.read_all("<a/>")], [["<a/>"], ["<a/>"]]);
    let takes: Vec<_> = (0..20).map(|_| space.start(ask("take", "<a/>"))).collect();
    assert_eq!(takes.into_iter().map(|take| space.finish(take).tuples.len()).sum::<usize>(), 1);
    assert_eq!(space.count(""), 0);
}

fn p11_priority_comes_before_age(space: &mut dyn Subject) {
    for (number, priority) in [(3, 0), (5, -7), (1, 9), (4, 0), (2, 9)] {
        space.ok(ask("write", &format!("<n>{number}</n>")).with("priority", priority));
    }
    let leased = space.lease("<n>3</n>", "1h");
    space.ok(on_lease("release", &leased, ""));
    assert_eq!(space.read_all(""), numbered(1..=5));
}

fn p12_paging_returns_each_stayer_once(space: &mut dyn Subject) {
    for priority in [1, 0, -1] {
        space.ok(ask(
            "write",
            &envelope(
                (0..20).flat_map(|n| [format!("<n kept='{priority} {n}'/>"), "<n passing=''/>".into()]),
            ),
        )
        .with("priority", priority));
    }
    let (mut seen, mut after) = (Vec::new(), None);
    for round in 0.. {
        let page =
            space.ok(after.iter().fold(ask("read", "<n/>").with("max", 7), |ask, id| ask.with("after", id)));
        let Some(last) = page.tuples.last() else { break };
        after = Some(last.id.clone());
        seen.extend(page.tuples.into_iter().map(|tuple| tuple.xml).filter(|xml| xml.contains("kept")));
        space.ok(ask("take", "<n passing=''/>").with("max", 4));
        space.ok(ask("write", "<n passing=''/>").with("priority", round % 3 - 1));
    }
    assert_eq!((seen.len(), seen.iter().collect::<BTreeSet<_>>().len()), (60, 60));
}

fn p13_a_take_returns_as_soon_as_there_is_one(space: &mut dyn Subject) {
    let waiting = space.park(ask("take", "<n/>").with("max", 10));
    space.write("<n>1</n>");
    assert_eq!(space.finish(waiting).texts(), ["<n>1</n>"]);
    space.write_all(numbered(1..=3));
    assert_eq!(space.ok(ask("take", "<n/>").with("max", 2).with("wait", "5m")).texts(), numbered(1..=2));
}

fn p14_a_wait_ends_with_a_match_or_in_time(space: &mut dyn Subject) {
    assert_eq!(space.ok(ask("read", "<n/>").with("wait", SHORT)).tuples, []);
    // These make each search take several slices, so that the write falls before, during or after it.
    space.write_all((0..100).map(|_| "<n>x</n>".into()));
    for document in numbered(0..30) {
        let waiting = space.start(ask("take", "<n xmlns:s='urn:jobspace:1' s:ge='0'/>").with("wait", "5m"));
        space.write(&document);
        assert_eq!(space.finish(waiting).texts(), [document]);
    }
}

fn p15_a_write_answers_all_reads_and_the_oldest_take(space: &mut dyn Subject) {
    let waiting = [
        ("take", "<b/>"),
        ("take", "<n>1</n>"),
        ("read", ""),
        ("take", "<n/>"),
        ("read", "<n/>"),
        ("take", "<n>1</n>"),
    ];
    let waiting = waiting.map(|(verb, template)| space.park(ask(verb, template)));
    space.write("<n>1</n>");
    for answered in [1, 2, 4] {
        assert_eq!(space.finish(waiting[answered]).texts(), ["<n>1</n>"]);
    }
    assert_eq!((space.info().waiters, space.count("")), (3, 0));
    space.write("<n>1</n>");
    assert_eq!(space.finish(waiting[3]).texts(), ["<n>1</n>"]);
}

fn p16_no_tuple_is_swallowed(space: &mut dyn Subject) {
    let gone = space.park(ask("take", "<n/>"));
    space.hang_up(gone);
    space.until(|info| info.waiters == 0);
    space.write_all(numbered(1..=2));
    space.lease("<n/>", SHORT);
    space.until(|info| info.tuples == 2);
    for _ in 0..2 {
        assert_eq!(space.ok(ask("take", "<n/>").keyed("k")).texts(), ["<n>1</n>"]);
        space.restart();
    }
    assert_eq!(space.call(ask("take", "<other/>").keyed("k")).refused, Some(409));

    // A repeat replaces a first try that still seems to be waiting.
    let first = space.park(ask("take", "<b/>").keyed("l"));
    let repeat = space.start(ask("take", "<b/>").keyed("l").with("wait", "4m"));
    assert_eq!(space.finish(first).refused, Some(409));
    space.write_all(["<b/>".into(), "<b/>".into()]);
    assert_eq!((space.finish(repeat).tuples.len(), space.count("<b/>")), (1, 1));
}

fn p17_returning_tuples_wake_waiters(space: &mut dyn Subject) {
    space.write("<a/>");
    let mut leased = space.lease("<a/>", "1h");
    for (verb, body) in [("release", ""), ("renew", ""), ("complete", "<a/>")] {
        let waiting = space.park(ask("take", "<a/>").with("lease", "1h"));
        let ending = on_lease(verb, &leased, body);
        space.ok(if verb == "renew" { ending.with("for", SHORT) } else { ending });
        leased = space.finish(waiting).tuples.remove(0);
    }
}

/// The tests of `Waiters` show that a write does not even look at them.
fn p18_waiters_that_cannot_match_are_left_alone(space: &mut dyn Subject) {
    let crowd = space.crowd();
    let waiting: Vec<_> = numbered(1..=crowd)
        .iter()
        .map(|template| space.start(ask("take", template).with("wait", "5m")))
        .collect();
    space.until(|info| info.waiters == crowd as u64);
    space.write_all(numbered([0, 7]));
    assert_eq!(space.finish(waiting[6]).texts(), ["<n>7</n>"]);
    assert_eq!((space.info().waiters, space.count("")), (crowd as u64 - 1, 1));
}

fn p19_a_lease_hides_until_it_ends(space: &mut dyn Subject) {
    for (document, while_leased) in [("<a/>".into(), 0), (super::jobs::job("j", "Date"), 1)] {
        space.write(&document);
        let leased = space.lease("", "1h");
        assert_eq!(
            (space.count(""), space.count("<Job><Status>SUBMITTED</Status></Job>")),
            (while_leased, while_leased)
        );
        assert_eq!(space.ok(ask("take", "")).tuples, []);
        space.ok(on_lease("release", &leased, ""));
        assert_eq!(space.lease("", SHORT).id, leased.id);
        assert_eq!(space.ok(ask("take", "").with("wait", "5m")).tuples[0].id, leased.id);
    }
}

fn p20_complete_is_one_step(space: &mut dyn Subject) {
    space.write("<n>0</n>");
    let clients: Vec<_> =
        (0..20).map(|_| space.park(ask("take", "<n id='counter'/>").with("lease", "1h"))).collect();
    let mut leased = space.lease("<n/>", "1h");
    for client in clients {
        let value: u64 = leased.xml.split(['>', '<']).nth(2).unwrap().parse().unwrap();
        space.ok(on_lease(
            "complete",
            &leased,
            &envelope([format!("<n id='counter'>{}</n>", value + 1), "<done/>".into()]),
        ));
        let info = space.info();
        assert_eq!((info.leased, info.tuples), (1, value + 1));
        leased = space.finish(client).tuples.remove(0);
    }
    assert_eq!(space.call(on_lease("complete", &leased, "<broken>")).refused, Some(400));
    space.restart();
    space.ok(on_lease("release", &leased, ""));
    assert_eq!((space.read_all("<n/>"), space.count("<done/>")), (vec!["<n id='counter'>20</n>".into()], 20));
}

fn p21_stale_tokens_change_nothing(space: &mut dyn Subject) {
    space.write("<a/>");
    let stale = space.lease("<a/>", SHORT);
    let current = space.ok(ask("take", "<a/>").with("lease", "1h").with("wait", "5m")).tuples.remove(0);
    for (verb, body) in [("renew", ""), ("release", ""), ("complete", "<b/>")] {
        assert_eq!(space.call(on_lease(verb, &stale, body)).refused, Some(409));
    }
    assert_eq!(space.count(""), 0);
    let ids = space.ok(on_lease("complete", &current, "<b/>")).ids;
    space.restart();
    assert_eq!(space.ok(on_lease("complete", &current, "<b/>")).ids, ids);
    assert_eq!(space.call(on_lease("release", &current, "")).refused, Some(409));
    assert_eq!(space.read_all(""), ["<b/>"]);
}

fn p22_lifetimes_end(space: &mut dyn Subject) {
    space.ok(ask("write", "<long/>").with("ttl", "1h"));
    let waiting = space.park(ask("take", "<n/>").with("lease", "1h"));
    space.ok(ask("write", &envelope(numbered(0..3000))).with("ttl", SHORT));
    let leased = space.finish(waiting).tuples.remove(0);
    space.pass(AFTER_SHORT);
    assert_eq!(space.read_all(""), ["<long/>"]);
    space.until(|info| (info.tuples, info.leased) == (1, 0));
    assert_eq!(space.call(on_lease("release", &leased, "")).refused, Some(409));
}

fn p23_all_survives_a_restart(space: &mut dyn Subject) {
    space.index(&["/n"]);
    space.write_all(numbered([2, 3, 9]));
    space.ok(ask("write", "<n>1</n>").with("priority", 1).with("ttl", "1h"));
    let last = space.ok(ask("take", "<n>9</n>")).tuples.remove(0);
    let leased = space.lease("<n>2</n>", "1h");
    space.ok(ask("write", "<n>8</n>").with("ttl", SHORT));
    space.restart();
    space.pass(AFTER_SHORT);
    assert_eq!(space.read_all(""), numbered([1, 3]));
    space.ok(on_lease("release", &leased, ""));
    space.write("<n>4</n>");
    assert_eq!(space.read_all(""), numbered(1..=4));
    assert_eq!(space.ok(ask("read", "").with("after", last.id)).texts(), ["<n>4</n>"]);
    space.until(|info| info.indexes[0].ready);
    assert_eq!(space.ok(ask("read", "<n>3</n>")).explanation.indexes, ["/n"]);
}

fn p24_watchers_see_each_change_once(space: &mut dyn Subject) {
    space.write("<n>before</n>");
    let watcher = space.watch("<n/>", None);
    space.write_all(numbered(0..200).into_iter().flat_map(|document| [document, "<other/>".into()]));
    let leased = space.lease("<n>5</n>", "1h");
    space.ok(on_lease("release", &leased, ""));
    space.ok(ask("take", "<n>5</n>"));
    space.ok(ask("write", "<n>end</n>").with("ttl", SHORT));
    let last = [("lease", "5"), ("release", "5"), ("take", "5"), ("write", "end"), ("expire", "end")]
        .map(|(kind, text)| format!("{kind} <n>{text}</n>"));
    let expected: Vec<String> =
        numbered(0..200).into_iter().map(|document| format!("write {document}")).chain(last).collect();
    let events: Vec<_> = expected.iter().map(|_| space.event(watcher).unwrap()).collect();
    assert_eq!(
        events.iter().map(|event| format!("{} {}", event.kind, event.xml)).collect::<Vec<_>>(),
        expected
    );
    assert!(events.is_sorted_by(|earlier, later| earlier.id < later.id));

    space.restart();
    let resumed = space.watch("<n/>", Some(events[99].id));
    assert_eq!(
        events[100..].iter().map(|_| space.event(resumed).unwrap()).collect::<Vec<_>>(),
        events[100..]
    );
    space.write("<n>after</n>");
    assert!(space.event(resumed).is_ok_and(|event| event.xml == "<n>after</n>" && event.id > events[204].id));
}

fn p25_a_watcher_that_falls_behind_is_told(space: &mut dyn Subject) {
    let stalled = space.watch("", None);
    let large = format!("<a>{}</a>", "x".repeat(limits::DOCUMENT_BYTES - 7));
    // The 16 extra documents fill the socket buffers on the way to the watcher.
    for _ in 0..(limits::LOG_BYTES >> 20) + 16 {
        space.write(&large);
        space.ok(ask("take", ""));
    }
    assert_eq!(std::iter::repeat_with(|| space.event(stalled)).find_map(Result::err), Some(410));
    let late = space.watch("", Some(1));
    assert_eq!(space.event(late), Err(410));
}

#[test]
fn what_is_gone_leaves_the_store() {
    let mut direct = Direct::in_memory();
    let space: &mut dyn Subject = &mut direct;
    space.ok(ask("write", &envelope(numbered(0..500))).with("ttl", "1m").keyed("k"));
    space.ok(ask("take", "").with("max", 100));
    space.pass(2 * limits::LOG_AGE);
    assert_eq!(direct.store().scan(&Key::new(Table::Body).all(), 10).unwrap(), []);
}

#[test]
fn a_restart_gives_each_lease_a_fresh_term() {
    let space: &mut dyn Subject = &mut Direct::in_memory();
    space.write("<a/>");
    space.lease("", "10s");
    space.pass(Duration::from_secs(9));
    space.restart();
    space.pass(Duration::from_secs(9));
    assert_eq!(space.count(""), 0);
    space.pass(Duration::from_secs(1));
    assert_eq!(space.count(""), 1);
}
