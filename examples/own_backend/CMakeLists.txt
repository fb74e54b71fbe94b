# A separate CMake project. Configure it with:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=<where Shardwire is installed>
cmake_minimum_required(VERSION 3.25)
project(messages_backend LANGUAGES CXX)

find_package(shardwire 0.1 REQUIRED)

# Nothing refers to this file, which registers itself. The linker would drop it from a static
# library, so this is an object library.
add_library(messages_backend OBJECT messages_backend.cpp)
target_link_libraries(messages_backend PUBLIC shardwire::transport)

enable_testing()
shardwire_add_conformance_test(conformance TRANSPORT messages LIBRARIES messages_backend)
