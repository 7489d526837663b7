"""Each binding builds into its package, and its example and checks then run on that package."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from examples import assert_embeds, npm_install
from harness import BINDINGS, PROGRAMS, build, call
from small_models import parse

from ferrule_standalone import compile_model

DEBIAN_MAVEN = Path("/usr/share/maven-repo")
JNA = Path("/usr/share/java/jna.jar")


@pytest.fixture
def folders(encoder, mixed, tmp_path):
    """The last two give `x * 2` and `x + 2`. They have the same weights, so only their code tells them apart."""
    texts = {op: f"g (float[n] x) => (float[n] y) {{ y = {op}(x, k) }}" for op in ("Mul", "Add")}
    pair = [compile_model(parse(text, k=np.float32([2])), tmp_path / op, cpus=["avx2"]) for op, text in texts.items()]
    return encoder, mixed, *pair


def test_c(encoder, encoder_file, tmp_path):
    assert_embeds(call(build(BINDINGS / "c/example.c", encoder, tmp_path / "example")), encoder_file)


@pytest.mark.skipif(not shutil.which("npm"), reason="it needs Node")
def test_node(folders, encoder_file, tmp_path):
    package = call("npm", "pack", "--no-update-notifier", BINDINGS / "node", cwd=tmp_path).split()[-1]
    npm_install(tmp_path, f"./{package}", "typescript@7")
    shutil.copy(BINDINGS / "node/example.mts", tmp_path)
    shutil.copy(PROGRAMS / "checks.mjs", tmp_path)
    call("node_modules/.bin/tsc", "--strict", "--module", "nodenext", "--target", "es2022", "example.mts", cwd=tmp_path)
    assert_embeds(call("node", "example.mjs", folders[0], cwd=tmp_path), encoder_file)
    call("node", "--expose-gc", "checks.mjs", *folders, cwd=tmp_path)


@pytest.mark.skipif(not (shutil.which("mvn") and JNA.exists()), reason="it needs Debian's maven and libjna-java")
def test_java(folders, encoder_file, tmp_path):
    project = shutil.copytree(BINDINGS / "java", tmp_path / "java")
    offline = ["--offline", f"-Dmaven.repo.local={DEBIAN_MAVEN}", "-Djna.version=debian"]
    call("mvn", "--quiet", *offline, "package", cwd=project)
    (package,) = project.glob("target/*.jar")
    java = ["java", "-cp", f"{package}:{JNA}"]
    environment = os.environ | {"LC_ALL": "C.UTF-8"}  # Or Java cannot read the folder's name.
    assert_embeds(call(*java, project / "Example.java", folders[0], env=environment), encoder_file)
    call(*java, PROGRAMS / "Checks.java", *folders, env=environment)


@pytest.mark.skipif("DOTNET_ROOT" not in os.environ, reason="it needs .NET's SDK in DOTNET_ROOT")
def test_csharp(folders, encoder_file, tmp_path):
    quiet = ["DOTNET_CLI_TELEMETRY_OPTOUT", "DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE", "DOTNET_NOLOGO"]
    environment = os.environ | dict.fromkeys([*quiet, "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT"], "true")
    environment |= {"DOTNET_CLI_HOME": str(tmp_path), "DOTNET_GENERATE_ASPNET_CERTIFICATE": "false"}
    source = shutil.copytree(BINDINGS / "csharp", tmp_path / "csharp")
    (tmp_path / "packages").mkdir()
    sources = '<packageSources><clear/><add key="local" value="packages"/></packageSources>'
    (tmp_path / "nuget.config").write_text(f"<configuration>{sources}</configuration>")

    def dotnet(*arguments):
        return call(Path(os.environ["DOTNET_ROOT"], "dotnet"), *arguments, cwd=source, env=environment)

    dotnet("pack", "Ferrule", "--disable-build-servers", "--output", tmp_path / "packages")
    shutil.copytree(source / "Example", source / "Checks")
    shutil.copy(PROGRAMS / "Checks.cs", source / "Checks/Program.cs")
    for project in ("Example", "Checks"):
        dotnet("build", project, "--disable-build-servers", "--output", f"built/{project}")
    assert_embeds(dotnet("built/Example/Example.dll", folders[0]), encoder_file)
    dotnet("built/Checks/Example.dll", *folders)
