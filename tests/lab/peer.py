"""Shows whether packets cross a router, and with which source address.

peer.py serve          answers each caller with its address, until standard input ends
peer.py ask ADDRESS    prints the answer of the server at ADDRESS
peer.py watch ADDRESS  calls that server ten times a second. For each line of standard input, it waits for
                       an answer, and prints the longest time without one since the line before
peer.py hold ADDRESS   opens a connection to that server, and keeps it until standard input ends
"""

import contextlib
import socket
import sys
import threading
import time

PORT = 7007


def answer(listener):
    held = []
    while True:
        connection, (address, *_) = listener.accept()
        with contextlib.suppress(OSError):
            connection.sendall(address.removeprefix("::ffff:").encode())
        # The caller ends a connection, so that `hold` can keep one.
        held = [connection, *held[:100]]


def call(address, timeout):
    with socket.create_connection((address, PORT), timeout=timeout) as client:
        return client.recv(64).decode()


def watch(address):
    answered, gaps = [time.monotonic()], [0.0]

    def keep_calling():
        while True:
            time.sleep(0.1)
            with contextlib.suppress(OSError):
                call(address, 0.5)
                gaps.append(time.monotonic() - answered[-1])
                answered.append(time.monotonic())

    threading.Thread(target=keep_calling, daemon=True).start()
    for _ in sys.stdin:
        asked = time.monotonic()
        while answered[-1] < asked and time.monotonic() < asked + 150:
            time.sleep(0.1)
        print(f"{max(*gaps, time.monotonic() - answered[-1]):.1f}", flush=True)
        gaps.clear()


match sys.argv[1:]:
    case ["serve"]:
        server = socket.create_server(("::", PORT), family=socket.AF_INET6, dualstack_ipv6=True)
        threading.Thread(target=answer, args=[server], daemon=True).start()
        sys.stdin.read()
    case ["watch", address]:
        watch(address)
    case ["hold", address]:
        with socket.create_connection((address, PORT), timeout=2):
            sys.stdin.read()
    case ["ask", address]:
        print(call(address, 2))
