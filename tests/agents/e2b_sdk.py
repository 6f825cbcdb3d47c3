"""E2B's blocking and asyncio SDKs behind one face, so that each test is written once. It notes what was called."""

import inspect
from collections import defaultdict

import e2b

CALLED = defaultdict(set)
"""The names that have been used, by the class of the object that has them."""


def has_methods(kind):
    modules = ("e2b.sandbox_", "e2b.template_", "e2b.template.main", "e2b_code_interpreter.code_interpreter")
    return kind.__module__.startswith(modules)


class Blocking:
    """Stands for one of the SDK's objects or classes. Calls are made on the portal's loop, if there is one."""

    def __init__(self, target, portal):
        self.target, self.portal = target, portal

    def __getattr__(self, name):
        CALLED[self.target if isinstance(self.target, type) else type(self.target)].add(name)
        return self.wrap(getattr(self.target, name))

    def __call__(self, *args, **options):
        args = [arg.target if isinstance(arg, Blocking) else arg for arg in args]

        async def call():
            result = self.target(*args, **options)
            return await result if inspect.isawaitable(result) else result

        return self.wrap(self.portal.call(call) if self.portal else self.target(*args, **options))

    def wrap(self, value):
        if isinstance(value, list):
            return [self.wrap(item) for item in value]
        return Blocking(value, self.portal) if inspect.isroutine(value) or has_methods(type(value)) else value


class Sdk:
    def __init__(self, portal):
        self.portal, self.is_async = portal, portal is not None
        self.Sandbox, self.Template = self.of(e2b, "Sandbox"), self.of(e2b, "Template")

    def of(self, module, name):
        return Blocking(getattr(module, "Async" * self.is_async + name), self.portal)

    def stream_input(self, part, pid, chunks):
        if not self.is_async:
            return part.stream_input(pid, iter(chunks))
        stream = part.stream_input(pid)
        for chunk in chunks:
            stream.send(chunk)
        stream.close()

    def join(self, chunks):
        async def read():
            return b"".join([chunk async for chunk in chunks])

        return self.portal.call(read) if self.is_async else b"".join(chunks)
