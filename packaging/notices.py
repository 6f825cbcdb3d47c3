"""Prints the licences of all that is in the dist file for a target."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

PREFACE = """\
microagent is under the Apache License 2.0, in LICENSE. It carries these programs, which run only in guests:

  Linux    GPL-2.0-only    source/linux has its source and its whole configuration
  BusyBox  GPL-2.0-only    source/busybox has Debian's source, configured by debian/config/pkg/static

BusyBox, and on Linux microagent itself, are linked with the GNU C Library (LGPL-2.1-or-later, in source/glibc).
To link microagent with another, run `make dist` in its source. Each of those archives holds its licence.

It is also made from Rust's standard library (MIT OR Apache-2.0), and from the crates below.
"""


def cargo(*words: str) -> str:
    return subprocess.run(["cargo", *words, "--locked"], stdout=subprocess.PIPE, check=True, text=True).stdout


def linked(package: str, target: str) -> set[tuple[str, ...]]:
    tree = cargo("tree", "--package", package, "--target", target, "--edges=normal,no-proc-macro", "--prefix=none")
    return {tuple(line.split()[:2]) for line in tree.splitlines()}


def main(target: str) -> None:
    wanted = linked("microagent-cli", target) | linked("microagent-init", f"{target.split('-')[0]}-unknown-linux-gnu")
    users: defaultdict[str, list[str]] = defaultdict(list)
    print(PREFACE)
    for crate in json.loads(cargo("metadata", "--format-version=1"))["packages"]:
        if crate["source"] and (crate["name"], f"v{crate['version']}") in wanted:
            print(f"  {crate['name']} {crate['version']}  {crate['license']}  {crate['repository'] or ''}".rstrip())
            for file in sorted(Path(crate["manifest_path"]).parent.rglob("*")):
                if file.is_file() and file.name.upper().startswith(("LICEN", "COPYING", "COPYRIGHT", "NOTICE")):
                    users[file.read_text("utf-8", "replace").strip()].append(crate["name"])
    for text, names in users.items():
        print("", "=" * 80, ", ".join(sorted(set(names))), "=" * 80, text, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
