// The ops of training: those that work on rows or on single values here, and the others in the headers.
#include "float_product.cuh"
#include "row_attention.cuh"

DEVICE u32 warp_in_grid() { return blockIdx.x * (blockDim.x / WARP) + warp_id(); }

DEVICE float warp_dot(const float* a, const float* b, u32 len) {
    float sum = 0.0f;
    FOR_EACH_IN_WARP (i, len) sum += a[i] * b[i];
    return warp_reduce(sum, Sum());
}

KERNEL(sum_parts, PartsParams, 1024) {
    begin();
    FOR_EACH_IN_GRID (i, p.len) {
        float sum = p.plus ? p.plus[i] : 0.0f;
        _Pragma("unroll 8") for (u32 part = 0; part < p.count; part++) sum += p.parts[part * p.len + i];
        p.out[i] = sum;
    }
}

// A warp owns a row of the result, and finds the edges to it in order.
KERNEL(scatter, EdgeRowsParams, 1024) {
    begin();
    u32 row = warp_in_grid();
    if (row >= p.table_rows) return;
    float* out = p.out + u64(row) * p.cols;
    FOR_EACH_IN_WARP (col, p.cols) out[col] = 0.0f;
    constexpr u32 IN_FLIGHT = 8;
    FOR_ROLLED (u32 first = 0; first < p.edges; first += IN_FLIGHT * WARP) {
        u32 hits = 0;
        FOR_UNROLLED (u32 i = 0; i < IN_FLIGHT; i++) {
            u32 edge = first + lane_id() * IN_FLIGHT + i;
            hits |= u32(edge < p.edges && p.rows[edge] == row) << i;
        }
        FOR_ROLLED (u32 lanes = __ballot_sync(ALL_LANES, hits != 0); lanes; lanes &= lanes - 1) {
            u32 lane = __ffs(lanes) - 1;
            FOR_ROLLED (u32 theirs = __shfl_sync(ALL_LANES, hits, lane); theirs; theirs &= theirs - 1) {
                u32 edge = first + lane * IN_FLIGHT + __ffs(theirs) - 1;
                float weight = p.weights ? p.weights[edge] : 1.0f;
                FOR_EACH_IN_WARP (col, p.cols) out[col] += weight * p.x[u64(edge / p.k) * p.cols + col];
            }
        }
    }
}

KERNEL(row_dots, EdgeRowsParams, 1024) {
    begin();
    u32 edge = warp_in_grid();
    if (edge >= p.edges) return;
    u32 row = p.rows[edge], cols = row < p.table_rows ? p.cols : 0;
    float dot = warp_dot(p.x + u64(edge / p.k) * cols, p.table + u64(row) * cols, cols);
    if (lane_id() == 0) p.out[edge] = dot;
}

// The activation and its slope.
DEVICE float2 activate(const GateParams& p, float x) {
    if (p.kind == UnaryKind::Relu) return {x < 0.0f ? 0.0f : x, float(x > 0.0f)};
    if (p.kind == UnaryKind::Gelu) {
        float below = 0.5f * erfcf(-x * 0.70710678f);
        return {x * below, below + x * 0.39894228f * expf(-0.5f * x * x)};
    }
    float bend = p.cubic * x * x, opening = sigmoid(x * (p.linear + bend));
    return {x * opening, opening + x * opening * (1.0f - opening) * (p.linear + 3.0f * bend)};
}

KERNEL(gate_or_grad, GateParams, 1024) {
    begin();
    FOR_EACH_IN_GRID (i, p.len) {
        float gate = p.gate[i], up = p.up[i], factor = clamp(up, -p.limit, p.limit) + p.up_offset;
        float2 activated = activate(p, at_most(gate, p.limit));
        if (p.d_out) {
            p.out[i] = (gate > p.limit ? 0.0f : activated.y * factor) * p.d_out[i];
            p.d_up[i] = (fabsf(up) > p.limit ? 0.0f : activated.x) * p.d_out[i];
        } else {
            p.out[i] = activated.x * factor;
        }
    }
}

