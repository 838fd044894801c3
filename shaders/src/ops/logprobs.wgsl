// The logprobs of sample.wgsl, in two passes. They leave each thread with the best of its own tokens, and the top
// logprobs are the best of those in turn. Only the thread whose token was taken reads its share of the row again.

// The best of this thread's tokens that come after that one, and the mass of all of them relative to `peak`.
fn scan_after(taken: Survey, peak: f32) -> Survey {
    var own = empty_survey();
    for (var first = thread; first < p.vocab; first += LOADS * THREADS) {
        let loaded = load_logits(first);
        each i in LOADS {
            let id = first + i * THREADS;
            if id < p.vocab {
                let value = bitcast<f32>(loaded[i]);
                own.sums += vec4f(exp(value - peak), 0, 0, f32(!is_finite(loaded[i])));
                if taken.id == NOT_FINITE || comes_before(taken.score, taken.id, value, id) { offer(&own, value, id); }
            }
        }
    }
    return own;
}

// Fills a `Sampled` of skein-model, from its second word on. Of a row that is not finite, only a NaN is written.
fn write_logprobs(token: u32, count: u32, result: u32) {
    var best = group_total(scan_after(empty_survey(), HUGE));
    if best.sums.w > 0 || token == NOT_FINITE {
        if thread == 0 { scratch[result + 1] = NAN_BITS; }
        return;
    }
    let peak = best.score;
    var own = scan_after(empty_survey(), peak);
    let log_mass = log(group_total(own).sums.x);
    if thread == 0 { scratch[result + 1] = bitcast<u32>(logit(token) - peak - log_mass); }

    for (var rank = 0u; rank < count; rank++) {
        if rank > 0 {
            if own.id == best.id { own = scan_after(best, peak); }
            best = group_total(own);
        }
        if thread == 0 {
            scratch[result + 2 * rank + 2] = best.id;
            scratch[result + 2 * rank + 3] = bitcast<u32>(best.score - peak - log_mass);
        }
    }
}
