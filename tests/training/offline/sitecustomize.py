"""With this folder on PYTHONPATH, Python refuses every address but loopback, and notes the attempt in $OUTSIDE_LOG."""

import os
import sys

_HOSTS = {
    "socket.connect": lambda args: args[1],
    "socket.sendto": lambda args: args[1],
    "socket.bind": lambda args: args[1],
    "socket.getaddrinfo": lambda args: args,
    "socket.gethostbyname": lambda args: args,
    "socket.gethostbyaddr": lambda args: args,
}


def _refuse_outside(event, args):
    address = _HOSTS[event](args) if event in _HOSTS else None
    # A socket that is bound to any address but never listens is how libraries look for a free port.
    allowed = ("127.0.0.1", "::1", "localhost", *(("", "0.0.0.0", "::") if event == "socket.bind" else ()))
    if isinstance(address, tuple) and address[0] not in allowed:
        with open(os.environ["OUTSIDE_LOG"], "a") as log:
            log.write(f"{event} {address!r} in {sys.orig_argv[:4]}\n")
        raise OSError(f"this test allows no contact with {address!r}")


sys.addaudithook(_refuse_outside)

if "WITHOUT_MEMFD" in os.environ:  # Workers then use Ray's object store, as on several nodes.
    del os.memfd_create
