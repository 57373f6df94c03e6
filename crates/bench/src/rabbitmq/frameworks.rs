//! The framework peers, shove and RustStream, with their fastest settings.

use std::sync::LazyLock;
use std::time::Instant;

use super::{BODY_SIZE, MESSAGE_COUNT, measure_concurrent_sends};
use crate::measure::Sample;
use crate::support::{Countdown, generate_text};

static COUNTDOWN: LazyLock<Countdown> = LazyLock::new(|| Countdown::new(MESSAGE_COUNT));

pub mod shove {
    use ::shove::rabbitmq::RabbitMqConfig;
    use ::shove::{
        Broker, ConsumerOptions, MessageHandler, MessageMetadata, Outcome, RabbitMq,
        TopologyBuilder, define_topic,
    };

    use super::*;

    define_topic!(Bench, String, TopologyBuilder::new("bench").build());

    #[derive(Clone)]
    struct Handler;

    impl MessageHandler<Bench> for Handler {
        type Context = ();

        async fn handle(&self, _: String, _: MessageMetadata, (): &()) -> Outcome {
            COUNTDOWN.decrement();
            Outcome::Ack
        }
    }

    pub async fn measure_send(url: &str) -> Sample {
        let broker = Broker::<RabbitMq>::new(RabbitMqConfig::new(url)).await.unwrap();
        let publisher = &*Box::leak(Box::new(broker.publisher().await.unwrap()));
        let text = &*Box::leak(Box::new(generate_text(BODY_SIZE - 2)));
        measure_concurrent_sends(
            move || async move { publisher.publish::<Bench>(text).await.unwrap() },
            async {},
        )
        .await
    }

    pub async fn measure_consume(url: &str) -> Sample {
        let started = Instant::now();
        let broker = Broker::<RabbitMq>::new(RabbitMqConfig::new(url)).await.unwrap();
        let mut supervisors = Vec::new();
        for _ in 0..32 {
            let mut supervisor = broker.consumer_supervisor();
            supervisor
                .register::<Bench, _>(Handler, ConsumerOptions::new().with_prefetch_count(32))
                .unwrap();
            supervisors.push(supervisor);
        }
        COUNTDOWN.clone().wait_for_zero().await;
        Sample::from_count(MESSAGE_COUNT, started.elapsed())
    }
}

pub mod ruststream {
    use ::ruststream::Broker;
    use ruststream_lapin::prelude::*;
    use serde::{Deserialize, Serialize};

    use super::{
        BODY_SIZE, COUNTDOWN, Instant, MESSAGE_COUNT, Sample, generate_text,
        measure_concurrent_sends,
    };

    #[derive(Deserialize, Outgoing, Serialize)]
    #[outgoing(name = "bench")]
    struct Text(String);

    #[subscriber(RabbitQuorumQueue::new("bench"), workers(256))]
    async fn handle_message(text: &Text) -> HandlerOutcome {
        std::hint::black_box(text);
        COUNTDOWN.decrement();
        HandlerOutcome::ack()
    }

    pub async fn measure_send(url: &str) -> Sample {
        let broker = LapinBroker::new(url).connect().await.unwrap();
        let publisher =
            &*Box::leak(Box::new(broker.publisher(Publish::default().persistent(true).confirms())));
        let text = &*Box::leak(Box::new(Text(generate_text(BODY_SIZE - 2))));
        measure_concurrent_sends(
            move || async move { publisher.message(text).publish().await.unwrap() },
            async {},
        )
        .await
    }

    pub async fn measure_consume(url: &str) -> Sample {
        let started = Instant::now();
        let app = RustStream::new(AppInfo::new("bench", "1")).with_broker(
            LapinBroker::new(url).prefetch(nonzero!(512)),
            |broker| {
                broker.include(handle_message);
            },
        );
        tokio::select! {
            result = app.run() => panic!("RustStream exited early: {result:?}"),
            () = COUNTDOWN.clone().wait_for_zero() => {}
        }
        Sample::from_count(MESSAGE_COUNT, started.elapsed())
    }
}
