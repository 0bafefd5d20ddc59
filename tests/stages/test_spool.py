"""The folder in which an orchestrator keeps copies of weights and adapters."""

import os
import subprocess
import sys
import tempfile

from omnistage.stages.spool import Spool


def test_the_spool_of_a_killed_orchestrator_goes_with_the_next_one_and_a_live_one_stays(spool):
    script = (
        "import os; from omnistage.stages.spool import Spool; own = Spool()\n"
        "with own.folder() as folder: (folder / 'orphan').touch()\n"
        "os.kill(os.getpid(), 9)"
    )
    live = Spool()
    with live.folder() as folder:
        (folder / "live").touch()
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": tempfile.tempdir})
    assert sorted(path.name for path in spool()) == ["live", "orphan"]
    with Spool().folder():
        assert [path.name for path in spool()] == ["live"]
