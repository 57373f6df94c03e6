import com.arjuna.ats.jta.TransactionManager;
import java.util.concurrent.atomic.AtomicInteger;
import javax.jms.TextMessage;
import org.apache.activemq.artemis.jms.client.ActiveMQXAConnectionFactory;
import org.postgresql.xa.PGXADataSource;

/**
 * Moves messages from Artemis into PostgreSQL, with a two-phase commit for each message.
 *
 * <p>Usage: {@code XaPeer BROKER_HOST:PORT QUEUE JDBC_URL CONNECTION_COUNT MESSAGE_COUNT}
 */
public final class XaPeer {
    private XaPeer() {}

    public static void main(String[] args) throws Exception {
        int connectionCount = Integer.parseInt(args[3]);
        var remainingCount = new AtomicInteger(Integer.parseInt(args[4]));
        for (int index = 0; index < connectionCount; index++) {
            new Thread(() -> {
                try {
                    consumeMessages(args[0], args[1], args[2], remainingCount);
                } catch (Exception exception) {
                    exception.printStackTrace();
                    System.exit(1);
                }
            }).start();
        }
    }

    private static void consumeMessages(
            String brokerAddress, String queue, String jdbcUrl, AtomicInteger remainingCount) throws Exception {
        // A small consumer window distributes the messages evenly among the threads.
        var broker = new ActiveMQXAConnectionFactory("tcp://" + brokerAddress + "?consumerWindowSize=65536")
                .createXAConnection("admin", "hunter:2");
        var session = broker.createXASession();
        var consumer = session.createConsumer(session.createQueue(queue));
        broker.start();

        var dataSource = new PGXADataSource();
        dataSource.setUrl(jdbcUrl);
        var database = dataSource.getXAConnection();
        var insert = database.getConnection().prepareStatement("INSERT INTO events (n, text) VALUES (?, ?)");

        var transactionManager = TransactionManager.transactionManager();
        do {
            transactionManager.begin();
            transactionManager.getTransaction().enlistResource(session.getXAResource());
            String body = ((TextMessage) consumer.receive()).getText();
            transactionManager.getTransaction().enlistResource(database.getXAResource());
            insert.setLong(1, body.length());
            insert.setString(2, body);
            insert.executeUpdate();
            transactionManager.commit();
        } while (remainingCount.decrementAndGet() > 0);
        System.exit(0);
    }
}
