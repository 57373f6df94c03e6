//! Checks that the STOMP parsers do not panic on arbitrary input.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| lina_brokers::stomp::exercise_parsers(bytes));
