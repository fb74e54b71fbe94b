shardwire_add_test_program(runtime_test SOURCES process_group_test.cpp LIBRARIES shardwire::shardwire)

add_subdirectory(mesh)
