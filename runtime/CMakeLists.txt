shardwire_find_sources(sources . calls keeper launch member mesh)
shardwire_add_layer(runtime ${sources})
shardwire_optimise_lightly(shardwire_runtime)
target_link_libraries(shardwire_runtime PUBLIC shardwire::actors)
add_library(shardwire::shardwire ALIAS shardwire_runtime)

add_subdirectory(command)
