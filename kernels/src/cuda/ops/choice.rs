//! Which kernel runs a group of matmuls, and in what tiles. This is a pure function of the matrices' formats and
//! shapes, the number of tokens, and what the card can do. Its thresholds were measured on an H100, at widths of 2,048
//! and 4,096.

use skein_model::Quant;

use super::{gemm, gemm_large, matvec, sparse};
use crate::cuda::class::Abilities;
use crate::cuda::matrix::Form;
use crate::cuda::tiles::BAND;

/// Among more tokens than this, few inputs of the channel mix are zero in all of them.
const SPARSE_TOKENS: usize = 4;

/// Beyond this many tokens, a warp-group matmul is ahead of matvec.cu.
const WGMMA_MATVEC_TOKENS: usize = 4;

/// Beyond this many tokens, cuBLASLt is ahead on a large f16 matmul: of gemm.cu, and of gemm_mma.cu.
const GEMM_TOKENS: usize = 256;
const GEMM_MMA_TOKENS: usize = 128;

/// Beyond this many tokens, the low-rank matrices of a quantised group fill a launch of their own.
const MIXED_TOKENS: usize = 512;

/// The next norm has to add them up.
const MAX_PARTS: usize = 4;

/// Matmuls that do not depend on each other. Those matrices that are quantised have one format, and one that is stored
/// by input is alone.
pub(in crate::cuda) struct Group {
    pub(in crate::cuda) matrices: Vec<Form>,
    pub(in crate::cuda) tokens: usize,
    /// How many partial sums the output may be left in.
    pub(in crate::cuda) max_parts: usize,
    pub(in crate::cuda) has_activation: bool,
    pub(in crate::cuda) has_f32_output: bool,
}

/// Each but the last two is named after its kernel's file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::cuda) enum Choice {
    Sparse {
        parts: usize,
    },
    MatvecOne,
    Matvec,
    Gemm(Tiling),
    GemmLarge,
    GemmQuantised(Tiling),
    GemmMma(Tiling),
    /// cuBLASLt, for one matmul after the other.
    Library,
    /// The quantised matrices and the others are two groups.
    Apart,
}

/// A block has the sums of `rows` by `tokens`, over one of `parts` slices of k.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::cuda) struct Tiling {
    pub(super) rows: usize,
    pub(super) tokens: usize,
    pub(super) parts: usize,
}

pub(in crate::cuda) fn choose(group: &Group, card: Abilities) -> Choice {
    let (tokens, first) = (group.tokens, group.matrices[0]);
    if first.by_input && tokens <= SPARSE_TOKENS {
        return Choice::Sparse { parts: sparse::parts(first).min(group.max_parts) };
    }
    let is_few = tokens <= WGMMA_MATVEC_TOKENS || !card.has_wgmma();
    if !first.by_input && is_few && matvec::can_take(group) {
        let can_hold = tokens == 1 && group.matrices.iter().copied().all(matvec::can_hold);
        return if can_hold && card.overlaps_launches() { Choice::MatvecOne } else { Choice::Matvec };
    }
    if group.quant().is_some() { for_quantised(group, card) } else { for_f16(group, card) }
}

fn for_quantised(group: &Group, card: Abilities) -> Choice {
    if group.is_mixed() && group.tokens > MIXED_TOKENS {
        Choice::Apart
    } else if card.has_wgmma() {
        Choice::GemmQuantised(quickest(group, card, BAND, &[16, 32, 64, 128, 192, 256]))
    } else if card.sm == 100 && group.quant() == Some(Quant::Fp8) {
        // This card widens FP8 in registers, and has too few for a larger tile.
        Choice::GemmMma(quickest(group, card, BAND, &[16, 32, 64]))
    } else {
        Choice::GemmMma(quickest(group, card, BAND, &[16, 32, 64, 128]))
    }
}

fn for_f16(group: &Group, card: Abilities) -> Choice {
    let is_large = |matrix: &Form| matrix.rows.min(matrix.columns) > 512;
    let most_tokens = if card.has_wgmma() { GEMM_TOKENS } else { GEMM_MMA_TOKENS };
    let has_large = group.tokens > most_tokens && group.matrices.iter().any(is_large);
    if !card.has_wgmma() {
        if has_large || !card.has_async_copies() {
            return Choice::Library;
        }
        return Choice::GemmMma(quickest(group, card, BAND / 2, &[16, 32, 64, 128]));
    }
    if !group.matrices[0].by_input && !group.has_f32_output && fills_large_tiles(group, card) {
        Choice::GemmLarge
    } else if has_large && group.matrices.len() == 1 && !group.has_activation {
        // cuBLASLt has no activations, and a group gains more from being one launch.
        Choice::Library
    } else {
        Choice::Gemm(largest_that_fills(group, card))
    }
}

