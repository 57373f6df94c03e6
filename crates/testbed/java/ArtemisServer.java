import java.util.List;
import java.util.Set;
import org.apache.activemq.artemis.api.core.QueueConfiguration;
import org.apache.activemq.artemis.api.core.RoutingType;
import org.apache.activemq.artemis.api.core.SimpleString;
import org.apache.activemq.artemis.core.config.ClusterConnectionConfiguration;
import org.apache.activemq.artemis.core.config.ha.SharedStoreBackupPolicyConfiguration;
import org.apache.activemq.artemis.core.config.ha.SharedStorePrimaryPolicyConfiguration;
import org.apache.activemq.artemis.core.config.impl.ConfigurationImpl;
import org.apache.activemq.artemis.core.security.CheckType;
import org.apache.activemq.artemis.core.security.Role;
import org.apache.activemq.artemis.core.server.ActiveMQServer;
import org.apache.activemq.artemis.core.server.JournalType;
import org.apache.activemq.artemis.core.server.embedded.EmbeddedActiveMQ;
import org.apache.activemq.artemis.core.settings.impl.AddressFullMessagePolicy;
import org.apache.activemq.artemis.core.settings.impl.AddressSettings;
import org.apache.activemq.artemis.core.settings.impl.PageFullMessagePolicy;
import org.apache.activemq.artemis.spi.core.security.ActiveMQSecurityManager;

/**
 * Runs Artemis in the working directory.
 *
 * <p>Arguments: {@code PLAIN_PORT TLS_PORT JMS_PORT [primary|backup PEER_JMS_PORT STORE_DIRECTORY]}.
 * The optional arguments make the server a member of a shared-store failover pair.
 */
public final class ArtemisServer {
    public static void main(String[] args) throws Exception {
        String plainPort = args[0];
        String tlsPort = args[1];
        String jmsPort = args[2];
        boolean isStandalone = args.length == 3;

        var config = new ConfigurationImpl();
        config.setJournalType(JournalType.NIO).setJMXManagementEnabled(false).setMaxDiskUsage(-1);
        // The default suits a spinning disk. The Artemis installer would tune it to the actual disk.
        config.setJournalBufferTimeout_NIO(100_000);
        config.addAcceptorConfiguration("plain", "tcp://127.0.0.1:" + plainPort);
        config.addAcceptorConfiguration("tls", "tcp://127.0.0.1:" + tlsPort
                + "?sslEnabled=true;keyStorePath=server.p12;keyStorePassword=testbed;keyStoreType=PKCS12");
        config.addAcceptorConfiguration("jms", "tcp://127.0.0.1:" + jmsPort);
        addTestAddressSettings(config);
        if (!isStandalone) {
            configureFailover(config, args[3], jmsPort, args[4], args[5]);
        }

        var broker = new EmbeddedActiveMQ().setConfiguration(config).setSecurityManager(createSecurityManager());
        broker.start();
        if (isStandalone) {
            createTestQueues(broker.getActiveMQServer());
        }
        System.out.println("testbed is ready");
        Thread.currentThread().join();
    }

    private static void addTestAddressSettings(ConfigurationImpl config) {
        config.addAddressSetting("small.#", new AddressSettings()
                .setMaxSizeBytes(200_000).setAddressFullMessagePolicy(AddressFullMessagePolicy.FAIL));
        config.setAddressQueueScanPeriod(500);
        config.addAddressSetting("lossy.#", new AddressSettings()
                .setMaxSizeMessages(10).setPageLimitMessages(100L).setPageFullMessagePolicy(PageFullMessagePolicy.DROP)
                .setExpiryDelay(1L).setMinExpiryDelay(1L).setMaxExpiryDelay(1L)
                .setDefaultRingSize(5).setDefaultLastValueKey(SimpleString.of("color")).setDefaultNonDestructive(true)
                .setDefaultPurgeOnNoConsumers(true).setAutoDeleteCreatedQueues(true));
        config.addAddressSetting("lossy.released", new AddressSettings().setMaxDeliveryAttempts(-1));
        config.addAddressSetting("existing.single.#", new AddressSettings().setMaxDeliveryAttempts(1));
    }

    private static void configureFailover(
            ConfigurationImpl config, String role, String jmsPort, String peerJmsPort, String storeDirectory)
            throws Exception {
        config.setHAPolicyConfiguration(role.equals("primary")
                ? new SharedStorePrimaryPolicyConfiguration().setFailoverOnServerShutdown(true)
                : new SharedStoreBackupPolicyConfiguration().setAllowFailBack(true));
        config.addConnectorConfiguration("local", "tcp://127.0.0.1:" + jmsPort);
        config.addConnectorConfiguration("peer", "tcp://127.0.0.1:" + peerJmsPort);
        config.addClusterConfiguration(new ClusterConnectionConfiguration()
                .setName("pair").setConnectorName("local").setStaticConnectors(List.of("peer")));
        config.setClusterPassword("hunter:2")
                .setJournalDirectory(storeDirectory + "/journal")
                .setBindingsDirectory(storeDirectory + "/bindings")
                .setPagingDirectory(storeDirectory + "/paging")
                .setLargeMessagesDirectory(storeDirectory + "/large");
    }

    /** Accepts any user with the test password. Only {@code admin} has the management permission. */
    private static ActiveMQSecurityManager createSecurityManager() {
        return new ActiveMQSecurityManager() {
            @Override
            public boolean validateUser(String user, String password) {
                return "hunter:2".equals(password);
            }

            @Override
            public boolean validateUserAndRole(String user, String password, Set<Role> roles, CheckType check) {
                return validateUser(user, password) && (check != CheckType.MANAGE || "admin".equals(user));
            }
        };
    }

    private static void createTestQueues(ActiveMQServer server) throws Exception {
        // This queue has the settings that the first release of Lina gave its queues.
        server.createQueue(QueueConfiguration.of("lossy.released").setRoutingType(RoutingType.ANYCAST)
                .setAutoDelete(false).setPurgeOnNoConsumers(false).setLastValueKey("").setRingSize(-1L), true);
        for (String name : List.of("admin", "user", "paused", "browsed.dead", "single")) {
            server.createQueue(QueueConfiguration.of("existing." + name).setRoutingType(RoutingType.ANYCAST), true);
        }
    }
}
