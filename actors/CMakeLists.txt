shardwire_find_sources(sources . buffers remote)
shardwire_add_layer(actors ${sources})
shardwire_optimise_lightly(shardwire_actors)
target_compile_definitions(shardwire_actors PUBLIC SHARDWIRE_FIRST_TYPE_ID=${SHARDWIRE_FIRST_TYPE_ID})
target_link_libraries(shardwire_actors PUBLIC shardwire::transport CAF::io)
# Every list of type ids expands CAF's macros, whose __COUNTER__ is an extension to Clang 22.
target_compile_options(shardwire_actors PUBLIC
  $<$<AND:$<CXX_COMPILER_ID:Clang>,$<VERSION_GREATER_EQUAL:$<CXX_COMPILER_VERSION>,22>>:-Wno-c2y-extensions>)
if(SHARDWIRE_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # Under sanitizers, GCC 12 takes the moved-from optionals in these headers for uninitialised.
  target_compile_options(shardwire_actors PUBLIC -Wno-maybe-uninitialized)
endif()
