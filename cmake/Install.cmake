# What `cmake --install` gives: the programs, the layers, config/, and a package for find_package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/shardwire)
set(data_folder ${CMAKE_INSTALL_DATADIR}/shardwire)

foreach(layer base tensor net transport actors services runtime)
  set_target_properties(shardwire_${layer} PROPERTIES EXPORT_NAME ${layer})
  install(TARGETS shardwire_${layer} EXPORT shardwire
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endforeach()

# The headers that the manual and the examples name. Only they, and what they include, are installed.
set(public_headers
    runtime/shardwire.hpp runtime/process_group.hpp services/messages.hpp
    tensor/error.hpp tensor/local_tensors.hpp tensor/planner.hpp
    transport/backend.hpp transport/backend_registry.hpp transport/buffer_table.hpp
    transport/memory/scanner.hpp transport/net/control_connection.hpp transport/tcp/frame.hpp)

# Adds the project's headers that those files include, directly or not, to the list `result`.
function(shardwire_add_included_headers result)
  set(unread ${ARGN})
  while(unread)
    list(POP_FRONT unread file)
    file(STRINGS ${PROJECT_SOURCE_DIR}/${file} lines REGEX "^#include \"shardwire/")
    list(TRANSFORM lines REPLACE "^#include \"shardwire/([^\"]+)\".*" "\\1")
    list(REMOVE_ITEM lines ${${result}})
    list(APPEND ${result} ${lines})
    list(APPEND unread ${lines})
  endwhile()
  set(${result} ${${result}} PARENT_SCOPE)
endfunction()

function(shardwire_install_headers folder)
  foreach(header IN LISTS ARGN)
    cmake_path(GET header PARENT_PATH subfolder)
    install(FILES ${header} DESTINATION ${folder}/shardwire/${subfolder})
    # So that a new include in one of them is followed too.
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
  endforeach()
endfunction()

shardwire_add_included_headers(public_headers ${public_headers})
shardwire_install_headers(${CMAKE_INSTALL_INCLUDEDIR} ${public_headers})
install(TARGETS shardwire shardwire-bench)
install(DIRECTORY config DESTINATION ${data_folder})

# The conformance suite, as sources, with the internal headers that it needs beside it.
file(GLOB_RECURSE suite RELATIVE ${PROJECT_SOURCE_DIR} tests/support/*pp tests/transport/*pp
     tests/cuda/gpu_memory.*)
list(FILTER suite EXCLUDE REGEX "_test\\.cpp$")
set(suite_headers ${public_headers})
shardwire_add_included_headers(suite_headers ${suite})
list(REMOVE_ITEM suite_headers ${public_headers})
shardwire_install_headers(${data_folder}/tests ${suite_headers})
install(DIRECTORY tests/support tests/transport DESTINATION ${data_folder}/tests
        REGEX "(_test\\.cpp|CMakeLists\\.txt)$" EXCLUDE)
install(FILES tests/cuda/gpu_memory.cpp tests/cuda/gpu_memory.hpp
        DESTINATION ${data_folder}/tests/cuda)

install(EXPORT shardwire NAMESPACE shardwire:: FILE targets.cmake DESTINATION ${package_folder})
configure_package_config_file(cmake/shardwire-config.cmake.in package/shardwire-config.cmake
                              INSTALL_DESTINATION ${package_folder} PATH_VARS data_folder)
# A program that was written against one release works with every later one.
write_basic_package_version_file(package/shardwire-config-version.cmake
                                 COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/shardwire-config.cmake
              ${PROJECT_BINARY_DIR}/package/shardwire-config-version.cmake
              cmake/Conformance.cmake cmake/FindCAF.cmake
        DESTINATION ${package_folder})
