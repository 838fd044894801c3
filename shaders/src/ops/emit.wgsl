// For each logit row, a sample by the rule of skein-model's `sampling`, or log softmax(logits)[target].
//
// The sample is the arg-max of logit + temperature · noise among the tokens that the cuts keep. It needs no sort: take
// the arg-max of all; if too much lies above it, take the arg-max of those above, and so on. That ends at the same
// token, after about 2 + ln(1 / top_p) passes. Each pass reads 4 bytes a token.

// Single logits are changed here, so memory is seen as words. Parameters still count 16 bytes.
@group(0) @binding(2) var<storage, read_write> scratch: array<u32>;
@group(0) @binding(4) var<storage, read_write> samplers: array<u32>;

struct Parameters { logits: Rows, bank: Bank, vocab: u32, emitted: u32, last_sampled: u32 }

// The words of a sampler. Its biases follow, and then its counts, each a pair of an id and a value.
const TEMPERATURE = 0u;
const TOP_P = 1u;
const LOG_MIN_P = 2u;
const PRESENCE = 3u;
const FREQUENCY = 4u;
const DECAY = 5u;
const TOP_K = 6u;
const KEY = 7u;
const SAMPLES = 8u;
const BIASED = 9u;
const SEEN = 10u;
const BIASES = 11u;

const NOT_FINITE = 0xffffffffu;
const MASKED = 1e30f;
const HUGE = 3.4028234e38f;

// Where this logit row's logits and its slot's sampler begin.
var<private> logits: u32;
var<private> settings: u32;
var<private> thread: u32;

fn logit(id: u32) -> f32 { return bitcast<f32>(scratch[logits + id]); }
fn change(id: u32, by: f32) { scratch[logits + id] = bitcast<u32>(logit(id) + by); }
fn word(index: u32) -> u32 { return samplers[settings + index]; }
fn number(index: u32) -> f32 { return bitcast<f32>(word(index)); }

fn scramble(input: u32) -> u32 {
    var bits = (input ^ (input >> 16)) * 0x7feb352du;
    bits = (bits ^ (bits >> 15)) * 0x846ca68bu;
    return bits ^ (bits >> 16);
}

fn gumbel(key: u32, id: u32) -> f32 {
    let u = min((f32(scramble(key + id * 0x9e3779b9u)) + 0.5) * 0x1p-32f, 0.99999994);
    // The samples that win are near 0, where 1 - u would lose them.
    return -log(select(-log(1 - u), u * (1 + u * (0.5 + u / 3)), u < 0.02));
}

// What one pass learns.
struct Survey {
    // The mass of all tokens, the mass and the number of those above the floor, and the number that are not finite.
    sums: vec4f,
    peak: f32,
    // The highest score above the floor, and the first id that has it.
    score: f32,
    id: u32,
}

fn merge(a: Survey, b: Survey) -> Survey {
    let is_b = b.score > a.score || (b.score == a.score && b.id < a.id);
    return Survey(a.sums + b.sums, max(a.peak, b.peak), select(a.score, b.score, is_b), select(a.id, b.id, is_b));
}

const PARTS = THREADS / SUBGROUP;
var<workgroup> parts: array<Survey, PARTS>;
var<workgroup> is_known: atomic<u32>;

// Gives every thread the group's total. Masses are relative to `peak`.
fn survey(floor: f32, peak: f32, temperature: f32, key: u32) -> Survey {
    var own = Survey(vec4f(), -HUGE, -HUGE, p.vocab - 1);
    for (var first = thread; first < p.vocab; first += LOADS * THREADS) {
        var loaded: array<u32, LOADS>;
        each i in LOADS { loaded[i] = scratch[logits + min(first + i * THREADS, p.vocab - 1)]; }
        each i in LOADS {
            let id = first + i * THREADS;
            if id < p.vocab {
                let value = bitcast<f32>(loaded[i]);
                let mass = exp(value - peak);
                let is_above = f32(value > floor);
                own.sums += vec4f(mass, is_above * mass, is_above, f32((loaded[i] & 0x7f800000) == 0x7f800000));
                own.peak = max(own.peak, value);
                if value > floor {
                    let score = value + temperature * gumbel(key, id);
                    if score > own.score {
                        own.score = score;
                        own.id = id;
                    }
                }
            }
        }
    }

#if SUBGROUP_BITS
    each bit in SUBGROUP_BITS {
        let best = subgroupShuffleXor(vec2f(own.peak, own.score), 1u << bit);
        let id = subgroupShuffleXor(own.id, 1u << bit);
        own = merge(own, Survey(subgroupShuffleXor(own.sums, 1u << bit), best.x, best.y, id));
    }
#end
    workgroupBarrier();
    if thread % SUBGROUP == 0 { parts[thread / SUBGROUP] = own; }
    for (var half = PARTS / 2; half > 0; half /= 2) {
        workgroupBarrier();
        if thread < half { parts[thread] = merge(parts[thread], parts[thread + half]); }
    }
    workgroupBarrier();
    return parts[0];
}