/// Whether the tiles of gemm_large.cu keep most of the card busy.
fn fills_large_tiles(group: &Group, card: Abilities) -> bool {
    const TILE: usize = gemm_large::TILE;
    let row_tiles = group.row_tiles(TILE);
    let room = (row_tiles * group.tokens.div_ceil(TILE)).next_multiple_of(gemm_large::pairs(card)) * TILE;
    100 * row_tiles * group.tokens >= 60 * room
}

/// For gemm.cu. Large tiles read less from L2, but there must be enough of them to fill most of the card.
fn largest_that_fills(group: &Group, card: Abilities) -> Tiling {
    let most_parts = group.most_parts();
    let widest = group.tokens.next_power_of_two().clamp(16, if gemm::is_short(group) { 128 } else { 256 });
    let mut tiling = Tiling { rows: 64, tokens: widest.min(64), parts: 1 };
    if widest >= 128 {
        let large = [(128, widest), (128, 128), (64, 128)].map(|(rows, tokens)| Tiling { rows, tokens, parts: 1 });
        let fills = |tiling: &Tiling| 10 * group.blocks(*tiling) * most_parts >= 7 * card.multiprocessors;
        tiling = large.into_iter().find(fills).unwrap_or(tiling);
    }
    Tiling { parts: (card.multiprocessors / group.blocks(tiling)).clamp(1, most_parts), ..tiling }
}

/// The tiling of that many rows, and one of these `widths` of tokens, that a simple model finds quickest.
fn quickest(group: &Group, card: Abilities, rows: usize, widths: &[usize]) -> Tiling {
    let widest = widths.iter().copied().find(|&width| width >= group.tokens).unwrap_or(usize::MAX);
    let mut best = (usize::MAX, Tiling { rows, tokens: widths[0], parts: 1 });
    for &tokens in widths.iter().filter(|width| (widest.min(64)..=widest).contains(width)) {
        for parts in 1..=group.most_parts() {
            let tiling = Tiling { rows, tokens, parts };
            // In cycles, roughly. A step waits for its copies or for the tensor cores, whichever takes longer.
            let step = (2 * (rows + tokens)).max(rows * tokens / 32) + 100;
            let tile = group.steps().div_ceil(parts) * step + 1000 + rows * tokens / 8;
            let cycles = group.blocks(tiling).div_ceil(card.multiprocessors) * tile + 8 * parts * group.tokens;
            if cycles < best.0 {
                best = (cycles, tiling);
            }
        }
    }
    best.1
}

impl Group {
    pub(super) fn quant(&self) -> Option<Quant> {
        self.matrices.iter().find_map(|matrix| matrix.quant)
    }

    pub(super) fn is_mixed(&self) -> bool {
        self.matrices.iter().any(|matrix| matrix.quant != self.quant())
    }

    /// Of the deepest matrix.
    pub(super) fn steps(&self) -> usize {
        self.matrices.iter().map(|matrix| matrix.steps()).max().unwrap_or(1)
    }

    pub(super) fn blocks(&self, tiling: Tiling) -> usize {
        self.row_tiles(tiling.rows) * self.tokens.div_ceil(tiling.tokens) * tiling.parts
    }

    fn row_tiles(&self, rows: usize) -> usize {
        self.matrices.iter().map(|matrix| matrix.rows.div_ceil(rows)).sum()
    }

    /// A part of fewer than four steps is not worth its partial sum.
    fn most_parts(&self) -> usize {
        self.max_parts.min(self.steps().div_ceil(4)).min(MAX_PARTS)
    }
}

