# The tests of tasks need an executor, and the simplest is the event loop of the net layer.
shardwire_add_test_program(base_test SOURCES settings_test.cpp tasks_test.cpp
                                     LIBRARIES shardwire::net shardwire::tensor)
