"""`omnistage serve` frees reference cycles, however few objects it allocates."""

from tests.support import eventually
from tests.support.server import serving, step


def test_an_old_cycle_is_freed_while_the_server_only_answers_probes(tmp_path):
    freed = tmp_path / "freed"
    with serving({"stages": {"f": step("litter", inline=True)}}) as server:
        server.http.post("/v1/generate", json={"inputs": str(freed)}).raise_for_status()
        eventually(lambda: server.http.get("/health").is_success and freed.exists())
