shardwire_add_layer(runtime process_group.cpp runtime.cpp)
target_link_libraries(shardwire_runtime PUBLIC shardwire::actors)
add_library(shardwire::shardwire ALIAS shardwire_runtime)

add_subdirectory(command)
