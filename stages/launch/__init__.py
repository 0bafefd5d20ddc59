"""Starts a replica's workers, wherever they run, and supervises each until it exits.

Read `launcher.py` first. A `Launcher` knows how to run one worker in one kind of place:
`process.py`, `inline.py`, `attached.py` or `ray.py`. `start.py` picks the launcher, and wraps each
worker in a `Link` (`link.py`), which is the same for all launchers. `ranks.py` joins the links of a
replica that has several ranks, and `standby.py` starts a replica's next processes ahead of time.

To add a launcher, write a subclass of `Launcher` in a new file here, and add it to `LAUNCHERS` in
`stages/options/launch.py`, which lists the values of the option `launcher`. `inline.py` is the
smallest example, and `ray.py` shows how to run the stage's process on another machine.
"""
