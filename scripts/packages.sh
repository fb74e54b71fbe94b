# Installs what is missing. Sourced by ./dev.

BUILD_PACKAGES=(g++ cmake ninja-build make ccache mold libboost-dev libcaf-dev libcli11-dev
  libedit-dev libexpected-dev libfabric-dev libfmt-dev libgtest-dev libhwloc-dev libhwy-dev
  libibverbs-dev libspdlog-dev libssl-dev libxxhash-dev nlohmann-json3-dev rapidjson-dev)
LINT_PACKAGES=(python3 clang-format clang-tidy-22 git)
VM_PACKAGES=(qemu-system-x86 busybox-static cpio kmod iproute2 ibverbs-providers ibverbs-utils
  perftest xz-utils)
SHELL_PACKAGES=(fish zsh)
CHAOS_PACKAGES=(iproute2 nftables)
MODEL_PACKAGES=(spin gcc)
FUZZ_PACKAGES=(llvm-22 clang-22 libclang-rt-22-dev python3)
CLUSTER_PACKAGES=(iproute2 libwrap0 munge openmpi-bin openssh-client slurm-client slurmctld slurmd)

as_root() {
  if ((EUID == 0)); then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo "$@"
  else
    die "this needs root and there is no sudo; as root, run: $*"
  fi
}

# A new machine is often busy upgrading itself. apt's own timeout covers only some of its locks.
apt_get() {
  local output tries=0
  until output=$(as_root env LC_ALL=C DEBIAN_FRONTEND=noninteractive apt-get -qq "$@" 2>&1 </dev/null); do
    [[ $output == *"Could not get lock"* ]] && ((tries < 300)) || die "apt-get $1 failed: $output"
    ((tries++)) || say "waiting for another apt to end, for at most 10 minutes"
    sleep 2
  done
  grep '^W: ' <<<"$output" >&2 || true
}

update_package_lists() {
  [[ -n ${package_lists_updated:-} ]] || apt_get update
  package_lists_updated=1
}

need_packages() {
  if ! command -v dpkg-query >/dev/null; then
    say "not a Debian system; assuming that you have the equivalents of: $*"
    return
  fi
  local package missing=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  update_package_lists
  apt_get install -y --no-install-recommends "${missing[@]}"
}

# from_conda_forge FOLDER PACKAGE...
from_conda_forge() {
  command -v micromamba >/dev/null ||
    die "this needs ${*:2} from conda-forge; install micromamba, which fetches them"
  micromamba create --quiet -y -p "$1" -c conda-forge "${@:2}" >&2 ||
    die "micromamba could not install ${*:2}; see its message above"
}

# Prints the path of a Python of that version. Debian has only one, so others come from conda-forge.
find_python() {
  local home=$CACHE/cpython-$1
  if [[ ! -x $home/bin/python3 ]]; then
    say "installing Python $1 into $home"
    from_conda_forge "$home" "python=$1"
  fi
  echo "$home/bin/python3"
}

# need_python NAME [VERSION OF PYTHON]
# Makes the environment $CACHE/python-NAME from scripts/requirements-NAME.txt, and links it as
# build/python-NAME. It lives outside the checkout because PyTorch takes gigabytes.
need_python() {
  local wanted=$ROOT/scripts/requirements-$1.txt home=$CACHE/python-$1
  if ! cmp -s "$wanted" "$home/installed.txt"; then
    need_packages python3-venv ca-certificates
    say "installing scripts/requirements-$1.txt into $home"
    local python
    python=$(command -v /usr/bin/python3 || command -v python3)
    [[ -z ${2:-} ]] || python=$(find_python "$2")
    "$python" -m venv "$home"
    "$home/bin/pip" install --quiet --no-cache-dir -r "$wanted" >&2
    # Those that would bring a GPU's build of something that the list has for the CPU.
    sed -n 's/^# no-deps: //p' "$wanted" |
      xargs -r "$home/bin/pip" install --quiet --no-cache-dir --no-deps >&2
    cp "$wanted" "$home/installed.txt"
  fi
  mkdir -p "$BUILD"
  ln -sfn "$home" "$BUILD/python-$1"
}

# What the benchmarks run beside Shardwire. One that cannot be had is reported by them.
need_peers() {
  need_packages iperf3 git
  need_python peers
  # Its release on PyPI has no shared memory, and needs NVIDIA's driver.
  local pip=$BUILD/python-peers/bin/pip store=github.com/meta-pytorch/torchstore@5a4d5d3f4d65
  "$pip" show --quiet torchstore 2>/dev/null || "$pip" install --quiet --no-deps "git+https://$store" >&2 ||
    say "going on without TorchStore"
  if command -v micromamba >/dev/null; then # Debian's UCX is years older.
    [[ -x $CACHE/ucx/bin/ucx_perftest ]] || from_conda_forge "$CACHE/ucx" ucx=1.22
    ln -sfn "$CACHE/ucx" "$BUILD/ucx"
  else
    need_packages ucx-utils
    ln -sfn /usr "$BUILD/ucx"
  fi
}

# For the tests of launchers. sshd is only unpacked, as build/sshd: installing it would open port 22.
need_cluster_programs() {
  need_packages "${CLUSTER_PACKAGES[@]}"
  local home=$CACHE/sshd
  if [[ ! -x $home/usr/sbin/sshd ]]; then
    say "unpacking sshd into $home"
    update_package_lists
    mkdir -p "$home"
    (cd "$home" && apt-get download -qq openssh-server && dpkg -x ./*.deb . && rm ./*.deb) >&2
  fi
  mkdir -p "$BUILD"
  ln -sfn "$home/usr/sbin/sshd" "$BUILD/sshd"
}

# For the tests and lint of GPU code. Where there is no toolkit, it takes NVIDIA's wheels.
need_cuda_toolkit() {
  configure "$BUILD"
  grep -q '^SHARDWIRE_NVCC.*NOTFOUND' "$BUILD/CMakeCache.txt" || return 0
  need_python cuda
  ln -sfn "$CACHE"/python-cuda/lib/python3*/site-packages/nvidia/cu13 "$CACHE/cuda"
  CUDA_HOME=$CACHE/cuda cmake "$BUILD" >&2
}

# Has the build make the Python package too, as build/python/shardwire.
need_python_bindings() {
  configure "$BUILD"
  need_packages python3-dev
  need_python lint
  grep -q '^SHARDWIRE_PYTHON:BOOL=ON' "$BUILD/CMakeCache.txt" ||
    cmake "$BUILD" -DSHARDWIRE_PYTHON=ON -DPython_EXECUTABLE="$CACHE/python-lint/bin/python" >&2
}
