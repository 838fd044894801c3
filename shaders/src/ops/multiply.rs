//! Chooses the shader for a group of matmuls, and gathers their pieces into as few dispatches as it can.

use bytemuck::{Pod, Zeroable};
use skein_model::engine::{Matmul, Per, Precision};
use skein_model::quant::NF4_LEVELS;
use skein_model::{Quant, Result};

use super::ACTIVATIONS;
use crate::Wgpu;
use crate::features::Features;
use crate::recorder::Bound;
use crate::scratch::Rows;
use crate::tuning::{self, MATRIX_STEPS, MatrixTile, Tile, Work};
use crate::weights::{BAND, Format, MAX_SPARSE_INPUTS, Piece};
use crate::wgsl::Shader;

const MAX_PARTS: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Parameters {
    parts: [Part; MAX_PARTS],
    nf4_levels: [f32; 16],
    is_per_logit_row: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Part {
    input: Rows,
    output: Rows,
    start: u32,
    stride: u32,
    activation: u32,
    first_group: u32,
}

pub(crate) fn multiply(wgpu: &mut Wgpu, matmuls: &[Matmul<'_, Wgpu>]) -> Result<()> {
    let work = Work {
        tokens: wgpu.tables.count(matmuls[0].input.per),
        rows: matmuls.iter().map(|matmul| matmul.matrix.rows).sum(),
        inputs: matmuls.iter().fold(0, |most, matmul| matmul.input.width.max(most)),
        can_split: matches!(matmuls, [only] if only.output.precision == Precision::Partial),
    };
    let mut partial_sums = 1;
    if work.can_split && work.tokens > tuning::few_tokens(&wgpu.gpu.features) {
        let (_, tile) = tiled(&wgpu.gpu.features, work);
        // They lie in the rows that the step leaves free.
        partial_sums = tile.partial_sums(work).min(wgpu.capacity.tokens / work.tokens);
    }
    for matmul in matmuls {
        wgpu.scratch.set_partial_sums(matmul.output, partial_sums);
    }

    // A dispatch cannot be shared between submissions, so it must fit one.
    let most_rows = 1 << (wgpu.recorder.work_limit() / (work.tokens * work.inputs)).max(BAND).ilog2();
    let pieces = matmuls.iter().flat_map(|matmul| matmul.matrix.pieces_of(most_rows).map(move |piece| (matmul, piece)));
    let mut pieces: Vec<_> = pieces.collect();
    // A dispatch has one format, and binds one page.
    while let Some((first, Piece { page, .. })) = pieces.first() {
        let (format, page) = (first.matrix.format, page.clone());
        let mut rows = 0;
        let belongs = |(matmul, piece): &mut (&Matmul<'_, Wgpu>, Piece)| {
            let fits = matmul.matrix.format == format && piece.page == page && rows + piece.rows.len() <= most_rows;
            if fits {
                rows += piece.rows.len();
            }
            fits
        };
        let together: Vec<_> = pieces.extract_if(.., belongs).take(MAX_PARTS).collect();
        dispatch(wgpu, &together, work, partial_sums)?;
    }
    Ok(())
}

fn dispatch(wgpu: &mut Wgpu, pieces: &[(&Matmul<'_, Wgpu>, Piece)], work: Work, partial_sums: usize) -> Result<()> {
    let (Matmul { matrix, input, .. }, Piece { page, .. }) = &pieces[0];
    let (shader, [group_tokens, group_rows]) = choose(&wgpu.gpu.features, matrix.format, work);

    let mut parameters = Parameters {
        parts: [Part { first_group: u32::MAX, ..Zeroable::zeroed() }; MAX_PARTS],
        nf4_levels: NF4_LEVELS,
        is_per_logit_row: (input.per == Per::LogitRow).into(),
    };
    let mut groups = 0;
    for (part, (matmul, piece)) in parameters.parts.iter_mut().zip(pieces) {
        *part = Part {
            input: wgpu.scratch.rows(matmul.input),
            output: wgpu.scratch.rows(matmul.output).columns(&piece.rows),
            start: piece.start,
            stride: matmul.matrix.stride,
            activation: matmul.activation as u32,
            first_group: groups as u32,
        };
        groups += piece.rows.len().div_ceil(group_rows);
    }
    // Tokens go along x, so that the groups which read the same weights run together.
    let grid = [work.tokens.div_ceil(group_tokens), groups, partial_sums];
    wgpu.recorder.dispatch(&shader, &parameters, Bound { weights: Some(page), states: None }, grid)?;
    let weights: usize = pieces.iter().map(|(matmul, piece)| piece.rows.len() * matmul.input.width).sum();
    wgpu.recorder.count_work(work.tokens * weights);
    Ok(())
}

/// A shader, and the tokens and rows that one of its groups takes.
pub(crate) fn choose(features: &Features, format: Format, work: Work) -> (Shader, [usize; 2]) {
    let (shader, group) = if work.tokens > tuning::few_tokens(features) {
        let (shader, Tile { tokens, rows, depth, threads }) = tiled(features, work);
        let shader = shader.with([
            ("TOKENS", tokens),
            ("ROWS", rows),
            ("DEPTH", depth),
            ("THREADS", threads),
            ("INPUT_LOADS", tokens * depth / 8 / threads),
            ("WEIGHT_LOADS", rows * depth / 8 / threads),
            ("TRANSPOSED", (format == Format::Transposed).into()),
        ]);
        (shader, [tokens, rows])
    } else if format == Format::Transposed {
        let threads = features.threads(work.inputs / 8, tuning::SPARSE_THREADS);
        let constants = [("THREADS", threads), ("LOADS", tuning::SPARSE_LOADS), ("MAX_INPUTS", MAX_SPARSE_INPUTS)];
        (Shader::new("sparse").with(constants), [1, BAND])
    } else {
        let tuning::Matvec { tokens, threads, lanes, loads } = tuning::matvec(work.tokens, work.inputs, features);
        let constants = [("TOKENS", tokens), ("THREADS", threads), ("LANES", lanes), ("LOADS", loads)];
        (Shader::new("matvec").with(constants), [tokens, 4 * threads / lanes])
    };
    let shader = shader.with([
        ("MAX_PARTS", MAX_PARTS),
        ("BAND", BAND),
        ("QUANTISED", matches!(format, Format::Quantised(_)).into()),
        ("INT8", (format == Format::Quantised(Quant::Int8)).into()),
        ("NF4", (format == Format::Quantised(Quant::Nf4)).into()),
    ]);
    (shader.with(ACTIVATIONS), group)
}

fn tiled(features: &Features, work: Work) -> (Shader, Tile) {
    let Some(matrices) = features.matrices else { return (Shader::new("tiled"), tuning::scalar_tile(features.f16)) };
    let MatrixTile { teams, each: [down, across] } = tuning::matrix_tile(work);
    let shader = Shader::new("tiled").with([
        ("MATRIX", matrices.size),
        ("LARGE_MATRIX", (matrices.size == 16).into()),
        ("TEAM", matrices.team),
        ("STEPS", MATRIX_STEPS),
        ("DOWN", down),
        ("ACROSS", across),
        ("MATRICES", down * across),
    ]);
    // Lavapipe takes minutes to compile the steps unrolled.
    let shader = shader.with(features.is_software.then_some(("LOOP_OVER_STEPS", 1)));
    let [tokens, rows, depth] = [teams[0] * down, teams[1] * across, MATRIX_STEPS].map(|count| count * matrices.size);
    (shader, Tile { tokens, rows, depth, threads: teams[0] * teams[1] * matrices.team })
}
