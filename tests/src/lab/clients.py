"""What a guest in the lab runs. Modules that are slow to load are loaded only when they are used."""

import os
import socket
import struct
import sys
import time

WEB = "198.51.100.10"
GATEWAY = "192.0.0.1"
KEY = os.environ.get("KEY", "")


def dial(host, port):
    return socket.create_connection((host, port), 300)


def rest(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def talk(host, port=7, text=b"hi"):
    with dial(host, port) as connection:
        connection.sendall(text)
        connection.shutdown(socket.SHUT_WR)
        return rest(connection).decode()


def datagram(host, port=7, payload=b"hi"):
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.settimeout(300)
        sender.connect((host, port))
        sender.send(payload)
        return sender.recv(1 << 16)


def question(name, kind=1):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return struct.pack(">6H", 7, 0x100, 1, 0, 0, 0) + labels + struct.pack(">BHH", 0, kind, 1)


def ask_by_tcp(server, message):
    with dial(server, 53) as connection:
        connection.sendall(struct.pack(">H", len(message)) + message)
        connection.shutdown(socket.SHUT_WR)
        return rest(connection)[2:]


def secure(connection, name):
    import ssl

    if not hasattr(secure, "context"):
        secure.context = ssl.create_default_context()
        secure.context.verify_flags |= ssl.VERIFY_X509_STRICT
    return secure.context.wrap_socket(connection, server_hostname=name)


def https(name, address=None):
    return secure(dial(address or name, 443), name)


def send(connection, host, path, *headers, method="GET"):
    connection.sendall("\r\n".join([f"{method} {path} HTTP/1.1", f"Host: {host}", *headers, "", ""]).encode())


def head(connection):
    text = b""
    while not text.endswith(b"\r\n\r\n"):
        text += connection.recv(1) or sys.exit("closed")
    return dict(line.split(": ", 1) for line in text.decode().split("\r\n")[1:-2])


def exactly(connection, length):
    data = b""
    while len(data) < length:
        data += connection.recv(length - len(data)) or sys.exit("closed")
    return data


def get(connection, host, path="/hello", *headers):
    send(connection, host, path, *headers)
    return exactly(connection, int(head(connection)["Content-Length"])).decode().strip()


def fails(work, *arguments):
    """Prints how it failed. A timeout is never the right way."""
    try:
        print("it worked:", work(*arguments))
    except socket.gaierror:
        print("unknown")
    except ConnectionRefusedError:
        print("refused")
    except TimeoutError:
        print("timed out")
    except (OSError, SystemExit):
        print("cut")


def cue(word):
    """Tells the test how far this has got, and waits for a line from it."""
    print(word)
    sys.stdin.readline()


def pause(seconds):
    time.sleep(seconds)
