//! Keeps the readings of the takers' sensors, and a bounded history of them.

use super::{Taker, Takers};
use crate::caller::Caller;
use crate::error::{Result, refuse};
use crate::store::Now;
use crate::tuples::Holder;
use jiff::Timestamp;
use space_model::limits;
use space_model::spec::{Readings, check_sensor_name, format_reading};
use space_model::text::excerpt;
use space_model::wire::{Role, SensorHistory};
use std::sync::Arc;
use std::time::Duration;

/// A site is judged by its pilots' readings for this long. After that it may submit another, to see what has changed.
const PILOT_READINGS: Duration = Duration::from_secs(600);
/// A reading stands out if it is this many times the usual one, or the usual one this many times it.
const STANDS_OUT: f64 = 10.0;
/// The most takers that one is compared with.
const COMPARED: usize = 64;

#[derive(Default)]
pub struct Sensors {
    pub latest: Arc<Readings>,
    pub of_pilots: Option<(Duration, Arc<Readings>)>,
    /// Each time in seconds, with a reading for each of the latest sensors. An unknown one is NaN.
    history: Vec<(i64, Box<[f32]>)>,
    /// The remedies that it has yet to be asked for, and the number of the latest run that it has reported.
    pub requests: Vec<String>,
    pub latest_remedy: u64,
}

impl Sensors {
    fn note(&mut self, readings: Readings, now: Timestamp) {
        if !readings.keys().eq(self.latest.keys()) {
            self.history.clear();
        }
        self.history.pop_if(|(time, _)| *time >= now.as_second());
        if self.history.len() >= limits::SENSOR_READINGS {
            // Every second one of the older half goes, so that the history reaches ever further back.
            let mut positions = 0..;
            self.history.retain(|_| {
                positions.next().is_some_and(|at| at % 2 == 0 || at > limits::SENSOR_READINGS / 2)
            });
        }
        let values = readings.values().map(|value| value.map_or(f32::NAN, |value| value as f32));
        self.history.push((now.as_second(), values.collect()));
        self.latest = readings.into();
    }

    fn history(&self) -> SensorHistory {
        let series = |(column, name): (usize, &String)| {
            let known = |values: &[f32]| {
                values.get(column).filter(|value| value.is_finite()).map(|value| f64::from(*value))
            };
            (name.clone(), self.history.iter().map(|(_, values)| known(values)).collect())
        };
        SensorHistory {
            times: self
                .history
                .iter()
                .map(|(time, _)| Timestamp::from_second(*time).unwrap_or_default())
                .collect(),
            sensors: self.latest.keys().enumerate().map(series).collect(),
        }
    }
}

/// The sensors of a taker that has gone.
pub(super) struct Departed {
    user: Arc<str>,
    name: String,
    sensors: Sensors,
}

impl Taker {
    /// Its offer is what jobs are matched against, so the readings go there.
    fn show_readings(&mut self, now: Now) {
        self.sensors.of_pilots.take_if(|(since, _)| *since + PILOT_READINGS < now.monotonic);
        if let Some(offer) = &mut self.offer {
            offer.readings = self.sensors.latest.clone();
            offer.pilot_readings = self.sensors.of_pilots.as_ref().map(|(_, readings)| readings.clone());
        }
    }
}

impl Takers {
    /// Call this after each change of a taker's offer too.
    pub(super) fn note_readings(&mut self, holder: Holder, readings: Option<Readings>, now: Now) {
        let Some(taker) = self.all.get_mut(&holder) else { return };
        let Some(readings) = readings else { return taker.show_readings(now) };
        if taker.sensors.history.is_empty() {
            let earlier =
                self.departed.iter().position(|gone| gone.user == taker.user && gone.name == taker.name);
            if let Some(Departed { sensors, .. }) = earlier.and_then(|at| self.departed.remove(at)) {
                (taker.sensors.latest, taker.sensors.history) = (sensors.latest, sensors.history);
            }
        }
        let valid = readings.into_iter().filter(|(name, _)| check_sensor_name(name).is_ok());
        taker.sensors.note(valid.take(limits::SENSORS).collect(), now.wall);
        taker.show_readings(now);
        let latest = taker.sensors.latest.clone();
        if let Some(head) = self.head_of(holder).and_then(|head| self.all.get_mut(&head)) {
            head.sensors.of_pilots = Some((now.monotonic, latest));
            head.show_readings(now);
        }
    }

    /// The taker that has submitted this pilot, unless the pilot runs under an owner's account. That owner can read its
    /// token, so what it reports must not count for the whole site.
    pub fn head_of(&self, pilot: Holder) -> Option<Holder> {
        self.with_site(pilot).filter(|(pilot, site)| pilot.user == site.user).map(|(_, site)| site.holder)
    }

