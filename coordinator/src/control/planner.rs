//! Places one pipeline: which workers, in what order, with which layers and how many slots.

use std::cmp::Reverse;
use std::ops::Range;

use skein_model::engine::Footprint;

use super::{Settings, WorkerId};

/// With fewer slots than this, another stage is worth its latency.
const USEFUL_SLOTS: usize = 16;
/// A stage whose worker already holds its layers counts as this much quicker, so that weights stay where they are.
const KEEPING: f64 = 0.85;

#[derive(Debug, Clone)]
pub(crate) struct Offer {
    pub(crate) worker: WorkerId,
    pub(crate) device: String,
    pub(crate) memory: u64,
    pub(crate) footprint: Footprint,
    /// One token in one layer. 0 if that was not measured.
    pub(crate) layer_seconds: f64,
    pub(crate) held: Option<Range<usize>>,
    /// How much of recent failures is laid at its door.
    pub(crate) blame: u32,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Placement {
    pub(crate) stages: Vec<(WorkerId, Range<usize>)>,
    pub(crate) slots: usize,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum NoPlacement {
    #[error("waiting for workers: {joined} of {needed} have joined")]
    TooFewWorkers { joined: usize, needed: usize },
    #[error(
        "the model does not fit: the workers lack {missing} bytes ({:.2} GiB) of memory; add workers or raise --memory",
        *missing as f64 / (1 << 30) as f64
    )]
    TooLittleMemory { missing: u64 },
}

/// Uses the stages that were asked for, or the fewest that fit. Slots are given up before the model is.
pub(crate) fn plan(offers: &[Offer], settings: &Settings) -> Result<Placement, NoPlacement> {
    let &Settings { layers, stages, slots, .. } = settings;
    let needed = stages.unwrap_or(1);
    if offers.len() < needed {
        return Err(NoPlacement::TooFewWorkers { joined: offers.len(), needed });
    }
    let mut by_merit = without_noise(offers);
    by_merit
        .sort_by_key(|offer| (offer.blame, offer.layer_seconds.to_bits(), offer.held.is_none(), Reverse(offer.memory)));
    let mut by_memory = by_merit.clone();
    by_memory.sort_by_key(|offer| Reverse(offer.memory));

    let counts = needed..=stages.unwrap_or(offers.len().min(layers));
    let loaded =
        already_loaded(&by_merit, 0, layers, &counts).map(|offers| Pipeline { offers, layers, keeps_all: true });
    let fresh = [&by_merit, &by_memory]
        .into_iter()
        .flat_map(|ranked| counts.clone().map(|count| Pipeline::new(&ranked[..count], layers)));
    let (mut best, mut missing) = (None::<Placement>, u64::MAX);
    for pipeline in loaded.into_iter().chain(fresh) {
        let fitting = pipeline.most_slots(slots);
        missing = missing.min(pipeline.divide(1).0);
        if fitting > best.as_ref().map_or(0, |best| best.slots) {
            let stages = pipeline.offers.iter().map(|offer| offer.worker).zip(pipeline.divide(fitting).1).collect();
            best = Some(Placement { stages, slots: fitting });
        }
        if fitting >= slots.min(USEFUL_SLOTS) {
            break;
        }
    }
    best.ok_or(NoPlacement::TooLittleMemory { missing })
}

/// The expected time of a token in each stage.
pub(crate) fn stage_seconds(offers: &[Offer], stages: &[(WorkerId, Range<usize>)], layers: usize) -> Vec<f64> {
    let offers = without_noise(offers);
    let offer = |id| offers.iter().find(|offer| offer.worker == id);
    stages.iter().map(|(id, range)| offer(*id).map_or(0., |offer| offer.seconds(range, layers))).collect()
}

impl Offer {
    /// A token's time goes into reading weights, so the head counts by its bytes.
    fn seconds(&self, layers: &Range<usize>, total: usize) -> f64 {
        let head =
            if layers.end == total { self.footprint.head as f64 / self.footprint.layer.max(1) as f64 } else { 0. };
        self.layer_seconds * (layers.len() as f64 + head)
    }
}

