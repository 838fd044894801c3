//! The memory of a model's adapters. Each stage of each of its pipelines holds its share of them all.

use skein_model::AdapterSize;

use super::Pool;
use super::model::Adapter;
use crate::{AdapterSettings, ModelId, Trial};

impl Pool {
    /// Whether one more fits beside all that is there. It takes no slot or spare pipeline from anyone.
    pub(crate) fn check_adapter(&self, adapter: AdapterSettings, replaces: &[ModelId]) -> Result<(), Trial> {
        if !self.models.contains_key(&adapter.base) {
            return Err(Trial::Failed("its base is no longer served".into()));
        }
        if self.missing_bytes(adapter, &[]) == 0 {
            return Ok(());
        }
        match self.missing_bytes(adapter, replaces) {
            0 => Err(Trial::NeedsRoom),
            missing => Err(Trial::Failed(format!(
                "the adapter does not fit: a worker lacks {missing} bytes of memory; unload another, \
                 or give its base fewer --slots"
            ))),
        }
    }

    pub(crate) fn add_adapter(&mut self, id: ModelId, name: String, AdapterSettings { base, size }: AdapterSettings) {
        self.model_mut(base).adapters.insert(id, Adapter { name, size });
        self.count_adapters(base);
    }

    /// Gives its base.
    pub(crate) fn remove_adapter(&mut self, id: ModelId) -> Option<ModelId> {
        let base = self.base_of(id)?;
        self.model_mut(base).adapters.remove(&id);
        self.count_adapters(base);
        // A stage may have been waiting for this memory.
        self.is_handing_over = true;
        Some(base)
    }

    pub(crate) fn base_of(&self, adapter: ModelId) -> Option<ModelId> {
        self.models().find(|(_, model)| model.adapters.contains_key(&adapter)).map(|(id, _)| id)
    }

    fn count_adapters(&mut self, base: ModelId) {
        let size = self.models[&base].adapter_size();
        for pipeline in self.pipelines.values_mut().filter(|pipeline| pipeline.model() == base) {
            pipeline.set_adapters(size);
        }
    }

    /// The most that any worker lacks for the adapter, once those models and adapters have gone.
    fn missing_bytes(&self, AdapterSettings { base, size }: AdapterSettings, gone: &[ModelId]) -> u64 {
        let model = &self.models[&base];
        let freed: AdapterSize = gone.iter().filter_map(|id| Some(model.adapters.get(id)?.size)).sum();
        let mut missing = 0;
        for pipeline in self.pipelines().filter(|pipeline| pipeline.model() == base && !pipeline.is_evicted()) {
            for (worker, layers) in pipeline.stages().iter() {
                let [added, freed] = [size, freed].map(|size| size.stage(layers, model.settings.layers));
                let room =
                    self.memory().left(*worker, |_, other| other.model() != base && !gone.contains(&other.model()));
                missing = (pipeline.bytes_on(*worker) + added).saturating_sub(room + freed).max(missing);
            }
        }
        missing
    }
}