fn log_probability(id: u32) -> u32 {
    let range = survey(HUGE, HUGE, 0, 0);
    let mass = survey(HUGE, range.peak, 0, 0).sums.x;
    return select(bitcast<u32>(logit(id) - range.peak - log(mass)), NAN_BITS, range.sums.w > 0);
}

fn draw() -> u32 {
    let key = scramble(word(KEY) + word(SAMPLES));
    let temperature = number(TEMPERATURE);
    let top_p = number(TOP_P);
    let top_k = word(TOP_K);
    let whole = survey(-HUGE, HUGE, temperature, key);
    if whole.sums.w > 0 { return NOT_FINITE; }

    var candidate = whole.id;
    let least = whole.peak + number(LOG_MIN_P);
    while logit(candidate) < whole.peak && (top_p < 1 || top_k > 0 || logit(candidate) < least) {
        let floor = logit(candidate);
        let above = survey(floor, whole.peak, temperature, key);
        let in_top_p = top_p == 1 || above.sums.y < top_p * above.sums.x;
        if floor >= least && in_top_p && (top_k == 0 || above.sums.z < f32(top_k)) { break; }
        candidate = above.id;
    }
    return candidate;
}

// `mask` is the entry of the tables at which the mask begins, or 0.
fn sample(slot: u32, mask: u32) -> u32 {
    let counts = BIASES + 2 * word(BIASED);
    let end = counts + 2 * word(SEEN);
    if thread == 0 { atomicStore(&is_known, 0u); }
    for (var at = counts + 2 * thread; at < end; at += 2 * THREADS) {
        change(word(at), -(number(PRESENCE) + number(FREQUENCY) * number(at + 1)));
    }
    storageBarrier();
    for (var at = BIASES + 2 * thread; at < counts; at += 2 * THREADS) { change(word(at), number(at + 1)); }
    storageBarrier();
    for (var id = thread; mask > 0 && id < p.vocab; id += THREADS) {
        if ((tables[mask + id / 128][id / 32 % 4] >> (id % 32)) & 1) == 0 { change(id, -MASKED); }
    }
    storageBarrier();
    let token = draw();
    if token == NOT_FINITE { return token; }

    for (var at = counts + 2 * thread; at < end; at += 2 * THREADS) {
        if word(at) == token { atomicStore(&is_known, 1u); }
        samplers[settings + at + 1] = bitcast<u32>(number(at + 1) * number(DECAY) + f32(word(at) == token));
    }
    storageBarrier();
    workgroupBarrier();
    if thread == 0 {
        if atomicLoad(&is_known) == 0 {
            samplers[settings + end] = token;
            samplers[settings + end + 1] = bitcast<u32>(1f);
            samplers[settings + SEEN] += 1;
        }
        samplers[settings + SAMPLES] += 1;
        scratch[4 * (p.last_sampled + slot)] = token;
    }
    return token;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    let logit_row = logit_row_at(group.x);
    if logit_row.output == READ || !holds(p.bank, logit_row.slot) { return; }
    thread = index;
    logits = 4 * (p.logits.start + group.x * p.logits.stride);
    settings = 4 * place_in(p.bank, logit_row.slot);
    var result: u32;
    if logit_row.output == SAMPLE {
        result = sample(logit_row.slot, logit_row.argument);
    } else {
        result = log_probability(logit_row.argument);
    }
    if thread == 0 { scratch[4 * p.emitted + group.x] = result; }
}
