#!/usr/bin/env bash
# Installs the system parts of the vendors' engines for the current user, from conda-forge and PyPI:
#   vulkan/  Mesa's software Vulkan driver (lavapipe) and the Vulkan loader, for litert-gpu and ort-webgpu
#   qemu/    the ARM64 user-mode emulator, for litert-arm64 on other processors
#   arm64/   an ARM64 Python with LiteRT and NumPy, which that emulator runs
# It needs Linux and micromamba, and no root. NNDVS_ENGINES overrides the directory. Delete it to uninstall.
set -euo pipefail

fail() {
    echo "Error: $1" >&2
    exit 1
}

[ "$(uname -s)" = Linux ] || fail "This script is for Linux. On other systems the engines use the GPU."
engines_directory=$(realpath -m "${NNDVS_ENGINES:-${XDG_DATA_HOME:-$HOME/.local/share}/nndvs/engines}")
python_version=3.14

create_environment() {
    local prefix=$1
    shift
    command -v micromamba >/dev/null || fail "micromamba is not on PATH. Install micromamba, then run this again."
    micromamba create --yes --quiet --no-pyc --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

# Arguments: the prefix, then pip requirements.
create_arm64_python() {
    local prefix=$1
    shift
    create_environment "$prefix" --platform linux-aarch64 "python=$python_version" "sysroot_linux-aarch64>=2.28" libstdcxx
    "$engines_directory/qemu/bin/python" -m pip install --quiet --root-user-action ignore --only-binary :all: --no-deps \
        --platform manylinux_2_27_aarch64 --platform manylinux_2_28_aarch64 \
        --target "$prefix/lib/python$python_version/site-packages" "$@"
}

# Arguments: the component's name, then a command that takes its prefix first. The marker file holds that command
# and is written last, so that an interrupted or outdated installation is repeated.
install_component() {
    local name=$1
    local installer=$2
    shift 2
    local prefix=$engines_directory/$name
    local marker=$prefix/.nndvs-installed
    if [ -f "$marker" ] && [ "$(cat "$marker")" = "$installer $*" ]; then
        return
    fi
    if [ -e "$prefix" ] && [ ! -e "$prefix.nndvs" ]; then
        fail "$prefix exists and this script did not create it. Set NNDVS_ENGINES to another directory."
    fi
    echo "Installing $name into $prefix"
    touch "$prefix.nndvs"
    rm -rf "$prefix"
    "$installer" "$prefix" "$@"
    echo "$installer $*" >"$marker"
}

mkdir -p "$engines_directory"
exec 9>"$engines_directory/.lock"
flock 9

# Older versions fail: Mesa 22.3 lacks a Vulkan feature that LiteRT requires, and qemu 7.2 crashes in CPU detection.
install_component vulkan create_environment "mesa-lavapipe>=26" libvulkan-loader
if [ "$(uname -m)" != aarch64 ]; then
    install_component qemu create_environment "qemu-execve-aarch64>=10" "python=$python_version" pip
    install_component arm64 create_arm64_python ai-edge-litert==2.3.0 numpy ml-dtypes
fi
echo "The engines are installed in $engines_directory. List them with: nndvs backends"
