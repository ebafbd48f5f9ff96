package example;

import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.time.Duration;
import tools.jackson.core.JacksonException;
import tools.jackson.databind.JsonNode;

/** A client of the hub's HTTP API for workers. */
final class Hub {
    static final class KeyRejectedException extends IOException {}

    private final HttpClient client = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
    private final String url;
    private final String key;

    Hub(String url, String key) {
        this.url = url;
        this.key = key;
    }

    JsonNode post(String path, Object body) throws IOException, InterruptedException {
        HttpRequest request = HttpRequest.newBuilder(URI.create(url + path))
                .header("Authorization", "Bearer " + key)
                .header("Content-Type", "application/json")
                .timeout(Duration.ofSeconds(3))
                .POST(HttpRequest.BodyPublishers.ofByteArray(Worker.JSON.writeValueAsBytes(body)))
                .build();
        HttpResponse<String> reply = client.send(request, HttpResponse.BodyHandlers.ofString());
        if (reply.statusCode() == 401) {
            throw new KeyRejectedException();
        }
        if (reply.statusCode() != 200) {
            throw new IOException(path + " returned status " + reply.statusCode() + ": " + reply.body());
        }
        return Worker.JSON.readTree(reply.body());
    }

    /** Posts {@code body} to /connector/sync and retries until it succeeds. Claims and reports are idempotent. */
    JsonNode syncClaims(Object body) throws InterruptedException {
        while (true) {
            try {
                return post("/connector/sync", body);
            } catch (IOException | JacksonException error) {
                System.err.println("The request to /connector/sync failed; retrying: " + error);
                Thread.sleep(500);
            }
        }
    }
}
