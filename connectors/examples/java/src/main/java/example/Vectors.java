package example;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.io.IOException;
import tools.jackson.databind.JsonNode;

/** Checks Signing against schemas/vectors.json, and throws AssertionError at the first mismatch. */
public final class Vectors {
    public static void main(String[] arguments) throws IOException {
        JsonNode cases = Worker.JSON.readTree(new File(arguments[0])).required("cases");
        for (JsonNode vector : cases) {
            String key = vector.required("connector_key").asString();
            JsonNode invocation = vector.required("invocation");
            String header = invocation.at("/headers/reach-signature").asString();
            String topic = invocation.required("topic").asString();
            String agentKey = vector.required("agent_key").asString();
            assertEquals(vector.at("/intent/signature"), signRecord(agentKey, vector.required("intent")));
            assertEquals(vector.required("invocation_signature"), signRecord(key, invocation));
            if (!Signing.verifySignature(key, topic, getValue(invocation), header)
                    || Signing.verifySignature(key, topic + "x", getValue(invocation), header)) {
                throw new AssertionError("verifySignature gave the wrong result for the header.");
            }
            String resultKey = Signing.unsealResultKey(key, Worker.JSON.readTree(getValue(invocation)));
            assertEquals(vector.required("result_key"), resultKey);
            assertEquals(vector.required("result_signature"), signRecord(resultKey, vector.required("result")));
        }
        System.out.println(cases.size() + " vectors pass");
    }

    private static byte[] getValue(JsonNode record) {
        return record.required("value").asString().getBytes(UTF_8);
    }

    private static String signRecord(String key, JsonNode record) {
        return Signing.sign(key, record.required("topic").asString(), getValue(record));
    }

    private static void assertEquals(JsonNode expected, String actual) {
        if (!expected.asString().equals(actual)) {
            throw new AssertionError("Expected " + expected + ", but got " + actual);
        }
    }
}
