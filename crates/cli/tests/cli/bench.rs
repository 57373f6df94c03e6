//! `lina bench` on each broker.

use std::path::PathBuf;

use lina_testbed::{Broker, Kind, RabbitMq};

use crate::support::*;

/// Runs the benchmark, asserts that it prints its rates and cleans up, and returns its stderr.
fn run_bench(broker_url: String) -> String {
    let cli = CliFixture::with_broker(broker_url);
    let output = cli.run("bench --duration 100ms").assert_success();
    let stderr = output.stderr.clone();
    let stdout = output.into_stdout_text();
    assert_eq!(stdout.matches("/s").count(), 4, "{stdout}");

    assert_eq!(list_files_recursively(&cli.path("data")), Vec::<PathBuf>::new());
    let queue = stdout.split_whitespace().find(|word| word.starts_with("lina-bench-")).unwrap();
    let needs_manual_cleanup = stderr.contains("manually");
    assert!(needs_manual_cleanup || cli.get_broker_field(queue, "exists") == false, "{stderr}");
    stderr
}

#[test]
fn bench_prints_rates_and_cleans_up_on_embedded_queue() {
    for broker_url in ["", "file:elsewhere"] {
        assert_eq!(run_bench(broker_url.into()), "");
    }
}

#[test]
#[ignore = "needs RabbitMQ"]
fn bench_prints_rates_and_cleans_up_on_rabbitmq() {
    assert_eq!(run_bench(RabbitMq::shared().url()), "");
}

async fn bench_prints_rates_and_cleans_up(kind: Kind) {
    let stderr = run_bench(Broker::shared(kind).url());
    // On ActiveMQ, Lina cannot delete the queue, so it asks the user to delete it.
    assert_eq!(stderr.contains("manually"), kind == Kind::ActiveMq, "{stderr}");
}

lina_testbed::on_brokers!(activemq: ActiveMq, artemis: Artemis, hornetq: HornetQ, nats: Nats => [
    bench_prints_rates_and_cleans_up
]);
#[cfg(feature = "kafka")]
lina_testbed::on_brokers!(kafka: Kafka => [bench_prints_rates_and_cleans_up]);
