import java.util.List;
import org.apache.activemq.broker.BrokerPlugin;
import org.apache.activemq.broker.BrokerPluginSupport;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.ConnectionContext;
import org.apache.activemq.broker.region.policy.PolicyEntry;
import org.apache.activemq.broker.region.policy.PolicyMap;
import org.apache.activemq.command.ActiveMQDestination;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.security.AuthenticationUser;
import org.apache.activemq.security.SimpleAuthenticationPlugin;

/** Runs ActiveMQ Classic in the working directory. Arguments: {@code PLAIN_PORT TLS_PORT JMS_PORT}. */
public final class ActiveMqServer {
    public static void main(String[] args) throws Exception {
        String plainPort = args[0];
        String tlsPort = args[1];
        String jmsPort = args[2];

        System.setProperty("javax.net.ssl.keyStore", "server.p12");
        System.setProperty("javax.net.ssl.keyStorePassword", "testbed");
        var broker = new BrokerService();
        broker.setUseJmx(false);
        broker.setDestinationPolicy(createPolicies());
        broker.setSchedulePeriodForDestinationPurge(250);
        broker.setPlugins(new BrokerPlugin[] {new RemovalLogger(), new SimpleAuthenticationPlugin(List.of(
                new AuthenticationUser("admin", "hunter:2", "all"),
                new AuthenticationUser("user", "hunter:2", "all")))});
        broker.addConnector("stomp://127.0.0.1:" + plainPort);
        broker.addConnector("stomp+ssl://127.0.0.1:" + tlsPort);
        broker.addConnector("tcp://127.0.0.1:" + jmsPort);

        broker.start();
        System.out.println("testbed is ready");
        Thread.currentThread().join();
    }

    private static PolicyMap createPolicies() {
        var garbageCollected = new PolicyEntry();
        garbageCollected.setGcInactiveDestinations(true);
        garbageCollected.setInactiveTimeoutBeforeGC(2000);
        var prioritized = new PolicyEntry();
        prioritized.setPrioritizedMessages(true);
        var policies = new PolicyMap();
        policies.put(new ActiveMQQueue("Consumer.*.VirtualTopic.collected.>"), garbageCollected);
        policies.put(new ActiveMQQueue("prioritized.>"), prioritized);
        return policies;
    }

    /** Logs each removed queue. A client cannot observe the removal, because any use recreates the queue. */
    private static final class RemovalLogger extends BrokerPluginSupport {
        @Override
        public void removeDestination(ConnectionContext context, ActiveMQDestination destination, long timeout)
                throws Exception {
            super.removeDestination(context, destination, timeout);
            System.out.println("removed " + destination.getPhysicalName());
        }
    }
}
