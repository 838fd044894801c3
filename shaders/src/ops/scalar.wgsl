// The tile of tiled.wgsl without cooperative matrices. A thread has the sums of 4 tokens and 8 rows.

#if F16
alias Quad = vec4<f16>;
#else
alias Quad = vec4f;
#end

// Each line is padded, so that neighbouring lines lie in different banks.
const INPUT_STRIDE = 2 * INPUT_OCTETS + 1;
const WEIGHT_STRIDE = 2 * WEIGHT_OCTETS + 1;
var<workgroup> inputs: array<Quad, TOKENS * INPUT_STRIDE>;
var<workgroup> matrix: array<Quad, WEIGHT_LINES * WEIGHT_STRIDE>;
var<private> sums: array<Eight, 4>;

fn share_inputs(place: vec2u, stored: Stored, is_real: bool) {
    let values = widen(stored) * f32(is_real);
    each h in 2 { inputs[place.x * INPUT_STRIDE + 2 * place.y + h] = Quad(values[h]); }
}

fn share_weights(place: vec2u, stored: vec4u) {
    let values = decode(stored);
    each h in 2 { matrix[place.x * WEIGHT_STRIDE + 2 * place.y + h] = Quad(values[h]); }
}

fn accumulate(thread: u32) {
    let octet = thread / (TOKENS / 4);
    for (var quad = 0u; quad < DEPTH / 4; quad++) {
        var block: array<mat4x4f, 2>;
        each h in 2 {
#if TRANSPOSED
            each k in 4 { block[h][k] = vec4f(matrix[(4 * quad + k) * WEIGHT_STRIDE + 2 * octet + h]); }
#else
            each r in 4 { block[h][r] = vec4f(matrix[(8 * octet + 4 * h + r) * WEIGHT_STRIDE + quad]); }
            block[h] = transpose(block[h]);
#end
        }
        each t in 4 {
            let x = vec4f(inputs[(thread % (TOKENS / 4) + t * TOKENS / 4) * INPUT_STRIDE + quad]);
            each h in 2 {
                each k in 4 { sums[t][h] += block[h][k] * x[k]; }
            }
        }
    }
}

fn finish_tile(part: Part, corner: vec2u, thread: u32) {
    for (var t = 0u; t < 4; t++) {
        finish(part, corner.x + thread % (TOKENS / 4) + t * TOKENS / 4, corner.y / 8 + thread / (TOKENS / 4), sums[0]);
        each i in 3 { sums[i] = sums[i + 1]; }
    }
}
