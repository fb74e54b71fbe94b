#!/bin/bash
# The script `run` of the folder that `./dev gpu-bundle` makes.
set -uo pipefail

usage() {
  cat <<'END'
usage: run [STEP [ARGUMENT...]]

With no step it takes build, suites, pytorch and bench in turn. Each ends within 10 minutes.

  configure  unpack the sources and the libraries, and configure
  build      configure if need be, and build; if time runs out, it goes on when started again
  suites     doctor, and the C++ suites for GPUs; the argument is a GoogleTest filter
  pytorch    PyTorch's tensors across processes with each allocator, and remapped memory;
             the arguments go to pytest
  bench      speeds beside cudaMemcpy and PyTorch's CUDA IPC, and against the targets;
             the arguments go to bench/gpu_targets.py

It needs g++ 12, CMake 3.25, Ninja, dpkg-deb, the CUDA Toolkit 12, and a python3 of 3.11 with its
headers, PyTorch, transformers, pytest and cuda-bindings, or later versions. The logs go to $LOGS,
or else to logs/. SHARDWIRE_TEST_BUILD names another build folder than source/build.
END
}

kit=$(cd "$(dirname "$0")" && pwd)
libraries=$kit/libraries
build=${SHARDWIRE_TEST_BUILD:-$kit/source/build}
logs=$(realpath -m "${LOGS:-$kit/logs}")
system=$(uname -m)-linux-gnu
step_seconds=570
failed=()

export CPLUS_INCLUDE_PATH=$libraries/usr/include:$libraries/usr/include/$system
export LD_LIBRARY_PATH=$libraries/usr/lib/$system${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export PYTHONPATH=$build/python:$libraries/python PYTHONUNBUFFERED=1
export SHARDWIRE_TEST_BUILD=$build SHARDWIRE_TEST_REQUIRE=gpu
export SHARDWIRE_TOKEN=${SHARDWIRE_TOKEN:-$(</proc/sys/kernel/random/uuid)}

# check NAME SECONDS COMMAND...
# Gives the command so long, or what is left of the step's time, since a real driver can hang.
check() {
  local name=$1 limit=$(($2 < deadline - SECONDS ? $2 : deadline - SECONDS)) status=0
  echo "== $name"
  timeout --kill-after=5 "$((limit > 1 ? limit : 1))" "${@:3}" 2>&1 | tee -a "$logs/$step.log" ||
    status=$?
  ((status != 124 && status != 137)) || name+=" (out of time)"
  ((status == 0)) || failed+=("$name")
  return "$status"
}

unpack() {
  [[ ! -e $libraries/complete ]] || return 0
  mkdir -p "$kit/source" "$libraries" && tar -C "$kit/source" -xzf "$kit/source.tar.gz" || return
  local package
  for package in "$kit"/packages/*.deb; do
    dpkg-deb --extract "$package" "$libraries" || return
  done
  for package in "$kit"/packages/*.whl; do
    python3 -m zipfile --extract "$package" "$libraries/python" || return
  done
  touch "$libraries/complete"
}

# What the figures were measured on, and the GPUs' regions, of which one is BAR1.
describe_machine() {
  uname -a
  g++ --version
  nvidia-smi
  nvidia-smi -q -d MEMORY
  grep -l 0x10de /sys/bus/pci/devices/*/vendor | sed 's/vendor$/resource/' | xargs -r tail -v -n +1
}

step_configure() {
  # Another compiler than the tested one may warn of other things.
  check configure 120 cmake -B "$build" -G Ninja "-DCMAKE_PREFIX_PATH=$libraries/usr" \
    -DSHARDWIRE_PYTHON=ON "-DPython_EXECUTABLE=$(command -v python3)" -DSHARDWIRE_WERROR=OFF \
    -DSHARDWIRE_BUILD_EXAMPLES=OFF
}

step_build() {
  [[ -e $build/build.ninja ]] || step_configure || return
  check build "$step_seconds" ninja -C "$build" -k 0 \
    shardwire shardwire-bench shardwire_python gpu_test conformance_test
}

# run_cases PROGRAM FILTER
# Each case has a process of its own, since a fault in a kernel ends the whole context.
run_cases() {
  set -o pipefail
  "$1" --gtest_list_tests "--gtest_filter=$2" |
    awk '/^[^ ]/ { suite = $1 } /^  / && $1 !~ /^DISABLED_/ { print suite $1 }' |
    xargs -P 4 -n 1 bash -c '
      if ! output=$(timeout --kill-after=5 200 "$0" --gtest_brief=1 "--gtest_filter=$1" 2>&1); then
        printf "FAILED %s\n%s\n" "$1" "$(head -40 <<<"$output")"
        exit 1
      fi
      [[ $output == *"[  PASSED  ] 1 test"* ]] && echo "passed $1" || echo "skipped $1"' "$1"
}
export -f run_cases

step_suites() {
  describe_machine >"$logs/machine.log" 2>&1
  check doctor 40 "$build/bin/shardwire" doctor
  # Or a stream that a test holds up might share its hardware queue with one of Shardwire's.
  local -x CUDA_DEVICE_MAX_CONNECTIONS=32
  check gpu_test 330 bash -c 'run_cases "$@"' bash "$build/tests/bin/gpu_test" "${1:-*}"
  check conformance_test "$step_seconds" "$build/tests/bin/conformance_test" --gtest_brief=1 \
    "--gtest_filter=${1:-*gpu*}"
}

step_pytorch() {
  check test_cuda 330 python3 -m pytest -v "$@" tests/python/test_cuda.py
  check test_cuda_driver "$step_seconds" python3 -m pytest -v "$@" tests/python/test_cuda_driver.py
}

step_bench() {
  check bench "$step_seconds" python3 bench/gpu_targets.py "$build/bin/shardwire" "$@"
}

steps=("${1:-build}")
(($# > 0)) || steps+=(suites pytorch bench)
if ! declare -F "step_${steps[0]}" >/dev/null; then
  usage >&2
  exit 2
fi
if ! { unpack && mkdir -p "$logs" && cd "$kit/source"; }; then
  echo "run: cannot unpack the bundle; see the message above" >&2
  exit 2
fi
for step in "${steps[@]}"; do
  deadline=$((SECONDS + step_seconds))
  : >"$logs/$step.log"
  "step_$step" "${@:2}"
  [[ $step != build ]] || ((${#failed[@]} == 0)) || break
done
if ((${#failed[@]} > 0)); then
  printf 'This failed: %s\n' "${failed[@]}"
  exit 1
fi
echo "Everything passed."
