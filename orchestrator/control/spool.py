"""What the orchestrator keeps in a stage's spool."""

import shutil
from pathlib import Path

from ...stages.options.lora import PEFT_CONFIG, adapter_file
from ...stages.spool import Spool, forget

__all__ = ["Spool", "copy_adapter", "forget"]


def copy_adapter(path: Path, folder: Path) -> Path:
    file = adapter_file(path)
    if (config := file.parent / PEFT_CONFIG).is_file():
        shutil.copyfile(config, folder / PEFT_CONFIG)
    return Path(shutil.copyfile(file, folder / file.name))
