"""`python -m reach.toolchain.conda PREFIX DOWNLOADS SPEC... [--requirements FILE]` installs conda-forge packages.

It is a separate program so that an interrupt also terminates its native threads. ops/find_python.sh runs it by path on
any Python that py-rattler supports, so it must not import Reach or use newer syntax.
"""

import argparse
import asyncio
import os
from pathlib import Path

import rattler


async def install_packages(prefix: Path, downloads: Path, specs: "list[str]") -> None:  # noqa: UP037
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, prefix, cache_dir=downloads / "packages", show_progress=False, execute_link_scripts=False
    )
    # Make the files world-readable regardless of the umask: a server may run as another user.
    for path in [prefix, *prefix.rglob("*")]:
        if not path.is_symlink():
            mode = path.stat().st_mode
            path.chmod(mode | (0o055 if mode & 0o100 else 0o044))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("prefix", type=Path)
    parser.add_argument("downloads", type=Path)
    parser.add_argument("specs", nargs="+")
    parser.add_argument("--requirements", help="Exactly these are then installed with the prefix's pip.")
    options = parser.parse_args()
    asyncio.run(install_packages(options.prefix, options.downloads, options.specs))
    if options.requirements:
        python = str(options.prefix / "bin" / "python")
        flags = ["--no-deps", "--only-binary=:all:", "--no-compile", "--no-cache-dir"]
        os.execv(python, [python, "-I", "-m", "pip", "install", *flags, "--requirement", options.requirements])


if __name__ == "__main__":
    main()
