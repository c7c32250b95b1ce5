# Sourced by scripts/tasktap and scripts/test, which set $root to the repository root.

# $PYTHON selects another interpreter, with a separate environment such as .venv-3.15.
python=${PYTHON:-python3}
venv="$root/.venv"
if [ -n "${PYTHON-}" ]; then
    venv="$venv-$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')"
fi

is_supported_python() { "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null; }

# Installs the project with the extras in $1, unless the checksum of its inputs is unchanged.
# The installation is a tree of symlinks, so a new file, changed C or a moved clone requires a new one.
install_into_venv() (
    checksum_file="$venv/installed$1"
    checksum=$(cd "$root" && {
        pwd
        cat pyproject.toml setup.py constraints.txt pipeline/tap/*.[ch]
        find pipeline schemas scripts workers -name '*.py' | LC_ALL=C sort
    } | cksum)
    is_installation_current() { [ "$(cat "$checksum_file" 2>/dev/null)" = "$checksum" ]; }
    is_installation_current && exit
    exec 9<"$root/pyproject.toml"
    flock 9  # Serializes concurrent installations.
    is_installation_current && exit

    if ! is_supported_python "$python"; then
        echo "tasktap: needs Python 3.15 or later; install it with 'uv python install 3.15' or" \
            "'conda create -n tasktap -c conda-forge python=3.15', then set PYTHON to its path" >&2
        exit 1
    fi
    echo "tasktap: installing into $venv" >&2
    # An environment that was moved, or that an older Python created, is replaced.
    if ! { grep -qsF "$venv" "$venv/bin/pip" && is_supported_python "$venv/bin/python"; }; then
        "$python" -m venv --clear "$venv" >&2
    fi
    cd "$root"
    # No dependency is compiled: nkeys is pure Python, and the only one that publishes no wheel.
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --constraint constraints.txt \
        --only-binary :all: --no-binary nkeys \
        --config-settings editable_mode=strict --editable ".$1" >&2
    echo "$checksum" | tee "$venv/installed" >"$checksum_file"
)
