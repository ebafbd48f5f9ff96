package shop;

import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.locks.LockSupport;
import org.apache.dubbo.config.ApplicationConfig;
import org.apache.dubbo.config.ProtocolConfig;
import org.apache.dubbo.config.RegistryConfig;
import org.apache.dubbo.config.ServiceConfig;
import org.apache.dubbo.config.bootstrap.DubboBootstrap;
import org.apache.dubbo.remoting.http12.HttpRequest;
import org.apache.dubbo.rpc.RpcContext;
import org.apache.dubbo.rpc.RpcException;

/** Behaves like the other protocols' test backends. */
public class Provider implements Stock {
    private static final Map<String, Integer> ERROR_CODES = Map.of(
            "FORBIDDEN", RpcException.FORBIDDEN_EXCEPTION,
            "AUTHORIZATION", RpcException.AUTHORIZATION_EXCEPTION,
            "LIMIT_EXCEEDED", RpcException.LIMIT_EXCEEDED_EXCEPTION,
            "TIMEOUT", RpcException.TIMEOUT_EXCEPTION,
            "METHOD_NOT_FOUND", RpcException.METHOD_NOT_FOUND,
            "SERIALIZATION", RpcException.SERIALIZATION_EXCEPTION);
    private final Map<String, Integer> seen = new ConcurrentHashMap<>();

    public Map<String, Object> lookup(String sku) {
        int times = seen.merge(sku, 1, Integer::sum);
        if (sku.startsWith("refuse")) throw new IllegalArgumentException("No such product");
        if (sku.startsWith("crash") && times == 1) throw new IllegalStateException("Disk on fire");
        if (sku.startsWith("commit:") && times == 1) throw new RpcException(ERROR_CODES.get(sku.split(":")[1]), "Late");
        if (sku.startsWith("slow")) LockSupport.parkNanos(600_000_000L);
        Map<String, Object> reply = new HashMap<>(Map.of("sku", sku, "available", 0, "cost", 7, "seen", times));
        reply.put("key", RpcContext.getServerAttachment().getAttachment("idempotency-key"));
        reply.put("trace", RpcContext.getServerAttachment().getAttachment("traceparent"));
        reply.put("login", RpcContext.getServiceContext().getRequest(HttpRequest.class).header("authorization"));
        return reply;
    }

    public String label(String sku, int quantity) {
        return quantity + " x " + sku;
    }

    public int count(Line line) {
        return line.quantity;
    }

    public Values echo(Values values) {
        return values;
    }

    public static void main(String[] args) throws Exception {
        ApplicationConfig application = new ApplicationConfig("stock");
        application.setQosEnable(false);
        ServiceConfig<Stock> service = new ServiceConfig<>();
        service.setInterface(Stock.class);
        service.setRef(new Provider());
        service.setVersion("1.0.0");
        service.setGroup("shop");
        DubboBootstrap.getInstance()
                .application(application)
                .registry(new RegistryConfig(RegistryConfig.NO_AVAILABLE))
                .protocol(new ProtocolConfig("tri", Integer.parseInt(args[0])))
                .service(service)
                .start();
        System.out.println("READY");
        System.in.read(); // Ends with the test that started it, however that ends.
        Runtime.getRuntime().halt(0);
    }
}
