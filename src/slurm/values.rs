//! Reads and writes Slurm's forms of times, sizes, signals, host lists and array indexes.

use jiff::civil::{Date, DateTime, Time};
use jiff::{SignedDuration, Timestamp, Zoned};
use space_model::job::signal_name;
use space_model::limits;

/// A time limit in minutes, rounded up. Zero means none.
pub fn minutes(text: &str) -> Option<u64> {
    if ["infinite", "unlimited", "-1"].contains(&&*text.to_lowercase()) {
        return Some(0);
    }
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let number = |part: &str| part.parse::<u32>().ok().map(u64::from);
    let parts: Vec<u64> = clock.split(':').map(number).collect::<Option<_>>()?;
    let units: &[u64] = match (days, parts.len()) {
        (None, 1 | 2) => &[60, 1],
        (_, ..=3) => &[3600, 60, 1],
        _ => return None,
    };
    let seconds: u64 = parts.iter().zip(units).map(|(part, unit)| part * unit).sum();
    Some((days.map_or(Some(0), number)? * 86_400 + seconds).div_ceil(60))
}

/// As `squeue` writes it, such as `5:00`. With `is_full`, as `sacct` does, such as `00:05:00`.
pub fn duration(seconds: u64, is_full: bool) -> String {
    let (days, hours, minutes, seconds) =
        (seconds / 86_400, seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    match (days, hours) {
        (1.., _) => format!("{days}-{hours:02}:{minutes:02}:{seconds:02}"),
        _ if is_full => format!("{hours:02}:{minutes:02}:{seconds:02}"),
        (_, 1..) => format!("{hours}:{minutes:02}:{seconds:02}"),
        _ => format!("{minutes}:{seconds:02}"),
    }
}

/// A point in time, such as `2027-01-31T08:00`, `08:00`, `01/31/27`, `today` or `now-2days`.
pub fn instant(text: &str, now: &Zoned) -> Option<Timestamp> {
    let local = |time: DateTime| Some(time.to_zoned(now.time_zone().clone()).ok()?.timestamp());
    if let Some(offset) = text.to_lowercase().strip_prefix("now") {
        let count = offset.trim_end_matches(char::is_alphabetic);
        let units = [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86_400), ("weeks", 604_800)];
        let (_, unit) = units.into_iter().find(|(name, _)| name.starts_with(&offset[count.len()..]))?;
        let count: i32 = if offset.is_empty() { 0 } else { count.parse().ok()? };
        return now.timestamp().checked_add(SignedDuration::from_secs(i64::from(count) * unit)).ok();
    }
    let today = |time: Time| now.date().to_datetime(time);
    let compact = |format| Date::strptime(format, text).ok().map(DateTime::from);
    let this_year = || Date::strptime("%Y/%m/%d", format!("{}/{text}", now.year())).ok().map(DateTime::from);
    match &*text.to_lowercase() {
        "today" => local(today(Time::midnight())),
        _ if text.contains('-') => local(text.parse().ok()?),
        _ if text.contains(':') => local(today(text.parse().ok()?)),
        _ => local(compact("%m/%d/%y").or_else(|| compact("%m%d%y")).or_else(this_year)?),
    }
}

pub fn show_instant(time: Timestamp) -> String {
    let time = time.to_zoned(jiff::tz::TimeZone::system());
    let chosen = std::env::var("SLURM_TIME_FORMAT").ok().filter(|format| format.contains('%'));
    let shown = chosen.and_then(|format| jiff::fmt::strtime::format(format, &time).ok());
    shown.unwrap_or_else(|| time.strftime("%Y-%m-%dT%H:%M:%S").to_string())
}

/// A size such as `100`, `4G` or `4GB`, in mebibytes.
pub fn megabytes(text: &str) -> Option<u64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let count = u64::from(number.parse::<u32>().ok()?);
    match &*text[number.len()..].to_lowercase() {
        "k" | "kb" | "kib" => Some(count.div_ceil(1024)),
        "" | "m" | "mb" | "mib" => Some(count),
        "g" | "gb" | "gib" => Some(count << 10),
        "t" | "tb" | "tib" => Some(count << 20),
        _ => None,
    }
}

/// In the largest unit that leaves a whole number or a half.
pub fn show_megabytes(count: u64) -> String {
    let (mut count, mut units) = (count as f64, "MGTP".chars().peekable());
    while count >= 1024.0 && count % 512.0 == 0.0 && units.next_if(|unit| *unit != 'P').is_some() {
        count /= 1024.0;
    }
    let digits = if count.fract() == 0.0 { 0 } else { 2 };
    format!("{count:.digits$}{}", units.next().filter(|_| count > 0.0).map(String::from).unwrap_or_default())
}

pub fn signal(text: &str) -> Option<i32> {
    let name = format!("SIG{}", text.to_uppercase().trim_start_matches("SIG"));
    (1..32).find(|number| text.parse() == Ok(*number) || signal_name(*number) == name)
}

/// Expands a list such as `n[01-03,7],login`.
pub fn hosts(text: &str) -> Option<Vec<String>> {
    const MOST: usize = 65_536;
    let (mut all, mut names, mut rest) = (Vec::new(), vec![String::new()], text);
    loop {
        let end = rest.find([',', '[']).unwrap_or(rest.len());
        names.iter_mut().for_each(|name| name.push_str(&rest[..end]));
        if let Some(inside) = rest[end..].strip_prefix('[') {
            let (list, after) = inside.split_once(']')?;
            let mut numbers = Vec::new();
            for (first, last) in list.split(',').map(|part| part.split_once('-').unwrap_or((part, part))) {
                let (range, width) = (first.parse::<u32>().ok()?..=last.parse().ok()?, first.len());
                numbers.extend(range.take(MOST + 1).map(|number| format!("{number:0width$}")));
                (all.len() + names.len() * numbers.len() <= MOST).then_some(())?;
            }
            names = names
                .iter()
                .flat_map(|name| numbers.iter().map(move |number| format!("{name}{number}")))
                .collect();
            rest = after;
            continue;
        }
        all.extend(
            std::mem::replace(&mut names, vec![String::new()]).into_iter().filter(|name| !name.is_empty()),
        );
        match rest.get(end + 1..) {
            Some(after) => rest = after,
            None => return Some(all),
        }
    }
}