/// Treats speeds that are close as equal, and more readily so on devices of the same kind.
fn without_noise(offers: &[Offer]) -> Vec<Offer> {
    let mut offers = offers.to_vec();
    let mut order: Vec<usize> = (0..offers.len()).collect();
    order.sort_by(|&a, &b| offers[a].layer_seconds.total_cmp(&offers[b].layer_seconds));
    let mut classes: Vec<(f64, String)> = Vec::new();
    for index in order {
        let Offer { layer_seconds, device, .. } = &mut offers[index];
        let measured = layer_seconds.max(1e-9);
        let class = classes.iter().find(|(seconds, kind)| measured < seconds * if kind == device { 2.5 } else { 1.3 });
        *layer_seconds = class.map(|class| class.0).unwrap_or_else(|| classes.push_mut((measured, device.clone())).0);
    }
    offers
}

/// Blameless workers that between them hold the layers from `first` on, in a number of stages that is allowed.
fn already_loaded(
    offers: &[Offer],
    first: usize,
    layers: usize,
    counts: &std::ops::RangeInclusive<usize>,
) -> Option<Vec<Offer>> {
    let mut chains = std::collections::BTreeMap::from([((first, 0), Vec::new())]);
    while let Some(((end, count), chain)) = chains.pop_first() {
        if end == layers && counts.contains(&count) {
            return Some(chain);
        }
        for offer in offers.iter().filter(|offer| offer.blame == 0) {
            if let Some(held) = offer.held.as_ref().filter(|held| held.start == end && held.end > end) {
                chains
                    .entry((held.end, count + 1))
                    .or_insert_with(|| [&chain[..], std::slice::from_ref(offer)].concat());
            }
        }
    }
    None
}

/// The bytes that are missing, a cost that grows with uneven times, and each stage's layers.
type Division = (u64, f64, Vec<Range<usize>>);

/// Workers in the order of their stages.
struct Pipeline {
    offers: Vec<Offer>,
    layers: usize,
    /// Whether each is to keep the layers that it holds.
    keeps_all: bool,
}

impl Pipeline {
    /// Those that hold layers go where these are, and the others fill the gaps, with the quickest last for the head.
    fn new(chosen: &[Offer], layers: usize) -> Self {
        let (mut holders, mut offers): (Vec<_>, Vec<_>) =
            chosen.iter().cloned().partition(|offer| offer.held.is_some());
        let middle = |offer: &Offer| offer.held.as_ref().map_or(0, |held| held.start + held.end);
        offers.sort_by_key(|offer| (Reverse(offer.layer_seconds.to_bits()), offer.worker));
        holders.sort_by_key(middle);
        let mut earliest = 0;
        for holder in holders {
            let place = (middle(&holder) * chosen.len() / (2 * layers)).max(earliest).min(offers.len());
            offers.insert(place, holder);
            earliest = place + 1;
        }
        Self { offers, layers, keeps_all: false }
    }

    fn most_slots(&self, wanted: usize) -> usize {
        let fits = |slots: usize| self.divide(slots).0 == 0;
        if fits(wanted) { wanted } else { (1..wanted).collect::<Vec<_>>().partition_point(|&slots| fits(slots)) }
    }

    /// The bytes that are missing, and the division that lacks the fewest and then has the most even times.
    fn divide(&self, slots: usize) -> (u64, Vec<Range<usize>>) {
        // `best[end]` is the best way to put the layers before `end` on the stages so far.
        let mut best: Vec<Option<Division>> = vec![None; self.layers + 1];
        best[0] = Some((0, 0., Vec::new()));
        for offer in &self.offers {
            let extend = |end: usize| {
                let options = best[..end].iter().enumerate().filter_map(|(start, before)| {
                    let is_held = offer.held == Some(start..end);
                    let (missing, cost, ranges) = before.as_ref().filter(|_| is_held || !self.keeps_all)?;
                    let lacking = offer.footprint.stage(start..end, self.layers, slots).saturating_sub(offer.memory);
                    let seconds = offer.seconds(&(start..end), self.layers) * if is_held { KEEPING } else { 1. };
                    // A high power makes the slowest stage count most, without the others being left to chance.
                    Some((missing.saturating_add(lacking), cost + seconds.powi(8), ranges, start..end))
                });
                let (missing, cost, ranges, last) = options.min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)))?;
                Some((missing, cost, [&ranges[..], &[last]].concat()))
            };
            best = (0..=self.layers).map(extend).collect();
        }
        best.pop().flatten().map_or((u64::MAX, Vec::new()), |(missing, _, ranges)| (missing, ranges))
    }
}
