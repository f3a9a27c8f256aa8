"""`--compress`: sends the model in 8 bits, and a client's update as a compressed difference.

The simulator and the cluster run this same code, which needs only numpy. From the bottom up:

- `scheme` reads the flag.
- `vectors` turns float32 values into bytes, by rounding them or by keeping the largest.
- `payloads` adds a header and a checksum, and checks both before it decodes anything.
- `model` and `update` decide which arrays of a message and of its reply are compressed.
- `client` is the client's end of a call, with the residual that it keeps in its state.
"""
