shardwire_find_sources(sources . host store sync sync/reader sync/source tables)
shardwire_add_layer(services ${sources})
shardwire_optimise_lightly(shardwire_services)
target_link_libraries(shardwire_services PUBLIC shardwire::actors)
