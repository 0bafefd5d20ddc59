"""A checkpoint's fingerprint depends on its content alone."""

import pytest

from omnistage.workers.checkpoints import fingerprint as fingerprints
from omnistage.workers.checkpoints.fingerprint import fingerprint


@pytest.mark.parametrize("name", ["model.safetensors", "vae/a.gguf", "a.pt", "tok/merges.txt"])
def test_a_fingerprint_covers_every_byte_and_not_the_place(tmp_path, monkeypatch, name):
    monkeypatch.setattr(fingerprints, "_PIECE_BYTES", 4)
    found = []
    for number, content in enumerate([b"0123456789", b"0123456789", b"01234x6789", b"012345678x"]):
        file = tmp_path / str(number) / name
        file.parent.mkdir(parents=True)
        file.write_bytes(content)
        found.append(fingerprint(tmp_path / str(number)))
    assert found[0] == found[1] and len(set(found)) == 3
