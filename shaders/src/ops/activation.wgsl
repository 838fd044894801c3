// The activations that follow a matmul.

fn activate(x: vec4f, activation: u32) -> vec4f {
    switch activation {
        case TANH: { return select(tanh(clamp(x, vec4f(-10), vec4f(10))), x, is_nan(x)); }
        case SIGMOID: { return 1 / (1 + exp(-x)); }
        case RELU_SQUARED: { return select(max(x, vec4f()) * max(x, vec4f()), x, is_nan(x)); }
        case SILU: { return x / (1 + exp(-x)); }
        default: { return x; }
    }
}
