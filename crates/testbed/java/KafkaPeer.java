import static java.nio.charset.StandardCharsets.UTF_8;

import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.CooperativeStickyAssignor;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.RecordTooLargeException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * Sends and receives records, and manages topics, through Kafka's Java client.
 *
 * <p>Arguments: {@code SCHEME PORT SUBCOMMAND TOPIC NUMBER}. {@code SCHEME} is ignored. Depending on
 * the subcommand, {@code NUMBER} is a record count, a size in bytes or a timeout in milliseconds.
 */
public final class KafkaPeer {
    private KafkaPeer() {}

    public static void main(String[] args) throws Exception {
        String server = "127.0.0.1:" + args[1];
        String subcommand = args[2];
        String topic = args[3];
        int number = Integer.parseInt(args[4]);

        switch (subcommand) {
            case "send" -> sendRecords(server, topic, number);
            case "create-compacted" -> createTopic(server, topic, Map.of("cleanup.policy", "compact"));
            case "create-limited" -> createTopic(server, topic, Map.of("max.message.bytes", String.valueOf(number)));
            case "send-sized" -> sendLargestRecord(server, topic, number);
            case "join-and-halt" -> joinGroupAndHalt(server, topic, number);
            case "print-retention" -> printRetention(server, topic);
            default -> printRecords(server, topic, number);
        }
    }

    private static void sendRecords(String server, String topic, int count) {
        var serializer = new StringSerializer();
        try (var producer = new KafkaProducer<>(Map.of("bootstrap.servers", server), serializer, serializer)) {
            for (int index = 0; index < count; index++) {
                var record = new ProducerRecord<>(topic, "key-\u00e9" + index, "java");
                record.headers().add("note", "a:b".getBytes(UTF_8));
                producer.send(record);
            }
        }
    }

    private static void createTopic(String server, String topic, Map<String, String> settings) throws Exception {
        try (var admin = Admin.create(Map.of("bootstrap.servers", server))) {
            admin.createTopics(List.of(new NewTopic(topic, 1, (short) 1).configs(settings))).all().get();
        }
    }

    /**
     * Sends a record of {@code bodyBytes} with no key and no headers. Throws unless the broker rejects a
     * record that is one byte larger.
     */
    private static void sendLargestRecord(String server, String topic, int bodyBytes) throws Exception {
        var serializer = new StringSerializer();
        Map<String, Object> settings = Map.of("bootstrap.servers", server, "max.request.size", 2 * bodyBytes);
        try (var producer = new KafkaProducer<>(settings, serializer, serializer)) {
            producer.send(new ProducerRecord<>(topic, "x".repeat(bodyBytes))).get();
            try {
                producer.send(new ProducerRecord<>(topic, "x".repeat(bodyBytes + 1))).get();
                throw new IllegalArgumentException("expected " + topic + " to reject more than " + bodyBytes + " bytes");
            } catch (ExecutionException error) {
                if (!(error.getCause() instanceof RecordTooLargeException)) {
                    throw error;
                }
            }
        }
    }

    /** Fetches records in Lina's consumer group, and exits without leaving the group or committing. */
    private static void joinGroupAndHalt(String server, String topic, int sessionTimeoutMillis) {
        var deserializer = new StringDeserializer();
        Map<String, Object> settings = Map.of(
                "bootstrap.servers", server,
                "group.id", "lina." + topic,
                "auto.offset.reset", "earliest",
                "enable.auto.commit", false,
                "partition.assignment.strategy", CooperativeStickyAssignor.class.getName(),
                "session.timeout.ms", sessionTimeoutMillis);
        var consumer = new KafkaConsumer<>(settings, deserializer, deserializer);
        consumer.subscribe(List.of(topic));
        while (consumer.poll(Duration.ofSeconds(1)).isEmpty()) {
            continue;
        }
        Runtime.getRuntime().halt(0);
    }

    private static void printRetention(String server, String topic) throws Exception {
        try (var admin = Admin.create(Map.of("bootstrap.servers", server))) {
            var resource = new ConfigResource(ConfigResource.Type.TOPIC, topic);
            var settings = admin.describeConfigs(List.of(resource)).all().get().get(resource);
            System.out.println(settings.get("retention.ms").value());
        }
    }

    private static void printRecords(String server, String topic, int count) {
        var deserializer = new StringDeserializer();
        Map<String, Object> settings =
                Map.of("bootstrap.servers", server, "group.id", "java", "auto.offset.reset", "earliest");
        try (var consumer = new KafkaConsumer<>(settings, deserializer, deserializer)) {
            consumer.subscribe(List.of(topic));
            for (int remainingCount = count; remainingCount > 0; ) {
                for (var record : consumer.poll(Duration.ofSeconds(1))) {
                    String note = new String(record.headers().lastHeader("note").value(), UTF_8);
                    System.out.printf("%s|%s|%d|%s%n", record.value(), record.key(), record.partition(), note);
                    remainingCount--;
                }
            }
        }
    }
}
