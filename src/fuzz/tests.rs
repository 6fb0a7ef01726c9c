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
seeded!(manifest, config_drive, steps);

fn word(random: &mut fastrand::Rng, pieces: &str) -> String {
    let pieces = Vec::from_iter(pieces.split('|'));
    (0..random.usize(1..4)).map(|_| *random.choice(&pieces).unwrap()).collect()
}

/// `text` as one of the editors and shells of Linux and Windows saves it, read back.
fn saved(text: &str, random: &mut fastrand::Rng) -> String {
    let text = if random.bool() { text.replace('\n', "\r\n") } else { text.into() };
    let marked = format!("\u{feff}{text}");
    let bytes: Vec<u8> = match random.u8(..4) {
        0 => text.into(),
        1 => marked.into(),
        2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    };
    text::read_from(bytes.as_slice()).unwrap()
}

#[test]
fn a_yaml_value_arrives_as_written_or_is_refused_and_quotes_always_cure_that() {
    for seed in 0..ROUNDS {
        let random = &mut fastrand::Rng::with_seed(seed);
        let written = word(random, "0|1|7|00|.|e|x|o|_|+|:3|N|y|no|on|true|é|#|&|!|99999999999");
        let mut read = |value: &str| {
            let text = saved(&format!("a: {value}\nb: 1\n"), random);
            parse::document(&text, Path::new("a.yaml"), "a").map(|document| document["a"].clone())
        };
        assert_eq!(read(&format!("'{written}'")).unwrap(), json!(written), "seed {seed}");
        match read(&written) {
            Ok(Value::String(text)) => assert_eq!(text, written),
            // A lone `#` begins a comment.
            Ok(Value::Null) => assert_eq!(written, "#"),
            Ok(other) => assert_eq!(other.to_string(), written),
            Err(error) => assert!(error.to_string().starts_with("a:1: "), "{written}: {error}"),
        }
    }
}

#[test]
fn every_node_of_a_spreadsheet_is_read_however_it_was_saved() {
    // Setting up a CSV reader is slow in a debug build.
    for seed in 0..ROUNDS / 5 {
        let random = &mut fastrand::Rng::with_seed(seed);
        let nodes: Vec<_> =
            (0..random.usize(1..6)).map(|_| word(random, "n|0|07|R4-|a.b")).collect();
        let column = random.usize(..3);
        let separator = random.choice(*b",;\t|").unwrap();
        let mut writer = csv::WriterBuilder::new().delimiter(separator).from_writer(Vec::new());
        if random.bool() {
            writer.write_record(["Racks 4 and 5", "", ""]).unwrap();
        }
        let mut header = ["Rack", "Owner", "Note"];
        header[column] = "Name";
        writer.write_record(header).unwrap();
        for node in &nodes {
            let mut row = [(); 3].map(|()| word(random, "|a|é| |,|;|\"|\n|#|--"));
            row[column].clone_from(node);
            writer.write_record(&row).unwrap();
            if random.bool() {
                writer.write_record(["", "", ""]).unwrap();
            }
        }
        let text = saved(str::from_utf8(&writer.into_inner().unwrap()).unwrap(), random);
        assert_eq!(List::parse(&text, "list").map(|list| list.nodes), Ok(nodes), "{text}");
    }
}
