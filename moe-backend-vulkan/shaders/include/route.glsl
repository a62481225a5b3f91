// Token-choice routing of one token by a whole workgroup. The kernel defines MAX_EXPERTS.

const uint SOFTMAX_SCORE = 1, SIGMOID_SCORE = 2, SQRT_SOFTPLUS_SCORE = 3;
const uint RENORMALIZE = 1, SOFTMAX_WEIGHTING = 2;
const float RENORMALIZE_EPS = 1e-20;
// It divides MAX_EXPERTS.
const uint KEY_BATCH = 16;

struct Route { Ptr bias, experts, weights; uint k, score, groups, keep, rank_by, weighting; float scale; };

Route next_route() {
    return Route(
        next_ptr(), next_ptr(), next_ptr(), next_uint(), next_uint(), next_uint(), next_uint(), next_uint(),
        next_uint(), next_float());
}

// At first, the biases.
shared float scores[MAX_EXPERTS];
// The sort keys of the experts, then those of the groups.
shared uint keys[2 * MAX_EXPERTS];
shared float in_order[MAX_EXPERTS];

// How many of the `count` keys from `first` beat key `index`.
uint rank_of(uint index, uint first, uint count) {
    uint key = keys[index], rank = 0;
    ROLLED for (uint i = first; i < first + count; i++) rank += uint(keys[i] >= key + uint(i >= index));
    return rank;
}

// As `rank_of` from key zero, several keys at a time. Zeros follow the keys.
uint rank_of_expert(uint index, uint count) {
    uint key = keys[index], rank = 0;
    ROLLED for (uint first = 0; first < count; first += KEY_BATCH) {
        UNROLLED(i, KEY_BATCH) rank += uint(keys[first + i] >= key + uint(int(i) >= int(index - first)));
    }
    return rank;
}

void keep_best_groups(Route op, uint count) {
    uint size = count / op.groups;
    STRIDED(e, count) in_order[e - e % size + rank_of(e, e - e % size, size)] = from_sort_key(keys[e]);
    barrier();
    STRIDED(group, op.groups) {
        float sum = 0;
        ROLLED for (uint i = 0; i < op.rank_by; i++) sum += in_order[group * size + i];
        keys[MAX_EXPERTS + group] = sort_key(sum);
    }
    barrier();
    STRIDED(e, count) {
        if (rank_of(MAX_EXPERTS + e / size, MAX_EXPERTS, op.groups) >= op.keep) keys[e] = sort_key(-INFINITY);
    }
    barrier();
}

// Each subgroup works these out for itself, which needs no barrier.
#define EACH_IN_SUBGROUP(i, count) ROLLED for (uint i = gl_SubgroupInvocationID; i < (count); i += SUBGROUP)

// The largest of the first `count` values in order, and the sum of their exponentials relative to it.
vec2 softmax_terms(uint count) {
    float best = -INFINITY, sum = 0;
    EACH_IN_SUBGROUP(i, count) best = in_order[i] > best ? in_order[i] : best;
    best = subgroupMax(best);
    EACH_IN_SUBGROUP(i, count) sum += exp(in_order[i] - best);
    return vec2(best, subgroupAdd(sum));
}

void route_token(Route op, Ptr logits, uint token, uint count) {
    barrier();
    STRIDED(e, count) {
        float bias = op.bias == 0 ? 0 : load(op.bias, e);
        in_order[e] = uintBitsToFloat(SharedWord(row_of(logits, token, count) + 4 * e).value);
        scores[e] = bias;
    }
    if (thread < KEY_BATCH) keys[count + thread] = 0;
    barrier();
    vec2 terms = op.score == SOFTMAX_SCORE ? softmax_terms(count) : vec2(0);
    STRIDED(e, count) {
        float score = in_order[e];
        if (op.score == SOFTMAX_SCORE) score = exp(score - terms.x) / terms.y;
        if (op.score == SIGMOID_SCORE) score = sigmoid(score);
        if (op.score == SQRT_SOFTPLUS_SCORE) score = sqrt(softplus(score));
        keys[e] = sort_key(score + scores[e]);
        scores[e] = score;
    }
    barrier();
    if (op.groups > 1) keep_best_groups(op, count);
    STRIDED(e, count) {
        uint rank = rank_of_expert(e, count);
        if (rank < op.k) {
            store_uint(op.experts, token * op.k + rank, e);
            in_order[rank] = scores[e];
        }
    }
    barrier();
    terms = op.weighting == SOFTMAX_WEIGHTING ? softmax_terms(op.k) : vec2(0, 1);
    if (op.weighting == RENORMALIZE) {
        float sum = 0;
        EACH_IN_SUBGROUP(i, op.k) sum += in_order[i];
        terms.y = subgroupAdd(sum) + RENORMALIZE_EPS;
    }
    STRIDED(i, op.k) {
        float mass = op.weighting == SOFTMAX_WEIGHTING ? exp(in_order[i] - terms.x) : in_order[i];
        store(op.weights, token * op.k + i, mass / terms.y * op.scale);
    }
}
