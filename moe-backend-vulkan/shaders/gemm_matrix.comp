#version 460
// Products with many tokens on cooperative matrices.
//
// A subgroup takes SUBGROUP rows of weights for itself, and four of its threads decode a quarter each of a block. The
// rows of activations go through shared memory for all. The next step's operands are loaded while this one multiplies.
#include "common.glsl"
#include "matrix.glsl"
#include "gemm.glsl"

// Rows are skipped in runs of this many, past the end of the tile.
layout(constant_id = 10) const uint GRAIN = 16;
// Whether results are written as bfloat16. Their rows are then aligned.
layout(constant_id = 11) const bool ROUNDED = false;

// A subgroup's fragments: along the rows, along the outputs, and along a step's inputs.
const uint TALL = ROWS / SIDE, WIDE = SUBGROUP / SIDE, DEEP = TILE_COLS / SIDE;
const uint OWN_OUTPUTS = GATED ? SUBGROUP / 2 : SUBGROUP;
// A staged row is 64 f16. The padding keeps rows on different banks.
const uint ROW_QUADS = 8, STRIDE = ROW_QUADS + 1, RESULT_STRIDE = SUBGROUP / 4 + 1;
const uint X_LOADS = ROWS * ROW_QUADS / THREADS, WEIGHTS_START = ROWS * STRIDE;
const uint OPERAND_QUADS = WEIGHTS_START + (MAPPED ? ROWS : THREADS) * STRIDE;
const uint RESULT_QUADS = SUBGROUPS * SIDE * RESULT_STRIDE;

// The terms that prepare.comp gave each tile, and the workgroups that share out the steps, each with results of its
// own.
uint terms = next_uint(), splits = next_uint();

// The rows, then the weights. If MAPPED, the rows of odd steps go there instead, which saves a barrier. At the end, a
// band of results.
shared uvec4 staged[OPERAND_QUADS > RESULT_QUADS ? OPERAND_QUADS : RESULT_QUADS];
shared float scales[ROWS];

uint lane = gl_SubgroupInvocationID, quarter = lane % 4, own_output;
uint own_weights = WEIGHTS_START + gl_SubgroupID * SUBGROUP * STRIDE;
Ptr strips[BLOCKS];
uint x_offsets[X_LOADS];
uvec4 x_held[X_LOADS];
// The four f16 of each step of each quarter that the thread holds.
uvec2 halves[4 * BLOCKS];

// Block `block` of the thread is in this row of the subgroup's weights, plus `lane / 4`. The up map's follow the
// gate's.
uint first_row(uint block) { return block * (SUBGROUP / 4); }
bool is_up(uint block) { return first_row(block) >= OWN_OUTPUTS; }
uint tile_row(uint block) { return own_output % TILE_ROWS + first_row(block) % OWN_OUTPUTS % TILE_ROWS + lane / 4; }

void load_step(uint step) {
    UNROLLED(block, BLOCKS) hold_quarter(block, strips[block], step >> terms - 1, tile_row(block), quarter);
    UNROLLED(i, X_LOADS) x_held[i] = load_quad(x, x_offsets[i] + step * ROW_QUADS);
}

// Two integer codes, from the even bytes. Under the exponent of 1024 a byte is an f16 without any conversion.
uint scaled_codes(uint bytes, float scale, float offset) {
    f16vec2 centred = unpackFloat2x16(bytes & 0x00ff00ffu | 0x64006400u) - float16_t(1024 + 128);
    return packFloat2x16(HAS_MINIMUMS ? centred * float16_t(scale) + float16_t(offset) : centred * float16_t(scale));
}

// Integer codes come with the middle two swapped.
uvec2 decode(uint block, uint step) {
    if (FORMAT == F16) return uvec2(word(block, 2 * step), word(block, 2 * step + 1));
    float gain = is_up(block) ? up_map.gain : main_map.gain;
    float scale = gain * block_scale(block, tile_row(block), quarter);
    if (!INTEGER) return to_halves(unscaled(block, step) * scale, vec4(0)).xy;
    float offset = HAS_MINIMUMS ? gain * block_offset(block, quarter) : 0;
    return uvec2(scaled_codes(codes(block, step), scale, offset), scaled_codes(codes(block, step) >> 8, scale, offset));
}

void decode_weights() {
    UNROLLED(block, BLOCKS) {
        UNROLLED(step, 4) halves[4 * block + step] = decode(block, step);
        uint at = own_weights + (first_row(block) + lane / 4) * STRIDE + 2 * quarter;
        if (!MAPPED) UNROLLED(i, 2) staged[at + i] = uvec4(halves[4 * block + 2 * i], halves[4 * block + 2 * i + 1]);
    }
}

