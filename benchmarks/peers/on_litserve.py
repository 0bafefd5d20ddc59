"""Text to image in LitServe. Arguments: the device, the port, the batch size and the workers."""

import sys
from typing import Any

import litserve.server
from litserve import LitAPI, LitServer

from omnistage.stages.cpus import usable_cpus

from .models import WINDOW_S, Both, Job

# LitServe fails at start beside the newer `mcp` package that the `dev` extra installs.
litserve.server._MCP_AVAILABLE = False


class Pictures(LitAPI):  # type: ignore[misc]
    """Both models in one worker, which is how LitServe joins models."""

    threads: int

    def setup(self, device: str) -> None:
        self._models = Both(device, self.threads)

    def predict(self, jobs: list[Job]) -> Any:
        return self._models(jobs)


if __name__ == "__main__":
    accelerator, (port, batch, workers) = sys.argv[1], map(int, sys.argv[2:])
    api = Pictures(max_batch_size=batch, batch_timeout=WINDOW_S, api_path="/predict")
    api.threads = max(1, usable_cpus() // workers)
    server = LitServer(
        api,
        accelerator=accelerator,
        devices=1,
        workers_per_device=workers,
        timeout=False,
        fast_queue=True,
    )
    server.run("127.0.0.1", port, 1, log_level="warning", generate_client_file=False)
