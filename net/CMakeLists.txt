shardwire_find_sources(sources . auth link sockets)
shardwire_add_layer(net ${sources})
target_link_libraries(shardwire_net PUBLIC shardwire::base PRIVATE Boost::headers OpenSSL::SSL)
