"""The channel between machines, which is encrypted and carries large values on the socket.

Read `channel.py` first: it has the protocol, and the end that talks to one peer. `listener.py` is
the end that `omnistage stage` listens on, and `addresses.py` parses tcp://HOST:PORT.
"""
