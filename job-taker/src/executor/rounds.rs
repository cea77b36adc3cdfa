//! Infers from the changes to a job's checkpoint files when they form a complete set. It does no I/O.
//!
//! A program writes its files in rounds, and the first round shows their order. A set is complete when each file is at least as
//! new as those before it. For example, if `a` comes before `b`, a newer `a` means that `b` is still to be written, however long
//! the program pauses. Only the end of the first round cannot be detected in this way.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

/// Files that first appeared this close together may be written in any order, for example by parallel processes.
const TOGETHER: Duration = Duration::from_millis(40);
/// After this long without a change, files count as one round if their times differ by at most 1% of the quiet time.
const LONG_REST: Duration = Duration::from_secs(10);
/// A file is no longer waited for once another has been written this often without it.
const MISSED_ROUNDS: u32 = 3;
/// A program may close and reopen a file, so a set must stay unchanged for half its longest recent quiet time, up to this.
const REST: Duration = Duration::from_secs(1);
const RESTS_REMEMBERED: usize = 8;
/// File times are no finer than this.
const TICK: Duration = Duration::from_millis(4);

/// A file's metadata. Its two times are on the file system's clock, unlike the `now` arguments below.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Stamp {
    pub inode: u64,
    pub size: u64,
    pub created: Option<Duration>,
    pub changed: Duration,
}

pub type Stamps = BTreeMap<String, Stamp>;

/// One file of a set. A series such as `step1.cpt`, `step2.cpt` counts as one file that is rewritten.
#[derive(Clone, Copy)]
struct Member {
    /// When this attempt first wrote it and when it last changed, on the file system's clock.
    first: Option<Duration>,
    changed: Duration,
    /// How many writes were seen, when the last one was seen, and the longest gap between two.
    writes: u32,
    seen: Duration,
    longest_gap: Duration,
    /// The job started with it.
    is_resumed: bool,
    /// It is an earlier version of another file, under a new name.
    is_backup: bool,
}

pub struct Rounds {
    /// How long files must stay unchanged to count as complete when their order is not known yet.
    pub patience: Duration,
    /// The files of a set, if the job lists them all by name.
    named: Option<Vec<String>>,
    stamps: Stamps,
    since: Duration,
    members: BTreeMap<String, Member>,
    /// For each of the latest changes: when it was seen, and which members it touched.
    changes: VecDeque<(Duration, Vec<String>)>,
    /// How long the most recent sets that were in order stayed unchanged.
    rests: VecDeque<Duration>,
    /// An estimate of how many times the files have been written.
    pub writes: u64,
}

/// The name without its first number.
fn series_of(name: &str) -> String {
    let (before, rest) = name.split_at(name.find(|c: char| c.is_ascii_digit()).unwrap_or(name.len()));
    format!("{before}\0{}", rest.trim_start_matches(|c: char| c.is_ascii_digit()))
}

impl Rounds {
    /// `resumed` are the files that the job starts with.
    pub fn new(resumed: Stamps, named: Option<Vec<String>>, patience: Duration) -> Self {
        let member = Member { is_resumed: true, ..Member::UNSEEN };
        let members = resumed.keys().map(|name| (series_of(name), member)).collect();
        let (changes, rests, since) = Default::default();
        Self { patience, named, stamps: resumed, since, members, changes, rests, writes: 0 }
    }

    pub fn is_current(&self, stamps: &Stamps) -> bool {
        self.stamps == *stamps
    }

    pub fn unchanged_for(&self, now: Duration) -> Duration {
        now.saturating_sub(self.since)
    }

