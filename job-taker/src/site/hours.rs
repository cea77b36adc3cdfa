//! The hours of the week in which a site starts jobs.

use jiff::civil::DateTime;
use serde::Deserialize;
use space_model::Invalid;
use std::time::Duration;

const DAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];
const DAY: usize = 24 * 60;
const WEEK: usize = 7 * DAY;

/// Whether the site is open in each minute of the week, starting on Monday.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Hours(Vec<bool>);

fn days(text: &str) -> Option<Vec<usize>> {
    let day = |name: &str| DAYS.iter().position(|day| day.eq_ignore_ascii_case(name));
    let span = |span: &str| {
        let (first, last) = span.split_once('-').unwrap_or((span, span));
        let (first, last) = (day(first)?, day(last)?);
        Some(first..=if last < first { last + 7 } else { last })
    };
    Some(text.split(',').map(span).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}

/// A span that ends before it starts goes on into the next day.
fn minutes(text: &str) -> Option<std::ops::Range<usize>> {
    let minute = |time: &str| {
        let (hour, minute) = time.split_once(':')?;
        let (hour, minute): (u8, u8) =
            (hour.parse().ok()?, minute.parse().ok().filter(|minute| *minute < 60)?);
        Some(60 * usize::from(hour) + usize::from(minute)).filter(|minute| *minute <= DAY)
    };
    let (from, to) = text.split_once('-').and_then(|(from, to)| minute(from).zip(minute(to)))?;
    Some(from..if to <= from { to + DAY } else { to })
}

impl TryFrom<Vec<String>> for Hours {
    type Error = Invalid;

    fn try_from(spans: Vec<String>) -> Result<Self, Invalid> {
        let mut open = vec![false; WEEK];
        for span in spans {
            let read = match span.split_whitespace().collect::<Vec<_>>()[..] {
                [on, between] => days(on).zip(minutes(between)),
                [only] => days(only).zip(Some(0..DAY)).or(days("mon-sun").zip(minutes(only))),
                _ => None,
            };
            let Some((days, minutes)) = read else {
                return Err(Invalid(format!(
                    "\"{span}\" is not like \"Mon-Fri 18:00-08:00\", \"Sat,Sun\" or \"22:00-06:00\""
                )));
            };
            for day in days {
                minutes.clone().for_each(|minute| open[(day * DAY + minute) % WEEK] = true);
            }
        }
        Ok(Self(open))
    }
}

impl Hours {
    /// How long the site stays open: zero if it is closed, and None if it never closes.
    pub fn left(&self, now: DateTime) -> Option<Duration> {
        let minute = now.weekday().to_monday_zero_offset() as usize * DAY
            + now.hour() as usize * 60
            + now.minute() as usize;
        let open = (minute..minute + WEEK).position(|minute| !self.0[minute % WEEK])?;
        Some(Duration::from_secs((60 * open as u64).saturating_sub(now.second() as u64)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nights_and_weekends_join_up() {
        let hours = Hours::try_from(vec!["Mon-Fri 18:00-08:00".into(), "sat,sun".into()]).unwrap();
        let left = |day, hour| {
            hours.left(jiff::civil::date(2024, 1, day).at(hour, 0, 0, 0)).unwrap().as_secs() / 3600
        };
        assert_eq!([left(1, 7), left(1, 12), left(1, 18), left(2, 7), left(5, 18)], [0, 0, 14, 1, 54]);
        assert_eq!(Hours::try_from(vec!["Fri-Thu".into()]).unwrap().left(DateTime::default()), None);
    }
}
