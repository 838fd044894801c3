//! Loads, replaces and unloads models, in the steps that the coordinator's registry takes.

use std::collections::BTreeMap;

use skein_model::AdapterSize;

use super::clients::Clients;
use crate::{AdapterSettings, Commitment, Event, ModelId, ModelSettings, Trial};

pub(super) struct Operator {
    /// Every model that there has been, by its id.
    settings: Vec<ModelSettings>,
    pub(super) served: BTreeMap<String, ModelId>,
    /// They are removed when their calls have ended.
    retiring: Vec<ModelId>,
    load: Option<Load>,
    events: Vec<Event>,
    pub(super) seen: BTreeMap<&'static str, u64>,
}

struct Load {
    new: ModelId,
    phase: Phase,
}

enum Phase {
    Beside,
    /// The old model's calls are ending, and it gets no new ones.
    Pausing(ModelId),
    InPlaceOf(ModelId),
    /// That has failed, and the old model gets calls again once the coordinator has it back.
    Restoring(ModelId),
}

impl Operator {
    pub(super) fn new(first: ModelSettings) -> Self {
        Self {
            served: [(first.name.clone(), 0)].into(),
            settings: vec![first],
            retiring: Vec::new(),
            load: None,
            events: Vec::new(),
            seen: BTreeMap::new(),
        }
    }

    pub(super) fn first_model(&self) -> ModelSettings {
        self.settings[0].clone()
    }

    /// It does nothing while another load is under way, or to a model that has adapters.
    pub(super) fn load(&mut self, settings: ModelSettings) {
        if self.load.is_none() && !self.has_adapters(&settings.name) {
            let new = self.settings.len() as ModelId;
            let replaces = self.served.get(&settings.name).into_iter().chain(&self.retiring).copied().collect();
            self.events.push(Event::AddModel(new, settings.clone(), Commitment::Trial { replaces }));
            self.settings.push(settings);
            self.load = Some(Load { new, phase: Phase::Beside });
        }
    }

    /// It has the base of `beside`, if that is an adapter itself.
    pub(super) fn load_adapter(&mut self, name: &str, beside: ModelId, layer: u64) {
        let settings = self.settings[beside as usize].clone();
        let base = settings.adapter.map_or(beside, |adapter| adapter.base);
        let adapter = Some(AdapterSettings { base, size: AdapterSize { layer, head: 0 } });
        self.load(ModelSettings { name: name.into(), adapter, ..settings });
    }

    fn has_adapters(&self, name: &str) -> bool {
        let all = self.served.values().chain(&self.retiring);
        let mut adapters = all.filter_map(|&id| self.settings[id as usize].adapter);
        adapters.any(|adapter| self.served.get(name) == Some(&adapter.base))
    }

    pub(super) fn unload(&mut self, name: &str) {
        if self.load.is_none() && self.served.len() > 1 && !self.has_adapters(name) {
            self.retiring.extend(self.served.remove(name));
            self.note("unload");
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.load.is_none() && self.retiring.is_empty()
    }

    pub(super) fn handle_trial(&mut self, model: ModelId, trial: Trial) {
        let Load { new, phase } = self.load.take().expect("a trial was under way");
        assert_eq!(model, new);
        let name = self.settings[new as usize].name.clone();
        match (trial, phase) {
            (Trial::Ready, phase) => {
                let old = self.served.insert(name, new);
                self.retiring.extend(old);
                self.note(match (phase, old) {
                    _ if self.settings[new as usize].adapter.is_some() => "adapter",
                    (Phase::Beside, None) => "load",
                    (Phase::Beside, Some(_)) => "swap",
                    _ => "swap in place",
                });
            }
            (Trial::NeedsRoom, Phase::Beside) => {
                self.load = self.served.remove(&name).map(|old| Load { new, phase: Phase::Pausing(old) });
            }
            (Trial::Failed(_), Phase::InPlaceOf(old)) => self.load = Some(Load { new, phase: Phase::Restoring(old) }),
            (Trial::Failed(_), _) => self.note("refused load"),
            (Trial::NeedsRoom, _) => panic!("a model needs the room of one that has gone"),
        }
    }

    /// What the coordinator is to be told now.
    pub(super) fn advance(&mut self, clients: &Clients) -> Vec<Event> {
        self.events.extend(self.retiring.extract_if(.., |model| !clients.uses(*model)).map(Event::RemoveModel));
        if let Some(Load { new, phase }) = &mut self.load
            && let Phase::Pausing(old) = *phase
            && self.retiring.is_empty()
            && !clients.uses(old)
        {
            let trial = Commitment::Trial { replaces: Vec::new() };
            self.events.push(Event::RemoveModel(old));
            self.events.push(Event::AddModel(*new, self.settings[*new as usize].clone(), trial));
            *phase = Phase::InPlaceOf(old);
        }
        if let Some(Load { phase: Phase::Restoring(old), .. }) = self.load {
            let settings = self.settings[old as usize].clone();
            self.served.insert(settings.name.clone(), old);
            self.events.push(Event::AddModel(old, settings, Commitment::Kept));
            self.load = None;
        }
        std::mem::take(&mut self.events)
    }

    fn note(&mut self, what: &'static str) {
        *self.seen.entry(what).or_default() += 1;
    }
}
