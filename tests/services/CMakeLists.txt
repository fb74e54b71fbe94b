shardwire_add_test_program(services_test SOURCES run_test.cpp LIBRARIES shardwire::services)

add_subdirectory(store)
add_subdirectory(sync)
add_subdirectory(tables)