// A warp takes a run. Then the block sums its runs' shares of the weight's gradient.
KERNEL(norm_grad, NormGradParams, NORM_GRAD_RUNS* WARP) {
    __shared__ float2 moments[NORM_GRAD_RUNS];
    begin();
    u32 first = blockIdx.x * NORM_GRAD_RUNS, runs = min(NORM_GRAD_RUNS, p.runs - first);
    if (warp_id() < runs) {
        u64 start = u64(first + warp_id()) * p.width;
        const float *x = p.x + start, *d_out = p.d_out + start;
        auto mean_of = [&](auto term) {
            float sum = 0.0f;
            FOR_EACH_IN_WARP (col, p.width) sum += term(col);
            return warp_reduce(sum, Sum()) / p.width;
        };
        auto pull = [&](u32 col) { return d_out[col] * p.norm.weight[col]; };
        float mean = p.norm.centers ? mean_of([&](u32 col) { return x[col]; }) : 0.0f;
        float shift = p.norm.centers ? mean_of(pull) : 0.0f;
        float scale = rsqrtf(mean_of([&](u32 col) { return (x[col] - mean) * (x[col] - mean); }) + p.norm.eps);
        float along = mean_of([&](u32 col) { return pull(col) * (x[col] - mean); }) * scale * scale;
        FOR_EACH_IN_WARP (col, p.width)
            p.d_x[start + col] =
                (pull(col) - shift - (x[col] - mean) * along) * scale + (p.plus ? p.plus[start + col] : 0.0f);
        if (lane_id() == 0) moments[warp_id()] = {mean, scale};
    }
    __syncthreads();
    FOR_EACH_IN_BLOCK (col, p.width) {
        float sum = 0.0f;
        FOR_ROLLED (u32 run = 0; run < runs; run++) {
            u64 at = u64(first + run) * p.width + col;
            sum += p.d_out[at] * (p.x[at] - moments[run].x) * moments[run].y;
        }
        p.parts[u64(blockIdx.x) * p.width + col] = sum;
    }
}

KERNEL(cross_entropy, CrossEntropyParams, 1024) {
    begin();
    const float* logits = p.logits + u64(blockIdx.x) * p.cols;
    float *d_logits = p.d_logits + u64(blockIdx.x) * p.cols, peak = -infinity(), mass = 0.0f;
    u32 target = p.targets[blockIdx.x];
    FOR_EACH_IN_BLOCK (col, p.cols) peak = fmaxf(peak, logits[col]);
    peak = block_reduce(peak, Max(), -infinity());
    FOR_EACH_IN_BLOCK (col, p.cols) mass += expf(logits[col] - peak);
    mass = block_reduce(mass, Sum(), 0.0f);
    FOR_EACH_IN_BLOCK (col, p.cols)
        d_logits[col] = target < p.cols ? *p.scale * (expf(logits[col] - peak) / mass - (col == target)) : 0.0f;
    if (threadIdx.x == 0) p.losses[blockIdx.x] = target < p.cols ? peak - logits[target] + logf(mass) : 0.0f;
}

// Each block leaves its sum in `target`.
KERNEL(square_parts, UpdateParams, 1024) {
    begin();
    float sum = 0.0f;
    FOR_EACH_IN_GRID (i, p.len) sum += p.x[i] * p.x[i];
    sum = block_reduce(sum, Sum(), 0.0f);
    if (threadIdx.x == 0) p.target[blockIdx.x] = sum;
}

KERNEL(blend, UpdateParams, 1024) {
    begin();
    float kept = p.factors[0], added = p.factors[1];
    FOR_EACH_IN_GRID (i, p.len) p.target[i] = (kept == 0.0f ? 0.0f : kept * p.target[i]) + added * p.x[i];
}

KERNEL(adam_step, UpdateParams, 1024) {
    struct Factors {
        float gradient_scale, first, second, eps, rate, kept;
    };
    begin();
    Factors f = read<Factors>(p.factors, 0);
    FOR_EACH_IN_GRID (i, p.len) {
        float gradient = f.gradient_scale * p.x[i];
        float mean = p.mean[i] = f.first * p.mean[i] + (1.0f - f.first) * gradient;
        float square = p.square[i] = f.second * p.square[i] + (1.0f - f.second) * gradient * gradient;
        p.target[i] = f.kept * p.target[i] - f.rate * mean / (sqrtf(square) + f.eps);
    }
}