    pub(super) fn keep_history(&mut self, taker: &mut Taker) {
        if !taker.sensors.history.is_empty() {
            self.departed.truncate(limits::DEPARTED_TAKERS - 1);
            let sensors = std::mem::take(&mut taker.sensors);
            self.departed.push_front(Departed {
                user: taker.user.clone(),
                name: taker.name.clone(),
                sensors,
            });
        }
    }

    pub fn sensor_history(&self, caller: &Caller, name: &str) -> Result<SensorHistory> {
        let connected = self.all.values().rfind(|taker| taker.name == name && taker.is_seen_by(caller));
        let departed = || self.departed.iter().find(|gone| gone.name == name && caller.sees(&gone.user));
        match connected.map(|taker| &taker.sensors).or_else(|| Some(&departed()?.sensors)) {
            Some(sensors) => Ok(sensors.history()),
            None => refuse!(NotFound, "no taker is named {:?}; `space takers` lists them", excerpt(name)),
        }
    }

    /// Describes the reading that most sets a taker apart from those that run this owner's jobs well.
    pub fn odd_reading(&self, taker: &Taker, owner: &str) -> Option<String> {
        let is_well = |other: &&Taker| {
            other.serves(owner) && other.records.get(owner).is_none_or(|record| !record.has_failed)
        };
        let others: Vec<_> = self.iter().filter(is_well).take(COMPARED).collect();
        // A taker whose jobs fail at once is idle, which says nothing of the cause.
        let telling =
            taker.sensors.latest.iter().filter(|(name, _)| !matches!(name.as_str(), "load" | "gpu_use"));
        let compared = telling.filter_map(|(name, own)| {
            let mut theirs: Vec<f64> =
                others.iter().filter_map(|other| *other.sensors.latest.get(name)?).collect();
            theirs.sort_by(f64::total_cmp);
            let usual = *theirs.get(theirs.len() / 2)?;
            let ratio = own.map_or(STANDS_OUT, |own| (own / usual).abs().max((usual / own).abs()));
            (ratio >= STANDS_OUT).then_some((ratio, name, *own, usual))
        });
        let (_, name, own, usual) = compared.max_by(|a, b| a.0.total_cmp(&b.0))?;
        Some(format!(
            "{name} is {}, and {} elsewhere",
            format_reading(name, own),
            format_reading(name, Some(usual))
        ))
    }

    /// Asks the takers of this name to run one of their remedies, and returns how many there are.
    pub fn request_remedy(&mut self, caller: &Caller, name: &str, remedy: &str) -> Result<u64> {
        let holders = self.controlled_by(caller, name, "ask for its remedies")?;
        for taker in holders.iter().filter_map(|holder| self.all.get(holder)) {
            let known = taker.offer.as_ref().map_or(&[][..], |offer| &offer.remedies);
            if !known.iter().any(|known| known == remedy) {
                let known = if known.is_empty() { "none".into() } else { known.join(", ") };
                refuse!(
                    NotFound,
                    "{name} has no remedy named {:?}; its site file has {known}",
                    excerpt(remedy)
                );
            }
        }
        for holder in &holders {
            let Some(taker) = self.all.get_mut(holder) else { continue };
            taker.sensors.requests.retain(|other| other != remedy);
            taker.sensors.requests.push(remedy.into());
            self.urgent.extend(taker.parked);
        }
        Ok(holders.len() as u64)
    }

    /// The takers of this name that the caller may give orders to. `what` completes the refusal.
    pub(super) fn controlled_by(&self, caller: &Caller, name: &str, what: &str) -> Result<Vec<Holder>> {
        let named = self.all.values().filter(|taker| taker.name == name && taker.is_seen_by(caller));
        let (own, others): (Vec<_>, Vec<_>) =
            named.partition(|taker| caller.role == Role::Admin || taker.user == caller.user);
        match (own.len(), others.first()) {
            (0, None) => {
                refuse!(NotFound, "no taker is named {:?}; `space takers` lists them", excerpt(name))
            }
            (0, Some(other)) => {
                refuse!(
                    Forbidden,
                    "{name} is a taker of {}, and only they or an admin can {what}",
                    other.user
                )
            }
            _ => Ok(own.iter().map(|taker| taker.holder).collect()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_history_is_bounded_and_keeps_its_start_and_its_latest_readings() {
        let mut sensors = Sensors::default();
        for second in 0..100_000 {
            let reading = (second % 7 > 0).then_some(second as f64);
            sensors.note([("load".into(), reading)].into(), Timestamp::from_second(second).unwrap());
        }
        let SensorHistory { times, sensors } = sensors.history();
        assert!(times.len() <= limits::SENSOR_READINGS && times[0].as_second() == 0);
        assert_eq!(
            sensors["load"][times.len() - 5..],
            [None, Some(99_996.0), Some(99_997.0), Some(99_998.0), Some(99_999.0)]
        );
    }
}
