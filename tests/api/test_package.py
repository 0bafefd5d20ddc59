"""What the installed package offers, and that its manual covers all of it."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from PIL import Image

import omnistage
from omnistage import options, plugin
from tests.support import ROOT
from training.pixel_check import read

# Programs are written against these names. To remove one, put an upgrade step in CHANGELOG.md.
PUBLIC = {
    omnistage: """
        Orchestrator SyncOrchestrator Request Result Audio WorkerExtension rpc_method
        DiffusionOutput FunctionOutput OpenAIOutput TaskOutput TextOutput Trajectory Usage ToolCall
        EmbeddingOutput RerankOutput
        PipelineConfig DiffusionOptions EmbeddingOptions FunctionOptions OpenAIOptions RerankOptions
        TaskOptions TextOptions Edge Condition StageHandle CallDone SyncSession SyncLive create_app
        Chunk ItemDone Preview Progress StageDone StageStats TextDelta
        Session Live TurnDetection SpeechStarted SpeechStopped Transcript
        AnswerStarted AnswerText AnswerAudio AnswerDone
        Failure Lora PipelineSwap Rank ReplicaHealth SleepAck WeightUpdate
        OmniError Aborted ConfigError DeadlineExceeded InvalidRequest Overloaded
        PromptTooLong StageAsleep StageDied StageError
    """,
    options: """
        Placement Resources TextParallel DiffusionParallel Hsdp AttentionOptions Component
        FirstBlockCache MagCache TaylorSeerCache TeaCache DBCache
        ServeOptions Routes Route SessionOptions
    """,
    plugin: """
        StageOptions ModelOptions Count Seed MediaOutput Ready Signature convert as_seen
        Engine Job Inlet Limits Need require_finite
        ModelEngine LOADING weight_bytes Decoder Context Reading Detokenizer Turns
        GenerateEngine Generation Observer PromptEncoder Quantizer check_quantization
        split_sentences strip_markup
    """,
}
METHODS = """
    start close kill signal generate stream generate_many session abort health on_failure scale
    restart rpc collective_rpc add_lora remove_lora pin_lora list_loras sleep wake_up
    update_weights swap_pipeline start_profile stop_profile start_timeline stop_timeline
"""


def test_importing_and_checking_a_config_loads_no_model_library():
    script = (
        "import sys, omnistage, omnistage.cli.main; omnistage.Orchestrator('quickstart');"
        "print({'torch', 'transformers', 'diffusers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("module", PUBLIC)
def test_these_names_are_public_and_each_is_documented(module):
    names = PUBLIC[module].split()
    assert sorted(module.__all__) == sorted(names) and all(hasattr(module, n) for n in names)
    pages = ["stages", "omni"] if module is plugin else ["python-api", "python-pipelines"]
    manual = "".join((ROOT / f"docs/reference/{page}.md").read_text() for page in pages)
    assert [name for name in names if not re.search(rf"\b{name}\b", manual)] == []


@pytest.mark.parametrize("kind", [omnistage.Orchestrator, omnistage.SyncOrchestrator])
def test_an_orchestrator_is_one_class_with_these_methods(kind):
    assert kind.__bases__ == (object,)
    assert {name for name in vars(kind) if name[0] != "_"} - {"concurrency"} == {*METHODS.split()}


def test_the_manual_and_the_shipped_code_import_only_public_modules():
    files = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.py")]
    text = "".join(file.read_text() for file in [*files, *ROOT.glob("stage_configs/**/*.py")])
    imported = set(re.findall(r"^\s*(?:from|import) (omnistage(?:\.\w+)?)", text, re.MULTILINE))
    assert (
        {"omnistage"}
        < imported
        <= {"omnistage", "omnistage.options", "omnistage.plugin", "omnistage.stage_configs"}
    )


def test_every_option_is_documented():
    from omnistage.stages.options.serving import Route, Routes, ServeOptions
    from omnistage.stages.options.sessions import SessionOptions
    from omnistage.stages.types import STAGE_TYPES
    from omnistage.stages.types.text import TextRequest

    manual = "".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))
    kinds = (*STAGE_TYPES.values(), TextRequest, ServeOptions, Routes, Route, SessionOptions)
    names = {name for kind in kinds for name in kind.__struct_fields__}
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.system
def test_the_example_runs():
    output = subprocess.check_output([sys.executable, ROOT / "examples/stream.py"], text=True)
    assert "night sky over sea" in output and "4 pictures" in output


@pytest.mark.system
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_package_runs_the_quick_start_from_any_folder(way, tmp_path):
    def run(*command, cwd=tmp_path):
        subprocess.run(command, cwd=cwd, check=True)

    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "out", "*.egg-info"))
    if way == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", source)  # by way of the sdist
        (target,) = (tmp_path / "dist").glob("*.whl")
    else:
        run("git", "init", "--quiet", cwd=source)
        run("git", "add", ".", cwd=source)
        run("git", "-c", "user.name=t", "-c", "user.email=t@t", "commit", "-qm", "t", cwd=source)
        target = f"git+{source.as_uri()}"
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--quiet", target)
    shutil.rmtree(source)
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    assert {path.name.split("-")[0] for path in packages.iterdir()} == {"omnistage"}
    assert (packages / "omnistage/workers/model/native/kernels.c").is_file()
    # Borrows the dependencies. A path added this way does not bring the editable install along.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(tmp_path / "env/bin/omnistage", "run", "quickstart", "noon by the sea")
    (picture,) = tmp_path.glob("out/*/*.png")
    assert read(Image.open(picture)) == ("noon", "sea")