    /// Records a changed state of the files. None of them may be open for writing. `age` is the age of the newest one.
    pub fn note(&mut self, stamps: Stamps, now: Duration, age: Duration) {
        let unchanged_for = self.unchanged_for(now);
        // The pause after the very first file may well lie inside a round.
        if (self.knows_members() || self.changes.len() != 1) && self.is_in_order(now) {
            self.rests.truncate(RESTS_REMEMBERED - 1);
            self.rests.push_front(unchanged_for);
        }
        // Files that have just changed at every poll were also written between the polls.
        let is_hectic = self.changes.len() > 2
            && self.rests.iter().take(3).all(|rest| *rest < 8 * TOGETHER)
            && age < 2 * TICK;
        self.writes += if is_hectic { (unchanged_for.div_duration_f64(2 * TICK) as u64).max(1) } else { 1 };
        let (before, mut touched) = (std::mem::take(&mut self.stamps), Vec::new());
        let mut shrunk = BTreeSet::new();
        let names: BTreeMap<u64, &String> = before.iter().map(|(name, stamp)| (stamp.inode, name)).collect();
        for (name, stamp) in stamps.iter().filter(|(name, stamp)| before.get(*name) != Some(stamp)) {
            let (series, earlier) = (series_of(name), before.get(name));
            // A file that is rewritten under the same name is not part of a series.
            if earlier.is_some() && !self.members.contains_key(name) {
                let shared = self.members.get(&series).copied().unwrap_or(Member::UNSEEN);
                let first = shared.first.filter(|_| !shared.is_resumed).and(earlier.map(Stamp::first));
                self.members.insert(name.clone(), Member { first, writes: shared.writes.min(1), ..shared });
                shrunk.insert(series.clone());
            }
            let key = if self.members.contains_key(name) { name.clone() } else { series };
            let member = self.members.entry(key.clone()).or_insert(Member::UNSEEN);
            member.first.get_or_insert(if earlier.is_some() { stamp.changed } else { stamp.first() });
            member.changed = member.changed.max(stamp.changed);
            let moved_from =
                names.get(&stamp.inode).filter(|old| **old != name && before[**old].size == stamp.size);
            member.is_backup |=
                moved_from.is_some_and(|old| stamps.get(*old).is_some_and(|new| new.inode != stamp.inode));
            if member.writes == 0 || member.seen != now {
                if member.writes > 0 {
                    member.longest_gap = member.longest_gap.max(now.saturating_sub(member.seen));
                }
                (member.writes, member.seen) = (member.writes + 1, now);
                touched.push(key);
            }
        }
        shrunk.into_iter().for_each(|series| self.recount(series, &stamps));
        self.changes.truncate(16 * RESTS_REMEMBERED);
        self.changes.push_front((now, touched));
        (self.stamps, self.since) = (stamps, now);
    }

    /// Recomputes a series' times from the files that are still part of it.
    fn recount(&mut self, series: String, stamps: &Stamps) {
        let is_part = |name: &String| !self.members.contains_key(name) && series_of(name) == series;
        let parts = || stamps.iter().filter(|(name, _)| is_part(name)).map(|(_, stamp)| stamp);
        let times = parts().map(Stamp::first).min().zip(parts().map(|stamp| stamp.changed).max());
        match (times, self.members.get_mut(&series)) {
            (None, _) => _ = self.members.remove(&series),
            (Some((first, changed)), Some(member)) if !member.is_resumed => {
                (member.first, member.changed) = (Some(first), changed)
            }
            _ => {}
        }
    }

    /// The members that the current round has yet to write.
    fn behind(&self, unchanged_for: Duration, now: Duration) -> impl Iterator<Item = &Member> {
        let mut order: Vec<&Member> = self.members.values().filter(|member| !member.is_backup).collect();
        order.sort_by_key(|member| member.first.unwrap_or(Duration::MAX));
        let mut newest: Option<&Member> = None;
        order.into_iter().filter(move |member| {
            let Some(ahead) = newest.filter(|ahead| ahead.changed > member.changed) else {
                newest = Some(member);
                return false;
            };
            let came_together = member.first.zip(ahead.first).is_some_and(|(a, b)| a.abs_diff(b) <= TOGETHER);
            let leeway = match came_together {
                _ if unchanged_for >= LONG_REST && member.writes > 0 => unchanged_for / 100,
                true => TOGETHER.min(unchanged_for / 4),
                false => Duration::ZERO,
            };
            ahead.changed - member.changed > leeway && !self.is_given_up(member, unchanged_for, now)
        })
    }

    /// Whether the program has stopped writing this member, or never has.
    fn is_given_up(&self, member: &Member, unchanged_for: Duration, now: Duration) -> bool {
        let mut missed = BTreeMap::<&String, u32>::new();
        let later = self.changes.iter().take_while(|(seen, _)| *seen > member.seen);
        later.flat_map(|(_, touched)| touched).for_each(|key| *missed.entry(key).or_default() += 1);
        let is_overdue = now.saturating_sub(member.seen) > MISSED_ROUNDS * member.longest_gap;
        let missed = missed.into_values().max().unwrap_or(0);
        // A pause does not prove that the first round is over, but the start of a second round does.
        member.writes == 0 && unchanged_for >= self.patience && missed > 1
            || is_overdue && missed >= MISSED_ROUNDS
    }

