package example;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.math.BigInteger;
import java.security.GeneralSecurityException;
import java.security.MessageDigest;
import java.util.Arrays;
import java.util.HexFormat;
import javax.crypto.Mac;
import javax.crypto.spec.SecretKeySpec;
import tools.jackson.databind.JsonNode;

/** All the cryptography that a connector needs. */
final class Signing {
    private Signing() {}

    /** Returns the hex HMAC-SHA256 of firstLine, a newline and body. For a record, firstLine is its topic. */
    static String sign(String key, String firstLine, byte[] body) {
        return computeHmac(key, firstLine + "\n", body);
    }

    static String deriveKafkaPassword(String key) {
        return computeHmac(key, "kafka password", new byte[0]);
    }

    /** Returns the digest that identifies a call's verified user in its result. */
    static String computeIdentityKey(JsonNode identity) {
        String user = identity.required("issuer").asString() + "\n" + identity.required("subject").asString();
        try {
            return HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(user.getBytes(UTF_8)), 0, 16);
        } catch (GeneralSecurityException error) {
            throw new IllegalStateException(error);
        }
    }

    private static String computeHmac(String key, String prefix, byte[] body) {
        try {
            Mac mac = Mac.getInstance("HmacSHA256");
            mac.init(new SecretKeySpec(key.getBytes(UTF_8), "HmacSHA256"));
            mac.update(prefix.getBytes(UTF_8));
            return HexFormat.of().formatHex(mac.doFinal(body));
        } catch (GeneralSecurityException error) {
            throw new IllegalStateException(error);
        }
    }

    /** Returns true if header, which has one signature for each of the service's keys, has a valid one for key. */
    static boolean verifySignature(String key, String topic, byte[] value, String header) {
        byte[] expected = sign(key, topic, value).getBytes(UTF_8);
        return Arrays.stream(header.split(","))
                .anyMatch(signature -> MessageDigest.isEqual(expected, signature.getBytes(UTF_8)));
    }

    /** Decrypts the per-call key that signs the result of the invocation. */
    static String unsealResultKey(String key, JsonNode invocation) {
        JsonNode call = invocation.required("call");
        String context = String.join(
                "\n",
                call.required("reach_id").asString(),
                call.required("digest").asString(),
                call.required("key_id").asString());
        String sealed = invocation.required("sealed_keys").required(key.split("\\.")[3]).asString();
        BigInteger pad = new BigInteger(sign(key, "seal", context.getBytes(UTF_8)), 16);
        return String.format("%064x", pad.xor(new BigInteger(sealed, 16)));
    }
}
