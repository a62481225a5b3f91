#version 460
// The second half of ExpertGlu with few tokens: a workgroup per token and strip. Its teams share out the token's edges,
// and it adds their results in order of expert.
#include "common.glsl"
#include "gemv.glsl"

Ptr hidden = next_ptr(), experts = next_ptr(), weights = next_ptr(), result = next_ptr();
uint k = next_uint(), expert_count = next_uint(), inner = next_uint(), width = next_uint();
Ptr down_weight = next_ptr(), down_bias = next_ptr();

uint token = workgroup / ceil_div(width, TILE_ROWS), strip = workgroup % ceil_div(width, TILE_ROWS);
uint sharers = TEAMS / k, own = team / sharers, edge = token * k + min(own, k - 1);

shared uint edge_experts[TEAMS];
shared float terms[THREADS];

vec4 inputs(uint unused, uint quad, uint cols) { return load4(row_of(hidden, edge, cols), quad, cols); }

void main() {
    uint expert = load_uint(experts, edge), col = strip * TILE_ROWS + lane;
    float weight = load(weights, edge);
    bool leads = own < k && team % sharers == 0;
    // The teams of a dropped edge keep step with the others, and their sums are ignored.
    strips[0] = strip_of(down_weight, min(expert, expert_count - 1), strip, width, inner);
    multiply(team % sharers, sharers, inner);
    if (leads && lane == 0) edge_experts[own] = expert;
    barrier();
    if (leads) {
        uint rank = 0;
        ROLLED for (uint j = 0; j < k; j++) {
            rank += uint(edge_experts[j] < expert || edge_experts[j] == expert && j < own);
        }
        float term = 0;
        if (expert < expert_count && col < width) {
            float bias = down_bias == 0 ? 0 : load(down_bias, expert * width + col);
            term = weight * (product(0, 0, team, sharers) + bias);
        }
        terms[rank * TILE_ROWS + lane] = term;
    }
    barrier();
    if (team > 0 || col >= width) return;
    precise float sum = 0;
    ROLLED for (uint j = 0; j < k; j++) sum += terms[j * TILE_ROWS + lane];
    store(result, token * width + col, sum);
}
