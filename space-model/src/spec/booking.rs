//! Works out what a job books on a taker, and on which of its GPUs.

use super::{Amount, Amounts, Needs, Offer, Resource, Resources, WHOLE_GPU};
use crate::limits;

const GIB: f64 = (1u64 << 30) as f64;

impl Offer {
    /// The most memory that one job can get.
    #[doc(hidden)]
    pub fn most_job_memory(&self) -> u64 {
        self.resources.memory.min(self.job_memory.unwrap_or(u64::MAX))
    }

    /// All that jobs can book on one node.
    pub fn capacity(&self) -> Amounts {
        let cores = Amount::whole(self.resources.cpus).thousandths();
        let mut all = Amounts::new(cores, self.resources.memory, self.disk.unwrap_or(u64::MAX));
        self.cards().for_each(|card| all.set(Resource::Gpu(card), WHOLE_GPU));
        for name in self.counts.keys().chain(self.items.keys()) {
            all.set(
                Resource::Named(name.as_str().into()),
                self.named(name).unwrap_or_default().thousandths(),
            );
        }
        all
    }

    /// How much the site lists under this name.
    pub fn named(&self, name: &str) -> Option<Amount> {
        self.items.get(name).map(|items| Amount::whole(items.len() as u64)).or(self.counts.get(name).copied())
    }

    pub(super) fn cards(&self) -> std::ops::Range<u32> {
        0..self.resources.gpus.min(limits::GPUS_PER_NODE) as u32
    }

    /// Zero if it is unknown.
    pub fn memory_of(&self, card: u32) -> u64 {
        self.gpu_memory.get(card as usize).copied().unwrap_or(0)
    }
}

impl Needs {
    /// The nodes and processes that a parallel job gets on this taker, or `None` if the job is not parallel.
    pub fn layout(&self, offer: &Offer) -> Option<super::Layout> {
        let cpus = offer.resources.cpus.min(offer.job_cpus.unwrap_or(u64::MAX));
        self.shape.map(|shape| shape.layout(offer.nodes.max(1), cpus))
    }

    /// The fewest and the most processes that the job can have on this taker, or `None` if it has no range of them.
    pub fn widths(&self, offer: &Offer) -> Option<(u64, u64)> {
        let widest = self.layout(offer)?.processes;
        Some((self.shape?.least_of_range()?.min(widest), widest))
    }

    /// The needs of the job once it is known how many of its range of processes it gets.
    pub fn with_processes(mut self, processes: Option<u64>) -> Self {
        self.shape = self.shape.map(|shape| processes.map_or(shape, |count| shape.with_processes(count)));
        self
    }

    /// The cores that the job asks for on each node.
    pub(super) fn wanted_cpus(&self, offer: &Offer) -> Amount {
        self.layout(offer).map_or(self.resources.cpus, |layout| Amount::whole(layout.cpus))
    }

    /// The number of GPUs that the job asks for, in whole or in part.
    pub fn cards(&self) -> u64 {
        self.resources.gpus.rounded_up().max((self.gpu_memory > 0).into())
    }

    /// The parts of this GPU that the job would book, or `None` if the GPU is too small.
    pub(super) fn parts_of(&self, offer: &Offer, card: u32) -> Option<u64> {
        let memory = offer.memory_of(card);
        let by_memory = u128::from(self.gpu_memory) * u128::from(WHOLE_GPU) / u128::from(memory.max(1));
        let by_count = self.resources.gpus.min(Amount::ONE).thousandths() * (WHOLE_GPU / 1000);
        (self.gpu_memory <= memory).then(|| by_count.max(by_memory as u64).max(1))
    }

    /// What a batch system is asked for on each of the job's nodes. It hands out only whole cores and GPUs.
    pub fn share(&self, offer: &Offer) -> Resources {
        if self.exclusive {
            return offer.resources;
        }
        Resources {
            cpus: self.wanted_cpus(offer).rounded_up(),
            memory: self.resources.memory,
            gpus: self.cards(),
        }
    }

