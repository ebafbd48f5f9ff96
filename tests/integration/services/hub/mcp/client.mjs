// Usage: node client.mjs URL SERVICE VESSEL RELEASE_PATH
import { writeFileSync } from "node:fs";
import { basename } from "node:path";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { TasksClientExtension } from "@modelcontextprotocol/client/ext/tasks";

const [url, service, vessel, releasePath] = process.argv.slice(2);

async function connectClient(options) {
  const client = new Client({ name: "test", version: "1.0.0" }, options);
  const requestInit = { headers: { Authorization: `Bearer ${process.env.REACH_KEY}` } };
  await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit }));
  return client;
}

const buildCall = (callArguments) => ({ name: "call_tool", arguments: callArguments });

const defaultClient = await connectClient();
const { tools } = await defaultClient.listTools();
const greeting = await defaultClient.callTool(buildCall({ tool: "greet", params: { name: "Ann" } }));

const tasks = new TasksClientExtension();
const capabilities = { elicitation: { form: {} } };
const client = await connectClient({ capabilities, extensions: [tasks], versionNegotiation: { mode: "auto" } });
client.setRequestHandler("elicitation/create", () => ({ action: "accept", content: { tool: `${service}.moor` } }));
await client.listTools(); // The client then checks each result against its output schema.
const confirmed = await tasks.callTool(buildCall({ text: "moor the vessel at the quay", params: { vessel } }));
const started = await tasks.callTool(buildCall({ tool: `${service}.export`, params: { name: basename(releasePath) } }));
const task = await tasks.waitFor(started.task.taskId, { onUpdate: () => writeFileSync(releasePath, "") });

console.log(
  JSON.stringify({
    tools: tools.map((tool) => tool.name),
    greeting: greeting.structuredContent.payload,
    confirmed: confirmed.result.structuredContent,
    task,
  }),
);
await Promise.all([defaultClient.close(), client.close()]);