/// The task ids of a job array, ascending. The first is the batch's job 1.
#[derive(Debug, PartialEq)]
pub struct Array {
    pub tasks: Vec<u32>,
    pub max_running: Option<u64>,
}

impl Array {
    /// Reads `0-15:4,20%2`.
    pub fn read(text: &str) -> Option<Self> {
        let (list, most) = text.split_once('%').unwrap_or((text, "0"));
        let mut is_listed = Vec::new();
        for part in list.trim_start_matches('[').trim_end_matches(']').split(',') {
            let (range, step) = part.split_once(':').unwrap_or((part, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let [first, last, step] = [first, last, step].map(|number| number.trim().parse::<usize>().ok());
            let (first, last, step) = (first?, last?, step?);
            (first <= last && step > 0 && (last as u64) < limits::ARRAY_TASKS).then_some(())?;
            is_listed.resize(is_listed.len().max(last + 1), false);
            is_listed[first..=last].iter_mut().step_by(step).for_each(|task| *task = true);
        }
        let tasks = (0..).zip(is_listed).filter(|(_, is_listed)| *is_listed).map(|(task, _)| task).collect();
        Some(Self { tasks, max_running: Some(most.parse().ok()?).filter(|most| *most > 0) })
    }

    /// The distance between its tasks, if that is the same for all.
    pub fn step(&self) -> Option<u32> {
        step_of(&self.tasks)
    }

    pub fn task(&self, index: u64) -> Option<u32> {
        self.tasks.get(usize::try_from(index).ok()?.checked_sub(1)?).copied()
    }

    pub fn index(&self, task: u32) -> Option<u64> {
        Some(self.tasks.binary_search(&task).ok()? as u64 + 1)
    }

    /// A task's own job id. As in Slurm, the last has that of the array. The others have the numbers that the batch has reserved.
    pub fn job_id(&self, batch: u64, index: u64) -> u64 {
        batch + index % self.tasks.len() as u64
    }
}

fn step_of(tasks: &[u32]) -> Option<u32> {
    let mut steps = tasks.windows(2).map(|pair| pair[1] - pair[0]);
    Some(steps.next().unwrap_or(1)).filter(|first| steps.all(|step| step == *first))
}

/// Writes ascending task ids as `2-3,7` or `1-9:2`.
pub fn show_tasks(tasks: &[u32]) -> String {
    if let ([first, _, .., last], Some(step @ 2..)) = (tasks, step_of(tasks)) {
        return format!("{first}-{last}:{step}");
    }
    let show = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(u32::to_string).collect(),
    };
    tasks.chunk_by(|one, next| one + 1 == *next).map(show).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_sizes_have_the_units_of_slurm() {
        let times = ["5", "0:61", "1:00:00", "1-2", "1-2:03", "1-0:0:1", "UNLIMITED", "x", "1:2:3:4", ""];
        let expected =
            [Some(5), Some(2), Some(60), Some(1560), Some(1563), Some(1441), Some(0), None, None, None];
        assert_eq!(times.map(minutes), expected);
        assert_eq!(
            ["100", "4GB", "1k", "1.5G", "4x"].map(megabytes),
            [Some(100), Some(4096), Some(1), None, None]
        );
        assert_eq!([0, 100, 1536, 2000, 1 << 20].map(show_megabytes), ["0", "100M", "1.50G", "2000M", "1T"]);
        assert_eq!(
            [59, 3600, 86_400].map(|seconds| duration(seconds, false)),
            ["0:59", "1:00:00", "1-00:00:00"]
        );
    }

    #[test]
    fn points_in_time() {
        let now = "2027-03-10T12:00Z".parse::<Timestamp>().unwrap().to_zoned(jiff::tz::TimeZone::UTC);
        let read = |text| instant(text, &now).map(|time| time.strftime("%m-%d %H:%M").to_string());
        for (text, time) in [
            ("now-2days", "03-08 12:00"),
            ("NOW", "03-10 12:00"),
            ("2027-01-31T08:05", "01-31 08:05"),
            ("2027-01-31", "01-31 00:00"),
            ("08:30", "03-10 08:30"),
            ("02/01/27", "02-01 00:00"),
            ("02/01", "02-01 00:00"),
        ] {
            assert_eq!(read(text).as_deref(), Some(time), "{text}");
        }
        assert_eq!([read("soon"), read("now-2x")], [None, None]);
    }

    #[test]
    fn lists_of_tasks_and_hosts() {
        let array = Array::read("7,1-5:2,3%2").unwrap();
        assert_eq!(array, Array { tasks: vec![1, 3, 5, 7], max_running: Some(2) });
        assert_eq!([show_tasks(&array.tasks), show_tasks(&[2, 3, 7])], ["1-7:2", "2-3,7"]);
        assert_eq!([1, 3, 4].map(|index| array.job_id(10, index)), [11, 13, 10]);
        assert!(["", "3-1", "1-2:0", "0-4000001", "1%x"].iter().all(|text| Array::read(text).is_none()));
        assert_eq!(hosts("n[08-10,3]a,login").unwrap(), ["n08a", "n09a", "n10a", "n3a", "login"]);
        assert_eq!([hosts("n[1"), hosts("n[0-999][0-999]")], [None, None]);
    }
}
