//! A new consumer waits for the redelivery of an earlier consumer's unacked messages.

use std::time::Duration;

use lina::Message;
use lina::transport::Source;
use lina_testbed::{Proxy, RabbitMq};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

/// Forwards a connection to the shared node, and changes the version that it announces to 4.3.
async fn forward_as_version_4_3(mut client: TcpStream) -> std::io::Result<()> {
    const VERSION_FIELD: &[u8] = b"\x07versionS";
    let mut server = TcpStream::connect(("127.0.0.1", RabbitMq::shared().port())).await?;
    let mut protocol_header = [0; 8];
    client.read_exact(&mut protocol_header).await?;
    server.write_all(&protocol_header).await?;
    if protocol_header == *b"AMQP\0\0\x09\x01" {
        let mut frame_header = [0; 3];
        server.read_exact(&mut frame_header).await?;
        let mut payload = vec![0; server.read_u32().await? as usize];
        server.read_exact(&mut payload).await?;
        let field = payload.windows(VERSION_FIELD.len()).position(|bytes| bytes == VERSION_FIELD);
        let version_start = field.unwrap() + VERSION_FIELD.len() + size_of::<u32>();
        payload[version_start..][..4].copy_from_slice(b"4.3.");
        client.write_all(&frame_header).await?;
        client.write_u32(payload.len() as u32).await?;
        client.write_all(&payload).await?;
    }
    tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
}

/// On RabbitMQ 4.3, the consumer of a lost node has no lock, is still counted, and keeps its
/// unacked messages. A shared subscription on an earlier version is in the same state.
#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn ordered_consumer_waits_for_disconnected_consumer_on_version_4_3() {
    let server = RabbitMq::shared();
    let queue = generate_queue_name();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("amqp://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(forward_as_version_4_3(client));
        }
    });

    let (_directory, lina) = open_lina(&server.url()).await;
    send_messages(&lina, &queue, (0..10).map(create_numbered_message)).await;
    let transport = lina::transport::from_url(&server.url()).unwrap().transport;
    let mut disconnected =
        transport.subscribe(&Source::Shared(queue.parse().unwrap()), 3).await.unwrap();
    with_timeout(disconnected.receive(1)).await.unwrap();

    let transport = lina::transport::from_url(&url).unwrap().transport;
    let source = Source::Exclusive(queue.parse().unwrap());
    let mut standby = with_timeout(transport.subscribe(&source, 100)).await.unwrap();
    // Before 4.3, the wait for other consumers ends after 2 s.
    let early_delivery = tokio::time::timeout(Duration::from_secs(4), standby.receive(1)).await;
    assert!(early_delivery.is_err(), "the standby received a message before the unacked messages");
    assert!(standby.is_fetching());

    drop(disconnected);
    for expected in 0..10 {
        assert_eq!(
            parse_number(&with_timeout(standby.receive(1)).await.unwrap()[0].message),
            expected
        );
    }
}

#[tokio::test]
#[ignore = "needs RabbitMQ"]
async fn idle_timeout_does_not_stop_consumer_while_half_open_connection_has_unacked_messages() {
    let proxy = Proxy::start(RabbitMq::shared().port());
    let queue = generate_queue_name();
    let (_directory, lina) =
        open_lina(&format!("amqp://127.0.0.1:{}?heartbeat=2", proxy.port())).await;
    send_messages(&lina, &queue, (0..5).map(create_numbered_message)).await;
    let mut deliveries = lina.consumer(&queue).stream().unwrap();
    let unacked = with_timeout(deliveries.receive()).await.unwrap().unwrap();
    proxy.disconnect_clients();
    drop(unacked);
    // Closing fails unless the consumer has already subscribed again.
    let _ = deliveries.close().await;

    let (log, handler_log) = EventLog::new_pair();
    let handler = async move |message: Message| {
        handler_log.push(parse_number(&message));
        Ok(())
    };
    with_timeout(lina.consumer(&queue).until_idle(SETTLE_DELAY).run(handler)).await.unwrap();
    assert_eq!(log.entries(), [0, 1, 2, 3, 4]);
}
