execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

shardwire_find_sources(sources native)
# A profile needs the symbols, which pip strips. Some loops here run for each tensor of each version.
# From Python 3.12 on, the stable ABI lets one module serve every later version.
nanobind_add_module(shardwire_python STABLE_ABI NB_SUPPRESS_WARNINGS NOSTRIP NOMINSIZE ${sources})
target_compile_definitions(shardwire_python PRIVATE SHARDWIRE_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardwire_python PRIVATE shardwire::runtime)
# Keeps this copy of Asio and the others apart from those of other extensions.
target_link_options(shardwire_python PRIVATE LINKER:--exclude-libs,ALL)
shardwire_compile_options(shardwire_python)
add_dependencies(shardwire_python shardwire shardwire-bench)

# With that folder as PYTHONPATH, the package can be imported as it would be once installed.
function(shardwire_stage_python_package module folder)
  set(package ${folder}/shardwire)
  set(sources ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/shardwire)
  set_target_properties(${module} PROPERTIES PREFIX "" OUTPUT_NAME _core
                                             LIBRARY_OUTPUT_DIRECTORY ${package})
  file(MAKE_DIRECTORY ${package}/bin)
  file(CREATE_LINK ${PROJECT_BINARY_DIR}/bin/shardwire ${package}/bin/shardwire SYMBOLIC)
  file(GLOB files CONFIGURE_DEPENDS RELATIVE ${sources} ${sources}/*.*)
  foreach(file IN LISTS files)
    file(CREATE_LINK ${sources}/${file} ${package}/${file} SYMBOLIC)
  endforeach()
  file(CREATE_LINK ${sources}/integrations ${package}/integrations SYMBOLIC)
  # Other packages find the adapters through the entry points in this metadata.
  set(project ${PROJECT_SOURCE_DIR}/pyproject.toml)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${project})
  execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/scripts/write-metadata
                          ${project} ${PROJECT_VERSION} ${folder} COMMAND_ERROR_IS_FATAL ANY)
endfunction()
shardwire_stage_python_package(shardwire_python ${CMAKE_CURRENT_BINARY_DIR})

# For pip, which asks for this component.
install(TARGETS shardwire_python LIBRARY DESTINATION shardwire COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS shardwire shardwire-bench
        RUNTIME DESTINATION shardwire/bin COMPONENT python EXCLUDE_FROM_ALL)

# ./dev wheel passes a folder with the licences of the libraries that it bundles. nanobind comes
# from pip instead, and has the licence of its robin-map only at the top of that library's headers.
if(SHARDWIRE_BUNDLED_LICENSES)
  set(licenses ${SKBUILD_METADATA_DIR}/licenses)
  file(GLOB of_nanobind ${nanobind_ROOT}/../../nanobind-*.dist-info/licenses/*)
  install(DIRECTORY ${SHARDWIRE_BUNDLED_LICENSES}/ DESTINATION ${licenses} COMPONENT python)
  install(FILES ${of_nanobind} ${nanobind_ROOT}/../ext/robin_map/include/tsl/robin_map.h
          DESTINATION ${licenses}/nanobind COMPONENT python)
endif()
