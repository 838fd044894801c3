//! Places one pipeline: which workers, in what order, with which layers and how many slots.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use skein_model::engine::Footprint;

use crate::{ModelSettings, WorkerId};

/// With fewer slots than this, another stage is worth its latency.
pub(crate) const USEFUL_SLOTS: usize = 16;
/// A stage whose worker already holds its layers counts as this much quicker, so that weights stay where they are.
const KEEPING: f64 = 0.85;

/// What a worker can do for the model.
#[derive(Debug, Clone)]
pub struct Offer {
    pub worker: WorkerId,
    pub device: String,
    /// What other models have left of it.
    pub memory: u64,
    pub footprint: Footprint,
    /// The time of one token in one layer. It is 0 if that was not measured.
    pub layer_seconds: f64,
    /// The layers that it has loaded.
    pub held: Option<Range<usize>>,
    /// This grows with each recent failure that the worker may have caused. Workers with less are chosen first.
    pub blame: u32,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Placement {
    pub(crate) stages: Vec<(WorkerId, Range<usize>)>,
    pub(crate) slots: usize,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum NoPlacement {
    #[error("waiting for workers: {joined} of {needed} have joined")]
    TooFewWorkers { joined: usize, needed: usize },
    #[error(
        "the model does not fit: the workers lack {missing} bytes ({:.2} GiB) of memory; add workers or raise --memory",
        *missing as f64 / (1 << 30) as f64
    )]
    TooLittleMemory { missing: u64 },
}

/// Uses the stages that were asked for, or the fewest that fit. Slots are given up before the model is.
pub(crate) fn plan(offers: &[Offer], settings: &ModelSettings) -> Result<Placement, NoPlacement> {
    let &ModelSettings { layers, stages, slots, .. } = settings;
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
    let loaded = already_loaded(&by_merit, layers, &counts).map(|offers| Candidate { offers, layers, keeps_all: true });
    let fresh = [&by_merit, &by_memory]
        .into_iter()
        .flat_map(|sorted| counts.clone().map(|count| Candidate::new(&sorted[..count], layers)));
    let mut best: Option<Placement> = None;
    let mut missing = u64::MAX;
    for candidate in loaded.into_iter().chain(fresh) {
        let fitting = candidate.most_slots(slots);
        missing = missing.min(candidate.divide(1).missing);
        if fitting > best.as_ref().map_or(0, |best| best.slots) {
            let workers = candidate.offers.iter().map(|offer| offer.worker);
            best = Some(Placement { stages: workers.zip(candidate.divide(fitting).layers).collect(), slots: fitting });
        }
        if fitting >= slots.min(USEFUL_SLOTS) {
            break;
        }
    }
    best.ok_or(NoPlacement::TooLittleMemory { missing })
}

/// The bytes that each stage takes of its worker's memory.
pub(crate) fn stage_bytes(
    offers: &[Offer],
    stages: &[(WorkerId, Range<usize>)],
    layers: usize,
    slots: usize,
) -> Vec<u64> {
    let offer = |id| offers.iter().find(|offer| offer.worker == id);
    let bytes = |id, range| offer(id).map_or(0, |offer: &Offer| offer.footprint.stage(range, layers, slots));
    stages.iter().map(|(id, range)| bytes(*id, range.clone())).collect()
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
        if let Some((seconds, _)) = class {
            *layer_seconds = *seconds;
        } else {
            *layer_seconds = measured;
            classes.push((measured, device.clone()));
        }
    }
    offers
}

