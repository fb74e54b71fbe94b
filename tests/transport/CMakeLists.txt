add_library(test_agent STATIC agent.cpp)
target_link_libraries(test_agent PUBLIC shardwire::transport GTest::gtest)
target_compile_definitions(test_agent PRIVATE SHARDWIRE_TEST_AGENT="${PROJECT_BINARY_DIR}/tests/bin/agent")
shardwire_test_options(test_agent)

add_executable(agent agent_main.cpp)
target_link_libraries(agent PRIVATE test_agent)
shardwire_test_options(agent)

shardwire_add_test_program(conformance_test
  SOURCES conformance_bytes.cpp conformance_cases.cpp conformance_faults.cpp
  LIBRARIES test_agent)
shardwire_add_test_program(transport_test SOURCES engine_test.cpp LIBRARIES test_agent)
add_dependencies(conformance_test agent)
add_dependencies(transport_test agent)
