//! What the start of an image, and a checksum file, say about that image.

/// Enough of an image to hold an ISO's signature, which lies furthest in.
pub const START_BYTES: u64 = 36 << 10;

/// The signatures of the other formats, with their offsets. A hybrid ISO has an MBR too, and the
/// others could have its two bytes by chance.
const OTHER_FORMATS: [(usize, &[u8]); 7] = [
    (0, b"QFI\xfb"),
    (0, b"KDMV"),
    (0, b"vhdxfile"),
    (0, b"conectix"),
    (0, b"\x1f\x8b"),
    (64, b"\x7f\x10\xda\xbe"),
    (0x8001, b"CD001"),
];

/// Whether an image that begins so is a raw disk. A GPT begins with an MBR that protects it.
pub fn is_raw(start: &[u8]) -> bool {
    let has = |(at, signature): &(usize, &[u8])| {
        start.get(*at..).is_some_and(|rest| rest.starts_with(signature))
    };
    has(&(510, b"\x55\xaa")) && !OTHER_FORMATS.iter().any(has)
}

/// The sum that Ironic and its ramdisk would take from a checksum `file` for the image at `url`: the
/// file's only word, or the sum on a line such as `SUM  NAME` or `SHA256 (NAME) = SUM`.
pub fn sum_of(url: &str, file: &str) -> Option<String> {
    let is_sum = |word: &&str| {
        matches!(word.len(), 32 | 64 | 128) && word.chars().all(|digit| digit.is_ascii_hexdigit())
    };
    let name = url.split(['?', '#']).next()?.rsplit('/').next()?;
    let of_line = |line: &str| {
        let words: Vec<&str> = line.split_whitespace().collect();
        let is_named =
            words.last()?.trim_start_matches('*') == name || words.contains(&&*format!("({name})"));
        words
            .into_iter()
            .find(is_sum)
            .filter(|_| is_named && !line.starts_with('#'))
            .map(str::to_lowercase)
    };
    Some(file.trim())
        .filter(is_sum)
        .map(str::to_lowercase)
        .or_else(|| file.lines().find_map(of_line))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_partition_table_with_no_other_signature_is_raw() {
        let mut disk = vec![0; 0x9000];
        assert!(!is_raw(&disk) && !is_raw(&disk[..9]));
        disk[510..512].copy_from_slice(b"\x55\xaa");
        assert!(is_raw(&disk) && is_raw(&disk[..512]));
        for (at, signature) in OTHER_FORMATS {
            let mut other = disk.clone();
            other[at..at + signature.len()].copy_from_slice(signature);
            assert!(!is_raw(&other), "{signature:?}");
        }
    }

    #[test]
    fn a_checksum_file_has_to_name_the_very_image() {
        let sum = "ab".repeat(32);
        let found = |file: &str| sum_of("http://a/b/os.raw?sig=x/y", &file.replace("SUM", &sum));
        for file in ["SUM\n", "1  other\r\nSUM  os.raw\r\n", "SUM *os.raw", "SHA256 (os.raw) = SUM"]
        {
            assert_eq!(found(file).as_ref(), Some(&sum), "{file}");
        }
        for file in
            ["", "<html>", "SUM  old-os.raw", "SUM  os.raw.gz", "# SUM  os.raw", "SUM0  os.raw"]
        {
            assert_eq!(found(file), None, "{file}");
        }
    }
}
