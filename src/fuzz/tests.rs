//! Each check, on seeded damage to the files in its folder of `tests/samples`.

use std::{fs, panic};

use super::*;

const ROUNDS: u64 = 1500;
const SCRAPS: &str = "\n|\r\n|\r| |  |\t|:|: |- |,|.|..|/|%2e|%|?|;|=|#|&a |*a|<<: |!|---|{|}|[|]|\"|'|\\|$|${|\
    0|-1|99999999999999999999|1e999|null|é|\u{feff}|\u{202e}|\x1b|\0";

fn damage(sample: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    let (mut bytes, scraps) = (sample.to_vec(), Vec::from_iter(SCRAPS.split('|')));
    for _ in 0..random.usize(1..4) {
        let [from, at] = [sample.len(), bytes.len()].map(|length| random.usize(..=length));
        let scrap = match random.u8(..4) {
            0 => Vec::new(),
            1 => vec![random.u8(..)],
            2 => sample[from..].iter().copied().take(random.usize(..40)).collect(),
            _ => random.choice(&scraps).unwrap().as_bytes().into(),
        };
        bytes.splice(at..bytes.len().min(at + random.usize(..4)), scrap);
    }
    bytes
}

fn holds(name: &str, check: fn(&[u8]) -> bool) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples").join(name);
    let mut samples: Vec<_> =
        folder.read_dir().unwrap().map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
    samples.sort();
    assert!(samples.iter().all(|sample| check(sample)));
    let is_accepted = |seed: &u64| {
        let mut random = fastrand::Rng::with_seed(*seed);
        let input = damage(random.choice(&samples).unwrap(), &mut random);
        let checked = panic::catch_unwind(|| check(&input));
        checked.unwrap_or_else(|_| panic!("seed {seed}: {}", input.escape_ascii()))
    };
    let accepted = (0..ROUNDS).filter(is_accepted).count() as u64;
    assert!((20..ROUNDS - 20).contains(&accepted), "{accepted} of {ROUNDS} were accepted");
}

macro_rules! seeded {
    ($($check:ident),*) => {$(
        #[test]
        fn $check() {
            holds(stringify!($check), super::$check);
        }
    )*};
}

seeded!(control, config, ironic_conf, clouds_yaml, node_list, guest_output, gate_request, values);
