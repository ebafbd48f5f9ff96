import os
import re
import shutil
import subprocess
from pathlib import Path

from reach.toolchain.cache import ensure_cached, fetch_from_conda, get_cache_directory


def get_node_directory():
    """Return the directory of node and npm: from PATH, or else from the download cache."""
    if npm := shutil.which("npm"):
        return Path(npm).parent
    return fetch_from_conda("Node.js", get_cache_directory() / "nodejs-26", "nodejs=26") / "bin"


def install_npm_package(package):
    """Return a directory whose node_modules has `package`, such as "name@1.2.3". It is fetched on first use."""
    node_directory, name = get_node_directory(), re.sub(r"[^\w.]+", "-", package).strip("-")
    npm = ["env", f"PATH={node_directory}{os.pathsep}{os.environ['PATH']}", "npm", "install", "--no-audit"]
    return ensure_cached(package, get_cache_directory() / name, lambda prefix, _: [*npm, "--prefix", prefix, package])


def run_node_script(script, package, directory, *arguments, **env):
    """Run a copy of `script` in `directory`, where it can import `package`. Return its standard output."""
    (directory / "node_modules").symlink_to(install_npm_package(package) / "node_modules")
    command = [get_node_directory() / "node", shutil.copy(script, directory), *arguments]
    return subprocess.check_output(command, env=os.environ | env, cwd=directory, timeout=150)
