"""A worker extension that holds or kills a stage during a request, when a file says so."""

import os
import time
from pathlib import Path

from omnistage import WorkerExtension
from omnistage.workers.model.merged.merger import Merger


class Interruptions(WorkerExtension):
    """In `$SIGNALS`, the file `hold` or `die` holds the number of steps to take first."""

    def setup(self):
        folder, advance = Path(os.environ["SIGNALS"]), Merger.advance

        def is_due(name):
            if not (file := folder / name).exists():
                return False
            if steps := int(file.read_text()):
                file.write_text(str(steps - 1))
                return False
            file.rename(folder / f"{name}.done")
            return True

        def interrupted(merger, calls):
            if is_due("die"):
                os._exit(1)
            if is_due("hold"):
                while (folder / "hold.done").exists():
                    time.sleep(0.005)
            return advance(merger, calls)

        Merger.advance = interrupted
