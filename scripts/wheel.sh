# Makes the manylinux_2_28 wheels. Sourced by ./dev.
#
# Debian's libraries need its own, newer glibc. So the compiler, glibc 2.28 and most libraries come
# from conda-forge. That has no CAF, and its Highway needs a newer libgcc, so those two are compiled
# from Debian's source packages.

# This build of libxml2, which hwloc links, is the one without ICU. ICU needs a newer libstdc++.
# Later builds of ncurses, which libedit links, cannot read the terminfo folders of Debian or RHEL.
WHEEL_TOOLS=(gxx_linux-64=14 sysroot_linux-64=2.28 cli11=2.6 cpp-expected=1.3 fmt=12 libboost-headers=1.88
  libedit=3.1 libhwloc=2.12 libxml2-16=2.15.4=hbdfff7e_1 ncurses=6.4=h59595ed_2 nlohmann_json=3.12
  openssl=3.5 rapidjson=1.1 rdma-core=57 spdlog=1.17 xxhash=0.8)
# Code from these ends up in the wheels, which must then carry their licences.
BUNDLED=(cli11 cpp-expected fmt libboost-headers libedit libhwloc libiconv libxml2-16 ncurses nlohmann_json
  openssl rapidjson rdma-core spdlog xxhash)
CAF_SOURCE=(libcaf-dev actor-framework_0.17.6 e2bf5bd243f08bb7d8adde197cfe3e6d71314ed3378fe0692f8932f4c3b3928c)
HIGHWAY_SOURCE=(libhwy-dev highway_1.2.0 7e0be78b8318e8bdbf6fa545d2ecb4c90f947df03f7aadc42c1967f019e63343)
TOOLCHAIN=$CACHE/manylinux

# Runs a command with the toolchain's compiler, and with its libraries in place of the system's.
with_toolchain() {
  local prefix=$TOOLCHAIN/bin/x86_64-conda-linux-gnu
  env -u CFLAGS -u CXXFLAGS -u LDFLAGS CC="$prefix-gcc" CXX="$prefix-g++" CMAKE_PREFIX_PATH="$TOOLCHAIN" \
    CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR="$ROOT" "$@"
}

# build_static_library DEBIAN_PACKAGE SOURCE_ARCHIVE SHA256 [CMAKE OPTION...]
build_static_library() {
  local folder pool
  folder=$(mktemp -d)
  update_package_lists
  pool=$(cd "$folder" && apt-get download --print-uris "$1" | cut -d "'" -f 2)
  /usr/lib/apt/apt-helper -qq -o APT::Sandbox::User="$(id -un)" download-file "${pool%/*}/$2.orig.tar.gz" \
    "$folder/source.tar.gz" "SHA256:$3" >&2
  tar -C "$folder" --strip-components=1 -xf "$folder/source.tar.gz"
  # CAF relies on two headers that newer standard libraries no longer include by themselves.
  with_toolchain cmake -S "$folder" -B "$folder/build" -G Ninja -Wno-dev -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_FLAGS="-O2 -fPIC -ffunction-sections -fdata-sections -w -include cstdint -include limits" \
    -DCMAKE_INSTALL_PREFIX="$TOOLCHAIN" -DCMAKE_INSTALL_LIBDIR=lib "${@:4}" >/dev/null
  ninja -C "$folder/build" -j "$(nproc)" install >"$folder/log" || die "$2 did not compile; see $folder/log"
  install -D -m 644 -t "$TOOLCHAIN/licenses/${2%_*}" "$folder"/LICENSE*
  rm -rf "$folder"
}

# conda keeps a package's licences where it unpacked the package, and not in the environment.
collect_licenses() {
  local package unpacked
  mkdir -p "$TOOLCHAIN/licenses"
  for package in "${BUNDLED[@]}"; do
    unpacked=$(python3 -c 'import json, sys; print(json.load(sys.stdin)["extracted_package_dir"])' \
      <"$TOOLCHAIN/conda-meta/$package"-[0-9]*.json)
    cp -r "$unpacked/info/licenses" "$TOOLCHAIN/licenses/$package"
  done
}

need_toolchain() {
  local wanted="${WHEEL_TOOLS[*]} ${BUNDLED[*]} ${CAF_SOURCE[1]} ${HIGHWAY_SOURCE[1]}"
  [[ $(cat "$TOOLCHAIN/installed.txt" 2>/dev/null) != "$wanted" ]] || return 0
  say "installing a compiler and libraries for glibc 2.28 into $TOOLCHAIN"
  rm -rf "$TOOLCHAIN" "$BUILD"/wheel-3.*
  from_conda_forge "$TOOLCHAIN" "${WHEEL_TOOLS[@]}"
  collect_licenses
  # libfabric is loaded at run time, so it takes only the headers, of the version that is tested.
  install -D -t "$TOOLCHAIN/include/rdma" /usr/include/rdma/{fabric.h,fi_*.h}
  cp -r /usr/include/rdma/providers "$TOOLCHAIN/include/rdma"
  say "compiling CAF and Highway with them, which takes some minutes once"
  build_static_library "${HIGHWAY_SOURCE[@]}" -DHWY_ENABLE_{CONTRIB,EXAMPLES,TESTS}=OFF -DBUILD_TESTING=OFF
  build_static_library "${CAF_SOURCE[@]}" -DCAF_BUILD_STATIC_ONLY=ON \
    -DCAF_NO_{AUTO_LIBCPP,EXAMPLES,OPENCL,OPENSSL,PYTHON,TOOLS,UNIT_TESTS}=ON
  echo "$wanted" >"$TOOLCHAIN/installed.txt"
}

make_wheels() {
  [[ $(uname -m) == x86_64 ]] || die "the wheels are only for x86-64; here, use pip install ."
  need_packages "${BUILD_PACKAGES[@]}"
  need_cuda_toolkit
  need_python wheel
  need_toolchain
  local tools=$BUILD/python-wheel/bin version python
  rm -rf "$BUILD/wheel" "$BUILD/bare-wheel"
  for version in 3.11 3.12; do
    say "building the wheel for Python $version"
    python=$(find_python "$version")
    CUDA_HOME=${CUDA_HOME:-$CACHE/cuda} with_toolchain "$tools/pip" --python "$python" wheel --quiet --no-deps \
      --wheel-dir "$BUILD/bare-wheel" -C "build-dir=$BUILD/wheel-$version" \
      -C "cmake.define.SHARDWIRE_BUNDLED_LICENSES=$TOOLCHAIN/licenses" \
      -C cmake.define.SHARDWIRE_SELF_CONTAINED=ON -C cmake.define.CMAKE_IGNORE_PREFIX_PATH='/;/usr;/usr/local' "$ROOT"
  done
  # auditwheel refuses the tag if anything needs a newer system. It copies in the libraries that are
  # linked, which those of the NIC and the GPU never are.
  LD_LIBRARY_PATH=$TOOLCHAIN/lib PATH=$tools:$PATH auditwheel repair --plat manylinux_2_28_x86_64 --only-plat \
    --wheel-dir "$BUILD/wheel" "$BUILD"/bare-wheel/*.whl
  "$tools/abi3audit" --strict "$BUILD"/wheel/*-abi3-*.whl
}
