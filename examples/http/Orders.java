// Sends an order, receives it and acknowledges it. Requires a running `lina agent`, and Jackson on the class path.
import module java.net.http;

import tools.jackson.databind.JsonNode;
import tools.jackson.databind.json.JsonMapper;

final String agentUrl = System.getenv().getOrDefault("LINA_URL", "http://127.0.0.1:5462");
final HttpClient client = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
final JsonMapper json = new JsonMapper();

JsonNode postJson(String path, Object value, Map<String, String> headers) throws Exception {
    var request = HttpRequest.newBuilder(URI.create(agentUrl + path))
        .header("Content-Type", "application/json")
        .POST(HttpRequest.BodyPublishers.ofString(json.writeValueAsString(value)));
    headers.forEach(request::header);
    var response = client.send(request.build(), HttpResponse.BodyHandlers.ofString());
    if (response.statusCode() >= 300) {
        throw new IOException(response.body());
    }
    return json.readTree(response.body());
}

void main() throws Exception {
    postJson("/v1/queues/orders/messages", Map.of("title", "Emma"), Map.of("Lina-Id", "order-1", "Lina-Key", "customer-7"));

    for (var delivery : postJson("/v1/queues/orders/receive?max=10", null, Map.of()).get("deliveries")) {
        IO.println(delivery.get("message").get("body").asString());
        postJson("/v1/leases/ack", Map.of("leases", List.of(delivery.get("lease"))), Map.of());
    }
}
