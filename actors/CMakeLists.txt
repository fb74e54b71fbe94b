shardwire_find_sources(sources . buffers remote)
shardwire_add_layer(actors ${sources})
shardwire_optimise_lightly(shardwire_actors)
target_compile_definitions(shardwire_actors PUBLIC SHARDWIRE_FIRST_TYPE_ID=${SHARDWIRE_FIRST_TYPE_ID})
target_link_libraries(shardwire_actors PUBLIC shardwire::transport CAF::io)
if(SHARDWIRE_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # Under sanitizers, GCC 12 takes the moved-from optionals in these headers for uninitialised.
  target_compile_options(shardwire_actors PUBLIC -Wno-maybe-uninitialized)
endif()
