package example;

import java.util.HashMap;
import java.util.Map;
import tools.jackson.databind.JsonNode;
import tools.jackson.databind.node.ObjectNode;

/** The tools of service.json. Replace the in-memory map with calls to your backend. */
public final class Points {
    private final Map<String, Long> balances = new HashMap<>();

    public static void main(String[] arguments) throws InterruptedException {
        new Worker("1.0.0", new Points()::runTool).serve();
    }

    private ObjectNode runTool(String tool, JsonNode params) {
        String customer = params.path("customer").asString();
        return switch (tool) {
            case "points.balance" -> buildSuccess(balances.getOrDefault(customer, 0L));
            case "points.award" -> buildSuccess(balances.merge(customer, params.path("points").asLong(), Long::sum));
            default -> Worker.buildFailure("failed", "unknown_tool", "This connector has no tool " + tool + ".");
        };
    }

    private static ObjectNode buildSuccess(long points) {
        ObjectNode outcome = Worker.JSON.createObjectNode().put("status", "ok");
        outcome.putObject("payload").put("points", points);
        return outcome;
    }
}
