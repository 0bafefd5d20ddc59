"""What crosses between processes, and how.

Read `messages.py` first: with the RPC and control messages of `calls.py`, it has every type on the
wire. `codec.py` turns messages into bytes, and `channel.py` carries those over a ZMQ socket
(`sockets.py`). `piped.py` adds a shorter way for small frames on one machine, and `tcp/` is the
channel between machines. `values/` handles tensors, arrays, images and audio, and `errors.py` has
the exceptions.
"""
