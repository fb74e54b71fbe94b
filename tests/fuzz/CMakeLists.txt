set(targets files.cpp sockets.cpp values.cpp)
shardwire_add_test_program(fuzz_test SOURCES replay_test.cpp ${targets} LIBRARIES shardwire_cli)

add_library(fuzzer_main OBJECT EXCLUDE_FROM_ALL libfuzzer_main.cpp)
shardwire_test_options(fuzzer_main)
if(NOT SHARDWIRE_SANITIZE MATCHES fuzzer)
  return()
endif()

# The parsers of the upper layers need no CAF, and the whole layers would take half an hour.
set(parsers services/sync/publisher_handle.cpp services/sync/protocol.cpp cli/console.cpp
            cli/repl/syntax.cpp runtime/mesh/json_values.cpp runtime/mesh/rank_state.cpp)
list(TRANSFORM parsers PREPEND ${PROJECT_SOURCE_DIR}/)
add_executable(fuzzer ${targets} ${parsers})
target_include_directories(fuzzer PRIVATE ${PROJECT_BINARY_DIR}/include/actors
                                          ${PROJECT_BINARY_DIR}/include/services
                                          ${PROJECT_BINARY_DIR}/include/runtime
                                          ${PROJECT_BINARY_DIR}/include/cli)
target_link_libraries(fuzzer PRIVATE fuzzer_main shardwire::transport)
# Those files have other functions, which no target calls.
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer -no-pie LINKER:--unresolved-symbols=ignore-all)
shardwire_test_options(fuzzer)
