// Usage: node run_conformance.mjs URL VERSION/SCENARIO...
// Runs the scenarios concurrently in this process, and writes each one's checks under results/VERSION.
import http from "node:http";
import { once } from "node:events";

const [target, ...scenarios] = process.argv.slice(2);
const hub = new URL(target);

// The suite has no option for a key, so this proxy adds the header. It changes nothing else.
const proxy = http.createServer((request, response) => {
  const headers = [...request.rawHeaders, "Authorization", `Bearer ${process.env.REACH_KEY}`];
  const upstream = http.request(hub, { method: request.method, headers }, (reply) => {
    reply.pipe(response.writeHead(reply.statusCode, reply.rawHeaders));
  });
  request.pipe(upstream.on("error", () => response.destroy()));
});
await once(proxy.listen(0, "127.0.0.1"), "listening");

// The suite's only entry point is a command that runs on import and then exits. A query makes each import a new module.
const exit = process.exit.bind(process);
let runningCount = scenarios.length;
process.exit = () => --runningCount || exit(0);
const url = `http://127.0.0.1:${proxy.address().port}${hub.pathname}`;
for (const entry of scenarios) {
  const [version, scenario] = entry.split("/");
  const options = ["--url", url, "--scenario", scenario, "--spec-version", version, "--force", "-o", `results/${version}`];
  process.argv = ["node", "conformance", "server", "--timeout", "120000", ...options];
  await import(`./node_modules/@modelcontextprotocol/conformance/dist/index.js?${entry}`);
}
