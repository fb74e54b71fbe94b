# What `cmake --install` gives: the programs, the layers, config/, and a package for find_package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/shardwire)
set(data_folder ${CMAKE_INSTALL_DATADIR}/shardwire)

foreach(layer base tensor net transport actors services runtime)
  set_target_properties(shardwire_${layer} PROPERTIES EXPORT_NAME ${layer})
  install(TARGETS shardwire_${layer} EXPORT shardwire
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(DIRECTORY ${layer} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardwire
          FILES_MATCHING PATTERN *.hpp PATTERN local EXCLUDE)
endforeach()
install(TARGETS shardwire shardwire-bench)
install(DIRECTORY config DESTINATION ${data_folder})

# The conformance suite, as sources.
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
