shardwire_add_test_program(base_test SOURCES settings_test.cpp LIBRARIES shardwire::tensor)
