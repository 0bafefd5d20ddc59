"""The examples that do not run, each by a part of its text, with the reason. They are still
compiled or parsed."""

LARGE = "needs a large model"
RAY = "needs a Ray cluster"
MACHINES = "needs two machines"
PRINTED = "is what a command prints"
INSTALL = "is how the tests' own environment was made"

EXEMPT = {
    "docs/guides/models.md": {"run qwen-sdxl": LARGE},
    "docs/guides/why-is-it-slow.md": {"Bottleneck": PRINTED},
    "docs/reference/cli.md": {
        "writer: packed": PRINTED,
        "stable-diffusion-xl": LARGE,
    },
    "docs/reference/deployment.md": {
        "export OMNISTAGE_STAGE_KEY": MACHINES,
        "omnistage stage": MACHINES,
        "painter.address": MACHINES,
        "ray start": RAY,
        "omnistage serve pipeline.yaml": RAY,
        "kind: RayJob": "needs Kubernetes",
    },
    "docs/reference/diffusion.md": {
        "s² = ": "is a formula",
        "test_conformance.py": "is a part of the test suite",
        "-m tests.families": "prints what test_conformance.py compares with the page",
    },
    "docs/reference/audio.md": {"ref_audio=@": LARGE},
    "docs/reference/jobs.md": {"import ray": RAY, "examples/ray_data.py": RAY},
    "docs/reference/omni.md": {
        "qwen_omni": LARGE,
        "qwen3_omni": LARGE,
        "Qwen2_5OmniForConditionalGeneration": LARGE,
    },
    "docs/reference/profiling.md": {"nsys profile": "needs a GPU"},
    "docs/quickstart.md": {"-m venv": INSTALL, "bin/activate": INSTALL},
    "docs/reference/tasks.md": {"sesame/csm-1b": LARGE},
    "docs/reference/text.md": {"Qwen2-Audio-7B": LARGE},
}
