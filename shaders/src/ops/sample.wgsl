// For each logit row: a token sampled by the rule of skein-model's `sampling`, or else a given target; and if they are
// wanted, that token's logprob and the top logprobs. Each pass over a row reads 4 bytes a token.
//
// The sample is the arg-max of logit + temperature · noise among the tokens that the cuts keep. It needs no sort: take
// the arg-max of all; if too much lies above it, take the arg-max of those above, and so on. That ends at the same
// token, after about 2 + ln(1 / top_p) passes.

// Single logits are changed here, so memory is seen as words. Parameters still count 16 bytes.
@group(0) @binding(2) var<storage, read_write> scratch: array<u32>;
@group(0) @binding(4) var<storage, read_write> samplers: array<u32>;

struct Parameters {
    logits: Rows,
    bank: Bank,
    vocab: u32,
    // Where these rows begin among the step's.
    first_row: u32,
    results: u32,
    last_sampled: u32,
    // The words from a sampler to its room for a row of logits.
    spare_row: u32,
}

// Where this row's logits and its slot's sampler begin.
var<private> logits: u32;
var<private> settings: u32;
var<private> thread: u32;

#include survey
#include logprobs

// The words of a sampler, as skein-model's `packed.rs` writes them. A bias is an id and a value, and a token that was
// seen is an id, a count and a position.
const TEMPERATURE = 0u;
const TOP_P = 1u;
const LOG_MIN_P = 2u;
const PRESENCE = 3u;
const FREQUENCY = 4u;
const DECAY = 5u;
const REPETITION = 6u;
const TOP_K = 7u;
const KEY = 8u;
const POSITION = 9u;
const HAS_PENALTIES = 11u;
const BIASED = 12u;
const SEEN = 13u;
const BIASES = 14u;

const MASKED = 1e30f;

var<workgroup> is_known: atomic<u32>;

fn word(index: u32) -> u32 { return samplers[settings + index]; }
fn number(index: u32) -> f32 { return bitcast<f32>(word(index)); }
fn first_seen() -> u32 { return BIASES + 2 * word(BIASED); }
fn end_of_seen() -> u32 { return first_seen() + 3 * word(SEEN); }

fn scramble(input: u32) -> u32 {
    var bits = (input ^ (input >> 16)) * 0x7feb352du;
    bits = (bits ^ (bits >> 15)) * 0x846ca68bu;
    return bits ^ (bits >> 16);
}

fn gumbel(key: u32, id: u32) -> f32 {
    let u = min((f32(scramble(key + id * 0x9e3779b9u)) + 0.5) * 0x1p-32f, 0.99999994);
    // The values that win are near 0, where 1 - u would lose them.
    return -log(select(-log(1 - u), u * (1 + u * (0.5 + u / 3)), u < 0.02));
}

// Gives every thread the group's total. Masses are relative to `peak`, and only tokens above `floor` get a score.
fn survey(floor: f32, peak: f32, temperature: f32, key: u32) -> Survey {
    var own = empty_survey();
    for (var first = thread; first < p.vocab; first += LOADS * THREADS) {
        let loaded = load_logits(first);
        each i in LOADS {
            let id = first + i * THREADS;
            if id < p.vocab {
                let value = bitcast<f32>(loaded[i]);
                let mass = exp(value - peak);
                let is_above = f32(value > floor);
                own.sums += vec4f(mass, is_above * mass, is_above, f32(!is_finite(loaded[i])));
                own.peak = max(own.peak, value);
                if value > floor { offer(&own, value + temperature * gumbel(key, id), id); }
            }
        }
    }
    return group_total(own);
}

