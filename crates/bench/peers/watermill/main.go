// Measures Watermill from 64 senders to one handler, and prints the rate in messages per second.
//
// Usage: watermill nats|kafka HOST:PORT QUEUE MESSAGE_COUNT
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	wnats "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/nats-io/nats.go"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func connect(kind, address string) (message.Publisher, message.Subscriber) {
	logger := watermill.NopLogger{}
	if kind == "nats" {
		credentials := []nats.Option{nats.UserInfo("admin", "hunter:2")}
		stream := wnats.JetStreamConfig{
			AckAsync:         true,
			DurablePrefix:    "bench",
			SubscribeOptions: []nats.SubOpt{nats.AckExplicit(), nats.ManualAck(), nats.MaxAckPending(4096)},
		}
		return must(wnats.NewPublisher(wnats.PublisherConfig{URL: address, NatsOptions: credentials, JetStream: stream}, logger)),
			must(wnats.NewSubscriber(wnats.SubscriberConfig{URL: address, NatsOptions: credentials, JetStream: stream}, logger))
	}

	publisherConfig := kafka.DefaultSaramaSyncPublisherConfig()
	publisherConfig.Producer.RequiredAcks = sarama.WaitForAll
	subscriberConfig := kafka.DefaultSaramaSubscriberConfig()
	subscriberConfig.Consumer.Offsets.Initial = sarama.OffsetOldest
	brokers := []string{address}
	codec := kafka.DefaultMarshaler{}
	return must(kafka.NewPublisher(kafka.PublisherConfig{Brokers: brokers, Marshaler: codec, OverwriteSaramaConfig: publisherConfig}, logger)),
		must(kafka.NewSubscriber(kafka.SubscriberConfig{
			Brokers: brokers, Unmarshaler: codec, OverwriteSaramaConfig: subscriberConfig, ConsumerGroup: watermill.NewShortUUID(),
		}, logger))
}

func main() {
	publisher, subscriber := connect(os.Args[1], os.Args[2])
	queue := os.Args[3]
	messageCount := must(strconv.Atoi(os.Args[4]))
	text := strings.Repeat("x", 1022)
	messages := must(subscriber.Subscribe(context.Background(), queue))

	sendAndReceive := func(senderCount, messagesPerSender int) {
		for range senderCount {
			go func() {
				for range messagesPerSender {
					must(0, publisher.Publish(queue, message.NewMessage(watermill.NewUUID(), must(json.Marshal(text)))))
				}
			}()
		}
		for range senderCount * messagesPerSender {
			received := <-messages
			var body string
			must(0, json.Unmarshal(received.Payload, &body))
			received.Ack()
		}
	}

	// Connect before the clock starts.
	sendAndReceive(1, 1)
	started := time.Now()
	sendAndReceive(64, messageCount/64)
	fmt.Println(float64(messageCount) / time.Since(started).Seconds())
}
