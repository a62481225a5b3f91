// The last of `sequences` sequences that starts by `row`.
uint sequence_of(Ptr starts, uint sequences, uint row) {
    uint low = 0;
    ROLLED for (uint high = sequences; low + 1 < high;) {
        uint middle = (low + high) / 2;
        if (load_uint(starts, middle) <= row) low = middle;
        else high = middle;
    }
    return low;
}
