// Octets of scratch buffers and of vectors. Activations are f16 where the adapter has it, and otherwise f32.

@group(0) @binding(2) var<storage, read_write> scratch: array<vec4u>;
@group(0) @binding(3) var<storage> weights: array<vec4u>;
@group(0) @binding(4) var<storage, read_write> states: array<vec4u>;

fn load_vector(start: u32, octet: u32) -> Eight {
    return from_bits(weights[start + 2 * octet], weights[start + 2 * octet + 1]);
}

fn load_state(at: u32) -> Eight { return from_bits(states[at], states[at + 1]); }

fn store_state(at: u32, values: Eight) {
    states[at] = bitcast<vec4u>(values[0]);
    states[at + 1] = bitcast<vec4u>(values[1]);
}

// Loads know their type when they are compiled, since a branch would keep them from being in flight together.
fn load_f32(rows: Rows, row: u32, octet: u32) -> Eight {
    let at = rows.start + row * rows.stride + 2 * octet;
    return from_bits(scratch[at], scratch[at + 1]);
}

// The total of an f32 buffer's partial sums. All but the first are loaded four at a time.
fn load_total(rows: Rows, token: u32, octet: u32) -> Eight {
    var total = load_f32(rows, token, octet);
    for (var first = 1u; first < rows.partial_sums; first += 4) {
        each i in 4 {
            let sum = load_f32(rows, min(first + i, rows.partial_sums - 1) * tables[0].x + token, octet);
            total += sum * f32(first + i < rows.partial_sums);
        }
    }
    return total;
}

fn store_f32(rows: Rows, row: u32, octet: u32, values: Eight) {
    let at = rows.start + row * rows.stride + 2 * octet;
    scratch[at] = bitcast<vec4u>(values[0]);
    scratch[at + 1] = bitcast<vec4u>(values[1]);
}

// `fetch_activation` gives an octet as it lies in memory, and only `widen` waits for it.
#if F16
alias Stored = vec4u;
fn widen(stored: Stored) -> Eight { return unpack8(stored); }

fn fetch_activation(rows: Rows, row: u32, octet: u32) -> Stored {
    return scratch[rows.start + row * rows.stride + octet];
}

fn store_activation(rows: Rows, row: u32, octet: u32, values: Eight) {
    scratch[rows.start + row * rows.stride + octet] = pack8(values);
}
#else
alias Stored = Eight;
fn widen(stored: Stored) -> Eight { return stored; }
fn fetch_activation(rows: Rows, row: u32, octet: u32) -> Stored { return load_f32(rows, row, octet); }
fn store_activation(rows: Rows, row: u32, octet: u32, values: Eight) { store_f32(rows, row, octet, values); }
#end

fn load_activation(rows: Rows, row: u32, octet: u32) -> Eight { return widen(fetch_activation(rows, row, octet)); }

// To a buffer of either type.
fn store(rows: Rows, row: u32, octet: u32, values: Eight) {
    if F16 == 0 || rows.is_f32 == 1 {
        store_f32(rows, row, octet, values);
    } else {
        store_activation(rows, row, octet, values);
    }
}