fn choose() -> u32 {
    let key = scramble(word(KEY) + word(POSITION));
    let temperature = number(TEMPERATURE);
    let top_p = number(TOP_P);
    let top_k = word(TOP_K);
    let whole = survey(-HUGE, HUGE, temperature, key);
    if whole.sums.w > 0 { return NOT_FINITE; }

    var candidate = min(whole.id, p.vocab - 1);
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

// The count of the token that was seen at that word, when `position` tokens have been sampled. It has the host's bits.
fn count_at(at: u32, position: u32) -> f32 {
    var count = number(at + 1);
    var decay = number(DECAY);
    for (var steps = position - word(at + 2); steps > 0; steps /= 2) {
        if steps % 2 == 1 { count *= decay; }
        decay *= decay;
    }
    return count;
}

// A logit that is not finite stays as it is, whatever a compiler assumes.
fn set_logit(id: u32, value: f32) {
    if is_finite(scratch[logits + id]) { scratch[logits + id] = bitcast<u32>(value); }
}

// Applies the penalties, the biases and the mask, which begins at that entry of the tables unless it is 0.
fn adjust(mask: u32) {
    for (var at = first_seen() + 3 * thread; at < end_of_seen(); at += 3 * THREADS) {
        var value = logit(word(at));
        value = select(value * number(REPETITION), value / number(REPETITION), value > 0);
        if number(at + 1) > 0 { value -= number(PRESENCE) + number(FREQUENCY) * count_at(at, word(POSITION)); }
        set_logit(word(at), value);
    }
    storageBarrier();
    for (var at = BIASES + 2 * thread; at < first_seen(); at += 2 * THREADS) {
        set_logit(word(at), logit(word(at)) + number(at + 1));
    }
    storageBarrier();
    for (var id = thread; mask > 0 && id < p.vocab; id += THREADS) {
        if ((tables[mask + id / 128][id / 32 % 4] >> (id % 32)) & 1) == 0 { set_logit(id, logit(id) - MASKED); }
    }
    storageBarrier();
}

fn write_seen(at: u32, token: u32, count: f32, position: u32) {
    samplers[settings + at] = token;
    samplers[settings + at + 1] = bitcast<u32>(count);
    samplers[settings + at + 2] = position;
}

fn record(slot: u32, token: u32) {
    let position = word(POSITION) + 1;
    let end = end_of_seen();
    for (var at = first_seen() + 3 * thread; at < end; at += 3 * THREADS) {
        if word(at) == token {
            write_seen(at, token, count_at(at, position) + 1, position);
            atomicStore(&is_known, 1u);
        }
    }
    storageBarrier();
    workgroupBarrier();
    if thread == 0 {
        if word(HAS_PENALTIES) == 1 && atomicLoad(&is_known) == 0 {
            write_seen(end, token, 1, position);
            samplers[settings + SEEN] += 1;
        }
        samplers[settings + POSITION] = position;
        scratch[4 * (p.last_sampled + slot)] = token;
    }
}

fn sample(row: LogitRow) -> u32 {
    if thread == 0 { atomicStore(&is_known, 0u); }
    // Logprobs are those of the model's own logits, so these are put aside while they are adjusted. A thread moves the
    // same tokens that it reads in every pass.
    let is_put_aside = row.output != SAMPLE && (word(SEEN) > 0 || word(BIASED) > 0 || row.argument > 0);
    for (var id = thread; is_put_aside && id < p.vocab; id += THREADS) {
        samplers[settings + p.spare_row + id] = scratch[logits + id];
    }
    storageBarrier();
    adjust(row.argument);
    let token = choose();
    storageBarrier();
    for (var id = thread; is_put_aside && id < p.vocab; id += THREADS) {
        scratch[logits + id] = samplers[settings + p.spare_row + id];
    }
    storageBarrier();
    if token != NOT_FINITE { record(row.slot, token); }
    return token;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    let row = logit_row_at(p.first_row + group.x);
    if row.output == LOGITS || !holds(p.bank, row.slot) { return; }
    thread = index;
    logits = 4 * (p.logits.start + group.x * p.logits.stride);
    settings = 4 * place_in(p.bank, row.slot);
    let result = 4 * p.results + (p.first_row + group.x) * RESULT_WORDS;
    var token = row.argument;
    if row.output != SCORE { token = sample(row); }
    if thread == 0 { scratch[result] = token; }
    if row.output != SAMPLE { write_logprobs(token, min(row.top_logprobs, p.vocab), result); }
}
