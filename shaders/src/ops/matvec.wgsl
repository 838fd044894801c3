// Matmuls of a few tokens. The weights are all the traffic, and each is read once for TOKENS tokens.
//
// A team of LANES threads takes four rows, so that an input is loaded once for four weights, and each thread has
// 4 × LOADS loads in flight. Scratch buffers have rows to spare, so tokens beyond the step's need no check.

#include matmul

const TEAMS = THREADS / LANES;
const RUN = min(LANES, SUBGROUP);
var<workgroup> parts: array<array<vec4f, THREADS / RUN>, TOKENS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let part = part_of(group.y);
    let first_row = (group.y - part.first_group) * 4 * TEAMS;
    let first_token = group.x * TOKENS;
    let row = first_row + thread / LANES * 4;
    let octets = part.input.octets;
    prepare_decoding(thread);

    var sums: array<vec4f, TOKENS>;
    for (var first = thread % LANES; first < octets; first += LOADS * LANES) {
        var stored: array<array<vec4u, 4>, LOADS>;
        each i in LOADS {
            each r in 4 { stored[i][r] = fetch(part, row + r, min(first + i * LANES, octets - 1)); }
        }
        each i in LOADS {
            let octet = first + i * LANES;
            var rows: array<Eight, 4>;
            each r in 4 { rows[r] = decode(select(vec4u(), stored[i][r], i == 0 || octet < octets)); }
            each t in TOKENS {
                let x = load_activation(part.input, first_token + t, min(octet, octets - 1));
                each r in 4 { sums[t][r] += dot8(rows[r], x); }
            }
        }
    }

    each t in TOKENS {
        let sum = lane_sum(sums[t], RUN);
        if thread % RUN == 0 { parts[t][thread / RUN] = sum; }
    }
    workgroupBarrier();
    // A thread finishes the eight rows of two teams for one token.
    const RUNS = LANES / RUN;
    let pair = thread % (TEAMS / 2);
    let token = thread / (TEAMS / 2);
    if token < TOKENS {
        var total = Eight();
        for (var i = 2 * pair * RUNS; i < (2 * pair + 1) * RUNS; i++) {
            total += Eight(parts[token][i], parts[token][i + RUNS]);
        }
        finish(part, first_token + token, first_row / 8 + pair, total);
    }
}