// If MAPPED, a fragment is one step of each quarter, and the activations are in that order too.
Right weight_fragment(uint j, uint depth) {
    Right weights;
    if (MAPPED) UNROLLED(i, 8) weights[i] = unpackFloat2x16(halves[4 * (2 * j + i / 4) + depth][i / 2 % 2])[i % 2];
    else coopMatLoad(weights, staged, own_weights + j * SIDE * STRIDE + depth * HALF_QUADS, STRIDE, BY_COLUMNS);
    return weights;
}

void write_results(uint row, uint quad, vec4 results) {
    if (!ROUNDED) {
        store4(row_of(result, row, outputs), quad, outputs, results);
    } else if (4 * quad < outputs) {
        // A NaN must not carry into the sign.
        uvec4 bits = floatBitsToUint(results), size = min(bits & 0x7fffffffu, 0x7fc00000u);
        bits = size + 0x7fff + (size >> 16 & 1) | bits & 0x80000000u;
        PairOut(row_of(result, row, outputs / 2) + 8 * quad).value = bits.xz >> 16 | bits.yw & 0xffff0000u;
    }
}

void main() {
    if (!find_work(workgroup / splits)) return;
    uint split = workgroup % splits, each = ceil_div(steps * terms, splits);
    uint first = split * each, end = min(first + each, steps * terms);
    if (split > 0) main_map.bias = 0;
    own_output = first_output + gl_SubgroupID * OWN_OUTPUTS;
    UNROLLED(block, BLOCKS) {
        strips[block] = strip_at(is_up(block), own_output / TILE_ROWS + first_row(block) % OWN_OUTPUTS / TILE_ROWS);
    }
    UNROLLED(i, X_LOADS) {
        x_offsets[i] = source_of((i * THREADS + thread) / ROW_QUADS) * steps * terms * ROW_QUADS + thread % ROW_QUADS;
    }
    if (first < end) load_step(first);
    STRIDED(row, ROWS) scales[row] = load(row_scales, source_of(row));
    Sums sums[TALL * WIDE];
    UNROLLED(i, TALL * WIDE) sums[i] = Sums(0);

    for (uint step = first; step < end; step++) {
        uint x_start = MAPPED ? step % 2 * ROWS * STRIDE : 0;
        if (!MAPPED) barrier();
        UNROLLED(i, X_LOADS) {
            staged[x_start + thread / ROW_QUADS * STRIDE + thread % ROW_QUADS + i * THREADS / ROW_QUADS * STRIDE]
                = x_held[i];
        }
        decode_weights();
        load_step(min(step + 1, end - 1));
        barrier();
        UNROLLED(run, ROWS / GRAIN) if (run == 0 || run * GRAIN < tile.count) UNROLLED(depth, DEEP) {
            Right weights[WIDE];
            UNROLLED(j, WIDE) weights[j] = weight_fragment(j, depth);
            UNROLLED(within, GRAIN / SIDE) {
                uint i = run * GRAIN / SIDE + within;
                Left left;
                coopMatLoad(left, staged, x_start + i * SIDE * STRIDE + depth * HALF_QUADS, STRIDE, BY_ROWS);
                UNROLLED(j, WIDE) sums[i * WIDE + j] = coopMatMulAdd(left, weights[j], sums[i * WIDE + j]);
            }
        }
    }

    barrier();
    const uint QUADS = OWN_OUTPUTS / 4;
    uint own_results = gl_SubgroupID * SIDE * RESULT_STRIDE, quad = own_output / 4 + lane % QUADS;
    UNROLLED(i, TALL) if (i * SIDE < tile.count) {
        UNROLLED(j, WIDE) {
            coopMatStore(sums[i * WIDE + j], staged, own_results + j * FULL_QUADS, RESULT_STRIDE, BY_ROWS);
        }
        team_barrier(SUBGROUP);
        for (uint local = lane / QUADS; local < SIDE; local += SUBGROUP / QUADS) {
            uint row = i * SIDE + local, at = own_results + local * RESULT_STRIDE + lane % QUADS;
            vec4 products = uintBitsToFloat(staged[at]) * (1 / main_map.gain) * scales[row];
            vec4 up = uintBitsToFloat(staged[at + SUBGROUP / 4 - QUADS]) * (1 / up_map.gain) * scales[row];
            if (row < tile.count) write_results(split * rows + tile.first + row, quad, finished(quad, products, up));
        }
        team_barrier(SUBGROUP);
    }
}
