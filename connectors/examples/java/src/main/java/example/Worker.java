package example;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.UUID;
import java.util.concurrent.ExecutionException;
import java.util.function.BiFunction;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import tools.jackson.core.JacksonException;
import tools.jackson.databind.JsonNode;
import tools.jackson.databind.ObjectMapper;
import tools.jackson.databind.cfg.JsonNodeFeature;
import tools.jackson.databind.json.JsonMapper;
import tools.jackson.databind.node.ObjectNode;

/** Implements the connector protocol, one call at a time, for tools that take much less time than a lease. */
final class Worker {
    static final ObjectMapper JSON =
            JsonMapper.builder().enable(JsonNodeFeature.USE_BIG_DECIMAL_FOR_FLOATS).build(); // A double would round.

    private final String key = Objects.requireNonNull(System.getenv("REACH_KEY"), "Set REACH_KEY.");
    private final Hub hub = new Hub(getSetting("REACH_URL", "http://127.0.0.1:9090"), key);
    private final String id = "java-" + UUID.randomUUID();
    private final String version;
    private final BiFunction<String, JsonNode, ObjectNode> tools;
    private volatile JsonNode allocation = JSON.createObjectNode();
    private volatile boolean busy;
    private volatile boolean stopping;

    /**
     * `tools` takes a tool id and its parameters, and returns an outcome. For a write, return `ok` only on proof of
     * success, `failed` only on proof that nothing changed, and otherwise `unknown`.
     */
    Worker(String version, BiFunction<String, JsonNode, ObjectNode> tools) {
        this.version = version;
        this.tools = tools;
    }

    static ObjectNode buildFailure(String status, String code, String message) {
        ObjectNode outcome = JSON.createObjectNode().put("status", status);
        outcome.putObject("error").put("code", code).put("message", message);
        return outcome;
    }

