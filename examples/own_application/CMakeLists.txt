# A separate CMake project for a CAF application. It uses an installed Shardwire, or builds the
# source tree that -DSHARDWIRE_CHECKOUT=<folder> names.
cmake_minimum_required(VERSION 3.25)
project(own_application LANGUAGES CXX)

if(SHARDWIRE_CHECKOUT)
  add_subdirectory(${SHARDWIRE_CHECKOUT} shardwire EXCLUDE_FROM_ALL)
else()
  find_package(shardwire 0.1 REQUIRED)
endif()

add_executable(pass_a_handle ../pass_a_handle.cpp)
target_link_libraries(pass_a_handle PRIVATE shardwire::shardwire)
