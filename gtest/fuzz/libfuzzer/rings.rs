#![no_main]
libfuzzer_sys::fuzz_target!(|input: &[u8]| rucx_fuzz::rings(input));
