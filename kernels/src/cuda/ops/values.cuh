// Arithmetic on a lane's N neighbouring channels of a token. HEAD / N neighbouring lanes have a head.

// Neighbouring values, which `in` reads and writes in one piece.
template <int N> struct alignas(N < 4 ? 4 * N : 16) Values {
    float at[N];
    __device__ static Values& in(const float* memory) { return *(Values*)memory; }
    template <typename F> __device__ Values map(F function) const {
        Values mapped;
        EACH(i, N) mapped.at[i] = function(at[i]);
        return mapped;
    }
    __device__ float sum() const {
        float sum = at[0];
        EACH(i, N - 1) sum += at[i + 1];
        return sum;
    }
};

#define ELEMENT_WISE(OP)                                                      \
    template <int N> DEVICE Values<N> operator OP(Values<N> x, Values<N> y) { \
        EACH(i, N) x.at[i] = x.at[i] OP y.at[i];                              \
        return x;                                                             \
    }                                                                         \
    template <int N> DEVICE Values<N> operator OP(Values<N> x, float y) {     \
        return x.map([&](float value) { return value OP y; });                \
    }
ELEMENT_WISE(+)
ELEMENT_WISE(-)
ELEMENT_WISE(*)

template <int N> DEVICE Values<N> sigmoid(Values<N> x) {
    return x.map([](float value) { return sigmoid(value); });
}
template <int N> DEVICE Values<N> exponential(Values<N> x) {
    return x.map([](float value) { return __expf(value); });
}

template <int HEAD, int N> DEVICE float head_sum(Values<N> x) { return lane_sum<HEAD / N>(x.sum()); }

// The norm of a head's output, before its weight and bias.
template <int HEAD, int N> DEVICE Values<N> head_norm(Values<N> y) {
    y = y - head_sum<HEAD>(y) / HEAD;
    return y * rsqrtf(head_sum<HEAD>(y * y) / HEAD + 64e-5f);
}

// Values in f16, so that many loads can be in flight in few registers.
template <int N> struct alignas(2 * N) Packed {
    u32 pairs[N / 2];
    __device__ static Packed& in(const f16* memory) { return *(Packed*)memory; }
};

template <int N> DEVICE Packed<N> pack(Values<N> x) {
    Packed<N> packed;
    EACH(i, N / 2) packed.pairs[i] = pack(x.at[2 * i], x.at[2 * i + 1]);
    return packed;
}

template <int N> DEVICE Values<N> unpack(Packed<N> x) {
    Values<N> values;
    EACH(i, N / 2) values.at[2 * i] = unpack(x.pairs[i]).x, values.at[2 * i + 1] = unpack(x.pairs[i]).y;
    return values;
}