impl Choice {
    /// How many partial sums the kernel leaves in its output.
    pub(super) fn parts(self) -> usize {
        match self {
            Self::Sparse { parts } => parts,
            Self::Gemm(tiling) | Self::GemmQuantised(tiling) | Self::GemmMma(tiling) => tiling.parts,
            _ => 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::CudaKernels;

    const FORMATS: [Option<Quant>; 4] = [None, Some(Quant::Int8), Some(Quant::Nf4), Some(Quant::Fp8)];

    fn h100(class: CudaKernels) -> Abilities {
        Abilities::new(90, 132, 227 << 10, class).unwrap()
    }

    /// A layer's r, k and v with one low-rank matrix, and its channel mix's value.
    fn groups(width: usize, quant: Option<Quant>, tokens: usize) -> [Group; 2] {
        let square = Form { rows: width, columns: width, by_input: false, quant };
        let matrices = vec![square, square, square, Form { rows: 96, quant: None, ..square }];
        let inward = Group { matrices, tokens, max_parts: 1, has_activation: true, has_f32_output: false };
        let matrices = vec![Form { columns: 4 * width, by_input: true, ..square }];
        [inward, Group { matrices, tokens, max_parts: 4096 / tokens, has_activation: false, has_f32_output: true }]
    }

    /// The matmuls of the largest RWKV6Qwen2: its time mix's inputs, its feed-forward's two groups, and its head.
    fn qwen_groups(quant: Option<Quant>, tokens: usize) -> [Group; 4] {
        let form = |rows, columns| Form { rows, columns, by_input: false, quant };
        let group = |matrices| Group { matrices, tokens, max_parts: 1, has_activation: false, has_f32_output: false };
        let (square, key) = (form(8192, 8192), form(1024, 8192));
        [
            Group { has_activation: true, ..group(vec![key, key, square, square, Form { quant: None, ..key }]) },
            group(vec![form(29_568, 8192); 2]),
            Group { max_parts: 4096 / tokens, has_f32_output: true, ..group(vec![form(8192, 29_568)]) },
            Group { has_f32_output: true, ..group(vec![form(152_064, 8192)]) },
        ]
    }

    #[test]
    fn inputs_that_are_too_many_to_stage_go_to_the_tensor_cores() {
        let chosen = |quant| qwen_groups(quant, 1).map(|group| choose(&group, h100(CudaKernels::Auto)));
        assert_eq!(chosen(None), [Choice::Matvec; 4]);
        let deep = Choice::GemmQuantised(Tiling { rows: BAND, tokens: 16, parts: 2 });
        assert_eq!(chosen(Some(Quant::Int8)), [Choice::Matvec, Choice::Matvec, deep, Choice::Matvec]);
    }

    #[test]
    fn each_class_gets_its_own_kernels() {
        let chosen = |class, quant, tokens| groups(4096, quant, tokens).map(|group| choose(&group, h100(class)));
        let (int8, sparse) = (Some(Quant::Int8), Choice::Sparse { parts: 8 });
        let band = |tokens, parts| Tiling { rows: BAND, tokens, parts };
        assert_eq!(chosen(CudaKernels::Sm120, None, 1), [Choice::MatvecOne, sparse]);
        assert_eq!(chosen(CudaKernels::Sm80, None, 1), [Choice::Matvec, sparse]);
        assert_eq!(chosen(CudaKernels::Auto, int8, 32), [band(32, 1), band(32, 4)].map(Choice::GemmQuantised));
        assert_eq!(chosen(CudaKernels::Sm75, int8, 32), [band(32, 1), band(32, 4)].map(Choice::GemmMma));
        assert_eq!(chosen(CudaKernels::Auto, int8, 4096), [Choice::Apart, Choice::GemmQuantised(band(256, 1))]);
        assert_eq!(chosen(CudaKernels::Auto, None, 4096), [Choice::GemmLarge, Choice::Library]);
        assert_eq!(chosen(CudaKernels::Sm75, None, 32), [Choice::Library; 2]);
    }

    #[test]
    fn no_choice_asks_for_more_than_the_card_or_the_group_has() {
        for card in [CudaKernels::Auto, CudaKernels::Sm75, CudaKernels::Sm80, CudaKernels::Sm120].map(h100) {
            let sizes = [192, 2560, 5120].into_iter().flat_map(|width| (1..=1100).map(move |tokens| (width, tokens)));
            let rwkv = sizes.flat_map(|(width, tokens)| FORMATS.map(|quant| groups(width, quant, tokens))).flatten();
            let qwen = (1..=1100).flat_map(|tokens| FORMATS.map(|quant| qwen_groups(quant, tokens))).flatten();
            for group in rwkv.chain(qwen) {
                let (choice, is_f16) = (choose(&group, card), group.quant().is_none());
                let is_possible = match choice {
                    Choice::Sparse { .. } => group.matrices[0].by_input,
                    Choice::MatvecOne => is_f16 && card.overlaps_launches() && group.tokens == 1,
                    Choice::Matvec => !group.matrices[0].by_input && group.tokens <= 8,
                    Choice::Gemm(_) | Choice::GemmLarge => is_f16 && card.has_wgmma(),
                    Choice::GemmQuantised(_) => !is_f16 && card.has_wgmma(),
                    Choice::GemmMma(_) => !card.has_wgmma(),
                    Choice::Library => is_f16,
                    Choice::Apart => group.is_mixed(),
                };
                assert!(is_possible && (1..=group.max_parts).contains(&choice.parts()), "{choice:?} on {card:?}");
            }
        }
    }
}
