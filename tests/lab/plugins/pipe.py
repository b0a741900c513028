"""A ProxyCommand that connects to a port on loopback: python pipe.py PORT"""

import os
import select
import socket
import sys

if __name__ == "__main__":
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as server:
        other_end = {0: server.fileno(), server.fileno(): 1}
        while data := os.read(ready := select.select(list(other_end), [], [])[0][0], 4096):
            os.write(other_end[ready], data)