    /// Like [`Self::share`], for as many jobs as can share a GPU, or else a core. Also returns their number.
    pub fn packed_share(&self, offer: &Offer) -> (Resources, u64) {
        let (one, all) = (self.booking(offer, &offer.capacity()), offer.capacity());
        let sharing = one.gpus().next().map_or(1000 / one.cores.max(1), |(_, parts)| WHOLE_GPU / parts);
        let jobs = sharing.min(one.count_in(&all).unwrap_or(1)).max(1);
        let cpus = Amount::from_thousandths(one.cores).times(jobs).rounded_up();
        (Resources { cpus, memory: one.memory.saturating_mul(jobs), gpus: self.share(offer).gpus }, jobs)
    }

    /// The cores that the job gets on all its nodes, rounded up on each.
    pub fn cores(&self, offer: &Offer) -> u64 {
        self.share(offer).cpus.saturating_mul(self.nodes(offer))
    }

    pub fn nodes(&self, offer: &Offer) -> u64 {
        self.layout(offer).map_or(1, |layout| layout.nodes)
    }

    /// What the job books on each node if it gets these GPUs, or `None` if they do not suit it.
    pub fn booking_on(&self, offer: &Offer, cards: &[u32]) -> Option<Amounts> {
        let mut booking = self.without_gpus(offer);
        for card in cards.iter().filter(|card| !self.exclusive && offer.cards().contains(card)) {
            booking.set(Resource::Gpu(*card), self.parts_of(offer, *card)?);
        }
        (self.exclusive || booking.gpus().count() as u64 == self.cards()).then_some(booking)
    }

    fn without_gpus(&self, offer: &Offer) -> Amounts {
        let mut booking = match self.exclusive {
            true => offer.capacity(),
            false => Amounts::new(self.wanted_cpus(offer).thousandths(), self.resources.memory, 0),
        };
        booking.disk = self.disk;
        // A name that the site does not list is a limit of the whole space.
        for (name, amount) in self.named.iter().filter(|(name, _)| offer.named(name).is_some()) {
            let amount =
                if offer.items.contains_key(name) { Amount::whole(amount.rounded_up()) } else { *amount };
            booking.set(Resource::Named(name.as_str().into()), amount.thousandths());
        }
        booking
    }

    /// What the job books on each node. It lies within `free` if the job has room there.
    ///
    /// A share goes to the fullest GPU that holds it, so that whole GPUs and large ones stay free for the jobs that need them.
    pub fn booking(&self, offer: &Offer, free: &Amounts) -> Amounts {
        let mut booking = self.without_gpus(offer);
        if self.exclusive || self.cards() == 0 {
            return booking;
        }
        let mut cards: Vec<_> =
            offer.cards().filter_map(|card| Some((card, self.parts_of(offer, card)?))).collect();
        cards.sort_by_key(|(card, parts)| match free.get(&Resource::Gpu(*card)) {
            left if left < *parts => (2, u128::from(parts - left)),
            left => {
                (u8::from(left == WHOLE_GPU), u128::from(left) * u128::from(offer.memory_of(*card).max(1)))
            }
        });
        // GPUs that the taker does not have are never free.
        let missing = (limits::GPUS_PER_NODE as u32..).map(|card| (card, WHOLE_GPU)).take(1);
        for (card, parts) in cards.into_iter().chain(missing).take(self.cards() as usize) {
            booking.set(Resource::Gpu(card), parts);
        }
        booking
    }

    /// Like [`Self::booking`], but nothing if the taker uses a batch system, which finds room itself.
    pub fn claim(&self, offer: &Offer, free: &Amounts) -> Amounts {
        if offer.queue.is_some() { Amounts::default() } else { self.booking(offer, free) }
    }

    pub fn has_room(&self, offer: &Offer, free: &Amounts) -> bool {
        self.claim(offer, free).within(free)
    }

