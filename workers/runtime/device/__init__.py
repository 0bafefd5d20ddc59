"""What the loop and the engines need to know about the device.

`memory.py` measures and frees memory, and recognises running out of it. `errors.py` recognises the
errors after which the process must be replaced.
"""
