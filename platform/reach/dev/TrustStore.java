import java.nio.file.Path;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;

/** Writes to standard output a trust store with the JDK's CA certificates and those on standard input. */
public class TrustStore {
    public static void main(String[] arguments) throws Exception {
        char[] password = arguments[0].toCharArray();
        Path bundledStore = Path.of(System.getProperty("java.home"), "lib", "security", "cacerts");
        KeyStore store = KeyStore.getInstance(bundledStore.toFile(), password);
        for (var certificate : CertificateFactory.getInstance("X.509").generateCertificates(System.in)) {
            store.setCertificateEntry("system-" + store.size(), certificate);
        }
        store.store(System.out, password);
        System.out.flush();
    }
}
