shardwire_add_test_program(net_test SOURCES link_test.cpp multiplexer_test.cpp
                                    LIBRARIES shardwire::transport test_agent)
