//! Divides a model's layers among workers, by their memory.

use std::ops::Range;

use skein_model::engine::Footprint;

/// With fewer slots than this, another stage is worth its latency.
const USEFUL_SLOTS: usize = 16;

/// What a worker offers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Offer {
    pub(crate) memory: u64,
    pub(crate) footprint: Footprint,
    pub(crate) is_gpu: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Placement {
    /// For each stage, the index of an offer and its layers.
    pub(crate) stages: Vec<(usize, Range<usize>)>,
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

/// Places `layers` on `stages` workers, or on the fewest that do. Slots are given up before the model is.
pub(crate) fn plan(
    offers: &[Offer],
    layers: usize,
    stages: Option<usize>,
    slots: usize,
) -> Result<Placement, NoPlacement> {
    let needed = stages.unwrap_or(1);
    if offers.len() < needed {
        return Err(NoPlacement::TooFewWorkers { joined: offers.len(), needed });
    }
    let mut ranking: Vec<usize> = (0..offers.len()).collect();
    ranking.sort_by_key(|&index| std::cmp::Reverse((offers[index].is_gpu, offers[index].memory)));

    let mut best: Option<Placement> = None;
    let mut missing = u64::MAX;
    for count in needed..=stages.unwrap_or(offers.len().min(layers)) {
        let mut chosen = ranking[..count].to_vec();
        chosen.sort_unstable();
        let pipeline = Pipeline { offers: chosen.iter().map(|&index| offers[index]).collect(), layers };
        let fitting = pipeline.most_slots(slots);
        missing = missing.min(pipeline.missing_bytes(1));
        if fitting > best.as_ref().map_or(0, |best| best.slots) {
            best =
                Some(Placement { stages: chosen.into_iter().zip(pipeline.divide(fitting)).collect(), slots: fitting });
        }
        if fitting >= slots.min(USEFUL_SLOTS) {
            break;
        }
    }
    best.ok_or(NoPlacement::TooLittleMemory { missing })
}

/// Workers in the order of their stages.
struct Pipeline {
    offers: Vec<Offer>,
    layers: usize,
}

impl Pipeline {
    fn most_slots(&self, wanted: usize) -> usize {
        (1..=wanted).collect::<Vec<_>>().partition_point(|&slots| self.missing_bytes(slots) == 0)
    }

    fn missing_bytes(&self, slots: usize) -> u64 {
        let missing = |(offer, layers): (&Offer, _)| {
            offer.footprint.stage(layers, self.layers, slots).saturating_sub(offer.memory)
        };
        self.offers.iter().zip(self.divide(slots)).map(missing).fold(0, u64::saturating_add)
    }

    /// The division whose fullest worker is least full. Every stage gets a layer.
    fn divide(&self, slots: usize) -> Vec<Range<usize>> {
        // `best[end]` is the best way to put the layers before `end` on the stages so far.
        let mut best: Vec<Option<(f64, Vec<Range<usize>>)>> = vec![None; self.layers + 1];
        best[0] = Some((0., Vec::new()));
        for offer in &self.offers {
            let extend = |end: usize| {
                let options = best[..end].iter().enumerate().filter_map(|(start, before)| {
                    let (fullest, ranges) = before.as_ref()?;
                    let fill = offer.footprint.stage(start..end, self.layers, slots) as f64 / offer.memory as f64;
                    Some((fullest.max(fill), ranges, start..end))
                });
                let (fullest, ranges, last) = options.min_by(|a, b| a.0.total_cmp(&b.0))?;
                Some((fullest, [&ranges[..], &[last]].concat()))
            };
            best = (0..=self.layers).map(extend).collect();
        }
        best.pop().flatten().map(|(_, ranges)| ranges).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ten layers of 100 bytes, where the head weighs as much as three, and a slot takes a byte in each.
    fn place(memories: &[u64], stages: Option<usize>, slots: usize) -> Result<Placement, NoPlacement> {
        let footprint = Footprint { embedding: 100, layer: 100, head: 300, layer_state: 1, sampler: 0, scratch: 0 };
        let offers: Vec<_> = memories.iter().map(|&memory| Offer { memory, footprint, is_gpu: true }).collect();
        plan(&offers, 10, stages, slots)
    }

    #[test]
    fn the_embedding_and_the_head_count() {
        assert_eq!(place(&[5000, 5000], Some(2), 1).unwrap().stages, [(0, 0..6), (1, 6..10)]);
    }

    #[test]
    fn layers_follow_memory() {
        assert_eq!(place(&[400, 1200], None, 4).unwrap().stages, [(0, 0..2), (1, 2..10)]);
    }

    #[test]
    fn uses_the_fewest_stages_that_fit() {
        assert_eq!(place(&[900, 2000, 900], None, 16), Ok(Placement { stages: vec![(1, 0..10)], slots: 16 }));
        assert_eq!(place(&[900, 900, 900], None, 16).unwrap().stages.len(), 2);
    }

    #[test]
    fn gives_up_slots_to_fit_but_prefers_a_stage_to_very_few() {
        assert_eq!(place(&[1605, 900], None, 256), Ok(Placement { stages: vec![(0, 0..10)], slots: 20 }));
        assert_eq!(place(&[1430], None, 256).unwrap().slots, 3);
        assert_eq!(place(&[1430, 900], None, 256).unwrap().stages.len(), 2);
    }

    #[test]
    fn says_what_is_missing() {
        assert_eq!(place(&[1000], None, 8), Err(NoPlacement::TooLittleMemory { missing: 410 }));
        assert_eq!(place(&[5000, 5000], Some(3), 8), Err(NoPlacement::TooFewWorkers { joined: 2, needed: 3 }));
    }
}
