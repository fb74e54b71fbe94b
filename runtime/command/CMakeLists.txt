find_path(CLI11_INCLUDE_DIR CLI/CLI.hpp REQUIRED)
find_library(EDIT_LIBRARY edit REQUIRED)

shardwire_find_sources(sources . repl)
list(REMOVE_ITEM sources main.cpp)
add_library(shardwire_command STATIC ${sources})
target_include_directories(shardwire_command SYSTEM PRIVATE ${CLI11_INCLUDE_DIR} ${VERBS_INCLUDE_DIR}
                                                            ${XXHASH_INCLUDE_DIR})
target_link_libraries(shardwire_command PUBLIC shardwire::runtime PRIVATE ${EDIT_LIBRARY})
shardwire_compile_options(shardwire_command)
# Most of this parses, prints and waits for ranks. The verifier hashes every byte, however.
target_compile_options(shardwire_command PRIVATE $<$<CONFIG:Release>:-Og>)
set_source_files_properties(verifier.cpp lazy_tensor.cpp reference_cast.cpp
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
shardwire_embed_text(shardwire_command gloo_reshard FILES ${PROJECT_SOURCE_DIR}/bench/gloo_reshard.py)
shardwire_embed_text(shardwire_command gloo_tables FILES ${PROJECT_SOURCE_DIR}/bench/gloo_tables.py)
if(SHARDWIRE_CUDA_ROOT)
  set_source_files_properties(gpu_baseline.cpp PROPERTIES COMPILE_DEFINITIONS SHARDWIRE_WITH_CUDA=1
    COMPILE_OPTIONS "-isystem;${SHARDWIRE_CUDA_ROOT}/include")
endif()

add_executable(shardwire main.cpp)
target_include_directories(shardwire SYSTEM PRIVATE ${CLI11_INCLUDE_DIR})
target_compile_definitions(shardwire PRIVATE SHARDWIRE_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardwire PRIVATE shardwire_command)
shardwire_compile_options(shardwire)
target_compile_options(shardwire PRIVATE -O0) # It only parses the command line.