    /** Serves until SIGTERM, and then finishes the current call. */
    void serve() throws InterruptedException {
        String environment = getSetting("REACH_ENVIRONMENT", "");
        String prefix = environment.isEmpty() ? "reach." : environment + ".reach.";
        String service = key.split("\\.")[2];
        Map<String, Object> kafkaSettings = buildKafkaSettings(prefix);
        Map<String, Object> consumerSettings = new HashMap<>(kafkaSettings);
        consumerSettings.putAll(Map.of(
                "group.id", prefix + "connector." + service + "." + version,
                "auto.offset.reset", "earliest",
                "max.poll.records", 1, // An auto-commit covers only earlier polls, which are fully processed.
                "session.timeout.ms", 6000,
                "heartbeat.interval.ms", 500));
        Thread servingThread = Thread.currentThread();
        Thread heartbeatThread = new Thread(this::sendHeartbeats);
        heartbeatThread.setDaemon(true);
        heartbeatThread.start();
        Runtime.getRuntime().addShutdownHook(new Thread(() -> stop(servingThread)));
        // Closing the consumer commits too, so a failure must skip it.
        var consumer = new KafkaConsumer<>(consumerSettings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        var producer = new KafkaProducer<>(kafkaSettings, new ByteArraySerializer(), new ByteArraySerializer());
        while (!stopping) {
            busy = true;
            if (allocation.path("slots").asInt() == 0 || allocation.path("standby").asBoolean()) {
                busy = false;
                consumer.unsubscribe(); // Reassigns its partitions to workers that have slots.
                Thread.sleep(100);
                continue;
            }
            if (consumer.subscription().isEmpty()) {
                consumer.subscribe(List.of(prefix + "invocations." + service));
            }
            for (var record : consumer.poll(Duration.ofMillis(200))) {
                try {
                    handleInvocation(record, producer);
                } catch (JacksonException | IllegalArgumentException error) {
                    System.err.println("Skipped offset " + record.offset() + ": " + error.getClass());
                } catch (ExecutionException error) {
                    System.err.println("Kafka refused a result, so its call will time out: " + error.getCause());
                }
            }
        }
        consumer.close();
        producer.close();
        heartbeatThread.interrupt();
        heartbeatThread.join();
        sendHeartbeat(true);
    }

    private Map<String, Object> buildKafkaSettings(String prefix) {
        String brokers = getSetting("REACH_KAFKA", "127.0.0.1:9092");
        Map<String, Object> settings = new HashMap<>(Map.of("bootstrap.servers", brokers, "client.id", id));
        if (Boolean.parseBoolean(getSetting("REACH_KAFKA_SCRAM", "false"))) {
            String user = prefix + String.join(".", List.of(key.split("\\.")).subList(1, 4));
            String login =
                    "org.apache.kafka.common.security.scram.ScramLoginModule required username='%s' password='%s';";
            settings.putAll(Map.of(
                    "security.protocol", "SASL_SSL",
                    "sasl.mechanism", "SCRAM-SHA-512",
                    "sasl.jaas.config", login.formatted(user, Signing.deriveKafkaPassword(key))));
            String caFile = getSetting("REACH_CA_FILE", "");
            if (!caFile.isEmpty()) {
                settings.putAll(Map.of("ssl.truststore.type", "PEM", "ssl.truststore.location", caFile));
            }
        }
        return settings;
    }

    private void handleInvocation(ConsumerRecord<byte[], byte[]> record, KafkaProducer<byte[], byte[]> producer)
            throws InterruptedException, ExecutionException {
        String signature = getHeader(record, "reach-signature");
        if (record.value() == null || !Signing.verifySignature(key, record.topic(), record.value(), signature)) {
            return;
        }
        JsonNode invocation = JSON.readTree(record.value());
        JsonNode call = invocation.required("call");
        JsonNode target = invocation.required("target");
        boolean isExpired = System.currentTimeMillis() / 1000.0 > call.required("deadline").asDouble();
        if (isExpired || !target.required("service_version").asString().equals(version)) {
            return;
        }
        if (invocation.path("claim").asBoolean()) {
            claimAndRun(call, target, Map.of("invocation", new String(record.value(), UTF_8), "signature", signature));
        } else if (target.required("effect").asString().equals("read")) {
            producer.send(buildResultRecord(invocation, runTool(target))).get();
        }
    }

    private void claimAndRun(JsonNode call, JsonNode target, Map<String, String> ticket) throws InterruptedException {
        String nonce = UUID.randomUUID().toString();
        Object claim = Map.of("worker", id, "claims", List.of(Map.of("ticket", ticket, "nonce", nonce)));
        JsonNode lease;
        long requestedAt;
        do { // A response that took longer than the lease is stale, so claim again.
            requestedAt = System.nanoTime();
            lease = hub.syncClaims(claim).path("leases").path(nonce);
            if (!lease.path("order").asString().equals("run")) {
                return;
            }
        } while ((System.nanoTime() - requestedAt) / 1e9 >= lease.path("lease_s").asDouble());
        Object report = Map.of("reach_id", call.required("reach_id"), "nonce", nonce, "outcome", runTool(target));
        hub.syncClaims(Map.of("worker", id, "reports", List.of(report)));
    }

    private ObjectNode runTool(JsonNode target) throws InterruptedException {
        double rate = allocation.path("rate_per_s").asDouble();
        if (rate > 0) {
            Thread.sleep((long) Math.ceil(1000 / rate));
        }
        try {
            return Objects.requireNonNull(tools.apply(target.path("tool").asString(), target.path("params")));
        } catch (Exception | LinkageError | StackOverflowError | AssertionError error) {
            // The tool may have committed before it threw, so only the tool itself can report a write as failed.
            boolean mayHaveWritten = target.path("effect").asString().equals("write");
            String status = mayHaveWritten ? "unknown" : "failed";
            return buildFailure(status, "tool_exception", error.getClass().getSimpleName());
        }
    }

    private ProducerRecord<byte[], byte[]> buildResultRecord(JsonNode invocation, ObjectNode result) {
        JsonNode call = invocation.required("call");
        for (String name : List.of("id", "reach_id", "agent", "digest", "tool", "version", "session", "attempt")) {
            result.set(name, call.get(name));
        }
        result.put("final", true).set("intent_time", call.get("time"));
        if (call.has("identity")) {
            result.put("identity_key", Signing.computeIdentityKey(call.get("identity")));
        }
        String topic = invocation.required("reply_to").asString();
        byte[] value = JSON.writeValueAsBytes(result);
        var record = new ProducerRecord<>(topic, call.required("id").asString().getBytes(UTF_8), value);
        String signature = Signing.sign(Signing.unsealResultKey(key, invocation), topic, value);
        record.headers()
                .add("reach-signature", signature.getBytes(UTF_8))
                .add("reach-key-id", call.required("key_id").asString().getBytes(UTF_8))
                .add("traceparent", call.path("traceparent").asString().getBytes(UTF_8));
        return record;
    }

    private void sendHeartbeats() {
        try {
            while (true) {
                sendHeartbeat(false);
                Thread.sleep((long) (allocation.path("heartbeat_s").asDouble(1) * 1000));
            }
        } catch (InterruptedException _) {
            // The worker is shutting down.
        }
    }

    private void sendHeartbeat(boolean leaving) throws InterruptedException {
        int holding = leaving ? 0 : Math.max(allocation.path("slots").asInt(), busy ? 1 : 0);
        try {
            allocation = hub.post(
                    "/connector/heartbeat",
                    Map.of("worker", id, "version", version, "holding", holding, "leaving", leaving));
        } catch (Hub.KeyRejectedException _) {
            System.err.println("The hub rejected REACH_KEY; accepting no calls.");
            allocation = JSON.createObjectNode();
        } catch (IOException | JacksonException error) {
            System.err.println("The heartbeat failed; keeping the last slot allocation: " + error);
        }
    }

    private void stop(Thread servingThread) {
        stopping = true;
        try {
            servingThread.join(10_000);
        } catch (InterruptedException _) {
            Thread.currentThread().interrupt();
        }
    }

    private static String getHeader(ConsumerRecord<?, ?> record, String name) {
        Header header = record.headers().lastHeader(name);
        return header == null || header.value() == null ? "" : new String(header.value(), UTF_8);
    }

    private static String getSetting(String name, String defaultValue) {
        return System.getenv().getOrDefault(name, defaultValue);
    }
}