    /// Whether it is known which files belong to a set.
    pub fn knows_members(&self) -> bool {
        let is_repeated = |(key, member): (&String, &Member)| {
            member.is_resumed || member.writes > if key.contains('\0') { MISSED_ROUNDS } else { 1 }
        };
        self.named.as_ref().is_some_and(|names| names.iter().all(|name| self.stamps.contains_key(name)))
            || self.members.iter().any(is_repeated)
    }

    /// Whether the last recorded files, which have not changed since, are a complete set.
    pub fn is_whole(&self, now: Duration) -> bool {
        let unchanged_for = self.unchanged_for(now);
        let usual = self.rests.iter().max().map_or(REST, |longest| REST.min(*longest / 2));
        unchanged_for >= usual
            && (self.knows_members() || unchanged_for >= self.patience)
            && self.is_in_order(now)
    }

    pub fn is_in_order(&self, now: Duration) -> bool {
        self.behind(self.unchanged_for(now), now).next().is_none()
    }
}

impl Member {
    const UNSEEN: Self = Self {
        first: None,
        changed: Duration::ZERO,
        writes: 0,
        seen: Duration::ZERO,
        longest_gap: Duration::ZERO,
        is_resumed: false,
        is_backup: false,
    };
}

impl Stamp {
    /// When a new file was first written. It may have been written again before it was seen.
    fn first(&self) -> Duration {
        self.created.map_or(self.changed, |created| created.min(self.changed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates ten rounds. A step is a file name, in which `#` stands for the round, and the pause after it in milliseconds.
    /// Returns for each step the rounds in which the set counted as complete after that step.
    fn whole(resumed: &[&str], steps: &[(&str, u64)]) -> Vec<Vec<u32>> {
        let mut now = Duration::from_millis(1);
        let stamp = |inode, changed| Stamp { inode, size: 1, created: None, changed };
        let mut stamps: Stamps =
            resumed.iter().zip(1..).map(|(name, inode)| (name.to_string(), stamp(inode, now))).collect();
        let (mut rounds, mut whole) =
            (Rounds::new(stamps.clone(), None, Duration::from_secs(5)), vec![Vec::new(); steps.len()]);
        for round in 1..=10 {
            for (step, (name, pause)) in steps.iter().enumerate() {
                now += Duration::from_millis(1);
                let (name, fresh) = (name.replace('#', &round.to_string()), stamps.len() as u64 + 1);
                let inode = stamps.get(&name).map_or(fresh, |old| old.inode);
                stamps.insert(name, stamp(inode, now));
                rounds.note(stamps.clone(), now, Duration::MAX);
                now += Duration::from_millis(*pause);
                whole[step].extend(rounds.is_whole(now).then_some(round));
            }
        }
        whole
    }

    #[test]
    fn a_pause_inside_a_round_is_not_its_end() {
        for (resumed, names) in [
            (&[][..], ["a", "b"]),
            (&[], ["b", "a"]),
            (&[], ["rank1", "rank0"]),
            (&[], ["step#.a", "step#.b"]),
            (&["a", "b"], ["b", "a"]),
            (&["rank0", "rank1"], ["rank0", "rank1"]),
            (&["step0.a", "step0.b"], ["step#.a", "step#.b"]),
            (&["a", "b", "settings"], ["a", "b"]),
        ] {
            let whole = whole(resumed, &[(names[0], 1500), (names[1], 300)]);
            assert!(whole[0].is_empty() && whole[1].ends_with(&[9, 10]), "{resumed:?} {names:?}: {whole:?}");
        }
        assert_eq!(whole(&[], &[("a", 1500), ("b", 300)])[1], Vec::from_iter(2..=10));
    }

    #[test]
    fn a_resumed_file_is_waited_for_however_long_the_pause() {
        assert_eq!(whole(&["a", "b"], &[("a", 60_000), ("b", 60_000)]), [vec![], Vec::from_iter(1..=10)]);
    }

    #[test]
    fn a_first_round_is_whole_after_a_long_rest() {
        assert_eq!(whole(&[], &[("a", 100), ("b", 60_000)]), [vec![], Vec::from_iter(1..=10)]);
    }

    #[test]
    fn a_file_that_is_written_in_pieces_is_whole_after_the_last() {
        let whole = whole(&["a"], &[("a", 10), ("a", 400)]);
        assert!(whole[0].iter().all(|round| *round == 1) && whole[1].len() == 10, "{whole:?}");
    }
}
