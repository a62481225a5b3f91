// Normalising and rotating one head with a team of MAX_TEAM threads. The kernel defines HEAD_STEPS, the number of
// channels that a thread may get, and HEAD_NORMS.

struct Rotary { Ptr angles; uint pairs, start; bool adjacent; };

Rotary next_rotary() { return Rotary(next_ptr(), next_uint(), next_uint(), next_uint() != 0); }

float channels[HEAD_STEPS];

uint channel_at(uint step) { return step * MAX_TEAM + thread % MAX_TEAM; }

// What all heads of one kind and token share. A weight or a bias is the channel's and then its partner's.
uint partners[HEAD_STEPS];
vec2 weights[HEAD_STEPS], head_biases[HEAD_STEPS], turns[HEAD_STEPS];

// Only loads. A norm without a weight and a rotation without pairs do nothing.
void prepare_heads(uint width, Normalizer norm, Rotary rotary, uint token) {
    Ptr angles = row_of(rotary.angles, token, 2 * rotary.pairs);
    UNROLLED(step, HEAD_STEPS) {
        uint channel = channel_at(step), turned = channel - rotary.start, gap = rotary.adjacent ? 1 : rotary.pairs;
        bool exists = channel < width, is_turned = exists && turned < 2 * rotary.pairs;
        bool second = rotary.adjacent ? turned % 2 == 1 : turned >= rotary.pairs;
        uint pair = rotary.adjacent ? turned / 2 : second ? turned - gap : turned;
        uint partner = !is_turned ? channel : second ? channel - gap : channel + gap;
        partners[step] = partner;
        weights[step] = head_biases[step] = turns[step] = vec2(0);
        if (is_turned) turns[step] = vec2(load(angles, pair), load(angles, rotary.pairs + pair));
        if (HEAD_NORMS && exists && norm.weight != 0) {
            weights[step] = vec2(load(norm.weight, channel), load(norm.weight, partner));
            if (norm.bias != 0) head_biases[step] = vec2(load(norm.bias, channel), load(norm.bias, partner));
        }
    }
}

// Fills `channels`, with zeros from `width` on.
void finish_head(Ptr x, uint width, Normalizer norm) {
    vec2 inputs[HEAD_STEPS];
    UNROLLED(step, HEAD_STEPS) {
        inputs[step] = channel_at(step) < width ? vec2(load(x, channel_at(step)), load(x, partners[step])) : vec2(0);
    }
    if (HEAD_NORMS) {
        float mean = 0, squares = 0;
        UNROLLED(step, HEAD_STEPS) mean += inputs[step].x;
        mean = team_sum(norm.centred ? mean : 0, MAX_TEAM) / max(width, 1);
        UNROLLED(step, HEAD_STEPS) if (channel_at(step) < width) {
            squares += (inputs[step].x - mean) * (inputs[step].x - mean);
        }
        float factor = inversesqrt(team_sum(squares, MAX_TEAM) / max(width, 1) + norm.eps);
        UNROLLED(step, HEAD_STEPS) if (norm.weight != 0 && channel_at(step) < width) {
            inputs[step] = (inputs[step] - mean) * factor * weights[step] + head_biases[step];
        }
    }
    UNROLLED(step, HEAD_STEPS) {
        vec2 turn = turns[step] * vec2(1, partners[step] < channel_at(step) ? 1 : -1);
        channels[step] = partners[step] == channel_at(step) ? inputs[step].x : dot(inputs[step], turn);
    }
}

// The scale with which the cache keeps `channels`. It is NaN if one of them is.
float head_scale() {
    if (CACHE != CACHE_Q8) return 1;
    float peak = 0;
    UNROLLED(step, HEAD_STEPS) peak = max(peak, is_nan(channels[step]) ? INFINITY : abs(channels[step]));
    peak = team_max(peak, MAX_TEAM);
    return peak < INFINITY ? peak / 127 : NAN;
}

void cache_head(CacheRow row, uint width, float scale) {
    UNROLLED(step, HEAD_STEPS) if (channel_at(step) < width) {
        cache_channel(row, channel_at(step), encoded(channels[step], scale), scale);
    }
}
