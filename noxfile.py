"""Developer tasks. `nox -l` lists them."""

import nox

nox.options.sessions = ["tests", "lint"]
nox.options.default_venv_backend = "uv|virtualenv"

PROJECT = nox.project.load_toml("pyproject.toml")
# Siblings are always named by path, so that no index is asked for a package of the same name.
RUNTIME = ["./core", "./plugins/ep-cpu"]


def install(session: nox.Session, packages: list[str], *groups: str) -> None:
    editable = [word for package in packages for word in ("-e", package)]
    session.install(*editable, *nox.project.dependency_groups(PROJECT, *groups))
    session.env["ORT_DISABLE_TELEMETRY"] = "1"


@nox.session
def tests(session: nox.Session) -> None:
    """The tests that need no model hub and no large package."""
    install(session, RUNTIME, "test")
    session.run("pytest", "-q", "-n", "auto", "-m", "not hub and not heavy", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, mypy and the import linter."""
    install(session, RUNTIME, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")
