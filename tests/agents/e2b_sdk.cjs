// `e2b_sdk.cjs CLIENTS MANUAL` tests E2B's JavaScript SDK against the server that the environment names.

const assert = require("node:assert/strict");
const fs = require("node:fs");
const os = require("node:os");
const { after, before, test } = require("node:test");
const { setTimeout: sleep } = require("node:timers/promises");

const [clients, manual] = process.argv.slice(2);
const e2b = require("node:module").createRequire(`${clients}/`)("e2b");
const { Sandbox, Template } = e2b;
const isSoak = "MICROAGENT_SOAK" in process.env;
const soakTest = isSoak ? test : () => {};
const patient = { timeoutMs: 0 };

// Each public method that the SDK's declarations list, as `Class.method`, until it has been called.
const uncalled = new Set();
const declarations = fs.readFileSync(`${clients}/node_modules/e2b/dist/index.d.ts`, "utf8");

function observe(name, holder, isStatic = false) {
  const body = declarations.split(new RegExp(`^declare class ${name}\\b`, "m"))[1].split(/^}/m)[0];
  for (const [, prefix, method] of body.matchAll(/^ {2}(static )?(\w+)[(<]/gm)) {
    const original = holder[method];
    if (Boolean(prefix) !== isStatic || method === "constructor" || original.isObserved) continue;
    uncalled.add(`${name}.${method}`);
    holder[method] = function (...args) {
      uncalled.delete(`${name}.${method}`);
      return original.apply(this, args);
    };
    holder[method].isObserved = true;
  }
}

const observed = (name, object) => (observe(name, Object.getPrototypeOf(object)), object);
const sh = async (box, line, options) => (await box.commands.run(line, { ...patient, ...options })).stdout;
const bytes = (text) => new TextEncoder().encode(text);

async function eventually(condition) {
  for (const started = Date.now(); !(await condition()); await sleep(50)) {
    assert(Date.now() - started < 1_500_000, `gave up waiting until ${condition}`);
  }
}

let box;
before(async () => {
  for (const name of ["SandboxApi", "Sandbox"]) observe(name, Sandbox, true);
  observe("Sandbox", Sandbox.prototype);
  observe("TemplateBase", e2b.TemplateBase, true);
  observe("TemplateBase", e2b.TemplateBase.prototype);
  box = await Sandbox.create({ timeoutMs: 3_000_000, envs: { SHARED: "yes" }, metadata: { "k é": "a&b=%" } });
  Object.entries({ Commands: box.commands, Filesystem: box.files, Pty: box.pty, Git: box.git }).forEach((pair) => observed(...pair));
});
after(() => box.kill());

test("commands run, fail, take input and are killed", async () => {
  assert.equal(await sh(box, "whoami; echo $SHARED $OWN", { envs: { OWN: "é" } }), "user\nyes é\n");
  assert.equal((await sh(box, "head -c 3000000 /dev/zero")).length, 3_000_000);
  await assert.rejects(sh(box, "exit 7"), (error) => error instanceof e2b.CommandExitError && error.exitCode === 7);
  await assert.rejects(sh(box, "sleep 600", { timeoutMs: 1000 }), e2b.TimeoutError);

  const start = (line) => box.commands.run(line, { background: true, stdin: true, ...patient });
  const first = observed("CommandHandle", await start("cat"));
  await first.disconnect();
  assert((await box.commands.list()).some(({ pid, args }) => pid === first.pid && args.at(-1) === "cat"));
  const again = await box.commands.connect(first.pid, patient);
  await again.sendStdin("typed");
  await again.closeStdin();
  assert.equal((await again.wait()).stdout, "typed");
  assert((await (await start("cat")).kill()) && !(await box.commands.kill(first.pid)));
});

// Only the releases for Node.js 22 have these calls.
(declarations.includes("class CommandInputHandle") ? test : () => {})("input is streamed to a command and to a terminal", async () => {
  let shown = "";
  const command = await box.commands.run("head -n 2", { background: true, stdin: true, ...patient });
  const terminal = await box.pty.create({ cols: 80, rows: 24, onData: (data) => (shown += Buffer.from(data)), ...patient });
  for (const [part, { pid }] of [[box.commands, command], [box.pty, terminal]]) {
    const input = observed("CommandInputHandle", part.streamInput(pid, patient));
    await input.send("echo $((40 + 2))\n");
    await input.send(bytes("exit\n"));
    await input.close();
  }
  assert.equal((await command.wait()).stdout, "echo $((40 + 2))\nexit\n");
  await terminal.wait();
  assert.match(shown, /42/);
});

