//! Measures a device: a layer for the planner, and a loaded stage for the watchdogs.

use std::time::Instant;

use skein_model::engine::{Capacity, Engine, OutputKind, Plan, Row, Step, StepTime};
use skein_model::{Checkpoint, Quant, Result, Shape, Tensor, Weights};

use crate::Device;

/// Each step that is timed has this many times the tokens of the one before.
const GROWTH: usize = 8;
/// After a step this slow, a larger one would hold up the start for too long.
const SLOW_STEP_SECONDS: f32 = 0.5;
/// If even the largest step is sure to be this quick, no timeout that makes sense needs a better estimate.
const QUICK_STEP_SECONDS: f32 = 0.1;

/// Times steps of a growing size in slot 0. One token says little about thousands, which share their weights' traffic.
pub(crate) fn step_time(engine: &mut dyn Engine, plan: &Plan) -> Result<StepTime> {
    let largest = plan.layout().capacity.tokens;
    let one_token = best_time(engine, plan, 1, 2)?;
    let mut tokens = 1;
    let mut seconds = one_token;
    while tokens < largest
        && seconds < SLOW_STEP_SECONDS
        && seconds * largest as f32 / tokens as f32 > QUICK_STEP_SECONDS
    {
        tokens = largest.min(GROWTH * tokens);
        seconds = best_time(engine, plan, tokens, 1)?;
    }
    Ok(StepTime::new(one_token, seconds / tokens as f32))
}

/// Times one token in a middle layer, which has neither embedding nor head, with random weights.
pub(crate) fn layer_seconds(device: &Device, shape: Shape, quant: Option<Quant>) -> Result<f32> {
    let model = Checkpoint::random(Shape { layers: 3, ..shape })?;
    let plan = Plan::new(*model.shape(), 1..2, Capacity { slots: 1, tokens: 1, logit_rows: 1 })?.with_quant(quant);
    let mut engine = device.load(plan.clone(), None, &model)?;
    best_time(&mut *engine, &plan, 1, 8)
}

fn best_time(engine: &mut dyn Engine, plan: &Plan, tokens: usize, runs: usize) -> Result<f32> {
    let rows = vec![Row { slot: 0, len: tokens as u32, output: OutputKind::Sample }];
    let step = Step { rows, tokens: vec![0; tokens], ..Step::default() };
    let mut inputs = Vec::new();
    if !plan.is_first() {
        let width = plan.shape().width;
        let row: Vec<f32> = (0..width).map(|channel| (channel as f32).sin()).collect();
        for &name in plan.shape().crossing() {
            inputs.push(Tensor::from_f32(name, &[tokens, width], row.repeat(tokens))?);
        }
    }
    let mut best = f32::MAX;
    for _ in 0..runs {
        let started = Instant::now();
        engine.run(&step, &inputs)?;
        best = best.min(started.elapsed().as_secs_f32());
    }
    Ok(best)
}
