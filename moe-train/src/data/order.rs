//! The order in which rows are seen.

use moe_core::Stream;

/// Place `index` of a random permutation of `0..count`, without the memory to hold one.
///
/// A Feistel network permutes the next power of four, and is applied again until the result is in range.
pub(super) fn shuffled(index: u64, count: u64, key: Stream) -> u64 {
    let half = count.next_power_of_two().ilog2().div_ceil(2);
    let mask = (1 << half) - 1;
    let permute = |value: u64| {
        let round = |(left, right), round| (right, left ^ (key.at(round).at(right).bits() & mask));
        let (left, right) = (0..6).fold((value >> half, value & mask), round);
        left << half | right
    };
    let mut value = permute(index);
    while value >= count {
        value = permute(value);
    }
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_count_gets_a_permutation() {
        for count in 1..70 {
            let mut seen: Vec<_> = (0..count).map(|index| shuffled(index, count, Stream::new(count))).collect();
            assert!(count < 8 || !seen.is_sorted());
            seen.sort_unstable();
            assert_eq!(seen, (0..count).collect::<Vec<_>>());
        }
    }
}
