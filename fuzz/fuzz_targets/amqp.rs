//! Checks that the AMQP 1.0 parsers do not panic on arbitrary input.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| lina_brokers::artemis::exercise_parsers(bytes));
