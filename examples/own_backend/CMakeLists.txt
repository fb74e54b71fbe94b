# A project of its own: cmake -S . -B build -DCMAKE_PREFIX_PATH=<where Shardwire is installed>
cmake_minimum_required(VERSION 3.25)
project(messages_backend LANGUAGES CXX)

find_package(shardwire 0.1 REQUIRED)

# An object library, or the linker would drop a file that only registers itself.
add_library(messages_backend OBJECT messages_backend.cpp)
target_link_libraries(messages_backend PUBLIC shardwire::transport)

enable_testing()
shardwire_add_conformance_test(conformance TRANSPORT messages LIBRARIES messages_backend)