    /// How many such jobs have room in `free` together.
    pub fn count_in(&self, offer: &Offer, free: &Amounts) -> u64 {
        let others = self.without_gpus(offer).count_in(free).unwrap_or(0);
        let on_each = offer
            .cards()
            .filter_map(|card| Some(free.get(&Resource::Gpu(card)) / self.parts_of(offer, card)?));
        on_each.sum::<u64>().checked_div(self.cards()).map_or(others, |jobs| jobs.min(others))
    }

    /// What the job is charged for on each node.
    pub fn charged(&self, offer: &Offer) -> Amounts {
        let mut booking = self.booking(offer, &offer.capacity());
        if offer.queue.is_some() && !self.is_for_pilots(offer) {
            booking.cores = Amount::whole(self.share(offer).cpus).thousandths();
            booking.clone().gpus().for_each(|(card, _)| booking.set(Resource::Gpu(card), WHOLE_GPU));
        }
        booking
    }

    /// The price of an hour of the job on this taker.
    pub fn hourly_price(&self, offer: &Offer) -> f64 {
        if offer.price == 0.0 && offer.prices.is_empty() {
            return 0.0;
        }
        let booking = self.charged(offer);
        let amount = |name: &str| match name {
            "gpus" => booking.gpus().map(|(_, parts)| parts as f64 / WHOLE_GPU as f64).sum(),
            "memory" => booking.memory as f64 / GIB,
            "disk" => booking.disk as f64 / GIB,
            name => booking.get(&Resource::Named(name.into())) as f64 / 1000.0,
        };
        let others: f64 = offer.prices.iter().map(|(name, price)| price * amount(name)).sum();
        (offer.price * booking.cores as f64 / 1000.0 + others) * self.nodes(offer) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::JobSpec;

    fn offer(gigabytes: &[u64]) -> Offer {
        let resources = Resources { cpus: 64, memory: 64 << 30, gpus: gigabytes.len() as u64 };
        Offer { resources, gpu_memory: gigabytes.iter().map(|size| size << 30).collect(), ..Offer::default() }
    }

    fn needs(gpus: f64, gigabytes: u64) -> Needs {
        let mut spec = JobSpec::program("x");
        (spec.requires.gpus, spec.requires.gpu_memory) = (Some(gpus.into()), Some(gigabytes << 30));
        spec.needs()
    }

    /// The GPUs that each job gets in turn.
    fn pack(offer: &Offer, jobs: &[Needs]) -> Vec<Option<Vec<u32>>> {
        let mut free = offer.capacity();
        let book = |needs: &Needs| {
            let booking = Some(needs.booking(offer, &free)).filter(|booking| booking.within(&free))?;
            free.subtract(&booking);
            Some(booking.gpus().map(|(card, _)| card).collect())
        };
        jobs.iter().map(book).collect()
    }

    #[test]
    fn shares_fill_unlike_cards_exactly() {
        let (offer, job) = (offer(&[80, 24]), needs(0.0, 8));
        let cards: Vec<_> = pack(&offer, &vec![job.clone(); 14]).into_iter().flatten().flatten().collect();
        assert_eq!(cards, [1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!(job.count_in(&offer, &offer.capacity()), 13);
    }

    #[test]
    fn a_share_lies_on_one_card_and_leaves_whole_ones_free() {
        let jobs =
            [needs(0.4, 0), needs(0.4, 0), needs(1.0, 30), needs(0.4, 0), needs(0.7, 0), needs(0.0, 90)];
        let cards = [Some(vec![0]), Some(vec![0]), Some(vec![2]), Some(vec![1]), None, None];
        assert_eq!(pack(&offer(&[24, 24, 80]), &jobs), cards);
    }

    #[test]
    fn all_that_a_job_books_has_its_price_and_its_share() {
        let mut offer = offer(&[24, 24]);
        (offer.price, offer.prices) = (0.5, [("gpus".into(), 4.0)].into());
        assert_eq!(needs(0.25, 0).hourly_price(&offer), 1.5);
        assert_eq!(needs(1.0, 0).charged(&offer).dominant_share(&offer.capacity()), 0.5);
        assert_eq!(needs(0.25, 0).packed_share(&offer), (Resources { cpus: 4, memory: 0, gpus: 1 }, 4));
    }
}
