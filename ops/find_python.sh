#!/bin/sh
# Prints the path of an interpreter of the version in .python-version.
# If none is installed, it fetches conda-forge's build into .python/, with any python3 that has pip or venv.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
version=$(cat "$root/.python-version")
prefix=$root/.python/$version
# Inside the repository, a pyenv shim obeys .python-version, and fails if pyenv lacks that version.
cd /

probe="import ensurepip, sys; assert '%d.%d' % sys.version_info[:2] == '$version'; print(sys._base_executable)"
for candidate in "${PYTHON:-python$version}" python3; do
    "$candidate" -c "$probe" 2>/dev/null && exit
done

if [ ! -e "$prefix/.complete" ]; then
    echo "Fetching Python $version into $prefix (once)" >&2
    temporary_directory=$(mktemp -d)
    trap 'rm -rf "$temporary_directory"' EXIT
    # Debian packages pip and venv separately from python3, so either may be missing.
    installer=python3
    python3 -m venv "$temporary_directory/venv" >/dev/null 2>&1 && installer=$temporary_directory/venv/bin/python
    if ! "$installer" -m pip install --quiet --disable-pip-version-check --only-binary :all: \
        --target "$temporary_directory/library" py-rattler >&2; then
        echo "Cannot fetch Python $version. Install it, or the pip or venv module of python3, and try again." >&2
        exit 1
    fi
    rm -rf "$prefix"
    PYTHONPATH=$temporary_directory/library python3 - "$prefix" "$temporary_directory/downloads" \
        "python $version.* *_cp$(echo "$version" | tr -d .)" <"$root/platform/reach/toolchain/conda.py" >&2
    touch "$prefix/.complete"
fi
echo "$prefix/bin/python$version"
