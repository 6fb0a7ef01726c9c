"""Shows whether packets cross a router, and with which source address.

peer.py serve         answers each caller with its address, until standard input ends
peer.py ask ADDRESS   prints the answer of the server at ADDRESS
"""

import socket
import sys
import threading

PORT = 7007


def answer(listener):
    while True:
        connection, (address, *_) = listener.accept()
        with connection:
            connection.sendall(address.removeprefix("::ffff:").encode())


if sys.argv[1] == "serve":
    server = socket.create_server(("::", PORT), family=socket.AF_INET6, dualstack_ipv6=True)
    threading.Thread(target=answer, args=[server], daemon=True).start()
    sys.stdin.read()
else:
    with socket.create_connection((sys.argv[2], PORT), timeout=2) as client:
        print(client.recv(64).decode())
