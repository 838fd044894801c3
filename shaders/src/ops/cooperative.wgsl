// The tile of tiled.wgsl in cooperative matrices of MATRIX × MATRIX, with f16 operands and f32 sums. A team of TEAM
// threads has DOWN of them along the tokens, and ACROSS along the rows. A team is one subgroup, or several that agree.

#if LARGE_MATRIX
alias Inputs = coop_mat16x16<f16, A>;
alias Weights = coop_mat16x16<f16, B>;
alias Sums = coop_mat16x16<f32, C>;
#else
alias Inputs = coop_mat8x8<f16, A>;
alias Weights = coop_mat8x8<f16, B>;
alias Sums = coop_mat8x8<f32, C>;
#end

const TEAMS = THREADS / TEAM;
const TEAMS_DOWN = TOKENS / (DOWN * MATRIX);
var<private> sums: array<Sums, MATRICES>;

// The inputs come first and then the weights. Each line is padded, so that its neighbours lie in other banks.
const INPUT_STRIDE = 2 * INPUT_OCTETS + 2;
const WEIGHT_STRIDE = 2 * WEIGHT_OCTETS + 2;
const WEIGHTS = TOKENS * INPUT_STRIDE;
var<workgroup> tile: array<vec4<f16>, WEIGHTS + WEIGHT_LINES * WEIGHT_STRIDE>;
var<workgroup> results: array<vec4f, TEAMS * MATRIX * MATRIX / 4>;

// f16 values keep their bits, and need no conversion on the way.
fn share_octet(at: u32, bits: vec4u) {
    tile[at] = bitcast<vec4<f16>>(bits.xy);
    tile[at + 1] = bitcast<vec4<f16>>(bits.zw);
}

fn share_inputs(place: vec2u, stored: Stored, is_real: bool) {
    share_octet(place.x * INPUT_STRIDE + 2 * place.y, select(vec4u(), stored, is_real));
}

fn share_weights(place: vec2u, stored: vec4u) {
    share_octet(WEIGHTS + place.x * WEIGHT_STRIDE + 2 * place.y, decode_to_f16(stored));
}

// A team's first token and row in the tile.
fn block_of(team: u32) -> vec2u { return vec2u(team % TEAMS_DOWN * DOWN, team / TEAMS_DOWN * ACROSS) * MATRIX; }

fn accumulate(thread: u32) {
    let block = block_of(thread / TEAM);
    let inputs = block.x * INPUT_STRIDE;
#if TRANSPOSED
    let weights = WEIGHTS + block.y / 4;
#else
    let weights = WEIGHTS + block.y * WEIGHT_STRIDE;
#end
#if LOOP_OVER_STEPS
    for (var step = 0u; step < STEPS; step++) {
#else
    each step in STEPS {
#end
        let k = step * MATRIX;
        var rows: array<Weights, ACROSS>;
        each a in ACROSS {
#if TRANSPOSED
            rows[a] = coopLoadT<Weights>(&tile[weights + k * WEIGHT_STRIDE + a * MATRIX / 4], WEIGHT_STRIDE);
#else
            rows[a] = coopLoad<Weights>(&tile[weights + a * MATRIX * WEIGHT_STRIDE + k / 4], WEIGHT_STRIDE);
#end
        }
        each d in DOWN {
            let x = coopLoadT<Inputs>(&tile[inputs + d * MATRIX * INPUT_STRIDE + k / 4], INPUT_STRIDE);
            each a in ACROSS { sums[d * ACROSS + a] = coopMultiplyAdd(x, rows[a], sums[d * ACROSS + a]); }
        }
    }
}

// Which thread holds which sum is the driver's secret, so they pass through the group's memory, a matrix at a time.
// The next one moves to the front, since an index that varies would take them all out of their registers.
fn finish_tile(part: Part, corner: vec2u, thread: u32) {
    const OCTETS = MATRIX * MATRIX / 8;
    let first = corner + block_of(thread / OCTETS) + vec2u(thread % OCTETS / (MATRIX / 8), thread % (MATRIX / 8) * 8);
    for (var index = 0u; index < MATRICES; index++) {
        coopStoreT(sums[0], &results[thread / TEAM * 2 * OCTETS], MATRIX / 4);
        each i in MATRICES { sums[i] = sums[(i + 1) % MATRICES]; }
        workgroupBarrier();
        if thread < TEAMS * OCTETS {
            let place = first + vec2u(index / ACROSS, index % ACROSS) * MATRIX;
            finish(part, place.x, place.y / 8, Eight(results[2 * thread], results[2 * thread + 1]));
        }
        workgroupBarrier();
    }
}
