#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    pointsman::fuzz::config_drive(bytes);
});
