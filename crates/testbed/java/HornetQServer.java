import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.hornetq.api.core.TransportConfiguration;
import org.hornetq.core.config.CoreQueueConfiguration;
import org.hornetq.core.config.impl.ConfigurationImpl;
import org.hornetq.core.remoting.impl.netty.NettyAcceptorFactory;
import org.hornetq.core.security.CheckType;
import org.hornetq.core.security.Role;
import org.hornetq.core.server.HornetQServers;
import org.hornetq.core.server.JournalType;
import org.hornetq.core.settings.impl.AddressFullMessagePolicy;
import org.hornetq.core.settings.impl.AddressSettings;
import org.hornetq.spi.core.security.HornetQSecurityManagerImpl;

/**
 * Runs HornetQ in the working directory, with the same arguments as {@code ArtemisServer}.
 *
 * <p>The plaintext port gives STOMP consumers 2 MiB of credit. The JMS port also serves STOMP, with
 * the default settings.
 */
public final class HornetQServer {
    public static void main(String[] args) throws Exception {
        String plainPort = args[0];
        String tlsPort = args[1];
        String jmsPort = args[2];

        var config = new ConfigurationImpl();
        config.setJournalType(JournalType.NIO);
        config.setJMXManagementEnabled(false);
        // The default suits a spinning disk.
        config.setJournalBufferTimeout_NIO(100_000);
        config.setAcceptorConfigurations(Set.of(
                createAcceptor(plainPort, Map.of("stomp-consumer-credits", 2 << 20)),
                createAcceptor(tlsPort, Map.of("ssl-enabled", true,
                        "key-store-path", "server.p12", "key-store-password", "testbed")),
                createAcceptor(jmsPort, Map.of())));
        addTestQueues(config);
        if (args.length > 3) {
            configureFailover(config, args[3], args[5]);
        }

        HornetQServers.newHornetQServer(config, null, createSecurityManager(), true).start();
        System.out.println("testbed is ready");
        Thread.currentThread().join();
    }

    private static void configureFailover(ConfigurationImpl config, String role, String storeDirectory) {
        config.setSharedStore(true);
        config.setBackup(role.equals("backup"));
        config.setAllowAutoFailBack(true);
        config.setFailbackDelay(1000);
        config.setJournalDirectory(storeDirectory + "/journal");
        config.setBindingsDirectory(storeDirectory + "/bindings");
        config.setPagingDirectory(storeDirectory + "/paging");
        config.setLargeMessagesDirectory(storeDirectory + "/large");
    }

    /** Accepts any user with the test password. Only {@code admin} has the management permission. */
    private static HornetQSecurityManagerImpl createSecurityManager() {
        return new HornetQSecurityManagerImpl() {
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

    private static void addTestQueues(ConfigurationImpl config) {
        for (String addressPattern : List.of("jms.queue.lossy.#", "jms.queue.topic:lossy.#", "jms.topic.lossy.#")) {
            var lossy = new AddressSettings();
            lossy.setExpiryDelay(1L);
            lossy.setMaxSizeBytes(50_000);
            lossy.setAddressFullMessagePolicy(AddressFullMessagePolicy.DROP);
            config.getAddressesSettings().put(addressPattern, lossy);
        }
        for (var maxAttempts : Map.of("lossy.released", -1, "existing.single", 1).entrySet()) {
            var settings = new AddressSettings();
            settings.setMaxDeliveryAttempts(maxAttempts.getValue());
            config.getAddressesSettings().put("jms.queue." + maxAttempts.getKey(), settings);
        }
        for (String name : List.of("lossy.released", "existing.admin", "existing.user", "existing.user.dead",
                "existing.browsed.dead", "existing.single")) {
            config.getQueueConfigurations().add(new CoreQueueConfiguration("jms.queue." + name, "jms.queue." + name, null, true));
        }
    }

    private static TransportConfiguration createAcceptor(String port, Map<String, Object> extraSettings) {
        var settings = new HashMap<>(extraSettings);
        settings.put("host", "127.0.0.1");
        settings.put("port", port);
        return new TransportConfiguration(NettyAcceptorFactory.class.getName(), settings, port);
    }
}
