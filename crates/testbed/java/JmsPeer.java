import java.lang.reflect.Array;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import javax.jms.BytesMessage;
import javax.jms.Connection;
import javax.jms.ConnectionFactory;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.MessageProducer;
import javax.jms.ObjectMessage;
import javax.jms.Queue;
import javax.jms.Session;
import javax.jms.TextMessage;
import javax.jms.Topic;

/**
 * Sends and receives messages through a broker's native JMS client.
 *
 * <p>Arguments: {@code SCHEME PORT SUBCOMMAND DESTINATION COUNT}.
 */
public final class JmsPeer {
    private static final long RECEIVE_TIMEOUT_MILLIS = 60_000;

    private JmsPeer() {}

    public static void main(String[] args) throws Exception {
        String scheme = args[0];
        String port = args[1];
        String subcommand = args[2];
        String destinationName = args[3];
        int count = Integer.parseInt(args[4]);

        Connection connection = createConnectionFactory(scheme, port).createConnection("admin", "hunter:2");
        if (subcommand.equals("subscribe")) {
            connection.setClientID(destinationName);
        }
        connection.start();
        Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        boolean usesTopic = subcommand.matches("publish|subscribe|receive-topic");
        Queue queue = usesTopic ? null : session.createQueue(destinationName);
        Topic topic = usesTopic ? session.createTopic(destinationName) : null;

        switch (subcommand) {
            case "send" -> sendTextAndBytes(session, queue);
            case "send-structured" -> sendStructuredBodies(session, queue);
            case "send-typed" -> sendTypedProperties(session, queue);
            case "receive-types" -> printPropertyTypes(session.createConsumer(queue).receive(RECEIVE_TIMEOUT_MILLIS));
            case "receive" -> printMessages(session.createConsumer(queue), count);
            case "publish" -> session.createProducer(topic).send(session.createTextMessage("from JMS"));
            case "receive-topic" -> printMessages(session.createConsumer(topic), count);
            case "subscribe" -> printMessages(session.createDurableSubscriber(topic, "own"), count);
            case "respond" -> replyToRequests(session, queue, count);
            default -> measureSendRate(session, queue, count);
        }
        connection.close();
        System.exit(0);
    }

    /** Uses reflection, because the class path contains the client of only one broker. */
    private static ConnectionFactory createConnectionFactory(String scheme, String port) throws Exception {
        if (!scheme.equals("hornetq")) {
            String packageName =
                    scheme.equals("artemis") ? "org.apache.activemq.artemis.jms.client" : "org.apache.activemq";
            return (ConnectionFactory) Class.forName(packageName + ".ActiveMQConnectionFactory")
                    .getConstructor(String.class).newInstance("tcp://127.0.0.1:" + port);
        }

        Class<?> transportClass = Class.forName("org.hornetq.api.core.TransportConfiguration");
        Object transports = Array.newInstance(transportClass, 1);
        Array.set(transports, 0, transportClass.getConstructor(String.class, Map.class).newInstance(
                "org.hornetq.core.remoting.impl.netty.NettyConnectorFactory",
                new HashMap<>(Map.of("host", "127.0.0.1", "port", port))));
        return (ConnectionFactory) Class.forName("org.hornetq.jms.client.HornetQJMSConnectionFactory")
                .getConstructor(boolean.class, transports.getClass()).newInstance(false, transports);
    }

    private static void sendTextAndBytes(Session session, Queue queue) throws JMSException {
        MessageProducer producer = session.createProducer(queue);
        TextMessage text = session.createTextMessage("caf\u00e9 \ud83d\udcda");
        text.setJMSCorrelationID("call-1");
        text.setJMSReplyTo(queue);
        text.setJMSType("order");
        text.setStringProperty("JMSXGroupID", "customer:7");
        text.setStringProperty("note", "a:b\\c");
        text.setIntProperty("till", 3);
        text.setBooleanProperty("gift", true);
        producer.send(text, Message.DEFAULT_DELIVERY_MODE, 7, 0);
        BytesMessage bytes = session.createBytesMessage();
        bytes.writeBytes(new byte[] {0, -1, 10});
        producer.send(bytes);
    }

