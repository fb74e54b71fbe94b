# shardwire_add_conformance_test(NAME TRANSPORT BACK_END [ONE_SIDED] LIBRARIES TARGET...)
#
# Builds the conformance suite for a back end that those libraries register, and adds it to CTest.
# ONE_SIDED also demands that warm transfers need no running owner. It needs GoogleTest, and the
# headers of libibverbs.
function(shardwire_add_conformance_test name)
  cmake_parse_arguments(arg ONE_SIDED TRANSPORT LIBRARIES ${ARGN})
  find_package(GTest REQUIRED)
  get_property(tests GLOBAL PROPERTY SHARDWIRE_TEST_SOURCES)
  file(GLOB suite ${tests}/transport/conformance_*.cpp ${tests}/transport/fake_verbs/*.cpp)
  list(FILTER suite EXCLUDE REGEX "conformance_cases.cpp$")

  add_library(${name}_support STATIC ${tests}/transport/agent.cpp ${tests}/cuda/gpu_memory.cpp)
  target_include_directories(${name}_support PUBLIC ${tests})
  target_link_libraries(${name}_support PUBLIC shardwire::transport GTest::gtest)

  add_executable(${name} ${suite})
  target_compile_definitions(${name} PRIVATE SHARDWIRE_TEST_TRANSPORT="${arg_TRANSPORT}"
                                             SHARDWIRE_TEST_ONE_SIDED=$<BOOL:${arg_ONE_SIDED}>)
  target_link_libraries(${name} PRIVATE ${name}_support ${arg_LIBRARIES} GTest::gtest_main)

  # The suite looks for the other side of its transfers beside itself.
  add_executable(${name}_agent ${tests}/transport/agent_main.cpp)
  target_link_libraries(${name}_agent PRIVATE ${name}_support ${arg_LIBRARIES})
  set_target_properties(${name}_agent PROPERTIES OUTPUT_NAME agent)
  set_target_properties(${name} ${name}_agent PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${name}-bin)
  add_dependencies(${name} ${name}_agent)

  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT SHARDWIRE_TEST_REQUIRE=${arg_TRANSPORT})
endfunction()
