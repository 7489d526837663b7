"""Developer tasks. `nox -l` lists them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nox

nox.options.sessions = ["tests", "lint"]
nox.options.default_venv_backend = "uv|virtualenv"

PROJECT = nox.project.load_toml("pyproject.toml")
# Siblings are always named by path, so that no index is asked for a package of the same name.
RUNTIME = ["./core", "./plugins/ep-cpu"]
TRAINING = [*RUNTIME, "./plugins/ep-training"]
GPU = [*TRAINING, "./plugins/simt", "./plugins/ep-opencl", "./plugins/ep-cuda", "./plugins/ep-tensorrt"]
EVERYTHING = ["./core", *sorted(f"./{path.parent.as_posix()}" for path in Path().glob("plugins/*/pyproject.toml"))]
OTHER_SESSIONS = [
    f"--ignore=tests/{folder}"
    for folder in ("gpu", "lint", "openvino", "standalone", "training", "torch_bridge", "web")
]
PARALLEL = ["-n", "auto", "--maxprocesses=8"]


def install(session: nox.Session, packages: list[str], *groups: str) -> None:
    if "torch" in groups:  # Through pip, whose settings may point to a build without CUDA.
        session.install("pip")
        session.run_install("python", "-m", "pip", "install", "-q", "--no-compile", "torch==2.13.0")
    editable = [word for package in packages for word in ("-e", package)]
    session.install(*editable, *nox.project.dependency_groups(PROJECT, *groups))
    session.env["ORT_DISABLE_TELEMETRY"] = "1"


def from_conda(session: nox.Session, name: str, *packages: str) -> Path | None:
    """What Debian lacks. Without micromamba, the tests that need it skip themselves."""
    if not shutil.which("micromamba"):
        return None
    folder = session.cache_dir.absolute() / name
    session.run_install("micromamba", "create", "-y", "-q", "-c", "conda-forge", "-p", folder, *packages, external=True)
    return folder


def own_process_numbers() -> list[str]:
    """Starts a command whose signals can reach only its own processes, where Linux allows that."""
    unshare = ["unshare", "--map-current-user", "--pid", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True, check=False).returncode:
        return []
    return [*unshare, "sh", "-c", '"$@"; exit $?', "sh"]  # The shell is process 1, and collects the orphans.


def pytest(session: nox.Session, *arguments: str, may_skip: tuple[str, ...] = (), kills: bool = False) -> None:
    """With FERRULE_TEST_STRICT, which CI sets, a test may skip itself only for one of the reasons given."""
    options = ["-q", "--timeout=900"]
    if os.environ.get("FERRULE_TEST_STRICT"):
        options += ["-p", "strict_skips", *(f"--may-skip={reason}" for reason in may_skip)]
    prefix = own_process_numbers() if kills else []
    session.run(*prefix, "pytest", *options, *arguments, *session.posargs, external=bool(prefix))


@nox.session
def tests(session: nox.Session) -> None:
    """The core, the CPU provider and the quantizer, with no model hub and no large package."""
    install(session, [*RUNTIME, "./plugins/quantize"], "test")
    elsewhere = "could not import '(torch|transformers|tf2onnx|keras)'"  # `exporters` runs those files.
    no_device = "the provider works in host memory"  # The contract's test of buffers; `gpu` runs it.
    pytest(session, *PARALLEL, "-m", "not hub and not heavy", *OTHER_SESSIONS, may_skip=(elsewhere, no_device))


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, mypy and the import linter."""
    install(session, EVERYTHING, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")
    pytest(session, "tests/lint", "tests/test_public_surface.py")


@nox.session
def training(session: nox.Session) -> None:
    """The trainer, on Ray too, and the PyTorch bridge. One test needs pocl-opencl-icd."""
    install(session, [*TRAINING, "./plugins/simt", "./plugins/ep-opencl"], "test", "torch", "trainers")
    session.install("pandas", "ray[serve]")
    folders = ["tests/training", "tests/torch_bridge"]
    on_ray = "test_ray.py or torch_train_ray"
    pytest(session, *PARALLEL, *folders, "-k", f"not ({on_ray})")
    pytest(session, *folders, "-k", on_ray, kills=True)  # One Ray at a time.


@nox.session
def cluster(session: nox.Session) -> None:
    """Jobs on several nodes, with an S3 server from micromamba."""
    install(session, TRAINING, "test", "torch", "trainers")
    session.install("pandas", "ray[default]")
    if store := from_conda(session, "minio", "minio-server"):
        session.env["PATH"] = os.pathsep.join([str(store / "bin"), os.environ["PATH"]])
    pytest(session, "tests/training/test_nodes.py", kills=True)


@nox.session
def gpu(session: nox.Session) -> None:
    """OpenCL and WebGPU on CPU drivers, and CUDA on the stand-in and through NVRTC. .ci/run lists what it needs."""
    install(session, [*GPU, "./plugins/ep-webgpu"], "test", "nvidia")
    session.env["FERRULE_TEST_REQUIRE"] = "opencl,webgpu,cuda,nvrtc,tensorrt,training"
    without_zoo = ("FERRULE_ZOO does not hold", r"empty parameter set for \(path\)")  # The zoo is too large for CI.
    reasons = ("it needs a GPU", "the CPU runs all of this model", "the provider has no kernel_list", *without_zoo)
    pytest(session, *PARALLEL, "tests/gpu", may_skip=reasons)


@nox.session
def gpu_counts(session: nox.Session) -> None:
    """The CUDA provider's launches and bytes, counted with no GPU. It fails when a figure is short."""
    install(session, [*TRAINING, "./plugins/simt", "./plugins/ep-cuda"], "test")
    session.run("python", "benchmarks/gpu_counts.py", *session.posargs)


@nox.session
def oclgrind(session: nox.Session) -> None:
    """Look for races, divergent barriers and stray accesses in the GPU kernels. It needs the package oclgrind."""
    install(session, GPU, "test")
    session.run("python", "tests/gpu/oclgrind.py", *session.posargs)


@nox.session
def opencl_conformance(session: nox.Session) -> None:
    """ONNX's node tests on an OpenCL device, with no fallback. PoCL takes about ten minutes."""
    install(session, GPU, "test")
    options = ["--provider", "opencl", "--strict", "--common-types", "--at-least", "90"]
    session.run("python", "benchmarks/conformance.py", *options, *session.posargs)


@nox.session
def webgpu_conformance(session: nox.Session) -> None:
    """ONNX's node tests on a WebGPU adapter, with no fallback. lavapipe takes about two minutes."""
    install(session, [*RUNTIME, "./plugins/simt", "./plugins/ep-webgpu"], "test")
    options = ["--provider", "webgpu", "--strict", "--common-types", "--at-least", "85"]
    session.run("python", "benchmarks/conformance.py", *options, *session.posargs)


@nox.session
def standalone(session: nox.Session) -> None:
    """Compiled models: from C, on other targets, and through each binding. .ci/run lists the packages that it needs."""
    install(session, [*RUNTIME, "./plugins/quantize", "./plugins/standalone"], "test")
    if dotnet := from_conda(session, "dotnet", "dotnet-sdk=10"):
        session.env["DOTNET_ROOT"] = str(dotnet / "lib/dotnet")
    if headers := from_conda(session, "ort", "--no-deps", "onnxruntime-cpp=1.24=*cpu*"):
        session.env["ONNXRUNTIME_ROOT"] = str(headers)
    pytest(session, *PARALLEL, "--dist=loadfile", "tests/standalone")


@nox.session
def web(session: nox.Session) -> None:
    """Compiled models in Node and Chromium, and the example page. It needs node, chromium and the model hub."""
    install(session, [*RUNTIME, "./plugins/simt", "./plugins/standalone"], "test", "web")
    tools = str(Path(session.create_tmp()).absolute())
    session.run_install("npm", "install", "--silent", "--prefix", tools, "esbuild", "typescript", external=True)
    session.env["FERRULE_TEST_NPM"] = tools
    pytest(session, *PARALLEL, "--dist=loadfile", "tests/web")


@nox.session
def arm(session: nox.Session) -> None:
    """The CPU provider's kernels for NEON, in Arm's own Python under qemu. tests/emulated.py lists what it needs."""
    session.install("uv")
    chosen = session.posargs or ["tests/cpu", "-k", "neon and not every_target"]
    session.env["FERRULE_TEST_EVERY"] = os.environ.get("FERRULE_TEST_EVERY", "5")  # All of them take five minutes.
    session.run("python", "tests/emulated.py", "arm", session.create_tmp(), *chosen)


@nox.session
def windows(session: nox.Session) -> None:
    """Sessions, the cache and some kernels, in Windows' own Python under wine."""
    session.install("uv")
    files = ["tests/cpu/test_encoders.py", "tests/cpu/test_quantized.py", "tests/core/test_session.py"]
    quick = [*files, "tests/core/test_stored_plans.py", "-k", "not (split or generic or node_tests)"]
    session.run("python", "tests/emulated.py", "windows", session.create_tmp(), *(session.posargs or quick))


@nox.session
def openvino(session: nox.Session) -> None:
    """The OpenVINO provider, on the CPU."""
    install(session, [*RUNTIME, "./plugins/ep-openvino"], "test")
    reasons = ("the provider works in host memory", "the provider has no kernel_list")
    pytest(session, *PARALLEL, "tests/openvino", may_skip=reasons)


@nox.session
def converters(session: nox.Session) -> None:
    """Models from scikit-learn, LightGBM and XGBoost."""
    install(session, RUNTIME, "test", "converters")
    pytest(session, *PARALLEL, "tests/ops/test_converted.py")


@nox.session
def exporters(session: nox.Session) -> None:
    """Architectures exported from PyTorch and Keras, the demo, and the placement page. It needs chromium."""
    install(session, [*RUNTIME, "./plugins/quantize"], "test", "torch", "keras")
    session.install("playwright", "onnxruntime-genai")
    pytest(session, *PARALLEL, "-m", "hub or heavy", "--ignore=tests/ops/test_converted.py", *OTHER_SESSIONS)


@nox.session
def clients(session: nox.Session) -> None:
    """Libraries written for onnxruntime: first on it, then on Ferrule with it uninstalled."""
    session.install("pip")
    session.run_install("python", "-m", "pip", "install", "-q", "--no-compile", "torch==2.13.0")
    install(session, RUNTIME, "clients")
    session.install("--no-deps", "silero-vad")
    answers = session.create_tmp()
    session.run("python", "tests/core/clients.py", "record", answers, *session.posargs)
    session.run("python", "-m", "pip", "uninstall", "-y", "onnxruntime")
    session.run("ferrule", "exec", "tests/core/clients.py", "check", answers, *session.posargs)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Damaged models, feeds, caches, compiled folders, checkpoints and data. The argument is the seconds for each."""
    install(session, [*TRAINING, "./plugins/standalone"], "test")
    for script in ("tests/core/fuzz.py", "tests/fuzz_files.py"):
        session.run("python", script, *(session.posargs or ["20"]))


@nox.session
def packages(session: nox.Session) -> None:
    """Build each sdist and wheel. Then tox installs each package alone, and runs its main job."""
    session.install("build", "tox", "tox-uv", "uv")
    for package in EVERYTHING:
        session.run("python", "-m", "build", "--installer=uv", "--outdir=dist", package, silent=True)
    session.run("tox", "-q", *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/."""
    install(session, [], "docs")
    session.run("mkdocs", "build", "--strict", "--quiet")


@nox.session
def benchmark(session: nox.Session) -> None:
    """Build the zoo in the folder given, race it, and rewrite the table and the chart. It takes half an hour."""
    if sys.platform != "linux" or "FERRULE_DATA" not in os.environ:
        session.error("this needs Linux, and FERRULE_DATA as docs/performance.md describes")
    install(session, RUNTIME, "torch", "converters", "benchmark")
    zoo = session.posargs[0] if session.posargs else ".nox/zoo"
    session.run("python", "-m", "compileall", "-q", "core/src", "plugins/ep-cpu/src")  # As pip would.
    session.run("python", "benchmarks/zoo.py", zoo)
    session.run("python", "benchmarks/report.py", zoo)