    private static void sendStructuredBodies(Session session, Queue queue) throws JMSException {
        MessageProducer producer = session.createProducer(queue);
        producer.send(session.createObjectMessage("an object"));
        var map = session.createMapMessage();
        map.setString("title", "Emma");
        map.setInt("copies", 2);
        producer.send(map);
        var stream = session.createStreamMessage();
        stream.writeInt(2);
        producer.send(stream);
        producer.send(session.createTextMessage("0"));
    }

    private static void sendTypedProperties(Session session, Queue queue) throws JMSException {
        TextMessage message = session.createTextMessage("0");
        message.setByteProperty("a", (byte) -1);
        message.setShortProperty("b", (short) 2);
        message.setIntProperty("c", 3);
        message.setLongProperty("d", 4);
        message.setFloatProperty("e", 0.1f);
        message.setStringProperty("f$", null);
        session.createProducer(queue).send(message);
    }

    private static void printPropertyTypes(Message message) throws JMSException {
        for (String name : List.of("a", "b", "c", "d", "e", "f$")) {
            Object value = message.getObjectProperty(name);
            String type = value == null ? "exists=" + message.propertyExists(name) : value.getClass().getSimpleName();
            System.out.print(type + ":" + value + " ");
        }
    }

    /** Receives {@code count} messages, and prints the body and properties of each on one line. */
    private static void printMessages(MessageConsumer consumer, int count) throws JMSException {
        for (int index = 0; index < count; index++) {
            Message message = consumer.receive(RECEIVE_TIMEOUT_MILLIS);
            String body = "other";
            if (message instanceof TextMessage text) {
                body = "text " + text.getText();
            } else if (message instanceof BytesMessage bytes) {
                byte[] content = new byte[(int) bytes.getBodyLength()];
                bytes.readBytes(content);
                body = "bytes " + HexFormat.of().formatHex(content);
            } else if (message instanceof ObjectMessage) {
                body = "object";
            }
            String replyTo = message.getJMSReplyTo() instanceof Queue queue ? queue.getQueueName() : null;
            Integer till = message.propertyExists("till") ? message.getIntProperty("till") : null;
            System.out.printf("%s|%s|%s|%s|%s|%d|%s|%s|%s%n", body, message.getJMSCorrelationID(), replyTo,
                    message.getJMSType(), message.getStringProperty("JMSXGroupID"), message.getJMSPriority(),
                    message.getStringProperty("note"), till, message.getBooleanProperty("gift"));
        }
    }

    /**
     * Replies to {@code count} requests for the action {@code text}. A request's body is a length, and
     * the reply is a JSON string of that length. The length 0 produces a failed reply.
     */
    private static void replyToRequests(Session session, Queue queue, int count) throws JMSException {
        MessageConsumer consumer = session.createConsumer(queue, "lina_action = 'text'");
        MessageProducer producer = session.createProducer(null);
        for (int index = 0; index < count; index++) {
            TextMessage request = (TextMessage) consumer.receive(RECEIVE_TIMEOUT_MILLIS);
            int length = Integer.parseInt(request.getText());
            TextMessage reply = session.createTextMessage(length == 0 ? "null" : '"' + "x".repeat(length) + '"');
            reply.setStringProperty("lina_status", length == 0 ? "failed" : "ok");
            reply.setJMSCorrelationID(request.getJMSCorrelationID());
            producer.send(request.getJMSReplyTo(), reply);
        }
    }

    /**
     * Sends {@code count} messages to warm up, then prints the rate of {@code count} more sends, in
     * messages per second. The producer has the default settings.
     */
    private static void measureSendRate(Session session, Queue queue, int count) throws JMSException {
        MessageProducer producer = session.createProducer(queue);
        long startNanos = 0;
        for (int index = 0; index < 2 * count; index++) {
            if (index == count) {
                startNanos = System.nanoTime();
            }
            BytesMessage message = session.createBytesMessage();
            message.writeBytes(new byte[1024]);
            producer.send(message);
        }
        System.out.println(count * 1e9 / (System.nanoTime() - startNanos));
    }
}