test("a terminal is typed in, resized, rejoined and killed", async () => {
  let shown = "";
  const options = { cols: 80, rows: 24, onData: (data) => (shown += Buffer.from(data)), ...patient };
  const first = await box.pty.create(options);
  await first.disconnect();
  const terminal = await box.pty.connect(first.pid, options);
  await box.pty.resize(first.pid, { cols: 100, rows: 30 });
  await box.pty.sendInput(first.pid, bytes("stty size; exit\n"));
  await terminal.wait();
  assert.match(shown, /30 100/);
  assert(await box.pty.kill((await box.pty.create(options)).pid));
});

test("files are written, read, watched, moved and removed", async () => {
  const { files } = box;
  const events = [];
  assert((await files.makeDir("js")) && !(await files.makeDir("js")));
  const watch = observed("WatchHandle", await files.watchDir("js", (event) => events.push(event), patient));
  await files.write("js/é", "text", { gzip: true, metadata: { kind: "a" } });
  await files.writeFiles([{ path: 'js/q"1', data: "" }, { path: "js/sub/2", data: new Blob(["2"]) }]);
  await eventually(() => events.some(({ type, name }) => type === "write" && name === "é"));
  await watch.stop();

  assert.deepEqual([await files.read("js/é"), await files.read('js/q"1')], ["text", ""]);
  assert.deepEqual(await files.read("js/sub/2", { format: "bytes" }), bytes("2"));
  assert.equal(await new Response(await files.read("js/é", { format: "stream" })).text(), "text");
  assert.deepEqual((await files.list("js", { depth: 2 })).map(({ name }) => name), ['q"1', "sub", "2", "é"]);
  const { size, owner, metadata } = await files.getInfo((await files.rename("js/é", "js/e")).path);
  assert.deepEqual([size, owner, metadata], [4, "user", { kind: "a" }]);

  assert((await fetch(await box.uploadUrl("js/signed"), { method: "POST", body: bytes("sent") })).ok);
  assert.equal(await (await fetch(await box.downloadUrl("js/signed"))).text(), "sent");
  await files.remove("js");
  assert(!(await files.exists("js")));
  await assert.rejects(files.read("js/e"), e2b.FileNotFoundError);
});

soakTest("git works through commands", async () => {
  const [{ git }, path] = [box, "/tmp/repo"];
  await git.init("/tmp/remote", { bare: true, initialBranch: "main" });
  await git.init(path, { initialBranch: "main" });
  await git.configureUser("A", "a@example.test");
  await git.setConfig("test.key", "value");
  await box.files.write(`${path}/file`, "1");
  await git.add(path);
  await git.commit(path, "first");
  await git.remoteAdd(path, "origin", "/tmp/remote");
  await git.push(path, { remote: "origin", branch: "main" });
  await git.clone("/tmp/remote", { path: "/tmp/copy" });
  await git.pull("/tmp/copy");
  await git.createBranch(path, "other");
  await git.checkoutBranch(path, "main");
  assert.deepEqual((await git.branches(path)).branches, ["main", "other"]);
  await git.deleteBranch(path, "other");
  await box.files.write(`${path}/file`, "2");
  assert(!(await git.status(path)).isClean);
  await git.restore(path, { paths: ["file"] });
  await git.reset(path, { mode: "hard" });
  await git.dangerouslyAuthenticate({ username: "name", password: "password", host: "example.test" });
  assert.deepEqual([await git.getConfig("test.key"), await git.remoteGet(path, "origin")], ["value", "/tmp/remote"]);
  assert.equal(await sh(box, `cat ${path}/file /tmp/copy/file`), "11");
});

