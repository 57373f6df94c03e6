//! Streams, and queues with a single active consumer. These also run on RabbitMQ 3.10.

use std::ops::ControlFlow;

use lina::{ErrorKind, Message};
use lina_testbed::RabbitMq;

use crate::support::*;

/// Returns a short name, and a name so long that the broker truncates errors that contain it.
fn create_queue_names() -> [String; 2] {
    [generate_queue_name(), format!("{:x<230}", generate_queue_name())]
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn consuming_stream_is_refused_at_start_up() {
    let server = RabbitMq::shared();
    let (_directory, lina) = open_lina(&server.url()).await;
    for queue in create_queue_names() {
        server.run_pika(&format!(
            "channel.queue_declare('{queue}', durable=True, arguments={{'x-queue-type': 'stream'}})"
        ));
        send_messages(&lina, &queue, (0..3).map(create_numbered_message)).await;
        let results = [
            with_timeout(lina.consumer(&queue).run(async |_| Ok(()))).await,
            with_timeout(lina.consumer(&queue).ordered().run(async |_| Ok(()))).await,
            lina.peek(&queue, 1, |_| ControlFlow::Continue(())).await,
        ];
        for error in results.map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
            assert!(error.to_string().contains("is a stream"), "{error}");
        }
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn ordered_consumer_receives_backlog_with_single_active_consumer() {
    let server = RabbitMq::shared();
    let (_directory, lina) = open_lina(&server.url()).await;
    let transport = lina::transport::from_url(&server.url()).unwrap().transport;
    for queue_type in ["classic", "quorum"] {
        for queue in create_queue_names() {
            // A crash of a classic queue would lose these transient messages.
            server.run_pika(&format!(
                "channel.queue_declare('{queue}', durable=True, arguments=\
                 {{'x-queue-type': '{queue_type}', 'x-single-active-consumer': True}})\n\
                 for index in range(5): channel.basic_publish('', '{queue}', str(index))"
            ));
            let info =
                transport.inspect_consistent(&queue.parse().unwrap()).await.unwrap().unwrap();
            assert_eq!(info.ready, 5);

            for expected in [0..3, 3..6] {
                let (log, handler_log) = EventLog::new_pair();
                let handler = async move |message: Message| {
                    handler_log.push(parse_number(&message));
                    Ok(())
                };
                with_timeout(lina.consumer(&queue).ordered().limit(3).run(handler)).await.unwrap();
                assert_eq!(log.entries(), expected.clone().collect::<Vec<_>>(), "{queue_type}");
                send_messages(&lina, &queue, [create_numbered_message(5 + expected.start / 3)])
                    .await;
            }
        }
    }
}
