// `mcp_client.cjs CLIENTS PROGRAM` or `… CLIENTS URL TOKEN` prints the output of one command, through the official client.

const [clients, where, token] = process.argv.slice(2);
const load = (name) => require("node:module").createRequire(`${clients}/`)(`@modelcontextprotocol/sdk/client/${name}.js`);

async function main() {
  const client = new (load("index").Client)({ name: "test", version: "1" });
  const requestInit = { headers: { Authorization: `Bearer ${token}` } };
  await client.connect(
    token
      ? new (load("streamableHttp").StreamableHTTPClientTransport)(new URL(where), { requestInit })
      : new (load("stdio").StdioClientTransport)({ command: where, args: ["serve", "mcp"], env: process.env }),
  );
  const { tools } = await client.listTools();
  const fields = { image: "local/busybox", profile: "tiny", command: "echo hi" };
  let answer = (await client.callTool({ name: tools[0].name, arguments: fields })).structuredContent;
  while (answer.running) {
    answer = (await client.callTool({ name: "call_wait", arguments: { id: answer.running.id } })).structuredContent;
  }
  process.stdout.write(answer.result.result.stdout);
  await client.close();
}

main();
