//! No bytes from a broker make the NATS parsers panic.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| lina_brokers::nats::exercise_parsers(bytes));
