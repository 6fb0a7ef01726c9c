#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| _ = pointsman::fuzz::gate_request(bytes));
