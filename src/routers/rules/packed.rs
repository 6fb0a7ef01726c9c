//! Words in few bytes, for what is kept of a whole fleet. Most of them are UUIDs.

/// Each word is its length and its bytes, or one of these marks and 16 bytes.
const UUID: u8 = 255;
const HEX: u8 = 254;
/// The length follows as a number.
const LONG: u8 = 253;

#[derive(Clone, Debug, Default)]
pub struct Packer(pub Vec<u8>);

impl Packer {
    pub fn word(&mut self, word: &str) -> &mut Self {
        match (squeeze(word), u8::try_from(word.len())) {
            (Some((mark, bits)), _) => self.marked(mark, &bits.to_be_bytes()),
            (None, Ok(length @ ..LONG)) => self.marked(length, word.as_bytes()),
            (None, _) => {
                self.0.push(LONG);
                self.number(word.len() as u64).0.extend_from_slice(word.as_bytes());
            }
        }
        self
    }

    fn marked(&mut self, mark: u8, bytes: &[u8]) {
        self.0.push(mark);
        self.0.extend_from_slice(bytes);
    }

    pub fn words<'a>(&mut self, words: impl IntoIterator<Item = &'a String>) -> &mut Self {
        let words: Vec<_> = words.into_iter().collect();
        words.iter().fold(self.number(words.len() as u64), |packer, word| packer.word(word))
    }

    /// Seven bits to a byte, the lowest first.
    pub fn number(&mut self, mut number: u64) -> &mut Self {
        while number >= 128 {
            self.0.push(number.to_le_bytes()[0] | 128);
            number >>= 7;
        }
        self.0.push(number.to_le_bytes()[0]);
        self
    }
}

/// The mark and the bits of a word that [`Unpacker::word`] would write the same way.
fn squeeze(word: &str) -> Option<(u8, u128)> {
    let mark = [(36, UUID), (32, HEX)].into_iter().find(|(length, _)| *length == word.len())?.1;
    let bits = word.bytes().enumerate().try_fold(0, |bits: u128, (at, byte)| match byte {
        _ if mark == UUID && is_dash(at) => (byte == b'-').then_some(bits),
        b'0'..=b'9' => Some(bits << 4 | u128::from(byte - b'0')),
        b'a'..=b'f' => Some(bits << 4 | u128::from(byte - b'a' + 10)),
        _ => None,
    });
    Some((mark, bits?))
}

fn spell(mark: u8, bytes: &[u8]) -> String {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    let (mut word, mut end) = ([b'-'; 36], 0);
    for byte in bytes {
        end += usize::from(mark == UUID && is_dash(end));
        (word[end], word[end + 1]) =
            (DIGITS[usize::from(byte >> 4)], DIGITS[usize::from(byte & 15)]);
        end += 2;
    }
    str::from_utf8(&word[..end]).unwrap_or_default().into()
}

fn is_dash(at: usize) -> bool {
    matches!(at, 8 | 13 | 18 | 23)
}

/// Reads what a [`Packer`] wrote, in the same order. Past the end, everything is empty.
pub struct Unpacker<'a>(pub &'a [u8]);

impl Unpacker<'_> {
    fn take(&mut self, count: usize) -> &[u8] {
        self.0.split_off(..count).unwrap_or_default()
    }

    pub fn word(&mut self) -> String {
        let length = match self.take(1).first().copied().unwrap_or(0) {
            mark @ (UUID | HEX) => return spell(mark, self.take(16)),
            LONG => self.number().try_into().unwrap_or(0),
            length => length.into(),
        };
        str::from_utf8(self.take(length)).unwrap_or_default().into()
    }

    pub fn words(&mut self) -> Vec<String> {
        (0..self.number()).map(|_| self.word()).collect()
    }

    pub fn number(&mut self) -> u64 {
        let length = self.0.iter().position(|byte| *byte < 128).map_or(0, |last| last + 1);
        self.take(length).iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 127))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_word_and_number_comes_back_as_it_was() {
        let uuid = "0ba9d307-ffd4-4ebd-8827-861bf320adf0";
        assert_eq!(Packer::default().word(uuid).word(&uuid.replace('-', "")).0.len(), 34);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut near = if random.bool() { uuid.into() } else { uuid.replace('-', "") };
            let at = random.usize(..near.len());
            near.replace_range(at..=at, random.choice(["-", "F", "7", "g", "é", ""]).unwrap());
            let (words, number) =
                ([near, "ü".repeat(random.usize(..200))], random.u64(..) >> random.u8(..64));
            let mut packer = Packer::default();
            let mut unpacker = Unpacker(&packer.words(&words).number(number).word("end").0);
            assert_eq!((unpacker.words(), unpacker.number()), (words.to_vec(), number));
            assert_eq!(unpacker.word(), "end");
        }
    }
}
