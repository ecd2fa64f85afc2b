"""Other projects' wheels, downloaded and read but never installed: most cannot be imported on a CPU."""

import ast
import inspect
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from zipfile import ZipFile

import pytest

VERSIONS = {"torch_npu": "2.14.0", "flash_attn_4": "4.0.0b43", "vllm": "0.35.0"}
FOLDER = Path(__file__).parents[1] / ".pytest_cache" / "wheels"


@cache
def wheel(name):
    pattern = f"{name}-{VERSIONS[name]}-*.whl"
    if not any(FOLDER.glob(pattern)):
        FOLDER.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--retries=1"]
        command += ["--platform=manylinux_2_28_x86_64", "--python-version=3.11", f"{name}=={VERSIONS[name]}"]
        with tempfile.TemporaryDirectory(dir=FOLDER) as partial:  # so that no test reads half a file
            done = subprocess.run([*command, "--dest", partial], capture_output=True, text=True)
            if done.returncode:
                pytest.skip(f"cannot download {name}: {done.stderr.strip().splitlines()[-1]}")
            for file in Path(partial).iterdir():
                file.replace(FOLDER / file.name)
    return ZipFile(next(FOLDER.glob(pattern)))


def read(name, path):
    return wheel(name).read(path).decode()


def signature(name, path, function):
    """Of a function in the wheel, with None for each default."""
    (found,) = (node for node in ast.parse(read(name, path)).body if getattr(node, "name", "") == function)
    arguments, nothing = found.args, ast.Constant(None)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    arguments.defaults = [nothing] * len(arguments.defaults)
    arguments.kw_defaults = [default and nothing for default in arguments.kw_defaults]
    return inspect.signature(eval(f"lambda {ast.unparse(arguments)}: None"))
