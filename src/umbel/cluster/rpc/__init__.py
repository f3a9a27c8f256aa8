"""How nodes talk to each other: gRPC with mutual TLS."""

import os

# gRPC reads these once, when it is imported.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or a port scan fills the terminal
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")  # gRPC's own cannot resolve pi.local
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
