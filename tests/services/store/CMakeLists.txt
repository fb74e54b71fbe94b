shardwire_add_test_program(store_test SOURCES limits_test.cpp values_test.cpp writers_test.cpp LIBRARIES sync_cast)
