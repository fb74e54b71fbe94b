# Finds the compiler and the libraries. If any are missing, it names them all in one command, so
# that nobody has to find them one failed build at a time.
set(missing_packages "")

# shardwire_need(DEBIAN_PACKAGE VARIABLE): the package is missing unless the variable is true.
macro(shardwire_need package variable)
  if(NOT ${variable})
    list(APPEND missing_packages ${package})
  endif()
endmacro()

macro(shardwire_need_package package name)
  # Packages look for libraries in folders that only a compiler can name.
  if(CMAKE_CXX_COMPILER)
    find_package(${name} ${ARGN} QUIET)
  endif()
  shardwire_need(${package} ${name}_FOUND)
endmacro()

macro(shardwire_need_header package variable header)
  find_path(${variable} ${header})
  shardwire_need(${package} ${variable})
endmacro()

include(CheckLanguage)
if(NOT CMAKE_CXX_COMPILER)
  check_language(CXX)
endif()
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Threads REQUIRED)
else()
  list(APPEND missing_packages g++)
  unset(CMAKE_CXX_COMPILER CACHE) # So that the next run looks again.
endif()

if(POLICY CMP0167)
  cmake_policy(SET CMP0167 NEW) # Boost's own package, in place of CMake's module.
endif()
shardwire_need_package(libboost-dev Boost 1.74)
shardwire_need_package(libcaf-dev CAF)
shardwire_need_package(libexpected-dev tl-expected)
shardwire_need_package(libfmt-dev fmt)
shardwire_need_package(libhwy-dev hwy)
shardwire_need_package(libspdlog-dev spdlog)
shardwire_need_package(libssl-dev OpenSSL 1.1.1)
shardwire_need_package(nlohmann-json3-dev nlohmann_json)

# Of these, only the headers are used. libibverbs is loaded at run time.
shardwire_need_header(libcli11-dev CLI11_INCLUDE_DIR CLI/CLI.hpp)
shardwire_need_header(libibverbs-dev VERBS_INCLUDE_DIR infiniband/verbs.h)
shardwire_need_header(libxxhash-dev XXHASH_INCLUDE_DIR xxhash.h)
shardwire_need_header(rapidjson-dev RAPIDJSON_INCLUDE_DIR rapidjson/encodedstream.h)

shardwire_need_header(libedit-dev EDIT_INCLUDE_DIR histedit.h)
shardwire_need_header(libhwloc-dev HWLOC_INCLUDE_DIR hwloc.h)

if(SHARDWIRE_PYTHON)
  # scikit-build-core asks for the stable ABI's component in a wheel for Python 3.12 and later.
  shardwire_need_package(python3-dev Python 3.11
                         COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
endif()
if(SHARDWIRE_BUILD_TESTS)
  shardwire_need_package(libgtest-dev GTest)
endif()

# A build can do without libfabric's headers, but then has no back end for EFA and Slingshot.
find_path(LIBFABRIC_INCLUDE_DIR rdma/fabric.h)
if(missing_packages)
  shardwire_need(libfabric-dev LIBFABRIC_INCLUDE_DIR)
  list(SORT missing_packages)
  list(JOIN missing_packages " " names)
  # CMake wraps no line that begins with a space.
  message(FATAL_ERROR
    "Shardwire cannot be built, because system packages are missing. On Debian or Ubuntu, run:\n"
    "  sudo apt-get install ${names}\n"
    "Then try again. On another system, install their equivalents, or use a wheel. CAF_ROOT names "
    "a CAF that is installed elsewhere.")
endif()

find_library(EDIT_LIBRARY edit REQUIRED)
find_library(HWLOC_LIBRARY hwloc REQUIRED)
