# Compiles the Python module again for the interpreter of the trainers' tests, and puts it beside
# the first one. A build can have only one nanobind target, so this uses nanobind's single source.
execute_process(
  COMMAND ${SHARDWIRE_TRAINERS_PYTHON} -c
          "import sysconfig; print(*sysconfig.get_config_vars('INCLUDEPY', 'EXT_SUFFIX'), sep=';', end='')"
  OUTPUT_VARIABLE answers)
if(NOT answers)
  return() # The environment has been deleted, and ./dev test-trainers makes it again.
endif()
list(POP_FRONT answers headers suffix)

add_library(trainers_nanobind OBJECT EXCLUDE_FROM_ALL ${NB_DIR}/src/nb_combined.cpp)
target_include_directories(trainers_nanobind SYSTEM PUBLIC ${headers} ${NB_DIR}/include
                                                           ${NB_DIR}/ext/robin_map/include)
target_compile_definitions(trainers_nanobind PRIVATE NB_BUILD)
target_compile_options(trainers_nanobind PUBLIC -O0 -fvisibility=hidden PRIVATE -fno-strict-aliasing)

get_target_property(sources shardwire_python SOURCES)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/python/)
add_library(trainers_python MODULE EXCLUDE_FROM_ALL ${sources})
target_compile_definitions(trainers_python PRIVATE SHARDWIRE_VERSION="${PROJECT_VERSION}")
target_link_libraries(trainers_python PRIVATE trainers_nanobind shardwire::runtime)
target_link_options(trainers_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(
  trainers_python PROPERTIES PREFIX "" OUTPUT_NAME _core SUFFIX ${suffix} UNITY_BUILD ON
                             UNITY_BUILD_BATCH_SIZE 0
                             LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/shardwire)
# Lint reads these sources once, with the first module.
set_target_properties(trainers_nanobind trainers_python PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
