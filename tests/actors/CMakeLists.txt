add_executable(actor_peer peer_main.cpp)
target_link_libraries(actor_peer PRIVATE shardwire::shardwire GTest::gtest)
shardwire_test_options(actor_peer)

shardwire_add_test_program(actors_test SOURCES actors_test.cpp LIBRARIES shardwire::shardwire)
target_compile_definitions(actors_test PRIVATE SHARDWIRE_TEST_PEER="$<TARGET_FILE:actor_peer>")
add_dependencies(actors_test actor_peer)
