shardwire_find_sources(sources . doctor mesh repl reshard)
list(REMOVE_ITEM sources main.cpp)
shardwire_add_layer(cli ${sources})
target_include_directories(shardwire_cli SYSTEM PUBLIC ${CLI11_INCLUDE_DIR}
                                                PRIVATE ${VERBS_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
target_link_libraries(shardwire_cli PUBLIC shardwire::runtime PRIVATE ${EDIT_LIBRARY})
# Most of this parses, prints and waits for ranks. The verifier hashes every byte, however.
target_compile_options(shardwire_cli PRIVATE $<$<CONFIG:Release>:-Og>)
set_source_files_properties(reshard/verifier.cpp reshard/lazy_tensor.cpp reshard/reference_cast.cpp
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)

add_executable(shardwire main.cpp)
target_compile_definitions(shardwire PRIVATE SHARDWIRE_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardwire PRIVATE shardwire_cli)
shardwire_compile_options(shardwire)
target_compile_options(shardwire PRIVATE -O0) # It only parses the command line.
