"""Our two servers behind one `call`, and a small one to stand for a private service."""

import base64
import json
import os
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlencode

import jsonschema
import mcp
import pytest
from anyio.from_thread import start_blocking_portal
from sandbox import PROGRAM, TINY


class Refused(Exception):
    def __init__(self, document):
        super().__init__(document)
        assert document["ok"] is False
        assert document["error"].keys() == {"kind", "message", "remediation", "retryable", "correlation_id"}
        self.kind, self.text = document["error"]["kind"], "{message} {remediation}".format(**document["error"])


@contextmanager
def refused(kind, *words):
    with pytest.raises(Refused) as caught:
        yield
    assert caught.value.kind == kind, caught.value
    assert all(word in caught.value.text for word in words), caught.value


class Server(ExitStack):
    """A server that has panicked fails its test, whatever it answered."""

    def __init__(self):
        super().__init__()
        descriptor, self.log_path = tempfile.mkstemp(suffix=".log")
        self.callback(self.check_log)
        self.log = self.enter_context(os.fdopen(descriptor, "w"))

    def stderr(self):
        return Path(self.log_path).read_text()

    def check_log(self):
        print(self.stderr())
        assert "panicked" not in self.stderr()

    def started(self, name, **fields):
        self.call("workspace_create", name=name, **(TINY | fields))
        self.call("workspace_start", name=name)

    def sh(self, name, line, **fields):
        result = self.call("workspace_exec", name=name, command=line, encoding="utf-8", **fields)
        assert result["exit_code"] == 0, result
        return result["stdout"]


class Mcp(Server):
    def __init__(self, flags, transport=None, timeout=None):
        super().__init__()
        self.portal = self.enter_context(start_blocking_portal())
        program = mcp.StdioServerParameters(command=PROGRAM, args=["serve", "mcp", *flags], env=dict(os.environ))
        client = mcp.Client(transport or mcp.stdio_client(program, errlog=self.log), read_timeout_seconds=timeout)
        self.client = self.enter_context(self.portal.wrap_async_context_manager(client))

    def begin(self, tool, fields, **options):
        return self.portal.start_task_soon(partial(self.client.call_tool, tool, fields, **options))

    def call(self, tool, /, **fields):
        """The client checks each result against the tool's schema."""
        answer = self.begin(tool, fields).result()
        assert json.loads(answer.content[0].text) == answer.structured_content
        if answer.is_error:
            raise Refused(answer.structured_content)
        return answer.structured_content["result"]


class Http(Server):
    def __init__(self, flags):
        super().__init__()
        flags = flags if {"--socket", "--port"} & set(flags) else ["--port", "0", *flags]
        command = [PROGRAM, "serve", "http", *flags]
        self.process = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self.log))
        self.callback(self.process.terminate)
        ready = json.loads(self.process.stdout.readline())
        self.url, self.token_file = ready["url"], Path(ready["token_file"])
        self.token = self.token_file.read_text("utf-8-sig").strip()
        self.address = self.url.removeprefix("http://")

    def send(self, method, path, body=None, **headers):
        """Returns the connection, whose answer has yet to be read."""
        connection = HTTPConnection(self.address)
        self.callback(connection.close)
        headers = {"Authorization": f"Bearer {self.token}"} | headers
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, body, {name: value for name, value in headers.items() if value is not None})
        return connection

    def request(self, method, path, body=None, **headers):
        connection = self.send(method, path, body, **headers)
        response = connection.getresponse()
        response.body = response.read()
        connection.close()
        return response

    def raw(self, text):
        connection = self.enter_context(socket.create_connection(self.address.split(":")))
        connection.sendall(text.format(head=f"Host: localhost\r\nAuthorization: Bearer {self.token}").encode())
        return connection

    @cached_property
    def document(self):
        return json.loads(self.request("GET", "/v1/openapi.json").body)

    @property
    def routes(self):
        paths = self.document["paths"]
        return [(method.upper(), path, route) for path in paths for method, route in paths[path].items()]

    def call(self, tool, /, **fields):
        """Checks each result against the route's schema, since few of a fuzzer's calls get as far as a result."""
        method, path, route = next(one for one in self.routes if one[2].get("operationId") == tool)
        for part, field in [
            ("name", "name" if "name" in fields else "source"),
            ("tag", "tag"),
            ("output", "output"),
            ("id", "id"),
        ]:
            if f"{{{part}}}" in path:
                path = path.replace(f"{{{part}}}", fields.pop(field))
        if method != "POST":
            path, fields = f"{path}?{urlencode(fields, doseq=True)}", None
        response = self.request(method, path, fields)
        if response.status != 200:
            raise Refused(json.loads(response.body))
        result, schema = json.loads(response.body), route["responses"]["200"]["content"]["application/json"]["schema"]
        jsonschema.Draft202012Validator(schema | {"components": self.document["components"]}).validate(result)
        return result


class E2b(Server):
    """The variables that it prints are set for as long as it runs."""

    def __init__(self, *flags):
        super().__init__()
        command = [PROGRAM, "serve", "e2b", "--port", "0", *flags]
        self.process = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self.log))
        self.callback(self.process.terminate)
        ready = json.loads(self.process.stdout.readline())
        self.url, self.key = ready["E2B_API_URL"], ready["E2B_API_KEY"]
        patch = self.enter_context(pytest.MonkeyPatch.context())
        for name in "E2B_API_URL", "E2B_SANDBOX_URL", "E2B_API_KEY":
            patch.setenv(name, ready[name])


def peak_memory(process):
    """The most bytes that it has had resident."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) << 10


def events(response):
    """The server-sent events of a response, with their data decoded."""
    for line in response:
        if line.startswith(b"event: "):
            name, data = line.split()[1].decode(), response.readline().removeprefix(b"data: ")
            yield name, base64.b64decode(data) if name.startswith("std") else json.loads(data)


class Recorder(ThreadingHTTPServer):
    """Gives every request one answer, and keeps each one's headers."""

    def __init__(self, status=200, headers=None):
        self.seen = seen = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                seen.append(self.headers)
                self.send_response(status)
                for name, value in {"Content-Length": "0", **(headers or {})}.items():
                    self.send_header(name, value)
                self.end_headers()

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
