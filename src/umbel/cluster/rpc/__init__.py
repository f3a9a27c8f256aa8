"""How nodes talk: gRPC with mutual TLS."""

import os

# gRPC reads these once, when it is imported.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # or a port scan fills the terminal
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")  # its own does not know pi.local
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
