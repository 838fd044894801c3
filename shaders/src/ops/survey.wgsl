// What the passes of sample.wgsl over a row of logits share. A thread has every THREADS-th token.

const NOT_FINITE = 0xffffffffu;
const HUGE = 3.4028234e38f;

// What one pass learns.
struct Survey {
    // The mass of all tokens, the mass and the number of those above a floor, and the number that are not finite.
    sums: vec4f,
    peak: f32,
    // The highest score, and the first id that has it.
    score: f32,
    id: u32,
}

fn empty_survey() -> Survey { return Survey(vec4f(), -HUGE, -HUGE, NOT_FINITE); }

fn logit(id: u32) -> f32 { return bitcast<f32>(scratch[logits + id]); }
fn is_finite(bits: u32) -> bool { return (bits & 0x7f800000) != 0x7f800000; }

// The bits of this thread's next logits. Beyond the row's end, its last logit is repeated.
fn load_logits(first: u32) -> array<u32, LOADS> {
    var loaded: array<u32, LOADS>;
    each i in LOADS { loaded[i] = scratch[logits + min(first + i * THREADS, p.vocab - 1)]; }
    return loaded;
}

fn comes_before(score: f32, id: u32, other_score: f32, other_id: u32) -> bool {
    return score > other_score || (score == other_score && id < other_id);
}

fn offer(survey: ptr<function, Survey>, score: f32, id: u32) {
    if comes_before(score, id, survey.score, survey.id) {
        survey.score = score;
        survey.id = id;
    }
}

fn merge(a: Survey, b: Survey) -> Survey {
    var merged = Survey(a.sums + b.sums, max(a.peak, b.peak), a.score, a.id);
    offer(&merged, b.score, b.id);
    return merged;
}

const PARTS = THREADS / SUBGROUP;
var<workgroup> parts: array<Survey, PARTS>;

// The whole group calls this, and every thread gets the total.
fn group_total(survey: Survey) -> Survey {
    var own = survey;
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