test("a sandbox is listed, paused, copied and ended", async () => {
  const listed = await Sandbox.list({ query: { metadata: { "k é": "a&b=%" } } }).nextItems();
  assert.deepEqual(listed.map(({ sandboxId }) => sandboxId), [box.sandboxId]);
  assert.match(box.getHost(80), /^80-\w+\.localhost:\d+$/);
  assert((await box.getMetrics())[0].memUsed > 0);

  const small = await Sandbox.create("small");
  await small.files.write("file", "kept");
  await small.setTimeout(1_000_000);
  await small.updateNetwork({ denyOut: [e2b.ALL_TRAFFIC] });
  assert.deepEqual((await small.getInfo()).network.denyOut, [e2b.ALL_TRAFFIC]);
  assert((await small.pause()) && !(await small.betaPause()) && !(await Sandbox.betaPause(small.sandboxId)));
  assert.equal((await Sandbox.getFullInfo(small.sandboxId)).state, "paused");
  assert(await (await small.connect()).isRunning());

  await Sandbox.setTimeout(small.sandboxId, 1_000_000);
  await Sandbox.updateNetwork(small.sandboxId, {});
  assert.equal((await Sandbox.getMetrics(small.sandboxId))[0].cpuCount, 2);

  const named = await Sandbox.createSnapshot(small.sandboxId, { name: "named" });
  assert.deepEqual(await Sandbox.listSnapshots({ name: "named" }).nextItems(), [named]);
  assert(await Sandbox.deleteSnapshot(named.snapshotId));
  const { snapshotId } = await small.createSnapshot();
  assert.deepEqual((await small.listSnapshots().nextItems()).map((found) => found.snapshotId), [snapshotId]);
  const children = [await small.fork(), isSoak ? await Sandbox.fork(small.sandboxId) : [], await Sandbox.create(snapshotId)].flat();
  for (const child of children) {
    assert.equal(await (await Sandbox.connect(child.sandboxId)).files.read("file"), "kept");
    await child.kill();
  }
  assert((await Sandbox.deleteSnapshot(snapshotId)) && (await Sandbox.kill(small.sandboxId)) && !(await small.isRunning()));
  await assert.rejects(sh(small, "true"), (error) => [e2b.SandboxNotFoundError, e2b.TimeoutError].some((kind) => error instanceof kind));
  await assert.rejects(Sandbox.connect(small.sandboxId), e2b.SandboxNotFoundError);
  await assert.rejects(Sandbox.create({ apiKey: `e2b_${"0".repeat(40)}` }), e2b.AuthenticationError);
  await assert.rejects(Sandbox.create({ network: { rules: { "a.test": [] } } }), /not support `rules`/);
});

soakTest("a template is built, tagged and started", async () => {
  const context = fs.mkdtempSync(`${os.tmpdir()}/context-`);
  fs.writeFileSync(`${context}/fake`, "#!/bin/sh\necho ${0##*/} >> /tmp/calls\n");
  let template = Template({ fileContextPath: context }).fromBaseImage().skipCache();
  template = template.copy("fake", "/tmp/", { mode: 0o755 }).copyItems([{ src: "fake", dest: "x" }]);
  for (const program of ["pip", "npm", "bun", "apt-get"]) {
    template = template.makeSymlink("/tmp/fake", `/usr/local/sbin/${program}`, { user: "root" });
  }
  template = template.runCmd(["install -m 666 /dev/null /tmp/calls", "git init -q /tmp/origin"]).setWorkdir("/app");
  template = template.pipInstall("a").npmInstall("b").bunInstall("c").aptInstall("d").gitClone("/tmp/origin", "y");
  template = template.makeDir("z").rename("y", "z/y").remove("/home/user/x").setUser("root").setEnvs({ A: "b" });
  template = template.setStartCmd("touch /up", e2b.waitForFile("/up"));
  assert.match((await Template.toJSON(template)) + Template.toDockerfile(template), /pip install a.*FROM/s);
  const built = await Template.build(template, "js:v1");

  const other = await Template.buildInBackground(Template().fromTemplate("small").setReadyCmd("true"), "js");
  await eventually(async () => (await Template.getBuildStatus(other)).status === "ready");
  assert.equal((await Template.assignTags("js:v1", ["default", "old"])).buildId, built.buildId);
  await Template.removeTags("js", "old");
  assert.deepEqual((await Template.getTags("js")).map(({ tag }) => tag), ["default", "v1"]);
  const started = await Sandbox.create("js");
  assert.equal(await sh(started, "echo $A $(cat /tmp/calls; ls -d /up z/y)"), "b pip npm bun apt-get apt-get /up z/y\n");
  await started.kill();

  const failing = Template().fromDockerfile("FROM local/busybox\nRUN exit 3");
  await assert.rejects(Template.build(failing, "js"), e2b.BuildError);
  await assert.rejects(Template.build(Template().fromImage("a.test/b", { username: "c", password: "d" }), "js"), /fromImageRegistry/);
  assert((await Template.exists("js")) && (await Sandbox.deleteSnapshot("js")) && !(await Template.aliasExists("js")));
});

soakTest("every public method has been called, or has a row in the manual", () => {
  const rows = fs.readFileSync(manual, "utf8").split("## What is not supported")[1].split("\n## ")[0];
  const excused = rows.match(/`.*?`/g).join(" ").replaceAll("_", "").toLowerCase().match(/\w+/g);
  assert.deepEqual([...uncalled].filter((name) => !excused.includes(name.split(".")[1].toLowerCase())), []);
});
