//! Checks that the RabbitMQ adapter does not panic on arbitrary input from a broker or a client.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| lina_brokers::rabbitmq::exercise_parsers(bytes));
