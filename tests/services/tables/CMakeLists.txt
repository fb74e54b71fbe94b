add_library(table_crew STATIC crew.cpp)
target_link_libraries(table_crew PUBLIC sync_cast)
shardwire_test_options(table_crew)

shardwire_add_test_program(tables_test SOURCES moves_test.cpp old_shards_test.cpp steps_test.cpp votes_test.cpp LIBRARIES table_crew)
