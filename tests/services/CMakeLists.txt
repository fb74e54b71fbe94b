shardwire_add_test_program(services_test SOURCES reshard_test.cpp run_test.cpp typed_actors_test.cpp
                                         LIBRARIES shardwire::shardwire)

add_subdirectory(store)
add_subdirectory(sync)
add_subdirectory(tables)
