from omnistage import SyncOrchestrator
from tests.support import eventually


def test_a_busy_stage_with_fixed_threads_leaves_the_others_the_rest(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    (code := tmp_path / "steps.py").write_text(
        "import os, time, torch\n"
        "def count(gate):\n"
        "    open(gate + '.entered', 'w').close()\n"
        "    while not os.path.exists(gate):\n"
        "        time.sleep(0.01)\n"
        "    return torch.get_num_threads()\n"
    )
    stage = {"type": "function", "call": f"{code}:count"}
    gate, opened = tmp_path / "gate", {"gate": str(code)}
    with SyncOrchestrator({"stages": {"free": stage, "fixed": stage | {"threads": 3}}}) as omni:

        def free():
            return omni.generate(opened, outputs=["free"])["free"].value

        assert free() == 4
        with omni.generate_many([{"gate": str(gate)}], outputs=["fixed"]) as outcomes:
            eventually((tmp_path / "gate.entered").exists)
            assert free() == 1
            gate.touch()
            assert next(outcomes)[1]["fixed"].value == 3
        assert free() == 4