/// Blameless workers that between them hold all the layers, in a number of stages that is allowed.
fn already_loaded(offers: &[Offer], layers: usize, counts: &RangeInclusive<usize>) -> Option<Vec<Offer>> {
    let mut chains = BTreeMap::from([((0, 0), Vec::new())]);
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

/// A way to put layers on a candidate's stages.
#[derive(Clone, Default)]
struct Division {
    /// The bytes of memory that the stages lack.
    missing: u64,
    /// This grows with uneven times.
    cost: f64,
    layers: Vec<Range<usize>>,
}

/// Workers that might form a pipeline, in the order of their stages.
struct Candidate {
    offers: Vec<Offer>,
    layers: usize,
    /// Whether each is to keep the layers that it holds.
    keeps_all: bool,
}

impl Candidate {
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
        let fits = |slots: usize| self.divide(slots).missing == 0;
        if fits(wanted) { wanted } else { (1..wanted).collect::<Vec<_>>().partition_point(|&slots| fits(slots)) }
    }

    /// The division that lacks the fewest bytes, and then has the most even times.
    fn divide(&self, slots: usize) -> Division {
        // `best[end]` is the best way to put the layers before `end` on the stages so far.
        let mut best: Vec<Option<Division>> = vec![None; self.layers + 1];
        best[0] = Some(Division::default());
        for offer in &self.offers {
            best = (0..=self.layers).map(|end| self.extend(&best[..end], offer, slots)).collect();
        }
        best.pop().flatten().unwrap_or(Division { missing: u64::MAX, ..Division::default() })
    }

    /// The best way to add a stage that ends at layer `before.len()`, given the best division up to each layer before.
    fn extend(&self, before: &[Option<Division>], offer: &Offer, slots: usize) -> Option<Division> {
        let mut best: Option<Division> = None;
        for (start, earlier) in before.iter().enumerate() {
            let layers = start..before.len();
            let is_held = offer.held.as_ref() == Some(&layers);
            let Some(earlier) = earlier else { continue };
            if self.keeps_all && !is_held {
                continue;
            }
            let lacking = offer.footprint.stage(layers.clone(), self.layers, slots).saturating_sub(offer.memory);
            let missing = earlier.missing.saturating_add(lacking);
            let seconds = offer.seconds(&layers, self.layers) * if is_held { KEEPING } else { 1. };
            // A high power makes the slowest stage count most, without the others being left to chance.
            let cost = earlier.cost + seconds.powi(8);
            if best.as_ref().is_none_or(|best| (missing, cost) < (best.missing, best.cost)) {
                best = Some(Division { missing, cost, layers: [&earlier.layers[..], &[layers]].concat() });
            }
        }
        best
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simulation::model;

    /// Ten layers of 100 bytes, where the head weighs as much as two, and a slot takes a byte in each.
    fn offers(memories: &[u64]) -> Vec<Offer> {
        let footprint = Footprint { embedding: 200, layer: 100, head: 200, layer_state: 1, sampler: 0, scratch: 0 };
        let offer = |(&memory, worker)| Offer {
            worker,
            device: String::new(),
            memory,
            footprint,
            layer_seconds: 1.,
            held: None,
            blame: 0,
        };
        memories.iter().zip(0..).map(offer).collect()
    }

    fn place(offers: &[Offer], stages: Option<usize>, slots: usize) -> Result<Placement, NoPlacement> {
        plan(offers, &ModelSettings { layers: 10, stages, slots, ..model() })
    }

    #[test]
    fn the_head_takes_time_and_memory_sets_the_bounds() {
        assert_eq!(place(&offers(&[5000, 5000]), Some(2), 1).unwrap().stages, [(0, 0..6), (1, 6..10)]);
        assert_eq!(place(&offers(&[450, 1200]), None, 4).unwrap().stages, [(0, 0..2), (1, 2..10)]);
    }

    #[test]
    fn uses_the_fewest_stages_that_fit_and_gives_up_slots_first() {
        assert_eq!(place(&offers(&[900, 2000, 900]), None, 16).unwrap().stages, [(1, 0..10)]);
        assert_eq!(place(&offers(&[900, 900, 900]), None, 16).unwrap().stages.len(), 2);
        assert_eq!(place(&offers(&[1605, 900]), None, 256), Ok(Placement { stages: vec![(0, 0..10)], slots: 20 }));
        assert_eq!(place(&offers(&[1430]), None, 256).unwrap().slots, 3);
        assert_eq!(place(&offers(&[1430, 900]), None, 256).unwrap().stages.len(), 2);
    }

    #[test]
    fn a_big_slow_worker_gets_a_fifth_or_nothing_and_missing_bytes_are_named() {
        let mut pool = offers(&[90_000, 2000]);
        pool[0].layer_seconds = 4.;
        assert_eq!(place(&pool, Some(2), 16).unwrap().stages, [(0, 0..2), (1, 2..10)]);
        assert_eq!(place(&pool, None, 16).unwrap().stages, [(1, 0..10)]);
        assert_eq!(place(&offers(&[1000]), None, 8), Err(NoPlacement::TooLittleMemory { missing: 410 }));
        assert_eq!(place(&pool, Some(3), 8), Err(NoPlacement::TooFewWorkers { joined: 2, needed: 3 }));
    }

    #[test]
    fn weights_stay_where_they_are() {
        let mut pool = offers(&[5000; 4]);
        (pool[2].held, pool[3].held) = (Some(8..10), Some(0..4));
        assert_eq!(place(&pool, Some(3), 1).unwrap().stages, [(3, 0..4), (0, 4..8), (2, 8..10)]);
        pool[1].held = Some(4..10);
        assert_eq!(place(&pool, None, 1).unwrap().stages, [(3, 0..4), (1, 4..10)]);
        pool[1].blame = 3;
        assert!(place(&pool, Some(2), 1).unwrap().stages.iter().all(|(worker, _)| *worker != 1));
    }
}
