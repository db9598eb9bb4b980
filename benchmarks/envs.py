"""Environments for other people's software, made once under `.envs/`."""

import fcntl
import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

ENVS = (Path(__file__).resolve().parent.parent / ".envs").resolve()  # it may be a link


class InstallError(Exception):
    """An environment could not be made."""


def ensure_env(
    name: str,
    *installs: Sequence[str],
    finish: Callable[[Path], None] | None = None,
    root: Path = ENVS,
) -> Path:
    """Return the folder of environment `name`, after one `pip install` for each of `installs`.

    `finish` then does what a list of arguments cannot say.
    It is made again if the recipe has changed, or if the last attempt did not finish.
    """
    env = root / name

    def install() -> None:
        _run(name, [sys.executable, "-m", "venv", "--clear", str(env)])
        for arguments in installs:
            run_python(env, "-m", "pip", "install", *arguments)
        if finish is not None:
            finish(env)

    return _ensure(env, {"python": sys.version, "installs": installs}, install)


def ensure_conda_env(name: str, *packages: str, root: Path = ENVS) -> Path:
    """Return the folder of environment `name`, whose `bin` has these programs of conda-forge's."""
    env = root / name

    def install() -> None:
        micromamba = shutil.which("micromamba")
        if micromamba is None:
            raise InstallError(
                f"could not install {name}: micromamba is not on PATH. Install it, and try again."
            )
        shutil.rmtree(env, ignore_errors=True)
        channel = ["--override-channels", "--channel", "conda-forge"]
        _run(name, [micromamba, "create", "--yes", "--prefix", str(env), *channel, *packages])

    return _ensure(env, {"packages": packages}, install)


def ensure_npm_env(name: str, *packages: str, root: Path = ENVS) -> Path:
    """Return the folder of environment `name`, whose `node_modules` has these packages."""
    env = root / name

    def install() -> None:
        npm = shutil.which("npm")
        if npm is None:
            raise InstallError(f"could not install {name}: npm is not on PATH. Install Node.js.")
        shutil.rmtree(env, ignore_errors=True)
        env.mkdir()
        quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock"]
        _run(name, [npm, "install", "--prefix", str(env), *quiet, *packages])

    return _ensure(env, {"packages": packages}, install)


def _ensure(env: Path, ingredients: dict[str, object], install: Callable[[], None]) -> Path:
    stamp = env / "recipe.json"
    # The path is part of the recipe, because an environment does not survive a move.
    recipe = json.dumps({"path": str(env), **ingredients})
    env.parent.mkdir(parents=True, exist_ok=True)
    with (env.parent / f"{env.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != recipe:
            print(f"Installing {env.name} into {env}", file=sys.stderr)
            install()
            stamp.write_text(recipe)
    return env


def run_python(env: Path, *arguments: str) -> str:
    """Run a step of an environment's set-up, and return what it printed."""
    return _run(env.name, [str(env / "bin/python"), *arguments])


def _run(name: str, command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        raise InstallError(f"could not install {name}:\n{(done.stderr or done.stdout)[-2000:]}")
    return done.stdout
