"""Starts a replica's workers, wherever they run, and supervises each until it exits.

Read `launcher.py` first. A `Launcher` knows how to run one worker in one kind of place:
`process.py`, `inline.py`, `attached.py` or `ray.py`. `start.py` looks the launcher up in the table
below, and wraps each worker in a `Link` (`link.py`), which is the same for all launchers.
`ranks.py` joins the links of a replica that has several ranks.

To add a launcher:

1. Write a subclass of `Launcher` in a new file here. `inline.py` is the smallest example, and
   `ray.py` shows how to run the stage's process on another machine.
2. Add it to `LAUNCHERS`.
3. Add its name to the option `launcher`, in `stages/options/common.py` and at the top level in
   `orchestrator/config/schema.py`. If it runs on other machines, say so in `Site.remote`.
"""

# Each launcher's file and class. A file is imported only when a stage uses it: Ray is optional, and
# slow to import.
LAUNCHERS = {
    "process": "process:ProcessLauncher",
    "inline": "inline:InlineLauncher",
    "attached": "attached:AttachedLauncher",
    "ray": "ray:RayLauncher",
}
