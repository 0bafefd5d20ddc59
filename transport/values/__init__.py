"""The values that stages exchange beyond plain data: tensors, arrays, images and audio.

Read `blocks.py` first: it splits such a value into a description and raw bytes. Large bytes go
through `shared_memory.py`, and `references.py` lets a process pass a value on without reading it.
`copying.py` copies and measures values. The other files read and write media: `audio.py`,
`recordings.py`, `resampling.py`, `videos.py`, `pictures.py` and `media.py`.
"""
