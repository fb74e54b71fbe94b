shardwire_add_test_program(net_test SOURCES addresses_test.cpp link_test.cpp multiplexer_test.cpp
                                            ring_test.cpp tls_test.cpp
                                    LIBRARIES shardwire::transport test_agent)
add_dependencies(net_test agent)
