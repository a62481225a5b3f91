//! Drawing a token.

use moe_core::{Draw, NONE};
use proptest::{prelude::*, sample::select};

use crate::support::*;

const PLAIN: Draw = Draw { temperature: 1.0, ..Draw::GREEDY };

/// How many of 100 evenly spaced uniforms draw each token.
fn histogram<const N: usize>(draw: Draw, probabilities: [f32; N]) -> [usize; N] {
    let pick = |step: usize| {
        Draw { uniform: (step as f32 + 0.5) / 100.0, ..draw }.pick(&probabilities.map(f32::ln), &mut Vec::new())
    };
    std::array::from_fn(|token| (0..100).filter(|&step| pick(step) == token as u32).count())
}

#[test]
fn each_filter_keeps_what_it_says() {
    let probabilities = [0.1, 0.4, 0.0, 0.2, 0.3];
    let counts = |draw| histogram(draw, probabilities);
    assert_eq!(counts(Draw::GREEDY), [0, 100, 0, 0, 0]);
    assert_eq!(counts(PLAIN), [10, 40, 0, 20, 30]);
    assert_eq!(counts(Draw { temperature: 0.5, ..PLAIN }), [3, 54, 0, 13, 30]);
    assert_eq!(counts(Draw { top_k: 2.0, ..PLAIN }), [0, 57, 0, 0, 43]);
    assert_eq!(counts(Draw { top_p: 0.75, ..PLAIN }), [0, 44, 0, 23, 33]);
    assert_eq!(counts(Draw { top_p: 0.0, ..PLAIN }), [0, 100, 0, 0, 0]);
    assert_eq!(counts(Draw { min_p: 0.6, ..PLAIN }), [0, 57, 0, 0, 43]);
    // Top-p is a share of what top-k left: 0.4 is over half of 0.7.
    assert_eq!(counts(Draw { top_k: 2.0, top_p: 0.5, ..PLAIN }), [0, 100, 0, 0, 0]);
}

#[test]
fn ties_stay_together_but_greedy_takes_the_first() {
    assert_eq!(histogram(Draw { top_k: 1.0, ..PLAIN }, [0.2, 0.4, 0.4]), [0, 50, 50]);
    assert_eq!(histogram(Draw { top_p: 0.1, ..PLAIN }, [0.25; 4]), [25; 4]);
    assert_eq!(histogram(Draw::GREEDY, [0.2, 0.4, 0.4]), [0, 100, 0]);
}

#[test]
fn logits_without_a_finite_best_give_no_token() {
    for logits in [&[][..], &[1.0, f32::NAN], &[-f32::NAN, 1.0], &[1.0, f32::INFINITY], &[f32::NEG_INFINITY; 20]] {
        assert_eq!([Draw::GREEDY, PLAIN].map(|draw| draw.pick(logits, &mut Vec::new())), [NONE; 2]);
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn picking_equals_sorting_and_cutting(
        seed: u64,
        temperature in 0.2..2.0_f32,
        // Less than a vector, and several blocks with a tail; `top_k` is on either side of their number.
        len in select(&[5, 40, 1100_usize]),
        top_k in prop_oneof![Just(0), 1..8_usize, 8..50_usize],
        top_p in select(&[0.1, 0.5, 0.95, 1.0_f32]),
        min_p in select(&[0.0, 0.02, 0.5_f32]),
        uniform in 0.0..1.0_f32,
    ) {
        let logits = flat(&(random(seed, 1, len) * 2.0));
        let p = softmax(&logits.iter().map(|&logit| f64::from(logit / temperature)).collect::<Vec<_>>());
        let mass = |tokens: &[usize]| tokens.iter().map(|&token| p[token]).sum::<f64>();
        let mut kept = ranked(&p);
        kept.truncate(if top_k == 0 { len } else { top_k });
        let wanted = f64::from(top_p) * mass(&kept);
        kept.truncate((1..kept.len()).find(|&count| mass(&kept[..count]) >= wanted).unwrap_or(len));
        let likeliest = p[kept[0]];
        kept.retain(|&token| p[token] >= f64::from(min_p) * likeliest);
        kept.sort_unstable();
        let passed = f64::from(uniform) * mass(&kept);
        let place = (0..kept.len()).find(|&place| mass(&kept[..=place]) > passed).unwrap();
        let draw = Draw { temperature, top_k: top_k as f32, top_p, min_p, uniform };
        prop_assert_eq!(draw.pick(&logits, &mut Vec::new()) as usize, kept[place]);
    }
}
